package gpuarbiter.doctor

import gpuarbiter.TimedSuite

class SettingsFileSuite extends TimedSuite {
  private val meant = Map("spark.a" -> "x,y", "spark.b" -> ".5")
  private def char(code: Int) = code.toChar.toString
  private val bom = char(0xfeff)
  private def parse(text: String, charset: String = "UTF-8") =
    SettingsFile.parse(text.getBytes(charset)).fold(fail(_), identity)

  private val sound = Seq(
    "equals signs" -> "spark.a=x,y\nspark.b = .5",
    "colons" -> "spark.a:x,y\nspark.b : .5\n",
    "spaces and tabs" -> "  spark.a   x,y  \n\tspark.b\t.5\t\n",
    "CRLF" -> "spark.a=x,y\r\n\r\nspark.b=.5\r\n",
    "CR" -> "spark.a=x,y\rspark.b=.5\r",
    "comments" -> "# one \\\nspark.a=x,y\n! two\n; three\n;spark.b=1\nspark.b=.5",
    "a byte-order mark before a comment" -> s"$bom# one\nspark.a=x,y\nspark.b=.5",
    "continuations" -> "spark.a=x,\\\r\n    y\r\nspark.b=\\\n  .5\n"
  )

  for ((form, text) <- sound) test(s"a file with $form is sound") {
    assert(parse(text) == SettingsFile(meant, Nil, Nil))
  }

  private val misread = Seq(
    s"${bom}spark.a=x,y\nspark.b=.5" -> "Line 1: Spark does not see spark.a, because it starts with a byte-order mark",
    "spark.a=x,\\ \n  y\nspark.b=.5" -> "Line 1: Spark misreads spark.a, because a space follows its backslash",
    "spark.a=x,y\n; note \\\nspark.b=.5" -> "Line 3: Spark does not see spark.b, because another line runs into it",
    "spark.a=x,y\nspark.b=.5 # half" -> "Line 2: Spark misreads spark.b, because a comment follows",
    "spark.a = \"x,y\"\nspark.b=.5" -> "Line 1: Spark misreads spark.a, because Spark keeps quotes",
    s"spark.a${char(0xa0)}x,y\nspark.b=.5" -> "Line 1: Spark does not see spark.a, because it has a no-break space",
    "spark.a=x,y\n--conf spark.b=.5" -> "Line 2: Spark does not see spark.b, because it does not start with the key",
    "spark.a=x,y\nspark.b=.5\nSpark.c=1" -> "Line 3 is ignored by Spark",
    ("spark.a=x,y\nspark.b=.5\nspark.c=C:\\" + "users") -> "Line 3 stops Spark"
  )

  for ((text, problem) <- misread) test(problem) {
    val file = parse(text)
    assert(file.settings == meant)
    assert(file.problems.map(_.take(problem.length)) == Seq(problem))
    assert(!file.problems.exists(_.contains("x,y")))
  }

  test("UTF-16 is read as it was meant, but Spark cannot") {
    for (charset <- Seq("UTF-16LE", "UTF-16BE"); mark <- Seq(bom, "")) {
      val file = parse(s"${mark}spark.a=x,y\r\nspark.b=.5\r\n", charset)
      assert(file.settings == meant && file.problems.map(_.contains("UTF-16")) == Seq(true))
    }
  }

  test("a repeated key and a heading are worth a note") {
    val file = parse("[gpu]\nspark.a=1\nspark.a=x,y\nspark.b=.5")
    assert(file.settings == meant && file.problems.isEmpty)
    assert(
      file.notes == Seq(
        "Line 1 is ignored by Spark, since it does not start with 'spark.'.",
        "Line 3 sets spark.a again, so line 2 has no effect."))
  }

  test("marks and quotes within a value are left alone") {
    val values = Seq("Job #3", "env.tar.gz#env", "'a' and 'b'", "-Dx=\"y z\"", "a;b", "")
    for (value <- values) {
      assert(parse(s"spark.a $value") == SettingsFile(Map("spark.a" -> value), Nil, Nil))
    }
  }

  private val other = Seq(
    "pasted options" -> "--conf spark.a=x,y \\\n--conf spark.b=.5\n",
    "options on one line, in quotes" -> """--conf "spark.a=x,y" --conf=spark.b='.5' --jars a.jar""",
    "a whole script, saved on Windows" -> (s"$bom#!/bin/sh\r\n# --conf spark.c=1\r\n" +
      "/opt/spark/bin/spark-submit \\ \r\n  -c spark.a=x,y \\\r\n  --conf \\\r\n  spark.b=.5 job.py --conf model.yaml\r\n"),
    "Databricks's JSON" -> s"""$bom {"spark_version": "17", "spark_conf": {"spark.a": "x,y", "spark.b": ".5"}}""",
    "a Databricks job" -> """{"new_cluster": {"spark_conf": {"spark.a": "x,y", "spark.b": ".5"}}}"""
  )

  for ((form, text) <- other) test(s"$form are read as meant") {
    val file = parse(text)
    assert(file.settings == meant && file.problems.isEmpty && file.form.isDefined)
  }

  test("of a Databricks job's clusters, the one with plugins is checked, and a note says so") {
    val file =
      parse("""[{"spark_conf": {"spark.a": "1"}}, {"spark_conf": {"spark.plugins": "p"}}]""")
    assert(file.settings == Map("spark.plugins" -> "p") && file.notes.head.contains("number 2 of"))
  }

  test("EMR's JSON gives its spark-defaults, on YARN") {
    val ours = """"spark-defaults", "Properties": {"spark.a": "x,y", "spark.b": ".5"}"""
    val list =
      s"""[{"Classification": "yarn-site", "Properties": {"a": "b"}}, {"Classification": $ours}]"""
    val described = s"""{"Cluster": {"Configurations": $list}}"""
    for (text <- Seq(
        list,
        described,
        s"```json\n// Ours\n$list\n```",
        list.toLowerCase(java.util.Locale.ROOT)))
      assert(parse(text).settings == meant + ("spark.master" -> "yarn"))
  }

  private val refused = Seq(
    """{"spark_conf": {"spark.secret": "hunter2",\n}}""" -> "not valid JSON at line 1",
    """{"spark.a": "hunter2"}""" -> "neither a Classification nor a spark_conf",
    "[{" * 100000 -> "not valid JSON",
    "--conf spark.a=1 --conf hunter2" -> "not followed by KEY=VALUE",
    "spark-submit --properties-file other.conf job.py" -> "--properties-file of its own",
    "kind: SparkApplication\nspec:\n  sparkConf:\n    spark.a: hunter2" -> "not Spark settings",
    s"PK${char(3)}${char(4)}binary" -> "not Spark settings"
  )

  for (((text, why), n) <- refused.zipWithIndex) test(s"file $n is refused: $why") {
    val answer = SettingsFile.parse(text.getBytes("UTF-8"))
    assert(answer.left.exists(message => message.contains(why) && !message.contains("hunter2")))
  }

  test("files of a MiB are read, in whichever way they are long") {
    val n = 1 << 18
    assert(parse("spark.a=\\\n" + "x\\\n" * n + "y").settings("spark.a").length == n + 1)
    assert(parse("spark.a=\"" + "word" * n + "\"").problems.size == 1)
    assert(parse("spark.a" + "    " * n + "x" + "\\ " * n).settings.size == 1)
    assert(parse("--conf spark.a=1 " * (n / 4)).settings.size == 1)
    assert(parse("\n" * 4 * n).settings.isEmpty)
  }
}
