"""`gpu-arbiter status`."""

import getpass
import json
import os
import signal
import subprocess
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gpu_arbiter.cli.reservations import DEFAULT_NODE_DIR, Reservation, decode, read_reservations
from hosts.peers import SAMPLE, new_name, peer
from simgpu import exact_card
from support.sessions import ROOT, run_tasks
from support.work import MIB, eventually, holding

USER = getpass.getuser()


@pytest.fixture
def command(host, node_dir):
    def launch(*arguments, on=host):
        env = os.environ | on.env() | {"PYTHONPATH": str(ROOT / "python")}
        words = [sys.executable, "-m", "gpu_arbiter.cli", "status", "--node-dir", node_dir]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen([*words, *arguments], env=env, text=True, **pipes)

    return launch


def output(process, code=0):
    out, err = process.communicate(timeout=60)
    assert (process.returncode, err) == (code, "")
    return out


def test_the_table(host, node_dir, command):
    host.reset([exact_card(), exact_card(exclusive=True)])
    with (
        host.stranger(3000) as jvm,
        peer(
            node_dir,
            host.uuid(),
            7486,
            pid=jvm,
            user="etl",
            usedBytes=3000 * MIB,
            idleBytes=600 * MIB,
        ),
        host.stranger(1032) as stranger,
    ):
        width = max(4, len(USER))
        assert output(command()).splitlines() == [
            f"Host {os.uname().nodename}, reservations in {node_dir}. Sizes are MiB.",
            "",
            f"Tesla T4 {host.uuid(0)}",
            "  14972 usable, 4032 in use; 7486 reserved, 1032 strangers, 6454 room",
            "  HOLDER                                        "
            f"{'USER':{width}}     PID    HELD    USED    IDLE WAITING",
            "  app-20260314093000-0007 (nightly) executor 3  "
            f"{'etl':{width}}{jvm:8}    7486    3000     600       0",
            "  stranger stranger                             "
            f"{USER:{width}}{stranger:8}            1032",
            "",
            f"Tesla T4 {host.uuid(1)} (exclusive-process mode)",
            "  14972 usable, 0 in use; 0 reserved, 0 strangers, 14972 room",
        ]
        assert host.peak_mb() == 4032


def test_a_real_executor_and_its_worker_are_one_holder(sessions, start, node_dir, command):
    def task(_):
        with holding(1000):
            return 0

    spark = start(rapids=True, budget="50%")
    run_tasks(spark, 1, task)

    def shown():
        (gpu,) = json.loads(output(command("--json", on=sessions.host)))["gpus"]
        (holder,) = gpu["reservations"]
        assert (holder["budget_mb"], holder["user"], gpu["strangers"]) == (7486, USER, [])
        return holder["used_mb"], holder["idle_mb"], gpu["stranger_mb"], gpu["room_mb"]

    eventually(lambda: shown() == (600 + 3187 + 600 + 1000, 600 + 1000, 0, 7486))
    default = spark._jvm.gpuarbiter.conf.Setting.NodeDir().shownDefault()
    assert default == DEFAULT_NODE_DIR


@pytest.mark.parametrize("pids", ["hidden", "host"])
def test_in_a_container_no_process_is_called_a_stranger(host, node_dir, command, pids):
    host.reset([exact_card()], pids=pids)
    with (
        host.stranger(4000),
        peer(node_dir, host.uuid(), 7486, stranger_mb=1000, usedBytes=2500 * MIB),
    ):
        (gpu,) = json.loads(output(command("--json")))["gpus"]
    assert (gpu["stranger_mb"], gpu["room_mb"], gpu["strangers"]) == (1000, 6486, [])
    assert gpu["reservations"][0]["used_mb"] == 2500


def test_the_wider_process_records_of_some_drivers(host, command):
    host.reset([exact_card()], wide_records=True)
    with host.stranger(200) as first, host.stranger(100) as second:
        (gpu,) = json.loads(output(command("--json")))["gpus"]
    assert [(s["pid"], s["used_mb"]) for s in gpu["strangers"]] == [(first, 200), (second, 100)]


def test_slices_unified_memory_and_gpus_of_other_containers(host, node_dir, command):
    host.reset([exact_card(mig_mb=[4000, 8000]), exact_card(unified=True)])
    with peer(node_dir, "GPU-elsewhere", 100):
        gpus = json.loads(output(command("--json")))["gpus"]
    assert [(gpu["uuid"], gpu["usable_mb"], gpu["reserved_mb"]) for gpu in gpus] == [
        (host.uuid(0, mig=0), 4000, 0),
        (host.uuid(0, mig=1), 8000, 0),
        (host.uuid(1), None, 0),
        ("GPU-elsewhere", None, 100),
    ]


def test_an_old_driver_no_gpu_and_a_broken_nvml(host, node_dir, command):
    host.reset([exact_card()], old_driver=True)
    assert "15360 usable, 388 in use" in output(command())
    host.reset([])
    assert "This host has no GPU." in output(command())
    host.reset(broken_nvml=True)
    assert "version mismatch" in output(command(), code=1)
    assert not node_dir.exists()


def test_a_folder_that_was_named_must_exist(node_dir, monkeypatch):
    assert "does not exist" in read_reservations(str(node_dir))[1][0]
    monkeypatch.setattr("gpu_arbiter.cli.reservations.DEFAULT_NODE_DIR", str(node_dir))
    assert read_reservations(str(node_dir)) == ([], [])


def test_watch_repeats_until_it_is_interrupted_or_not_read(host, command):
    with command("--json", "--watch", "1") as process:
        try:
            readings = (json.loads(line)["gpus"][0]["stranger_mb"] for line in process.stdout)
            assert next(readings) == 0
            with host.stranger(500):
                assert 500 in readings
        finally:
            process.send_signal(signal.SIGINT)
        output(process)
    with command("--watch", "1") as process:
        process.stdout.close()
        assert (process.wait(30), process.stderr.read()) == (0, "")


def samples_mb(text, label):
    """By the gauge's name, and the value of that label."""
    return {
        (s.name.removeprefix("gpu_arbiter_"), s.labels.get(label)): s.value / MIB
        for family in text_string_to_metric_families(text)
        for s in family.samples
    }


def test_gauges_add_up_an_applications_executors_and_keep_its_name(host, node_dir, command):
    name = 'a "b" \\ {c} \N{SNOWMAN}'
    fields = {"applicationName": name, "usedBytes": 100 * MIB, "waitingBytes": 50 * MIB}
    with (
        peer(node_dir, host.uuid(), 300, **fields),
        peer(node_dir, host.uuid(), 400, executor="4", **fields),
        host.stranger(1000),
    ):
        text = output(command("--prometheus"))
    found = samples_mb(text, "name")
    sizes = [found[f"application_{kind}_bytes", name] for kind in ("held", "used", "waiting")]
    assert sizes == [700, 200, 100] and found["card_used_bytes", None] == 1000
    assert samples_mb(text, "user")["stranger_used_bytes", USER] == 1000


def test_watch_keeps_a_file_of_gauges_up_to_date_and_tells_of_a_fault_once(
    host, node_dir, command, tmp_path
):
    def stranger_mb():
        return path.exists() and samples_mb(path.read_text(), "")["card_stranger_bytes", None]

    path = tmp_path / "gpu-arbiter.prom"
    new_name(node_dir).write_text("{")
    with command("--prometheus", path, "--watch", "1") as process:
        try:
            for mb in (500, 700):
                with host.stranger(mb):
                    eventually(lambda mb=mb: stranger_mb() == mb)
        finally:
            process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=60)
    assert (process.returncode, out, err.count("not JSON")) == (0, "", 1)
    assert "gpu_arbiter_warnings 1.0" in path.read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--watch", "0"], "'0' is not a positive whole number"),
        (["--prometheus", "--json"], "not allowed with"),
        (["--prometheus", "absent/gpu.prom"], "cannot write 'absent/gpu.prom': No such file"),
        (["--prometheus", "."], "not a plain file"),
    ],
)
def test_a_wrong_call(command, arguments, message):
    process = command(*arguments)
    assert message in process.communicate(timeout=60)[1] and process.returncode == 2


def test_the_stored_sample_is_read():
    assert decode(SAMPLE.read_bytes()) == Reservation(
        "GPU-5d1c2f7e-8a43-4b6f-9c10-3e7a2b9d4f58",
        "app-20260314093000-0007",
        "nightly",
        "3",
        4121,
        "pid:[4026531836]",
        7486 * MIB,
        1032 * MIB,
        "",
        3787 * MIB,
        0,
        0,
        False,
    )
    escaping = SAMPLE.read_bytes().replace(b"nightly", rb"\u001b[2J\ud800")
    assert decode(escaping).application_name == " [2J "


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda path: path.write_text(SAMPLE.read_text()[:90]), "not JSON"),
        (lambda path: path.write_bytes(b"\xff\xfe\x00"), "not JSON"),
        (lambda path: path.write_text("[" * 4000), "not JSON"),
        (lambda path: path.write_text("[1]"), "bad version"),
        (lambda path: path.write_text('{"version": 2}'), "has version 2"),
        (lambda path: path.write_text(SAMPLE.read_text() + " " * MIB), "larger than 4096"),
        (lambda path: path.write_text(SAMPLE.read_text().replace("4121", "true")), "bad pid"),
        (lambda path: path.symlink_to(SAMPLE), "not a plain file"),
        (os.mkfifo, "not a plain file"),
        (lambda path: path.with_name("notes").touch(), "not named like"),
    ],
)
def test_a_bad_file_gets_a_warning_and_hides_no_other(node_dir, make, why):
    make(new_name(node_dir))
    new_name(node_dir).write_text(SAMPLE.read_text())  # A dead executor's.
    with peer(node_dir, "GPU-a", 100):
        (reservation,), (warning,) = read_reservations(str(node_dir))
    assert reservation.gpu == "GPU-a"
    assert why in warning
    assert len(list(node_dir.iterdir())) == 3
