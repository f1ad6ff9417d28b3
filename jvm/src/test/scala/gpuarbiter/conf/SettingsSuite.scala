package gpuarbiter.conf

import gpuarbiter.TimedSuite
import gpuarbiter.budget.CardMemory
import gpuarbiter.budget.Sizes.{MiB, mib}
import gpuarbiter.rapids.Rapids

class SettingsSuite extends TimedSuite {
  private val t4 = CardMemory(15360 * MiB, 388 * MiB, 14972 * MiB)

  private def settings(conf: (String, String)*) = {
    val full = conf.map { case (k, v) => (if (k.contains('.')) k else Setting.Prefix + k) -> v }
    new Settings(Map("spark.plugins" -> s"${Settings.Plugin},${Rapids.Plugin}") ++ full)
  }

  private def problem(conf: (String, String)*) = settings(conf: _*).problems.mkString("\n")

  private def refusal(conf: (String, String)*) = intercept[IllegalArgumentException] {
    settings(conf: _*).rapidsSettings(settings(conf: _*).split(t4), t4)
  }.getMessage

  test("sizes read as Spark users type them") {
    def pool(text: String) = mib(settings("jvmPool" -> text).split(t4).jvmPoolBytes)
    Seq("4g", "4G", "4gb", "4GiB", "4096m", "4096", " 4 g ", "4194304k").foreach(s =>
      assert(pool(s) == 4096, s))
    assert(Seq("1.5g", ".5g", "25%", " 25 % ").map(pool) == Seq(1536, 512, 3465, 3465))
    assert(mib(settings("budget" -> "25%").split(t4).budgetBytes) == 3743)
  }

  test("a context is charged more on a GPU with more than 64 GiB, unless its size is set") {
    def contextMb(totalMb: Long, conf: (String, String)*) = {
      // Neither the driver's reserve nor what others use makes the card a smaller one.
      val card = CardMemory(totalMb * MiB, 480 * MiB, 10000 * MiB)
      val set = settings(conf: _*)
      assert(set.observedSplit(card).contextBytes == set.split(card).contextBytes)
      mib(set.split(card).contextBytes)
    }
    assert(Seq(15360L, 65536L, 65537L, 81559L).map(contextMb(_)) == Seq(600, 600, 768, 768))
    assert(contextMb(81559, "budget" -> "8g") == 768)
    assert(contextMb(81559, "contextSize" -> "600m") == 600)
    assert(contextMb(15360, "contextSize" -> "1g") == 1024)
  }

  test("a pool that lends keeps a batch and 512 MiB, or jvmPool, and by itself at most half") {
    def floors(conf: (String, String)*) = settings(conf: _*).split(t4).floors.map { f =>
      Seq(f.leastBytes, f.besideAllBytes, f.usualBytes).map(mib)
    }
    assert(floors().contains(Seq(1536, 4096, 6930)))
    assert(floors(Rapids.BatchSize -> "256m").contains(Seq(768, 1024, 6930)))
    assert(floors(Rapids.BatchSize -> "8g").contains(Seq(6930, 6930, 6930)))
    assert(floors("jvmPool" -> "5g").contains(Seq(5120, 5120, 6930)))
    assert(floors("jvmPool" -> "75%").contains(Seq(10395, 10395, 10395)))
  }

  test("under autoLease the pool lends, unless it is sized or told not to") {
    def lends(conf: (String, String)*) = settings(("autoLease" -> "true") +: conf: _*).lends
    assert(lends() && lends("budget" -> "50%") && lends("jvmPool" -> "2g", "lending" -> "true"))
    assert(
      !lends("lending" -> "false") && !lends("jvmPool" -> "2g") && !lends(
        Rapids.AllocFraction -> "0.5"))
  }

  test("a setting that keeps the pool from lending is named") {
    assert(settings("lending" -> " TRUE ", Rapids.Pool -> "Async").lends)
    assert(!settings("lending" -> "true", "mode" -> "observe").lends && !settings().lends)
    assert(problem("lending" -> "yes").contains("is not true or false"))
    Seq(
      Rapids.Pool -> "ARENA",
      Rapids.Pool -> "DEFAULT",
      Rapids.Pool -> "NONE",
      Rapids.SqlMode -> "explainOnly",
      Rapids.AllocFraction -> "0.5",
      Rapids.ShuffleMode -> "UCX",
      Rapids.RetryEnabled -> "false",
      Rapids.RetryDebug -> "stderr",
      Rapids.MemoryDebug -> "stdout",
      Rapids.CoreDumpDir -> "/tmp",
      Rapids.BatchSize -> "large"
    ).foreach { case (key, value) =>
      val set = settings("lending" -> "true", key -> value)
      assert(!set.lends && set.lendingObstacle.exists(_.startsWith(s"$key=$value ")), key)
      assert(set.split(t4).floors.isEmpty && settings(key -> value).lendingObstacle.isEmpty)
    }
  }

  test("times read as Spark users type them") {
    val read = Seq("30min", "30M", "1800", "1800s", " 0.5 h").map(t =>
      settings("stallTimeout" -> t).stallTimeoutMs)
    assert(read.distinct == Seq(1800000))
  }

  test("a bad value is named, with what is expected") {
    val bad = Seq("", "four", "-1g", "4x", "4g4", "1,5g", "NaN", "1e3", "101%", "9" * 30).map(
      "jvmPool" -> _) ++
      Seq(
        "budget" -> "0",
        "budget" -> "0%",
        "headroom" -> "5%",
        "deviceMemory" -> "0",
        "stallTimeout" -> "0",
        "stallTimeout" -> "4g",
        "mode" -> "on")
    bad.foreach { case (name, value) =>
      assert(problem(name -> value).startsWith(s"spark.gpuArbiter.$name=$value is not "))
    }
  }

  test("a misspelt key is named, with the right spelling") {
    Seq(
      "gpuArbiter.jvmpool",
      "gpuarbiter.jvmPool",
      "gpuArbitor.jvmPool",
      "gpu.arbiter.jvmPool",
      "gpuArbiter.jvm.pool")
      .foreach { key =>
        assert(problem(
          s"spark.$key" -> "4g") == s"spark.$key is not a setting. Did you mean spark.gpuArbiter.jvmPool?")
      }
    assert(problem("somethingElse" -> "1").contains("The settings are spark.gpuArbiter.budget, "))
    assert(problem("spark.gpu.amount" -> "1", "spark.scheduler.mode" -> "FAIR").isEmpty)
  }

  test("the user's RAPIDS settings are honoured or refused aloud") {
    assert(
      settings(Rapids.AllocFraction -> "0.5")
        .rapidsSettings(settings().split(t4), t4)
        .keySet == Set(Rapids.PythonPooling))
    assert(problem(Rapids.PythonPooling -> "true").contains("pool outside any lease"))
    assert(
      problem(Rapids.Reserve -> "lots").startsWith(s"RAPIDS cannot read ${Rapids.Reserve}=lots."))
    assert(problem("jvmPool" -> "0").contains("pool=NONE"))
    assert(
      refusal("jvmPool" -> "2g", Rapids.MinAllocFraction -> "0.2")
        .contains("under " + Rapids.MinAllocFraction))
  }

  test("a remedy that leaves the pool less than a batch says what that risks") {
    def remedy(mb: Long, conf: (String, String)*) = settings(conf: _*).split(t4).remedy(mb * MiB)
    assert(remedy(12836) == "set spark.gpuArbiter.jvmPool=1024m")
    assert(remedy(20000) == "find 13070 MiB more: a larger GPU or spark.gpuArbiter.budget")
    Seq(remedy(12837), remedy(13700), remedy(11000, Rapids.BatchSize -> "3g")).foreach { text =>
      assert(text.endsWith(s"fails ETL, unless you also lower ${Rapids.BatchSize})"))
    }
  }

  test("only a Spark before 3.4 brings a warning") {
    val versions = Seq("3.2.4", "3.3.0-amzn-1", "3.4.4", "3.10.0", "4.3.0")
    assert(versions.filter(Checks.oldSpark(_).isDefined) == versions.take(2))
  }

  test("RAPIDS in the default list starts first") {
    assert(
      problem("spark.plugins.defaultList" -> Rapids.Plugin)
        .endsWith(s"Set spark.plugins.defaultList=${Settings.Plugin},${Rapids.Plugin}"))
  }

  test("a JVM that does not fit is refused with the arithmetic") {
    assert(
      refusal("jvmPool" -> "14g").contains(
        "14972 budget - 512 headroom - 600 JVM context - 14336 RAPIDS pool = -476 MiB"))
    assert(refusal("budget" -> "4g", Rapids.AllocFraction -> "0.5").contains(Rapids.AllocFraction))
  }

  test("without a pool, jvmPool is kept free; without RAPIDS, the JVM has no context") {
    assert(
      mib(
        settings(Rapids.Pool -> "none", "jvmPool" -> "2g")
          .split(t4)
          .largestLeaseBytes) == 13260 - 2048)
    assert(mib(settings("spark.plugins" -> Settings.Plugin).split(t4).pythonBytes) == 14972 - 512)
  }
}
