"""`make test-rest`: the gauges and docs/alerts.yml, as Prometheus's own tool reads them."""

import json
import subprocess

import pytest
import yaml
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from gpu_arbiter.cli.cards import Card
from gpu_arbiter.cli.gauges import registry
from gpu_arbiter.cli.occupancy import occupancy
from gpu_arbiter.cli.reservations import Reservation
from support.sessions import ROOT
from support.work import MIB

RULES = ROOT / "docs/alerts.yml"
ALERTS = [rule["alert"] for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]]


def promtool(*arguments, text=None):
    command = [ROOT / "build/promtool", *arguments]
    result = subprocess.run(command, input=text, text=True, capture_output=True, timeout=60)
    assert result.returncode == 0, result.stdout + result.stderr


def executor(name, held_mb, used_mb, waiting_mb=0):
    sizes = [used_mb * MIB, 0, waiting_mb * MIB, waiting_mb > 0]
    return Reservation("GPU-a", name, name, "1", 1, "", held_mb * MIB, 0, "etl", *sizes)


def gauges(executors, stranger_mb=0, error=None):
    used_bytes = stranger_mb * MIB + sum(e.used_bytes for e in executors)
    card = Card("GPU-a", "T4", False, 14972 * MIB, used_bytes, {})
    host = {"gpus": [occupancy(card, executors)], "warnings": [], "error": error}
    return generate_latest(registry(host)).decode()


def test_the_gauges_are_well_formed():
    promtool("check", "metrics", text=gauges([executor('a "b" \\', 9000, 9000)]))


WAITING = executor("b", 0, 0, 9000)
SCENES = {
    "quiet": (gauges([executor("a", 9000, 1000)], 5000), []),
    "busy": (gauges([executor("a", 9000, 9000), WAITING]), ["GpuApplicationWaitsForOthers"]),
    "an idle budget": (
        gauges([executor("a", 9000, 1000), WAITING]),
        ["GpuApplicationWaitsForOthers", "GpuHeldButUnusedWhileOthersWait"],
    ),
    "a stranger": (gauges([WAITING._replace(in_line=False)], 9000), ["GpuTakenByStrangers"]),
    "no NVML": (gauges([], error="broken"), ["GpuGaugesAreWrong"]),
}


def evaluate(text, samples_by_query, tmp_path):
    series = [
        {
            "series": s.name + "{" + ",".join(f'{k}="{v}"' for k, v in s.labels.items()) + "}",
            "values": f"{s.value:.0f}x20",
        }
        for family in text_string_to_metric_families(text)
        for s in family.samples
    ]
    checks = [
        {"expr": query, "eval_time": "15m", "exp_samples": samples}
        for query, samples in samples_by_query.items()
    ]
    tests = [{"interval": "1m", "input_series": series, "promql_expr_test": checks}]
    (tmp_path / "tests.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": tests}))
    promtool("test", "rules", tmp_path / "tests.yml")


@pytest.mark.parametrize("scene", SCENES)
def test_each_alert_fires_only_in_its_scene(scene, tmp_path):
    text, firing = SCENES[scene]
    assert set(firing) <= set(ALERTS)
    query = 'count(ALERTS{{alertname="{}",alertstate="firing"}}) or vector(0)'.format
    expected = {query(name): [{"labels": "{}", "value": int(name in firing)}] for name in ALERTS}
    evaluate(text, expected, tmp_path)


@pytest.mark.parametrize(
    ("scene", "answers"),
    [("quiet", [None] * 3), ("busy", ["b", "a", None]), ("a stranger", ["b", None, ""])],
)
def test_the_guides_queries_tell_who_waited_and_for_whom(scene, answers, tmp_path):
    lines = (ROOT / "docs/monitoring.md").read_text().splitlines()
    queries = [line for line in lines if line.lstrip("(").startswith("gpu_arbiter_")]
    expected = {
        f"count by (name) ({query})": [
            {"labels": f'{{name="{name}"}}' if name else "{}", "value": 1}
        ]
        * (name is not None)
        for query, name in zip(queries, answers, strict=True)
    }
    evaluate(SCENES[scene][0], expected, tmp_path)
