package gpuarbiter.doctor

import org.scalatest.funsuite.AnyFunSuite

import gpuarbiter.budget.CardMemory
import gpuarbiter.budget.Sizes.MiB
import gpuarbiter.conf.Settings
import gpuarbiter.doctor.Doctor.Unknown
import gpuarbiter.rapids.Rapids

class DoctorSuite extends AnyFunSuite {
  private val t4 = Doctor.Card("T4", CardMemory(15360 * MiB, 388 * MiB, 14972 * MiB))
  private val plugins = s"${Settings.Plugin},${Rapids.Plugin}"
  private val assigned = "executor.resource.gpu.amount=1"

  /** `settings` are separated by spaces, and lack their "spark.". */
  private def examine(settings: String) = {
    val pairs = s"plugins=$plugins $settings".split(' ').map(_.split("=", 2))
    val conf = pairs.map(pair => s"spark.${pair(0)}" -> pair(1)).toMap
    Doctor.examineKnown(conf)(Doctor.examine(_, Right(Seq(t4, t4))))
  }

  test("it plans for lending, and for the split that stands if the trial loan fails") {
    val findings = examine("master=local[4] gpuArbiter.lending=true")
    assert(findings.problems.isEmpty)
    assert(findings.splits.mkString.contains("largest lease 11724 MiB; the RAPIDS pool is 13860"))
    assert(findings.notes.mkString.contains("6930 MiB for Python; largest lease 6330 MiB"))
  }

  test("lending that cannot take effect is a problem") {
    val findings = examine("master=local[4] gpuArbiter.lending=true rapids.memory.gpu.pool=ARENA")
    assert(findings.problems.mkString.contains("lending has no effect, and the split is fixed"))
    assert(findings.splits.mkString.contains("largest lease 6330 MiB"))
  }

  private val sound = Seq(
    "master=local[32]",
    "master=yarn gpuArbiter.autoLease=true",
    "master=yarn gpuArbiter.lending=true",
    "master=k8s://cluster",
    "master=spark://head:7077",
    s"master=yarn $assigned",
    "master=yarn gpuArbiter.budget=50%",
    s"executor.cores=16 $assigned task.resource.gpu.amount=.25",
    s"executor.cores=16 $assigned task.cpus=4",
    s"plugins=${Settings.Plugin} executor.cores=8 executor.resource.gpu.amount=2",
    s"plugins=${Settings.Plugin} master=k8s://cluster executor.resource.gpu.amount=0",
    "task.resource.gpu.amount=0.25 executor.cores=8 rapids.memory.gpu.pool=NONE",
    "master=local[1] rapids.memory.gpu.pool=NONE rapids.memory.gpu.pooling.enabled=false",
    "master=local[8] gpuArbiter.mode=observe rapids.memory.gpu.pool=NONE",
    "executor.pyspark.memory=0",
    s"gpuArbiter.jvmPool=$Unknown rapids.memory.gpu.allocFraction=$Unknown"
  )

  for (settings <- sound) test(s"$settings is sound") {
    val findings = examine(settings)
    assert(findings.problems.isEmpty && findings.splits.size == 1)
  }

  private val unsound = Seq(
    s"plugins=${Rapids.Plugin}" -> s"The plugin is not listed. Set spark.plugins=$plugins ",
    s"plugins=other plugins.defaultList=${Rapids.Plugin}" -> s"Set spark.plugins.defaultList=$plugins ",
    s"plugins=${Rapids.Plugin},${Settings.Plugin}" -> s"take the whole GPU. Set spark.plugins=$plugins",
    "gpuarbiter.jvmPol=4g" -> "Did you mean spark.gpuArbiter.jvmPool?",
    "gpuArbiter.jvmPool=4g rapids.memory.gpu.allocFraction=.5" -> "both size the RAPIDS pool",
    "gpuArbiter.jvmPool=4g rapids.memory.gpu.reserve=6g gpuArbiter.mode=observe" -> "Under mode=enforce: ",
    "gpuArbiter.jvmPool=20g" -> "Executors cannot start on T4. The JVM does not fit",
    "gpuArbiter.jvmPool=2g rapids.memory.gpu.minAllocFraction=.5" -> "cannot start on T4. A RAPIDS pool of 2048",
    "gpuArbiter.jvmPool=13500m master=local[8]" -> "No lease fits on T4",
    "master=yarn gpuArbiter.budget=25% executor.cores=1" -> "The largest lease on T4 is 716 MiB",
    "gpuArbiter.mode=off gpuArbiter.newer=1" -> "Ignored under mode=off: ",
    "executor.resource.gpu.amount=0 task.resource.gpu.amount=1" -> "Spark refuses spark.task.",
    "master=local[8] task.resource.gpu.amount=.25" -> "no task that asks for one ever starts",
    "master=yarn" -> s"small or wait. Set spark.$assigned, or set spark.gpuArbiter.lending=true.",
    "master=spark://head:7077 executor.cores=2" -> "later ones are small or wait",
    "master=yarn executor.resource.gpu.amount=2" -> "refuse to start with 2 GPUs on an executor",
    "rapids.memory.gpu.pooling.enabled=false" -> "only up to RAPIDS 25.02",
    "gpuArbiter.mode=observe" -> "RAPIDS holds the card",
    "master=yarn gpuArbiter.mode=observe rapids.memory.gpu.pool=NONE" -> "RAPIDS puts them all on GPU 0",
    "resources.discoveryPlugin=com.nvidia.spark.ExclusiveModeGpuDiscoveryPlugin" -> "implies exclusive-process mode",
    s"gpuArbiter.jvmPol=$Unknown" -> "Did you mean spark.gpuArbiter.jvmPool?",
    s"executor.pyspark.memory=1g executor.memoryOverhead=$Unknown" -> "each Python worker to 1024 MiB.",
    "executor.pyspark.memory=2048" -> "each Python worker to 2048 MiB."
  )

  for ((settings, problem) <- unsound) test(s"$settings is a problem") {
    val problems = examine(settings).problems
    assert(problems.size == 1 && problems.head.contains(problem))
  }

  test("notes say where executors take no GPU, and which libraries need Spark to assign one") {
    def notes(settings: String) =
      examine(s"plugins=${Settings.Plugin} master=yarn $settings").notes.mkString
    assert(notes("executor.resource.gpu.amount=0").contains("gpu_lease raises NoGpuError"))
    assert(notes("gpuArbiter.budget=50%").contains("spark-rapids-ml and xgboost.spark refuse"))
    assert(notes(s"gpuArbiter.budget=50% $assigned").isEmpty)
  }

  test("advice to set a key whose value is unknown is only a note") {
    for (settings <- Seq(
        s"plugins=$Unknown",
        s"master=yarn executor.resource.gpu.amount=$Unknown")) {
      val findings = examine(settings)
      assert(findings.problems.isEmpty && findings.notes.exists(_.startsWith("Unless a value")))
    }
  }

  test("no split is shown where there would be none") {
    for (settings <- Seq("gpuArbiter.mode=off", "gpuArbiter.budget=plenty")) {
      assert(examine(settings).splits.isEmpty && examine(settings).notes.size == 1)
    }
  }
}
