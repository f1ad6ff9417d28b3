package gpuarbiter.doctor

import org.scalatest.funsuite.AnyFunSuite

class ConfFileSuite extends AnyFunSuite {
  private val meant = Map("spark.a" -> "x,y", "spark.b" -> ".5")
  private def char(code: Int) = code.toChar.toString
  private val bom = char(0xfeff)
  private def parse(text: String, charset: String = "UTF-8") =
    ConfFile.parse(text.getBytes(charset))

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
    assert(parse(text) == ConfFile(meant, Nil, Nil))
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
      assert(parse(s"spark.a $value") == ConfFile(Map("spark.a" -> value), Nil, Nil))
    }
  }
}
