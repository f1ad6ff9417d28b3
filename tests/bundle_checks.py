"""`make test-gpu-check`: the GPU check's bundle, run on the simulated card."""

import os
import shutil
import subprocess
import sys

import pytest

from simgpu import Card
from support.sessions import ROOT

BUNDLE = ROOT / "dist/gpu-check.tar.gz"


@pytest.fixture
def check(host, tmp_path):
    """Runs the unpacked bundle with no Java and no Spark to be found."""

    def run(card):
        host.reset(cards=[card])
        subprocess.run(["tar", "xf", BUNDLE], cwd=tmp_path, check=True)
        (tmp_path / "dirname").symlink_to(shutil.which("dirname"))
        env = host.env() | {"PYTHON": sys.executable, "PATH": str(tmp_path)}
        env["PYTHONPATH"] = env["PYTHONPATH"].split(os.pathsep)[0]
        done = subprocess.run(tmp_path / "gpu-check/run", env=env, capture_output=True, text=True)
        print(done.stdout, done.stderr)
        return done.returncode, [line for line in done.stdout.splitlines() if line[:4] == "FAIL"]

    return run


def test_the_bundle_is_small_and_passes(check):
    assert BUNDLE.stat().st_size < 60 << 20
    assert check(Card("Simulated T4")) == (0, [])


def test_it_fails_a_card_whose_contexts_pass_the_default(check):
    code, failures = check(Card("Simulated T4", context_mb=900))
    assert code == 1 and len(failures) == 1 and "context takes 900 MiB" in failures[0]
