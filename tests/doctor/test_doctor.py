"""The `gpu-arbiter doctor` command. DoctorSuite has each check, and test_forms.py each form."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pyspark
import pytest

from gpu_arbiter.cli import main
from hosts.peers import peer
from simgpu import exact_card
from support.sessions import PLUGIN, RAPIDS, ROOT, environment

SOUND = f"spark.plugins={PLUGIN},{RAPIDS}"


@pytest.fixture
def doctor(host, tmp_path):
    """Runs the command on the simulated host, and returns its exit status and output."""

    def run(*arguments):
        env = os.environ | environment(host) | {"SPARK_CONF_DIR": str(tmp_path)}
        folders = [tmp_path, ROOT / "python", Path(pyspark.__file__).parents[1], env["PYTHONPATH"]]
        env["PYTHONPATH"] = os.pathsep.join(map(str, folders))
        command = [sys.executable, "-m", "gpu_arbiter.cli", "doctor", *arguments]
        result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
        return result.returncode, (result.stdout + result.stderr).splitlines()

    return run


def test_a_sound_set_up_prints_this_hosts_split_and_makes_no_context(doctor, host):
    assert doctor("--conf", SOUND) == (
        0,
        [
            "Settings: no properties file, and --conf",
            "Split: Tesla T4, 14972 of 15360 MiB free: 14972 budget - 512 headroom - 600 JVM "
            "context - 6930 RAPIDS pool = 6930 MiB for Python; largest lease 6330 MiB",
            "No problems found.",
        ],
    )
    assert host.peak_mb() == 0


def test_conf_overrides_sparks_default_file_for_a_card_elsewhere(doctor, host, tmp_path):
    host.reset(cards=[exact_card(exclusive=True)], cuda_version=11040)
    (tmp_path / "spark-defaults.conf").write_text(f"{SOUND}\nspark.gpuArbiter.jvmPool 2g\n")
    code, lines = doctor("--device-memory", "40g", "--conf", "spark.gpuArbiter.jvmPool=6g")
    assert code == 0
    assert "40960 budget - 512 headroom - 600 JVM context - 6144 RAPIDS pool" in lines[1]


def test_a_large_card_elsewhere_has_larger_contexts(doctor):
    code, lines = doctor("--device-memory", "80g", "--conf", SOUND)
    assert code == 0 and "81920 budget - 512 headroom - 768 JVM context" in lines[1]


def test_exclusive_mode_and_a_misread_line_are_problems(doctor, host, tmp_path):
    host.reset(cards=[exact_card(exclusive=True)])
    (tmp_path / "spark-defaults.conf").write_text(f"{SOUND}\r\n", encoding="utf-8-sig")
    code, lines = doctor()
    assert (code, lines[-1]) == (1, "2 problems found.")
    assert lines[2].startswith(
        "Problem: Line 1: Spark does not see spark.plugins, because it starts"
    )
    assert "exclusive-process mode" in lines[3]


def test_exclusive_mode_under_mps_is_sound(doctor, host, tmp_path, monkeypatch):
    host.reset(cards=[exact_card(exclusive=True)])
    (tmp_path / "control").touch()
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))
    assert doctor("--conf", SOUND)[0] == 0


def test_unified_memory_needs_a_declared_size(doctor, host):
    host.reset(cards=[exact_card("GB10", unified=True)])
    code, lines = doctor("--conf", SOUND)
    assert code == 1 and "spark.gpuArbiter.deviceMemory" in lines[1]
    assert doctor("--conf", SOUND, "--conf", "spark.gpuArbiter.deviceMemory=16g")[0] == 0


def test_a_pasted_command_is_read_as_meant_but_is_no_defaults_file(doctor, tmp_path):
    path = tmp_path / "spark-defaults.conf"
    path.write_text(f"--conf {SOUND} \\\n--conf spark.rapids.memory.gpu.allocFraction=0.4")
    code, lines = doctor("--properties-file", str(path))
    assert code == 0 and "(spark-submit's options)" in lines[0] and "5492 RAPIDS pool" in lines[1]
    code, lines = doctor()
    assert code == 1 and "Spark cannot read" in lines[-2]


def test_each_job_of_a_script_is_judged_over_the_clusters_defaults(doctor, tmp_path):
    defaults, script = tmp_path / "cluster.yaml", tmp_path / "nightly.sh"
    defaults.write_text(f'spark.plugins: "{PLUGIN},{RAPIDS}"\nspark.gpuArbiter.jvmPool: "2g"\n')
    script.write_text(
        "start-worker.sh spark://head:7077 -c 16\n"
        f"spark-submit --conf spark.plugins={RAPIDS},{PLUGIN} fit.py\n"
        "spark-submit --conf spark.gpuArbiter.jvmPool=3g --conf spark.gpuArbiter.headroom=1 a.py\n"
        "pyspark --conf \\\n"
        "  spark.resources.discoveryPlugin=com.nvidia.spark.ExclusiveModeGpuDiscoveryPlugin\n"
    )
    files = ["--properties-file", str(defaults), "--properties-file", str(script)]
    code, lines = doctor(*files, "--conf", "spark.gpuArbiter.headroom=100m")
    found = [line.replace(f"{tmp_path}/", "") for line in lines]
    expected = [
        ("Settings: cluster.yaml (a block of settings in YAML), then nightly.sh", "and --conf"),
        ("Split: nightly.sh, line 3: ", "100 headroom - 600 JVM context - 3072 RAPIDS pool"),
        ("Split: nightly.sh, line 4: ", "100 headroom - 600 JVM context - 2048 RAPIDS pool"),
        ("Note: nightly.sh, line 2: ", "the driver would not start"),
        ("Problem: nightly.sh, line 2: ", f"{RAPIDS} would start before"),
        ("Problem: nightly.sh, line 4: ", "implies exclusive-process mode"),
        ("2 problems found.", ""),
    ]
    assert code == 1 and len(found) == len(expected)
    for line, (start, part) in zip(found, expected):
        assert line.startswith(start) and part in line


def test_a_script_alone_is_judged_over_sparks_default_file(doctor, tmp_path):
    (tmp_path / "spark-defaults.conf").write_text(f"spark.plugins.defaultList {PLUGIN}\n")
    (tmp_path / "job.sh").write_text("spark-submit --conf spark.gpuArbiter.headroom=1g a.py\n")
    code, lines = doctor("--properties-file", str(tmp_path / "job.sh"))
    assert code == 0 and "spark-defaults.conf, then" in lines[0] and "1024 headroom" in lines[1]


def test_what_executors_hold_now_is_left_out_but_not_what_strangers_do(doctor, host, tmp_path):
    folder = tmp_path / "node"
    conf = ["--conf", SOUND, "--conf", f"spark.gpuArbiter.nodeDir={folder}"]
    with host.stranger(13000) as jvm, host.stranger(1000):
        assert doctor(*conf)[0] == 1 and not folder.exists()
        with peer(folder, host.uuid(), 13000, pid=jvm):
            code, lines = doctor(*conf)
    assert code == 0 and "13972 budget" in lines[1]


def test_values_that_were_not_expanded_are_listed_and_never_called_sound(doctor, tmp_path):
    blanks = {"spark.executor.resource.gpu.amount": "${gpus}", "spark.gpuArbiter.jvmPool": "{{p}}"}
    properties = blanks | {"spark.plugins": f"{PLUGIN},{RAPIDS}"}
    path = tmp_path / "emr.json"
    path.write_text(json.dumps([{"Classification": "spark-defaults", "Properties": properties}]))
    code, lines = doctor("--properties-file", str(path))
    assert code == 0 and "6930 RAPIDS pool" in lines[1]
    assert lines[-2:] == [
        f"Note: Not checked: values that were not expanded, in {', '.join(blanks)}.",
        "Not all was checked. The rest is sound.",
    ]


@pytest.fixture
def over_recipe(doctor, tmp_path):
    """Judges files, given by name, over the two lines of a cluster's defaults."""

    def run(files):
        recipe = f"spark.plugins.defaultList {PLUGIN}\nspark.gpuArbiter.autoLease true\n"
        arguments = []
        for name, text in ({"spark-defaults.conf": recipe} | files).items():
            (tmp_path / name).write_text(text)
            arguments += ["--properties-file", str(tmp_path / name)]
        code, lines = doctor(*arguments)
        return code, "\n".join(lines)

    return run


def test_pods_have_the_gpu_that_the_operator_asks_for(over_recipe):
    spec = f"""spec:
      mainApplicationFile: local:///a.py
      sparkConf: {{spark.plugins: {RAPIDS}}}
      executor: {{cores: 32, gpu: {{name: nvidia.com/gpu, quantity: 1}}}}"""
    code, text = over_recipe({"job.yaml": spec})
    assert code == 0 and "get their GPUs from executor.gpu" in text
    assert "no GPU" not in text and "slots" not in text


def test_a_job_with_its_own_properties_file_does_not_get_the_defaults(over_recipe):
    script = """spark-submit --properties-file conf/plain.conf a.py
        spark-submit --properties-file plain.conf --load-spark-defaults a.py
        spark-submit --properties-file=ours.conf a.py
        spark-submit --properties-file $CONF a.py"""
    code, text = over_recipe({"plain.conf": "spark.a 1", "jobs.sh": script})
    assert code == 1 and re.findall(r"Problem: \S+ line (\d): .* of its own", text) == list("134")
    code, text = over_recipe({"ours.conf": SOUND, "plain.conf": "spark.a 1", "jobs.sh": script})
    assert re.findall(r"Problem: \S+ line (\d)", text) == ["1"]


def test_the_plugin_is_called_missing_only_where_all_options_were_read(doctor, tmp_path):
    (tmp_path / "jobs.sh").write_text("spark-submit $OPTIONS a.py\npyspark --conf $A\npyspark\n")
    _, lines = doctor("--properties-file", str(tmp_path / "jobs.sh"))
    assert re.findall(r"line (\d): .*not listed", "\n".join(lines)) == ["3"]


def test_too_many_set_ups_are_refused(doctor, tmp_path):
    (tmp_path / "jobs.sh").write_text("pyspark\n" * 15)
    code, lines = doctor(*["--properties-file", str(tmp_path / "jobs.sh")] * 2)
    assert code == 2 and "makes over 200 set-ups" in lines[-1]


def test_a_file_of_another_kind_is_refused_with_no_split(doctor, tmp_path):
    (tmp_path / "spark-defaults.conf").write_text("<configuration>\n</configuration>\n")
    code, lines = doctor()
    assert code == 2 and "not Spark settings. See --help for the forms" in lines[-1]
    assert not any("Split" in line for line in lines)


def test_without_a_gpu_the_settings_are_still_checked(doctor, host):
    host.reset(cards=[])
    code, lines = doctor("--conf", SOUND)
    assert code == 0
    assert "Pass --device-memory" in lines[1]


def test_doctor_names_the_address_space_limit_and_the_old_driver(doctor, host, tmp_path):
    card = exact_card("Tesla V100", total_mb=16160, reserved_mb=0)
    host.reset(cards=[card], old_driver=True, driver_version="470.82", cuda_version=11040)
    package = tmp_path / "cuml_cu12-24.10.0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: cuml_cu12\nVersion: 24.10.0\n")
    code, lines = doctor("--properties-file", str(Path(__file__).parent / "empty-card-oom.conf"))
    plugin, limit, driver = (line for line in lines if line.startswith("Problem: "))
    assert code == 1
    assert f"Set {SOUND} " in plugin
    worker_mb = 2816 if pyspark.__version__ < "4.2" else 11264
    assert f"address space of each Python worker to {worker_mb} MiB" in limit
    assert "supports CUDA 11.4, so it is older than these libraries: cuml-cu12 (CUDA 12)" in driver


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["--conf", "spark.plugins"], {}, "'spark.plugins' is not KEY=VALUE"),
        (["--properties-file", "absent.conf"], {}, "cannot read 'absent.conf': No such file"),
        (["--properties-file", "/dev/zero"], {}, "is over 1 MiB"),
        (["--device-memory", "lots"], {}, "--device-memory=lots is not a size such as 4g"),
        ([], {"JAVA_HOME": "absent"}, "Java was not found"),
        ([], {"SPARK_HOME": "absent"}, "Set SPARK_HOME to your Spark"),
    ],
)
def test_a_wrong_call_exits_with_2(arguments, variables, message, capsys, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit) as caught:
        main(["doctor", *arguments])
    assert caught.value.code == 2
    assert message in capsys.readouterr().err
