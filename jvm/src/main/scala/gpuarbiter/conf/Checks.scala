package gpuarbiter.conf

import scala.util.Try

import org.apache.spark.SPARK_VERSION
import org.apache.spark.network.util.{ByteUnit, JavaUtils}

import gpuarbiter.budget.Split
import gpuarbiter.budget.Sizes.{MiB, mib}
import gpuarbiter.rapids.Rapids

/**
 * Set-ups that start but are likely to go wrong, each with its fix. The driver warns of them, and
 * `gpu-arbiter doctor` lists them. What stops the driver is in [[Settings]].
 */
final class Checks(conf: Map[String, String]) {
  import Checks._

  private val settings = new Settings(conf)
  private val enforcing = settings.mode == Mode.Enforce
  private val slots = settings.slots
  import slots.{configuredCores, executorGpusKey, taskGpusKey}

  def ofSettings: Seq[String] = atStart ++ pileUp ++ taskWithoutGpu ++ localAmounts

  /** Those that no executor will tell of. */
  def atStart: Seq[String] =
    if (settings.mode == Mode.Off) settings.unreadable.map("Ignored under mode=off: " + _)
    else
      oldSpark(SPARK_VERSION).toList ++ missingPlugin ++ laterClashes ++ addressSpace ++
        settings.droppedKey ++ severalGpus ++ settings.lendingObstacle
          .filter(_ => settings.lendingIsSet)
          .map { why =>
            s"${noLending("", why)} Change that, or remove ${Setting.Lending.key}."
          }

  /** True of the set-up, but a problem only for some jobs. */
  def notes: Seq[String] =
    if (slots.local || slots.executorGpus.isDefined || settings.mode == Mode.Off) Nil
    else if (!settings.choosesGpu)
      Seq(
        s"Under $executorGpusKey=0, gpu_lease raises NoGpuError. " +
          (if (settings.followsJobs) "Unedited jobs are protected on the GPU that they use."
           else s"The split is for a job that sets $executorGpusKey=1."))
    else if (!settings.hasBudget) Nil
    else
      Seq(
        "Spark assigns these executors no GPU, so spark-rapids-ml and xgboost.spark refuse to " +
          s"run, by checks of their own. Their jobs need $executorGpusKey=1 and $taskGpusKey.")

  def noLeaseFits(split: Split, place: String): Option[String] =
    if (split.largestLeaseBytes >= MiB) None
    else if (!enforcing) split.whyNothingIsMeasured.map(why => s"On $place, $why")
    else {
      Some(
        s"No lease fits on $place: ${split.describe}. For leases of 128 MiB, " +
          s"${split.remedy(split.contextBytes + 128 * MiB)}.")
    }

  def smallLeases(split: Split, place: String): Option[String] =
    Some(split.largestLeaseBytes).filter(n => enforcing && n >= MiB && n < SmallBytes).map { n =>
      s"The largest lease on $place is ${mib(n)} MiB, which few models fit. For " +
        s"${mib(SmallBytes)} MiB, ${split.remedy(split.contextBytes + SmallBytes)}."
    }

  /**
   * Whether a context for each task slot would take more than half of Python's part. Only a running
   * job shows whether it makes any, so `doctor` does not ask.
   */
  def contexts(split: Split, place: String): Option[String] = {
    val gpus = slots.executorGpus.fold(1)(_.toInt.max(1))
    val fitting = (split.pythonBytes / 2 / split.contextBytes.max(1)).max(1)
    slots.known.map(_ / gpus).collect {
      case workers if enforcing && split.largestLeaseBytes >= MiB && workers > fitting =>
        val contextMb = mib(split.contextBytes)
        val neededBytes = 2 * workers * split.contextBytes
        s"CUDA contexts can eat Python's part on $place: $workers task slots x $contextMb MiB = " +
          s"${workers * contextMb} of ${mib(split.pythonBytes)} MiB, so tasks will wait for " +
          s"workers to be retired. Run at most $fitting at a time on each GPU, with " +
          s"spark.task.cpus or $taskGpusKey, or ${split.remedy(neededBytes)}."
    }
  }

  def missingPlugin: Option[String] =
    if (settings.plugins.contains(Settings.Plugin)) None
    else {
      Some(
        s"The plugin is not listed. Set ${settings.pluginLine} " +
          "and add the jar that `gpu-arbiter jar` prints, or build the session with " +
          "gpu_arbiter.configure().")
    }

  private def laterClashes: Seq[String] =
    if (settings.mode != Mode.Observe) Nil else settings.clashes.map("Under mode=enforce: " + _)

  /** A standalone worker runs one executor of an application, unless their cores are set. */
  private def pileUp: Option[String] = {
    val cause = "Spark assigns no GPUs and may start several executors on a host"
    val several = slots.oneCoreByDefault || configuredCores.isDefined
    val assign = s"Set $executorGpusKey=1"
    // A platform or a resource profile can assign them where these settings do not.
    val assigned = slots.executorGpus.isDefined || conf.contains(taskGpusKey)
    // A pod sees only the GPUs that it has asked Kubernetes for.
    if (slots.local || slots.kubernetes || assigned || !several || !settings.choosesGpu) None
    else if (enforcing && settings.poolTakesRest && !settings.lends) {
      val lend = if (settings.canLend) s", or set ${Setting.Lending.key}=true" else ""
      Some(
        s"$cause. Each RAPIDS pool is sized from what earlier ones have left of its GPU, so later " +
          s"ones are small or wait. $assign$lend.")
    } else if (!enforcing && settings.plugins.contains(Rapids.Plugin)) {
      Some(s"$cause. RAPIDS puts them all on GPU 0. $assign, or use mode=enforce to spread them.")
    } else None
  }

  private def taskWithoutGpu: Option[String] =
    Some(s"Spark refuses $taskGpusKey where executors have no GPU. Set $executorGpusKey=1.")
      .filter(_ => conf.get(executorGpusKey).contains("0") && slots.taskGpus.isDefined)

  private def localAmounts: Option[String] = slots.taskGpus.filter(_ => slots.local).map { _ =>
    "In local mode Spark has no GPU to assign, so no task that asks for one ever starts. " +
      s"Remove ${Seq(taskGpusKey, executorGpusKey).filter(conf.contains).mkString(" and ")}."
  }

  private def severalGpus: Option[String] =
    slots.executorGpus.filter(_ > 1 && settings.jvmUsesGpu && !slots.local).map { gpus =>
      s"RAPIDS would refuse to start with ${gpus.toInt} GPUs on an executor. Set " +
        s"$executorGpusKey=1, and run more executors."
    }

  private def addressSpace: Option[String] = for {
    text <- conf.get(PysparkMemory)
    totalMb <- Try(JavaUtils.byteStringAs(text, ByteUnit.MiB)).toOption if totalMb > 0
  } yield {
    val (parts, unit) =
      if (dividesBySlots) (slots.count(configuredCores.getOrElse(1)), "task slots")
      else (configuredCores.getOrElse(1), "cores")
    val division = if (parts > 1) s" ($totalMb MiB over $parts $unit)" else ""
    s"$PysparkMemory=$text limits the address space of each Python worker to " +
      s"${totalMb / parts.max(1)} MiB$division. CUDA reserves far more address space than it " +
      "uses, so it can fail with cudaErrorMemoryAllocation on an empty GPU, which no lease " +
      s"cures. Remove $PysparkMemory and add its size to spark.executor.memoryOverhead. If CUDA " +
      "still fails, the GPU hosts' driver may be older than their CUDA libraries: " +
      "`gpu-arbiter doctor` checks that there."
  }
}

object Checks {
  private val PysparkMemory = "spark.executor.pyspark.memory"
  private val SmallBytes = 1024 * MiB

  def oldSpark(version: String): Option[String] =
    Some(s"spark-gpu-arbiter needs Spark 3.4 or later, and may not work on $version.")
      .filter(_ => version.matches("""3\.[0-3]\..*"""))

  /** @param where empty, or " on executor 3" */
  def noLending(where: String, why: String): String =
    s"${Setting.Lending.key} has no effect$where, and the split is fixed: $why."

  /** Spark 3.5 to 4.1 divide the workers' memory by the cores. A later one tells them its slots. */
  private def dividesBySlots: Boolean =
    org.apache.spark.resource.ResourceProfile.getClass.getMethods
      .exists(_.getName == "MAX_TASKS_PER_EXECUTOR_LOCAL_PROPERTY")
}
