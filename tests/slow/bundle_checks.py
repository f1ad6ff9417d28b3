"""`make test-rest`: the GPU check's bundle, rehearsed on the simulated card."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from importlib import metadata

import pytest

from simgpu import Card
from support.sessions import ROOT

BUNDLE = ROOT / "dist/gpu-check.tar.gz"
LIBRARIES = [ROOT / "build/libs/torch", ROOT / "build/libs/jax"]
SOURCES = ROOT / "benchmarks/gpu_check"

# As measured in docs/real-hardware.md. Its context is PyTorch's: 524 bare and then 692, in all.
H100 = {"name": "Simulated H100", "total_mb": 81559, "reserved_mb": 480}
H100 |= {"context_start_mb": 518, "context_mb": 686, "unowned_mb": 6}

# Each runs in a worker once it has imported its library. Most break the product.
FAULTS = {
    "strict frees": "gpu_arbiter._cuda.free_during_captures = lambda: None",
    "no flush": "TorchAllocator.flush = lambda self: None",
    "cache as live": "Cap.usage = lambda self: (self.held_bytes(),) * 2",
    "no patch": "os.environ['GPU_ARBITER_PATCH_TORCH'] = '0'; torch_patch._patches.clear()",
    "no retry in a capture": (
        "retry = TorchAllocator.should_retry; TorchAllocator.should_retry = lambda *arguments: "
        "not module.cuda.is_current_stream_capturing() and retry(*arguments)"
    ),
    "large handle": "os.environ['SIMGPU_HANDLE_MB'] = '600'",
    "no spare": "GrowingLease.give_way = lambda *_, **__: None",
    "no wait for the card": "Cap.await_card = lambda *_: False",
    "eager search": "c = gpu_arbiter._cuda; c.uuids = lambda: [d.uuid for d in c.devices()]",
    "short kernel": "cpu_kernels._late_copy = lambda *_: None",
}
FAULTY_KERNELS = """
import os, cpu_kernels, gpu_arbiter._cuda
from gpu_arbiter._worker.growth import GrowingLease
from gpu_arbiter._allocators import Cap, torch_patch
from gpu_arbiter._allocators.torch import TorchAllocator

def replace_kernels(module):
    {}
    cpu_kernels.replace_kernels(module)
"""

# A check, the trait that should fail it, and the reason that it should give.
OPPOSITES = [
    ("pool", {"pool_trims": False}, "another process cannot take"),
    ("pool-pending", {"pool_trims": False, "pool_reuses": False}, "does not take back"),
    ("pool-pending", {"fault": "short kernel"}, "not behind a kernel"),
    ("pool-overshoot", {"pool_reuses": False}, "behind a kernel, the overshoot passes"),
    ("trim", {"pool_trims": False}, "would keep the fixed split"),
    ("context-cupy", {"context_mb": 900}, "passes the default contextSize"),
    ("context-torch", {"context_mb": 900}, "passes the default contextSize"),
    ("crowd-torch", {"context_mb": 900}, "ran out inside their leases"),
    ("pids", {"pids": "host"}, "figures for 0 of 8 pids"),
    ("pids", {"unowned_mb": 40}, "differ by 320 MiB"),
    ("death-alone", {"return_ms": 2500}, "the return took over"),
    ("death-forked", {"return_ms": 2500}, "the return took over"),
    ("unseen-cudamalloc", {"nvml_sees_allocations": False}, "granted to a neighbour"),
    ("unseen-numba", {"nvml_sees_allocations": False}, "granted to a neighbour"),
    ("cap-cupy", {"page_mb": 39}, "shows more than the lease"),
    ("cap-rmm", {"page_mb": 39}, "shows more than the lease"),
    ("cap-torch-native", {"page_mb": 39}, "shows more than the lease"),
    ("cap-torch-expandable", {"page_mb": 39}, "shows more than the lease"),
    ("cap-torch-async", {"pool_trims": False, "kernels": "workspaces"}, "a neighbour that needs"),
    ("cap-jax", {"kernels": "uncapped"}, "allocated more than its lease"),
    ("cap-jax", {"page_mb": 1500}, "shows more than the lease"),
    ("workspace-cupy", {"fault": "cache as live", "kernels": "workspaces"}, "was refused"),
    ("workspace-torch", {"fault": "cache as live", "kernels": "workspaces"}, "was refused"),
    ("recall-kernel", {"free_waits": False}, "spoiled"),
    ("recall-capture-cupy", {"free_breaks_capture": "always"}, "spoiled"),
    ("recall-capture-cupy", {"fault": "strict frees"}, "spoiled"),
    ("recall-capture-torch", {"free_breaks_capture": "always"}, "spoiled"),
    ("recall-capture-torch", {"fault": "no flush"}, "the neighbour got no lease"),
    ("costs", {"reading_ms": 40}, "a reading takes over"),
    ("rounding", {"nvml_sees_allocations": False}, "shows less than is held"),
    ("throughput", {"free_ms": 150, "kernels": "serial"}, "leases gain nothing"),
    ("auto-cupy", {"page_mb": 200}, "shows more than the lease"),
    ("auto-cupy", {"fault": "no spare"}, "gave nothing back"),
    ("full-torch", {"fault": "no wait for the card"}, "did not wait when the card refused"),
    ("full-cupy", {"fault": "no wait for the card"}, "did not wait when the card refused"),
    ("full-torch", {"fault": "large handle"}, "the multiply failed: CUDA error: CUBLAS"),
    ("grow-torch", {"fault": "no patch"}, "could not be patched: GPU_ARBITER_PATCH_TORCH=0"),
    ("grow-torch", {"fault": "no retry in a capture"}, "the capture did not wait"),
    ("share-idle", {"return_ms": 3500}, "waited over 3 s"),
    ("share-race", {"page_mb": 4000}, "ran out inside its lease"),
    ("which-card", {"fault": "eager search"}, "started CUDA"),
    ("checkpoint-torch", {"checkpoints": "keep"}, "stays on the card"),
]


@pytest.fixture(scope="session")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    subprocess.run(["tar", "xf", BUNDLE], cwd=folder, check=True)
    (folder / "bin").mkdir()
    (folder / "bin/dirname").symlink_to(shutil.which("dirname"))
    return folder


class Rehearsal:
    """Runs the unpacked bundle with no Java and no Spark to be found."""

    def __init__(self, bundle, host, folder):
        self._bundle, self._host, self.folder = bundle, host, folder

    def start(self, *arguments, libraries=LIBRARIES, kernels="", stand_ins="cpu_kernels"):
        env = self._host.env() | {"PYTHON": sys.executable, "PATH": str(self._bundle / "bin")}
        site = env["PYTHONPATH"].split(os.pathsep)[0]
        path = [site, ROOT / "tests", self.folder, *libraries]
        env |= {"PYTHONPATH": os.pathsep.join(map(str, path)), "CPU_KERNELS": kernels}
        command = [self._bundle / "gpu-check/run", "--rehearse", stand_ins, *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(command, cwd=self.folder, env=env, text=True, **pipes)

    def __call__(self, *arguments, **options):
        """Returns the exit code, and the report's checks by name."""
        with self.start(*arguments, **options) as process:
            try:
                self.output = process.communicate()[0]
            finally:
                process.kill()
        print(self.output)
        path = self.folder / "gpu-check.json"
        self.report = json.loads(path.read_text()) if path.exists() else {"checks": []}
        return process.returncode, {check["name"]: check for check in self.report["checks"]}


@pytest.fixture
def rehearse(bundle, host, tmp_path):
    host.reset([Card()])
    return Rehearsal(bundle, host, tmp_path)


def outcomes(checks):
    return {name: check["outcome"] for name, check in checks.items()}


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.timeout(500)
def test_every_check_holds_on_a_16_gb_card_that_is_as_assumed(rehearse, host):
    host.reset([Card("Simulated T4", checkpoints="free")])
    code, checks = rehearse()
    assert outcomes(checks) == {name: "held" for name, _, _ in OPPOSITES}
    assert {check["question"] for check in checks.values()} == set(range(1, 17))
    assert all(check["figures"] for check in checks.values())
    assert (code, host.used_mb()) == (0, 0)

    report = rehearse.report
    assert report["real_gpu"] is False and "not a GPU's figures" in rehearse.output
    assert (report["card"]["name"], report["card"]["driver"]) == ("Simulated T4", "580.65")
    assert report["libraries"]["cupy-cuda13x"] == metadata.version("cupy-cuda13x")
    assert {"torch", "jax", "numba-cuda", "rmm-cu13"} <= set(report["libraries"])

    # The figures are the card's.
    context = checks["context-torch"]["figures"]
    # cuBLAS's handle takes 8, and the kernels a page.
    assert (context["bare_mb"], context["after_transformer_mb"]) == (110 + 3, 560 + 3 + 8 + 2)
    assert checks["death-forked"]["figures"]["child_keeps_memory"] is True
    assert checks["death-alone"]["figures"]["return_ms"] >= 150
    assert checks["costs"]["figures"]["context_ms"] >= 300
    assert checks["rounding"]["figures"]["ratio"] == 1.82

    page = (ROOT / "docs/real-hardware.md").read_text()
    rows = re.findall(r"^\| (\d+) \| (`.*?) \|", page, re.M)
    listed = [(int(number), name) for number, cell in rows for name in re.findall("`(.*?)`", cell)]
    assert listed == [(check["question"], name) for name, check in checks.items()]


@pytest.mark.timeout(600)
def test_what_is_to_be_expected_of_an_80_gb_card_fails_only_the_checks_of_that(rehearse, host):
    host.reset([Card(**H100, pool_reuses=False, checkpoints="free")])
    _, checks = rehearse("--total", "560", kernels="workspaces serial")
    failed = {"pool-overshoot": "FAILED"}
    assert outcomes(checks) == {name: "held" for name, _, _ in OPPOSITES} | failed
    context = checks["context-torch"]["figures"]
    assert (context["bare_mb"], context["context_size_mb"]) == (524, 768)
    assert checks["pool-pending"]["figures"]["roomy_card"]["reserved_mb"] > 6000
    assert checks["workspace-torch"]["figures"]["pinned_mb"] >= 3000
    assert checks["cap-jax"]["figures"]["card_start_mb"] == 2048


@pytest.mark.parametrize(
    ("name", "traits", "reason"), OPPOSITES, ids=[f"{n}-{next(iter(t))}" for n, t, _ in OPPOSITES]
)
def test_a_check_fails_on_a_card_with_the_opposite_trait(rehearse, host, name, traits, reason):
    fields = dict(traits)
    pids, kernels = fields.pop("pids", "shown"), fields.pop("kernels", "")
    fault = FAULTS[fields.pop("fault")] if "fault" in fields else "pass"
    (rehearse.folder / "faulty.py").write_text(FAULTY_KERNELS.format(fault))
    host.reset([Card(**fields)], pids=pids)
    code, checks = rehearse("--only", name, kernels=kernels, stand_ins="faulty")
    assert (code, outcomes(checks)) == (1, {name: "FAILED"})
    assert reason in "\n".join(checks[name]["reasons"])
    assert checks[name]["figures"] and host.used_mb() == 0


def test_it_scales_to_an_80_gb_card_that_hides_pids(rehearse, host):
    # Its contexts pass the default, which only the card's total can show.
    host.reset([Card(**H100 | {"context_mb": 918}, forks_hold=False)], pids="hidden")
    names = "pool trim death-forked unseen-cudamalloc cap-cupy grow-torch recall-capture-cupy"
    code, checks = rehearse("--only", *names.split())
    assert (code, outcomes(checks)) == (0, dict.fromkeys(names.split(), "held"))
    assert checks["pool"]["figures"]["pool_mb"] > 78000
    death = checks["death-forked"]["figures"]
    assert (death["held_mb"], death["child_keeps_memory"]) == (10240, False)


def test_the_card_is_filled_beside_a_context_that_is_far_below_the_default(rehearse, host):
    host.reset([Card(**H100 | {"context_mb": H100["context_start_mb"]})])
    code, checks = rehearse("--only", "full")
    assert (code, outcomes(checks)) == (0, {"full-torch": "held", "full-cupy": "held"})


def test_a_missing_or_broken_library_is_skipped_and_never_held(rehearse):
    (rehearse.folder / "rmm.py").write_text("raise ImportError('no librmm.so')")
    code, checks = rehearse("--only", "cap-rmm", "cap-jax", "context-torch", libraries=[])
    assert list(outcomes(checks).values()) == ["skipped"] * 3
    assert "no librmm.so" in checks["cap-rmm"]["reasons"][0]
    assert code == 1  # Nothing was shown.


def test_a_driver_that_cannot_checkpoint_is_skipped(rehearse, host):
    _, checks = rehearse("--only", "checkpoint")
    assert (outcomes(checks), host.used_mb()) == ({"checkpoint-torch": "skipped"}, 0)
    assert "CUDA_ERROR_NOT_SUPPORTED" in checks["checkpoint-torch"]["reasons"][0]


@pytest.mark.parametrize(
    ("fault", "outcome"), [("os.abort()", "CRASHED"), ("time.sleep(600)", "TIMED OUT")]
)
def test_a_crash_or_a_hang_costs_only_that_check(rehearse, host, fault, outcome):
    (rehearse.folder / "faulty.py").write_text(
        f"import os, time\ndef replace_kernels(cupy): cupy.ones = lambda *_: {fault}"
    )
    code, checks = rehearse("--only", "context-cupy", "10", "--limit", "8", stand_ins="faulty")
    assert (code, outcomes(checks)) == (1, {"context-cupy": outcome, "rounding": "held"})
    assert checks["context-cupy"]["figures"]["after_first_allocation_mb"] == 563
    assert host.used_mb() == 0


def test_checks_past_the_runs_time_are_reported_as_not_run(rehearse, host):
    host.reset([Card(context_ms=60_000)])
    code, checks = rehearse("--only", "pool", "9", "--total", "3")
    assert (code, outcomes(checks)) == (1, {"pool": "TIMED OUT", "costs": "NOT RUN"})


def test_killing_the_run_leaves_the_card_empty(rehearse, host):
    host.reset([Card(context_ms=60_000)])
    with rehearse.start("--only", "pids") as process:
        try:
            eventually(host.processes)
        finally:
            process.kill()
    eventually(lambda: host.used_mb() == 0)


def test_it_refuses_a_busy_card_no_card_and_an_unknown_check(rehearse, host):
    with host.stranger(2000):
        assert rehearse() == (1, {}) and "2003 MiB of the card are in use" in rehearse.output
        assert rehearse("--force", "--only", "pool")[0] == 0
    assert rehearse("--only", "99")[0] == 2 and "no check matches 99" in rehearse.output
    host.reset([])
    assert rehearse()[0] == 1 and "no NVIDIA GPU" in rehearse.output


@pytest.mark.parametrize("java", [None, "echo UnsupportedClassVersionError >&2; exit 1"])
def test_with_no_java_that_works_it_stops_at_once_with_the_remedy(bundle, host, tmp_path, java):
    bare = tmp_path / "bare"
    shutil.copytree(bundle, bare, symlinks=True, ignore=shutil.ignore_patterns("runtime"))
    if java:
        (bare / "bin/java").write_text(f"#!/bin/sh\n{java}\n")
        (bare / "bin/java").chmod(0o755)
    rehearse = Rehearsal(bare, host, tmp_path)
    assert rehearse() == (1, {}) and host.peak_mb() == 0
    assert "make gpu-check-bundle" in rehearse.output and "--only pool " in rehearse.output
    assert ("UnsupportedClassVersionError" if java else "No such file") in rehearse.output
    assert rehearse("--only", "pool")[0] == 0


def test_the_bundle_is_small():
    assert BUNDLE.stat().st_size < 55 << 20


def test_it_assumes_the_plugins_real_headroom():
    ours = dict(re.findall(r"^(\w+_MB) = (\d+)", (SOURCES / "assumed.py").read_text(), re.M))
    settings = (ROOT / "docs/settings.md").read_text()
    assert f"`spark.gpuArbiter.headroom` | {ours['HEADROOM_MB']}m |" in settings
