"""`doctor` against what would happen: RAPIDS's refusals, Java's reading, and its own advice."""

import random
import re
from contextlib import nullcontext

import pytest

from gpu_arbiter.cli.forms import properties
from rapids.grid import GPU, MEMORY, MIB, mode_settings, sizing_settings
from simgpu import exact_card
from support.sessions import PLUGIN, RAPIDS, in_background, run_tasks
from support.work import hold

BASE = {"spark.master": "local[1]", "spark.plugins": f"{PLUGIN},{RAPIDS}"}
T4 = (14972 * MIB, 14972 * MIB)
CONTEXT = 600 * MIB
KEY = r"spark\.[\w.]*\w"


@pytest.fixture(scope="module")
def jvm(jvm_sessions):
    jvm_sessions.reset()
    jvm = jvm_sessions.start()._jvm  # That puts the jar on the class path.
    jvm_sessions.stop()
    return jvm


def as_scala(jvm, conf):
    return jvm.PythonUtils.toScalaMap(conf)


def problems(jvm, conf, free, total):
    memory = jvm.gpuarbiter.budget.CardMemory(total, 0, free)
    card = getattr(jvm.gpuarbiter.doctor, "Doctor$Card")("T4", memory, False)
    cards = jvm.scala.util.Right(jvm.PythonUtils.toSeq([card]))
    text = (
        jvm.gpuarbiter.doctor.Doctor.examine(as_scala(jvm, conf), cards).problems().mkString("\0")
    )
    return list(filter(None, text.split("\0")))


def rapids_refuses(jvm, conf, free, total):
    """The stand-in's rules, which `make test-rest` holds to the real jars over this grid."""
    from pyspark import SparkConf

    spark_conf, rules = SparkConf(False).setAll(list(conf.items()))._jconf, jvm.standin.PoolRules
    try:
        rules.isPooled(spark_conf)
        if rules.usesGpu(spark_conf):
            rules.poolBytes(spark_conf, free - CONTEXT, total)
    except Exception as error:
        assert re.search("IllegalArgument|NumberFormat", f"{type(error)}{error}")
        return True
    return False


def fixes(problem):
    """Each alternative in the text that names settings, as changes. `None` removes a key."""
    for sentence in re.split(r"\.(?:\s|$)|, or |: (?=set|remove)", problem):
        removed = re.findall(rf"[Rr]emove ({KEY}(?: and {KEY})*)", sentence)
        changes = dict.fromkeys(re.findall(KEY, " ".join(removed)))
        changes |= dict(re.findall(rf"[Ss]et ({KEY})=([^\s]*[\w%])", sentence))
        if changes:
            yield changes


def changed(conf, changes):
    return {key: value for key, value in (conf | changes).items() if value is not None}


def outcomes(jvm, conf, card, depth=4):
    """Follows every fix of the first problem, and so on. Yields each end and its problems."""
    found = problems(jvm, conf, *card)
    choices = list(fixes(found[0])) if found and depth else []
    if not choices:
        yield conf, found
    for changes in choices:
        fixed = changed(conf, changes)
        assert found[0] not in problems(jvm, fixed, *card), f"{changes} leaves {found[0]}"
        yield from outcomes(jvm, fixed, card, depth - 1)


@pytest.mark.parametrize("free, total", MEMORY)
def test_it_reports_a_refusal_exactly_where_rapids_would_refuse(jvm, free, total):
    """Under `observe` the plugin leaves the settings to RAPIDS, as it does with `pool=NONE`."""
    for settings in [*sizing_settings(), *(mode_settings() if free == MEMORY[0][0] else ())]:
        expected = rapids_refuses(jvm, settings, free + CONTEXT, total)
        ways = [{"spark.gpuArbiter.mode": "observe"}]
        if GPU + "pool" not in settings:
            sized = set(settings) & {
                GPU + k for k in ("allocFraction", "maxAllocFraction", "reserve")
            }
            ways.append({} if sized else {GPU + "pool": "NONE"})
        for way in ways:
            found = " ".join(problems(jvm, BASE | settings | way, free + CONTEXT, total))
            reported = bool(re.search("RAPIDS (would refuse|cannot read)", found))
            assert reported == expected, (settings, way, found)


def test_it_splits_properties_as_java_does(jvm):
    pieces = [*"ab=:#! \t\n\n\\\\", "\\\n", "\\t", "\\u0041", "\\u00"]
    chance, table, reader = random.Random(0), jvm.java.util.Properties, jvm.java.io.StringReader
    for _ in range(100):
        # Java's releases differ over a continuation with nothing before it, or nothing after.
        text = "".join(chance.choices(pieces, k=12)) + "z"
        text = re.sub(r"(?m)^[ \t]*\\$", r"k\\", text)
        loaded = table()
        try:
            loaded.load(reader(text))
        except Exception as error:
            assert "Malformed" in str(error) and properties.as_spark_reads(text) is None, text
        else:
            expected = {key: value.strip() for key, value in dict(loaded).items()}
            assert properties.as_spark_reads(text) == expected, text


def test_every_fix_over_the_grid_leads_to_a_sound_set_up_that_rapids_accepts(jvm):
    for settings in list(sizing_settings())[::2]:
        for conf, left in outcomes(jvm, BASE | settings, T4):
            assert not left, (settings, conf)
            we_size = not set(conf) & {
                GPU + k for k in ("allocFraction", "maxAllocFraction", "reserve", "pool")
            }
            assert we_size or not rapids_refuses(jvm, conf, *T4), (settings, conf)


UNSOUND = {
    "only a maximum": {GPU + "maxAllocFraction": "0.5"},
    "a quarter of the card": {GPU + "allocFraction": "0.25"},
    "a busy desktop": {GPU + "pool": "NONE"},
    "a pool that leaves no lease": {GPU + "allocFraction": "1"},
    "a dropped key": {
        GPU + "pooling.enabled": "false",
        GPU + "minAllocFraction": "0.0001",
        GPU + "reserve": "20",
    },
    "two sizes": {GPU + "reserve": "8g", "spark.gpuArbiter.jvmPool": "4g"},
    "a minimum": {GPU + "minAllocFraction": "0.6"},
}


@pytest.mark.parametrize("name", UNSOUND)
def test_each_fix_is_sound_and_starts(jvm, sessions, name):
    free_mb, total_mb = (3000, 8192) if name == "a busy desktop" else (14972, 14972)
    card, conf = (free_mb * MIB, total_mb * MIB), BASE | UNSOUND[name]
    ends = list(outcomes(jvm, conf, card))
    assert problems(jvm, conf, *card) and not any(left for _, left in ends)
    for fixed, _ in ends:
        sessions.reset(cards=[exact_card(total_mb=total_mb, reserved_mb=0)])
        with sessions.host.stranger(total_mb - free_mb) if free_mb < total_mb else nullcontext():
            spark = sessions.start(fixed.pop("spark.master"), rapids=True, conf=fixed)
            assert run_tasks(spark, 1, lambda _: hold(128, 0))
            assert "WARN DriverSide" not in sessions.log()
            sessions.stop()


def test_a_local_job_with_gpu_amounts_does_not_run_until_they_are_removed(jvm, sessions):
    amounts = {"spark.executor.resource.gpu.amount": "1", "spark.task.resource.gpu.amount": "1"}
    ((fixed, left),) = outcomes(jvm, BASE | amounts, T4)
    assert (fixed, left) == (BASE, [])
    job = in_background(run_tasks, sessions.start(conf=amounts), 1, abs)
    with pytest.raises(TimeoutError):
        job.result(5)


@pytest.mark.parametrize(
    "settings",
    [{}, {GPU + "allocFraction": "0.7"}, {GPU + "minAllocFraction": "0.3"}],
    ids=["default", "sized", "minimum"],
)
def test_each_remedy_in_a_lease_error_gets_the_lease(sessions, settings):
    def lease(conf):
        sessions.reset(cards=[exact_card()])
        return run_tasks(sessions.start(rapids=True, conf=conf), 1, lambda _: hold(11000, 0))

    with pytest.raises(Exception, match="LeaseTooLargeError") as caught:
        lease(settings)
    text = re.search(r"Ask for less, (.*(\n  It would also.*)?)", str(caught.value))[1]
    remedies = list(fixes(text.replace("fit with", "set")))
    assert remedies
    for changes in remedies:
        assert lease(changed(settings, changes))
