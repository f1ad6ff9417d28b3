package gpuarbiter.conf

import java.nio.file.{Path, Paths}
import java.util.Locale

import scala.util.Try

import gpuarbiter.budget.Portion
import gpuarbiter.budget.Sizes.MiB

/** One `spark.gpuArbiter.` key. `shownDefault` and `doc` make its row in docs/settings.md. */
final class Setting[T] private (
    name: String,
    format: Setting.Format[T],
    val shownDefault: String,
    val doc: String) {

  val key: String = Setting.Prefix + name

  def read(conf: Map[String, String]): Either[String, Option[T]] = conf.get(key) match {
    case None => Right(None)
    case Some(text) => parse(text).map(Some(_)).toRight(s"$key=$text is not ${format.expected}.")
  }

  def get(conf: Map[String, String]): Option[T] = conf.get(key).flatMap(parse)

  /** For a setting whose default is a plain value. */
  def getOrDefault(conf: Map[String, String]): T = get(conf).orElse(parse(shownDefault)).get

  private def parse(text: String) =
    format.parse(if (format.keepsCase) text.trim else text.trim.toLowerCase(Locale.ROOT))
}

/** Every setting, declared once. */
object Setting {
  val Prefix = "spark.gpuArbiter."

  private final class Format[T](
      val expected: String,
      val parse: String => Option[T],
      val keepsCase: Boolean = false)

  private val Quantity = """(\d+\.?\d*|\.\d+)\s*([a-z%]*)""".r

  private def quantity(units: Map[String, Long])(text: String): Option[Double] = text match {
    case Quantity(number, unit) => units.get(unit).map(_ * number.toDouble).filter(_ < (1L << 50))
    case _ => None
  }

  private val ByteUnits = Map("" -> MiB, "b" -> 1L) ++
    Seq("k", "m", "g", "t").zipWithIndex.flatMap { case (unit, i) =>
      Seq(unit, unit + "b", unit + "i", unit + "ib").map(_ -> (1024L << 10 * i))
    }

  private val TimeUnits =
    Map(
      "ms" -> 1L,
      "" -> 1000L,
      "s" -> 1000L,
      "m" -> 60000L,
      "min" -> 60000L,
      "h" -> 3600000L,
      "d" -> 86400000L)

  private val size = new Format[Long](
    "a size such as 4g, 1.5g or 4096m (a bare number is MiB)",
    quantity(ByteUnits)(_).map(_.toLong))

  private val positiveSize =
    new Format[Long](s"${size.expected}, above 0", size.parse(_).filter(_ >= MiB))

  private val portion = new Format[Portion](
    s"${size.expected}, or a percentage up to 100%",
    text =>
      quantity(Map("%" -> 1L))(text)
        .filter(_ <= 100)
        .map(Portion.Percent)
        .orElse(size.parse(text).map(Portion.Fixed))
  )

  private val positivePortion =
    new Format[Portion](
      s"${portion.expected}, above 0",
      portion.parse(_).filter(_.of(1L << 40) >= MiB))

  private val duration = new Format[Long](
    "a time such as 30min or 90s, above 0 (a bare number is seconds)",
    quantity(TimeUnits)(_).map(_.toLong).filter(_ > 0))

  private val mode = new Format[Mode](
    "enforce, observe or off",
    Map("enforce" -> Mode.Enforce, "observe" -> Mode.Observe, "off" -> Mode.Off).get)

  private val flag = new Format[Boolean]("true or false", Map("true" -> true, "false" -> false).get)

  private val folder = new Format[Path](
    "the absolute path of a folder",
    text => Try(Paths.get(text)).toOption.filter(_.isAbsolute),
    keepsCase = true)

  val Budget = new Setting(
    "budget",
    positivePortion,
    "what it needs, when it needs it",
    "A guarantee and a limit for this executor on each of its GPUs: a size, or a percentage of " +
      "the card less the driver's reserve. With none, executors [take turns](sharing-a-card.md)."
  )

  val JvmPool = new Setting(
    "jvmPool",
    portion,
    "50%",
    "The RAPIDS pool: a size, or a percentage of the budget left after headroom and the JVM's " +
      "context. With no RAPIDS pool the default is 0, and what you set is kept free for the JVM. " +
      "With `lending`, it is the part of the pool that is never lent, by default " +
      "`spark.rapids.sql.batchSizeBytes` plus 512 MiB."
  )

  val Lending = new Setting(
    "lending",
    flag,
    "true under `autoLease`, unless `jvmPool` or a setting of RAPIDS sizes the pool",
    "The RAPIDS pool takes the whole budget, and [lends](etl-then-fit.md#lending) it on demand, " +
      "to Python and to other executors."
  )

  val AutoLease = new Setting(
    "autoLease",
    flag,
    "false",
    "Any Python task that uses the GPU takes an [automatic lease](getting-started.md), with no " +
      "edit to its code.")

  val Reruns = new Setting(
    "reruns",
    flag,
    "true, unless `spark.task.maxFailures` is 1",
    "Whether the plugin may kill a task to [run it again](getting-started.md#re-runs). One job can " +
      "[set it](rolling-out.md#opt-out) too."
  )

  val Headroom = new Setting(
    "headroom",
    size,
    "512m",
    "Part of the budget that is kept free for kernels and library handles. An automatic " +
      "lease can spend up to 512 MiB of it.")

  val ContextSize = new Setting(
    "contextSize",
    size,
    "600m, or 768m on a GPU with more than 64 GiB",
    "The least that each process's CUDA context is charged. A larger one is charged as " +
      "NVML shows it."
  )

  val DeviceMemory = new Setting(
    "deviceMemory",
    positiveSize,
    "unset",
    "The card's size where NVML cannot tell: unified memory, or a dry run with no GPU.")

  val StallTimeout =
    new Setting("stallTimeout", duration, "30min", "How long a wait may see no progress.")

  val ModeSetting = new Setting(
    "mode",
    mode,
    "enforce",
    "`observe` records sizes and peaks but never waits, caps or resizes; `off` makes every lease a no-op.")

  val NodeDir = new Setting(
    "nodeDir",
    folder,
    "/dev/shm/spark-gpu-arbiter",
    "Where the executors of one host meet. All that share a GPU must see the same local folder.")

  val all: Seq[Setting[_]] =
    Seq(
      Budget,
      JvmPool,
      Lending,
      AutoLease,
      Reruns,
      Headroom,
      ContextSize,
      DeviceMemory,
      StallTimeout,
      ModeSetting,
      NodeDir)

  /** The values that a job's properties can change while the application runs. */
  def suitsJob(key: String, value: String): Boolean =
    AutoLease.get(Map(key -> value)).contains(false) || Reruns.get(Map(key -> value)).isDefined
}
