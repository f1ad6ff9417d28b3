"""The forms of file that `doctor` reads. Nothing here starts a JVM."""

import json

import pytest

from gpu_arbiter.cli import forms
from gpu_arbiter.cli.forms.contents import UNKNOWN, Contents, Unreadable

pytestmark = pytest.mark.timeout(60)

MEANT = {"spark.a": "x,y", "spark.b": ".5"}
OPTIONS = "--conf spark.a=x,y --conf spark.b=.5"
BLOCK = json.dumps(MEANT)
K8S = {"spark.master": "k8s://"}
APPLICATION = """\
apiVersion: sparkoperator.k8s.io/v1beta2
kind: SparkApplication
metadata:
  labels: {spark.example.org/team: ml}
spec:
  mainApplicationFile: local:///opt/rank.py
  sparkConf:
    "spark.a": "x,y"  # A comment.
    spark.b: .5
    spark.executor.cores: 2
  executor:
    cores: 6
"""


@pytest.fixture
def read(tmp_path):
    def read(text, name="settings", encoding="utf-8", over_others=False):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return forms.read(str(tmp_path / name), over_others)

    return read


def settings(file):
    return [conf for _, conf in file.setups]


def remarks(file):
    return file.problems + file.notes + file.unchecked


@pytest.mark.parametrize(
    "text",
    [
        "spark.a=x,y\nspark.b = .5",
        "spark.a:x,y\nspark.b : .5\n",
        "  spark.a   x,y  \n\tspark.b\t.5\t\n",
        "spark.a=x,y\r\n\r\nspark.b=.5\r\n",
        "spark.a=x,y\rspark.b=.5\r",
        "# one \\\nspark.a=x,y\n! two\n; three\n;spark.b=1\nspark.b=.5",
        "\ufeff# For spark-submit.\nspark.a=x,y\nspark.b=.5",
        "spark.a=x,\\\r\n    y\r\nspark.b=\\\n  .5\n",
    ],
)
def test_sound_properties(read, text):
    assert read(text) == Contents(setups=[("", MEANT)])


@pytest.mark.parametrize(
    "text, problem",
    [
        (
            "\ufeffspark.a=x,y\nspark.b=.5",
            "1: Spark does not see spark.a, because it starts with a",
        ),
        ("spark.a=x,\\ \n  y\nspark.b=.5", "1: Spark misreads spark.a, because a space follows"),
        ("spark.a=x,y\n; a \\\nspark.b=.5", "3: Spark does not see spark.b, because another line"),
        ("spark.a=x,y\nspark.b=.5 # half", "2: Spark misreads spark.b, because a comment follows"),
        ('spark.a: "x,y"\nspark.b: .5', "1: Spark misreads spark.a, because Spark keeps quotes"),
        ("spark.a\xa0x,y\nspark.b=.5", "1: Spark does not see spark.a, because it has a no-break"),
        ("spark.a=x,y\n--conf spark.b=.5", "2: Spark does not see spark.b, because it does not"),
        ("spark.a=x,y\nspark.b=.5\nSpark.c=1", "3 is ignored by Spark"),
        ("spark.a=x,y\nspark.b=.5\nspark.c=C:\\users", "3 stops Spark"),
    ],
)
def test_properties_that_spark_would_misread(read, text, problem):
    file = read(text, "spark-defaults.conf")
    (found,) = file.problems
    assert settings(file) == [MEANT] and found.startswith(f"Line {problem}") and "x,y" not in found


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_properties_in_utf_16_are_read_but_spark_cannot(read, encoding):
    file = read("spark.a=x,y\r\nspark.b=.5\r\n", encoding=encoding)
    assert settings(file) == [MEANT] and ["is UTF-16." in p for p in file.problems] == [True]


def test_a_repeated_key_and_a_heading_are_worth_a_note(read):
    file = read("[gpu]\nspark.a=1\nspark.a=x,y\nspark.b=.5")
    assert settings(file) == [MEANT] and not file.problems
    assert file.notes == [
        "Line 1 is ignored by Spark, since it does not start with 'spark.'.",
        "Line 3 sets spark.a again, so line 2 has no effect.",
    ]


@pytest.mark.parametrize(
    "value", ["Job #3", "env.tgz#env", "'a' and 'b'", '-Dx="y z"', "a;b", "", "pyspark", "${x}"]
)
def test_a_propertys_value_is_left_alone(read, value):
    assert read(f"spark.a {value}") == Contents(setups=[("", {"spark.a": value})])


@pytest.mark.parametrize(
    "text",
    [
        "--conf spark.a=x,y \\\n--conf spark.b=.5 \\",
        """--conf "spark.a=x,y" --conf=spark.b='.5' --jars a.jar""",
        "bin/spark-submit \\ \n  -c spark.a=x,\\\ny \\\n --conf \\\n spark.b=.5 a.py --conf m.yaml",
        f'"$SPARK_HOME/sbin/start-worker.sh" spark://h:7077 -c 12\npyspark {OPTIONS}',
        f"grep -c x log && spark-shell {OPTIONS} 2>&1 | head -c 5; bash -c true",
        f"pip install pyspark pandas\nspark-submit --version\n$ spark-sql {OPTIONS} -f q.sql",
        f"echo pyspark --conf is next  # It's so.\nsudo -u etl spark-submit -v {OPTIONS} a.jar",
        f"for day in 1 2; do TZ=UTC spark-submit --name $(date +%F) {OPTIONS} a.py $day; done",
        f"out=$(spark-submit --archives env.tgz#env --py-files lib.py {OPTIONS} a.py)",
        f"pyspark --name {{{{ job name }}}} {OPTIONS} <<'END'\nprint(1) # It's -c 8.\nEND\nls",
        f"case $1 in\n  --master) shift ;;\nesac\npyspark {OPTIONS}",
        f"set -e\n./our-launcher {OPTIONS} a.py",
    ],
)
def test_only_the_spark_command_of_a_script_is_read(read, text):
    file = read(text)
    assert (file.form, settings(file), remarks(file)) == ("spark-submit's options", [MEANT], [])


def test_each_spark_command_is_read_by_itself(read):
    text = f"#!/bin/sh\nspark-submit \\\n {OPTIONS} a.py\n\n"
    text += "spark-submit --master yarn --executor-cores=3 -c spark.master=local b.py\npyspark"
    second = {"spark.master": "yarn", "spark.executor.cores": "3"}
    assert read(text).setups == [("line 2", MEANT), ("line 5", second), ("line 6", {})]


def test_pasted_options_need_no_backslashes(read):
    file = read("--executor-cores 3\n--conf spark.a=x,y\n\n--conf spark.b=.5\n")
    assert settings(file) == [MEANT | {"spark.executor.cores": "3"}] and not remarks(file)


def test_a_missing_backslash_is_read_as_meant_with_a_note(read):
    file = read("pyspark --conf spark.a=x,y\n  --conf spark.b=.5")
    assert settings(file) == [MEANT]
    assert remarks(file) == ["Line 2 is read as if the one before ended in a backslash."]


def test_each_cluster_of_a_databricks_job_is_read(read):
    clusters = [{"spark_conf": {"spark.c": 1, "spark.d": True}}, {"spark_version": "17"}]
    job = {"tasks": [{"new_cluster": c} for c in [*clusters, {"spark_conf": MEANT}]]}
    first = {"spark.c": "1", "spark.d": "true"}
    expected = [("cluster 1", first), ("cluster 2", {}), ("cluster 3", MEANT)]
    assert read(json.dumps(job)) == Contents("Databricks's cluster JSON", expected)


def test_emrs_json_gives_its_spark_defaults_on_yarn(read):
    ours = f'{{"Classification": "spark-defaults", "Properties": {BLOCK}}}'
    listed = f'[{{"Classification": "yarn-site", "Properties": {{"a": "b"}}}}, {ours}]'
    described = f'{{"Cluster": {{"Configurations": {listed}}}}}'
    for text in (listed, described, f"// Ours\n{listed}", listed.lower()):
        file = read(text)
        assert settings(file) == [MEANT | {"spark.master": "yarn"}] and not remarks(file)


@pytest.mark.parametrize(
    "text, expected",
    [
        (APPLICATION, [MEANT | K8S | {"spark.executor.cores": "6"}]),
        ('spark.a: "x,y"\nspark.b: ".5"\n', [MEANT]),
        (BLOCK, [MEANT]),
        ("sparkConf:\n  spark.a: >-\n    x,y\n  spark.b: .5\n", [MEANT | K8S]),
        (
            f"apiVersion: v1\n---\nspec: {{template: {{sparkConf: {BLOCK}}}}}\n---\n"
            "spec: {mainApplicationFile: a.py}\n---\n",
            [MEANT | K8S, K8S],
        ),
        (
            "a:\n  spark_conf: &a {spark.a: 'x,y', spark.b: 1}\n"
            "b:\n  spark_conf: {spark.b: .5, <<: *a}",
            [MEANT | {"spark.b": "1"}, MEANT],
        ),
        (
            f"x: &x {BLOCK}\nsparkConf:\n  <<: [*x]\n  spark.c: off",
            [MEANT | K8S | {"spark.c": "off"}],
        ),
    ],
)
@pytest.mark.parametrize("name", ["settings", "job.yaml"])
def test_yaml_is_read_as_meant(read, text, expected, name):
    file = read(text, name)
    assert settings(file) == expected and not remarks(file)


@pytest.mark.parametrize(
    "text",
    [
        f"#!/bin/sh\nspark-submit \\\n  {OPTIONS} a.py\npyspark\n",
        APPLICATION,
        'spark.a: "x,y"\nspark.b: .5\n',
        f'{{"spark_conf":\n{BLOCK}}}\n',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_the_way_of_saving_changes_nothing(read, text, encoding):
    clean = read(text)
    for saved in (text.replace("\n", "\r\n"), f"```text\n{text}```\n", text.replace(" ", "\xa0")):
        file = read(saved, encoding=encoding)
        assert (file.form, settings(file), remarks(file)) == (clean.form, settings(clean), [])


@pytest.mark.parametrize(
    "value", ["$N", "${N:-4}", "4$UNIT", "$((2 * N))", "`nproc --all`", "{{ .Values.n }}", "<n>"]
)
def test_a_value_that_is_yet_to_be_filled_in_is_unknown(read, value):
    for text, name in [
        (f"pyspark --conf spark.a={value} --conf 'spark.b=a.B$Inner'", "a.sh"),
        (f"spark.a: 1,{value}\nspark.b: a.B$Inner", "a.yml"),
        (json.dumps({"spark_conf": {"spark.a": value, "spark.b": "a.B$Inner"}}), "a.json"),
    ]:
        assert settings(read(text, name)) == [{"spark.a": UNKNOWN, "spark.b": "a.B$Inner"}]


@pytest.mark.parametrize(
    "text, part",
    [
        ('spark-submit "${common[@]}" a.py', "an argument in line 1 is not expanded"),
        ('spark-submit "$APP" -c 8', "an argument in line 1 is not expanded"),
        ("timeout 1h spark-submit $OPTIONS $APP &", "an argument in line 1 is not expanded"),
        ("nohup pyspark $OPTIONS", "an argument in line 1 is not expanded"),
        ("pyspark --conf $PAIR", "a key in line 1 is not expanded"),
        ("pyspark\nssh head 'spark-submit --conf spark.a=hunter2 a.py'", "line 2 has settings"),
        ("spark-submit a.py --conf spark.a=hunter2", "line 1 has settings"),
        ("pyspark \N{EN DASH}conf spark.jars=hunter2.jar", "line 1 has settings"),
        ("#!/bin/sh\ncat >a.conf <<END\nspark.a hunter2\nEND\npyspark", "line 2 has settings"),
        ("pyspark\ngcloud dataproc jobs submit pyspark a.py --properties spark.a=1", "line 2 has"),
        ("pyspark --properties-file a.conf", "the --properties-file of line 1"),
        ("sparkConf: {}\nsparkConfigMap: hunter2", "the settings that sparkConfigMap refers to"),
        ("sparkConf: {{ toYaml .Values.conf }}", "a block of settings is no mapping"),
        ("sparkConf: {spark.a: [hunter2]}", "spark.a, which has no plain value"),
        ('[{"spark_conf": {}}, {"existing_cluster_id": "1"}]', "existing_cluster_id refers to"),
        ('{"spark_conf": {}, "parameters": ["--conf", "spark.a=hunter2"]}', "other parts"),
        ('[{"Classification": "spark", "Properties": {"spark.a": "hunter2"}}]', "other parts"),
        (json.dumps([{"Classification": "spark-defaults"}] * 2), "a later spark-defaults"),
    ],
)
def test_a_part_that_is_not_read_is_named(read, text, part):
    file = read(text, over_others=True)
    assert len(file.setups) == 1 and [part in found for found in file.unchecked] == [True]
    assert "hunter2" not in str(file)


def bomb(level):
    return "a0: &a0 {k: v}\n" + "".join(
        f"a{n + 1}: &a{n + 1} " + level.replace("*", ", ".join([f"*a{n}"] * 9)) + "\n"
        for n in range(30)
    )


REFUSED = {
    "broken.json": ('{"spark_conf": {"spark.a": "hunter2",\n}}', "not valid JSON: .* line"),
    "other.json": ('{"password": "hunter2"}', "JSON with no Classification"),
    "deep.json": ('[{"a":' * 100_000, "nested too deeply"),
    "broken.yaml": ("sparkConf:\n  spark.a: hunter2: b", "not YAML at line 2"),
    "helm.yaml": (
        "sparkConf:\n{{- if .gpu }}\n  spark.a: hunter2\n{{- end }}",
        "render a template",
    ),
    "other.yaml": ("kind: Pod\npassword: hunter2", "YAML with no Classification"),
    "deep.yaml": ("a: " + "[" * 500_000, "nested too deeply"),
    "long.yaml": ("a: [" + "1," * 500_000 + "]", "over 20000 values"),
    "aliases.yaml": (bomb("[*]"), "over 20000 values"),
    "repeats.yaml": (f"a: &a {'x' * 400_000}\nb: [{'*a, ' * 9000}]", "2 MiB of text"),
    "keys.yaml": (f"a: &a {'x' * 400_000}\nb: [{'{*a : 1}, ' * 4000}]", "2 MiB of text"),
    "merges.yaml": (bomb("{<<: [*]}"), "YAML with no Classification"),
    "circle.yaml": ("a: &a [*a]", "not YAML"),
    "code.yaml": ("a: !!python/object/apply:sys.exit [3]", "YAML with no Classification"),
    "pair.sh": ("--conf spark.a=1 --conf hunter2", "not followed by KEY=VALUE"),
    "quote.sh": ("ls\npyspark --conf 'spark.a=hunter2", "a quote in line 2 is not closed"),
    "own.sh": ("spark-submit --properties-file a.conf a.py", "--properties-file of its own"),
    "none.sh": ("pip install pyspark", "no command that starts a Spark application"),
    "binary": ("PK\3\4binary", "not Spark settings"),
    "large": ("#" * (1 << 20) + "\n", "over 1 MiB"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(read, name):
    text, cause = REFUSED[name]
    with pytest.raises(Unreadable, match=cause) as caught:
        read(text, name)
    assert "hunter2" not in str(caught.value)


def test_long_files_take_no_more_than_their_share_of_time(read):
    n = 100_000
    assert len(settings(read("spark.a=\\\n" + "x\\\n" * n + "y"))[0]["spark.a"]) == n + 1
    assert len(read('spark.a="' + "word" * n + '"').problems) == 1
    assert len(settings(read("spark.a" + "    " * n + "x" + "\\ " * n))[0]) == 1
    assert settings(read("--conf spark.a=1 " * (n // 4))) == [{"spark.a": "1"}]
    assert settings(read("pyspark " + "$(${{{<" * (n // 4))) == [{}]
    assert read("\n" * n).notes == ["The file has no settings."]
