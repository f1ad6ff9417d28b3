"""An application, seen through the tab, status(spark), metrics, its event log and history."""

import contextlib
import json
import os
import re
import shutil
import zipfile
from html import escape
from types import SimpleNamespace

import pytest
from reading import PROMETHEUS, blocks_reported, cells, fetch, gauges, history_server, ui_url

import gpu_arbiter
from gpu_arbiter import gpu_lease
from simgpu import exact_card
from support.sessions import ROOT, gpu_status, in_background, run_tasks
from support.work import MIB, Signals, allocate, eventually

APP = "<b>app</b>"
HOLDER = '<img src=x onerror="document.title=1">'
WHY = f"other workers hold the memory; the largest holder was {HOLDER} in stage 0"
EVENT = "gpuarbiter.report.GpuMemoryEvent"
SAMPLE = ROOT / "jvm/src/test/resources/event-v1.json"


def contend(signals, number):
    from pyspark import TaskContext

    signals.set(f"ticket-{number}", TaskContext.get().getLocalProperty("gpuArbiter.ticket"))
    if number == 1:
        signals.wait("held")
    with gpu_lease(4000, name=["train", HOLDER][1 - number]):
        array = allocate(3000 if number == 0 else 1000)
        signals.set("held")
        signals.wait("go")
        del array


@contextlib.contextmanager
def contended_application(jvm_sessions, tmp_path_factory):
    """On a T4 beside RAPIDS, one task holds a lease and another waits. Both finish on exit."""
    logs = tmp_path_factory.mktemp("events")
    signals = Signals(tmp_path_factory.mktemp("signals"))
    conf = PROMETHEUS | {
        "spark.app.name": APP,
        "spark.eventLog.enabled": "true",
        "spark.eventLog.dir": str(logs),
        "spark.eventLog.compress": "false",
        "spark.eventLog.rolling.enabled": "false",
    }
    jvm_sessions.reset(cards=[exact_card()])
    spark = jvm_sessions.start(rapids=True, conf=conf)
    url = ui_url(spark)
    app_id = spark.sparkContext.applicationId
    job = in_background(run_tasks, spark, 2, lambda number: contend(signals, number))

    with jvm_sessions.host.stranger(700):
        eventually(
            lambda: (g := gpu_status(spark)).waiters and g.stranger_mb and g.holders[0].held_mb
        )
        try:
            yield SimpleNamespace(spark=spark, url=url, signals=signals, event_log=logs / app_id)
        finally:
            signals.set("go")
        job.result(60)
        eventually(lambda: blocks_reported(spark) == 2)
        jvm_sessions.stop()


@pytest.fixture(scope="module")
def ended_app(jvm_sessions, tmp_path_factory):
    """What an application left: its logs, its tasks' tickets, and pages fetched while it ran."""
    with contended_application(jvm_sessions, tmp_path_factory) as app:
        paths = ("gpu-memory/", "environment/", "stages/stage/?id=0&attempt=0")
        pages = [fetch(f"{app.url}/{path}") for path in paths]
    tickets = [json.loads(app.signals.wait(f"ticket-{number}")) for number in (0, 1)]
    return SimpleNamespace(
        pages=pages, tickets=tickets, event_log=app.event_log, driver_log=jvm_sessions.log()
    )


@pytest.fixture(scope="module")
def app(jvm_sessions, tmp_path_factory, ended_app):
    """A running application. The JVM holds one at a time, so `ended_app` is made before it."""
    with contended_application(jvm_sessions, tmp_path_factory) as running:
        yield running


@pytest.fixture
def browser_page():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        (pytest.fail if os.getenv("CI") == "true" else pytest.skip)("no chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])
        yield browser.new_page(viewport={"width": 1200, "height": 900})
        browser.close()


def test_a_browser_shows_the_split_and_who_holds_it(app, browser_page):
    page, errors = browser_page, []
    page.goto(app.url)
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda line: line.type == "error" and errors.append(line.text))
    page.get_by_role("link", name="GPU Memory").click()
    page.wait_for_url(f"{app.url}/gpu-memory/")

    assert page.title() == f"{APP} - GPU Memory"
    assert page.locator("section li").all_inner_texts() == [
        f" {kind} {mb} MiB"
        for kind, mb in [
            ("JVM pool", 6930),
            ("Contexts", 1200),
            ("Leases", 4000),
            ("Kept", 0),
            ("Strangers", 700),
            ("Free", 1630),
            ("Headroom", 512),
        ]
    ]
    bar = page.get_by_role("img", name="The budget now")
    share = bar.locator("rect").nth(2).bounding_box()["width"] / bar.bounding_box()["width"]
    assert share == pytest.approx(4000 / 14972, abs=0.005)
    timeline = page.get_by_role("img", name="The budget over time")
    assert timeline.locator("path").first.bounding_box() == pytest.approx(
        timeline.bounding_box(), abs=1
    )
    assert page.locator(".holders td").first.inner_text() == HOLDER
    assert page.locator("section img").count() == 0
    assert page.locator(".waiters td").first.inner_text() == "train"
    assert page.locator(".waiters td").last.inner_text() == "other workers hold the memory"
    assert page.locator("p.lead").inner_text().startswith("Tasks that wait now: 1.")
    assert f"spark-gpu-arbiter {gpu_arbiter.__version__}, as of" in page.inner_text("body")
    assert page.locator(".stages td").last.inner_text() == WHY
    assert errors == []

    page.locator(".stages a").click()
    page.wait_for_url("**/stages/stage/?id=0&attempt=0")
    assert "Details for Stage 0" in page.title()


def test_a_bad_page_number_gives_the_first_page(app):
    assert "Tesla T4" in fetch(f"{app.url}/gpu-memory/?page=x")


def test_status_is_typed_and_prints_as_tables(app):
    status = gpu_arbiter.status(app.spark)
    assert status.gpus[0].use == (6930, 1200, 4000, 0, 700, 1630, 512)
    assert (status.totals.grants, status.observing) == (1, False)
    lines = [" ".join(line.split()) for line in str(status).splitlines()]
    assert (
        lines[2] == "executor host GPU budget JVM pool contexts leases kept strangers free headroom"
    )
    assert lines[3].endswith("Tesla T4 14972 6930 1200 4000 0 700 1630 512")
    assert lines[6] == f"{HOLDER} driver {status.gpus[0].holders[0].pid} 0 0 4000 3000 4600"
    assert lines[9].startswith(f"train driver {status.gpus[0].waiters[0].pid} 0 1 4000 ")
    assert f"<td>{escape(HOLDER)}</td>" in status._repr_html_()
    (stage,) = status.stages
    assert (stage.stage_id, stage.preemptions, stage.reruns, stage.why) == (0, 0, 0, WHY)
    assert stage.wait_s >= status.gpus[0].waiters[0].wait_s > 0 and lines[12].endswith(WHY)


def test_the_version_is_in_the_manifest_the_status_and_the_event_log(app, ended_app):
    version = gpu_arbiter.__version__
    with zipfile.ZipFile(gpu_arbiter.jar_path()) as jar:
        assert f"Implementation-Version: {version}" in jar.read("META-INF/MANIFEST.MF").decode()
        classes = [name for name in jar.namelist() if re.match(r".*gpuarbiter/.*class", name)]
        assert {jar.read(name)[7] for name in classes} == {52}, "built for Java 8"
    assert gpu_arbiter.status(app.spark).version == version
    assert f'"version":"{version}"' in ended_app.event_log.read_text()


@pytest.mark.parametrize("prefix", ["", "total_"], ids=["executor", "driver"])
def test_sparks_prometheus_sink_carries_the_metrics(app, prefix):
    found = gauges(app.spark).items()
    metrics = {k.removeprefix(prefix): v for k, v in found if ("_" in k) == bool(prefix)}
    sizes = {"budget": 14972, "jvmPool": 6930, "context": 1200, "lease": 4000, "kept": 0}
    sizes |= {
        "stranger": 700,
        "neighbour": 0,
        "free": 1630,
        "headroom": 512,
        "charge": 4600,
        "lent": 0,
        "spilled": 0,
    }
    assert metrics.pop("recalls") >= 1
    assert metrics.pop("waitTimeMs") < 500  # The one grant has waited only to be booked.
    assert metrics.pop("waitingExecutors", None) == (0 if prefix else None)
    assert metrics == {f"{kind}Bytes": mb * MIB for kind, mb in sizes.items()} | {
        "waiters": 1,
        "grants": 1,
        "refusals": 0,
        "retirements": 0,
        "preemptions": 0,
        "overdrafts": 0,
        "loans": 0,
        "rapidsWaitTimeMs": 0,
    }


def test_no_token_reaches_the_ui_the_log_or_the_event_log(ended_app):
    texts = [*ended_app.pages, ended_app.event_log.read_text(), ended_app.driver_log]
    tokens = [ticket["token"] for ticket in ended_app.tickets]
    for secret in [*tokens, "gpuArbiter.ticket"]:
        assert [secret in text for text in texts] == [False] * len(texts)


def test_the_event_log_and_the_summary_have_the_last_block(ended_app):
    event_log = ended_app.event_log
    last = [json.loads(line) for line in event_log.read_text().splitlines() if EVENT in line][-1]
    assert (last["Event"], last["version"]) == (EVENT, 1)
    leases = [(x["name"], x["peak_mb"], x["wait_s"] > 0.5) for x in last["report"]["leases"]]
    assert leases == [(HOLDER, 3000, False), ("train", 1000, True)]
    assert "train: 1 block, asked 4000 MiB, peak 1000 MiB, waited " in ended_app.driver_log


def variant(event_log, folder, app_id, record):
    """The same log under another id, with `record` in place of ours."""
    lines = event_log.read_text().replace(event_log.name, app_id).splitlines()
    others = [line for line in lines if EVENT not in line]
    ours = [json.dumps(record)] if record else []
    (folder / app_id).write_text("\n".join([*others[:4], *ours, *others[4:], ""]))


def test_the_history_server_shows_the_tab(ended_app, tmp_path):
    event_log = ended_app.event_log
    logs = tmp_path / "logs"
    logs.mkdir()
    shutil.copy(event_log, logs)
    variant(event_log, logs, "local-1", json.loads(SAMPLE.read_text()))
    variant(event_log, logs, "local-2", {"Event": EVENT, "version": 2, "report": 7, "new": 1})
    variant(event_log, logs, "local-3", None)
    with history_server(gpu_arbiter.jar_path(), logs, tmp_path) as url:
        page = fetch(f"{url}/history/{event_log.name}/gpu-memory/")
        assert [(row[0], row[3], row[5]) for row in cells(page, "leases")] == [
            (escape(HOLDER), "3000", "3328"),
            ("train", "1000", "1152"),
        ]
        assert "The budget over time" in page
        ((link, wait_s, _, _, closed, why),) = cells(page, "stages")
        assert f"/history/{event_log.name}/stages/stage/?id=0&amp;" in link
        assert float(wait_s) > 0 and closed == "0" and why == escape(WHY)

        (waiter,) = cells(fetch(f"{url}/history/local-1/gpu-memory/"), "waiters")
        assert waiter[2] == '<a href="/history/local-1/stages/stage/?id=3&amp;attempt=1">3</a>'

        assert "has records of version 2" in fetch(f"{url}/history/local-2/gpu-memory/")
        assert "SUCCEEDED" in fetch(f"{url}/api/v1/applications/local-2/jobs")
        assert "GPU Memory" not in fetch(f"{url}/history/local-3/jobs/")
