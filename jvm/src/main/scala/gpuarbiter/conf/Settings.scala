package gpuarbiter.conf

import java.nio.file.Path
import java.util.{Locale, ResourceBundle}

import scala.util.Try

import org.apache.commons.text.similarity.LevenshteinDistance

import gpuarbiter.budget.{CardMemory, JvmUse, Split}
import gpuarbiter.budget.Sizes.{MiB, mib}
import gpuarbiter.conf.Setting._
import gpuarbiter.ledger.Standing
import gpuarbiter.rapids.{PoolSizing, Rapids}

/** An application's settings, their checks, and the split that they give on a card. */
final class Settings(conf: Map[String, String]) {
  import Settings._

  val mode: Mode = ModeSetting.getOrDefault(conf)
  val autoLease: Boolean = mode != Mode.Off && AutoLease.getOrDefault(conf)
  val deviceMemoryBytes: Option[Long] = DeviceMemory.get(conf)
  val stallTimeoutMs: Long = StallTimeout.getOrDefault(conf)
  val resourceName: String = Rapids.resourceName(conf)
  val slots = new Slots(conf, resourceName)
  val headroomBytes: Long = Headroom.getOrDefault(conf)
  val nodeDir: Path = NodeDir.getOrDefault(conf)

  private val reruns =
    Reruns.get(conf).getOrElse(!conf.get("spark.task.maxFailures").map(_.trim).contains("1"))

  /** For a job with these properties. One that opts out of `autoLease` is not re-run either. */
  def ofJob(property: String => String): Job = {
    def own(flag: Setting[Boolean]) =
      Option(property(flag.key)).flatMap(value => flag.get(Map(flag.key -> value)))
    val optsOut = autoLease && own(AutoLease).contains(false)
    // A value that cannot be read was most likely meant to forbid them.
    val allows = if (property(Reruns.key) == null) reruns else own(Reruns).contains(true)
    Job(autoLease && !optsOut, !optsOut && allows)
  }

  /** With none, the executor holds what it uses. */
  val hasBudget: Boolean = Budget.get(conf).isDefined

  /** What an executor holds before its first task. */
  def standingAtStart(split: Split): Standing =
    if (hasBudget) Standing.firm(split.budgetBytes, 0)
    else
      Standing(
        split.jvmBytes,
        split.jvmContextBytes + split.jvmFloorBytes,
        promisedBytes = split.jvmBytes)

  private def listed(key: String) =
    conf.getOrElse(key, "").split(',').map(_.trim).filter(_.nonEmpty).toList

  /** In the order in which Spark starts them. */
  val plugins: List[String] = PluginKeys.flatMap(listed)

  /** The setting that starts our plugin, and does so before RAPIDS. */
  def pluginLine: String = {
    val key = PluginKeys.find(listed(_).contains(Rapids.Plugin)).getOrElse(PluginKeys.last)
    s"$key=${(Plugin :: listed(key)).distinct.mkString(",")}"
  }

  private lazy val rapids = if (plugins.contains(Rapids.Plugin)) Some(new Rapids(conf)) else None

  private def jvmUse = rapids.fold[JvmUse](JvmUse.Absent)(_.jvmUse)

  def jvmUsesGpu: Boolean = jvmUse != JvmUse.Absent

  /**
   * Whether an executor that Spark gives no GPU chooses one. RAPIDS always does. Otherwise it does
   * not where Spark hands GPUs out, nor where it is told to hand out none and there is no budget.
   */
  def choosesGpu: Boolean = jvmUsesGpu || slots.local || !conf.contains(slots.executorGpusKey) ||
    slots.executorGpus.isEmpty && hasBudget

  /** Whether, where Spark assigns no GPU, automatic leases follow a job to the one that it uses. */
  def followsJobs: Boolean = mode == Mode.Enforce && autoLease && !hasBudget

  /** For a GPU on which only Python works. */
  def withoutJvm: Settings = new Settings(conf -- PluginKeys - JvmPool.key)

  private def obstacle: Option[String] =
    rapids.fold(Option(s"${Rapids.Plugin} is not among the plugins"))(_.lendingObstacle)

  private def wantsLending = mode == Mode.Enforce &&
    Lending.get(conf).getOrElse(autoLease && jvmUse == JvmUse.Pooled && JvmPool.get(conf).isEmpty)

  /** The user asked for it, and so is to be warned if it cannot be had. */
  def lendingIsSet: Boolean = Lending.get(conf).contains(true)

  /** No setting rules it out. RAPIDS's way of handling a failed allocation can then be replaced. */
  def canLend: Boolean = obstacle.isEmpty

  /** Whether executors are to try lending. */
  def lends: Boolean = wantsLending && canLend

  /** The setting that keeps them from it, though it is on. */
  def lendingObstacle: Option[String] = if (wantsLending) obstacle else None

  /** Keys that are not ours, and values that cannot be read. */
  def unreadable: Seq[String] = misspelt ++ all.flatMap(_.read(conf).left.toOption)

  /** What stops the driver, each with its fix. Nothing does under `mode=off`, so any jar starts. */
  def problems: Seq[String] = mode match {
    case Mode.Enforce => unreadable ++ clashes
    case Mode.Observe => unreadable
    case Mode.Off => Nil
  }

  /** Where RAPIDS's settings defeat ours. That matters only under `mode=enforce`. */
  def clashes: Seq[String] = outOfOrder.toList ++
    Try(rapids.toList.flatMap(_.problems) ++ poolClash).fold(e => Seq(e.getMessage), identity)

  /** Throws `IllegalArgumentException`, showing the arithmetic, if the JVM's side does not fit. */
  def split(card: CardMemory): Split = split(card, card.freeBytes)

  /** The same, where other executors leave `roomBytes`. RAPIDS sizes its own pool by the card's free memory. */
  def split(card: CardMemory, roomBytes: Long): Split = {
    val budgetBytes = Budget.get(conf).fold(roomBytes)(_.of(card.usableBytes))
    val bare = unpooled(card, budgetBytes)
    val poolBytes = jvmUse match {
      case JvmUse.Pooled => JvmPool.getOrDefault(conf).of(bare.divisibleBytes.max(0))
      case _: JvmUse.UserSized => rapids.get.sizing.poolBytes(card, contextBytes(card))
      case _ => keptBytes(bare)
    }
    val floors = rapids.filter(_ => obstacle.isEmpty).map {
      _.floors(bare.divisibleBytes, JvmPool.get(conf).map(_ => poolBytes))
    }
    val leastPool = rapids.filter(_ => bare.pooled).flatMap(_.leastPool(card))
    val split = bare.copy(jvmPoolBytes = poolBytes, floors = floors, leastPool = leastPool)
    def refuse(message: String) = throw new IllegalArgumentException(message)
    def overdrawn(fix: String) =
      refuse(
        s"The JVM does not fit: ${split.arithmetic} = ${mib(split.divisibleBytes - poolBytes)} MiB. $fix.")
    jvmUse match {
      case _ if budgetBytes > roomBytes =>
        refuse(
          s"${Budget.key} is ${mib(budgetBytes)} MiB for each executor, but only " +
            s"${mib(roomBytes)} of ${mib(card.usableBytes)} MiB are free. " +
            "Lower it, or stop what else uses the GPU.")
      // A pool that the user sized is allowed to take the headroom too.
      case JvmUse.UserSized(keys) =>
        if (split.jvmBytes > budgetBytes)
          overdrawn(s"Remove ${keys.mkString(" and ")}, or raise ${Budget.key}")
      case JvmUse.Pooled if split.divisibleBytes < MiB || poolBytes < MiB =>
        overdrawn(s"Free some of the GPU, or raise ${Budget.key}")
      case _ =>
        if (poolBytes > split.divisibleBytes.max(0))
          overdrawn(s"Lower ${JvmPool.key}, or remove ${JvmPool.key}")
    }
    split
  }

  /** How the card is used when we size nothing, under `mode=observe`. */
  def observedSplit(card: CardMemory): Split = {
    val bare = unpooled(card, card.freeBytes)
    val poolBytes = if (bare.pooled) rapids.get.sizing.poolBytes(card, contextBytes(card)) else 0
    // With the floors, the report can say whether lending would serve what was observed.
    val floors = rapids.filter(_ => jvmUsesGpu).map(_.floors(bare.divisibleBytes, None))
    bare.copy(jvmPoolBytes = poolBytes, floors = floors)
  }

  /** The split once RAPIDS turns out to have taken no pool. */
  def withoutPool(split: Split): Split =
    split.copy(jvm = JvmUse.Uncapped, jvmPoolBytes = keptBytes(split), floors = None, lends = false)

  /** Why RAPIDS would refuse to start on the card, with the fix. A pool that we size is exempt. */
  def rapidsRefusal(card: CardMemory): Option[String] = {
    val enforcing = mode == Mode.Enforce
    for {
      theirs <- rapids if jvmUsesGpu && !(enforcing && jvmUse == JvmUse.Pooled)
      why <- theirs.sizing.refusal(card, contextBytes(card))
    } yield {
      val (sizing, least) = theirs.sizingKeys.partition(_ != Rapids.MinAllocFraction)
      val fix =
        if (enforcing && jvmUse != JvmUse.Uncapped)
          s"Remove ${(sizing ++ least).mkString(" and ")}, and size the pool with ${JvmPool.key}"
        else if (card.freeBytes - contextBytes(card) < Rapids.DefaultReserveBytes)
          "Free some of the GPU"
        else {
          val remove = if (sizing.isEmpty) "" else s"remove ${sizing.mkString(" and ")} and "
          s"${remove}set ${Rapids.MinAllocFraction}=0".capitalize
        }
      val even = if (jvmUse == JvmUse.Uncapped) ", even with no pool" else ""
      s"RAPIDS would refuse to start$even: $why. $fix."
    }
  }

  /** Nobody has sized the RAPIDS pool, so it goes by what is not firm on the card. */
  def poolTakesRest: Boolean =
    mode == Mode.Enforce && jvmUse == JvmUse.Pooled && !hasBudget && JvmPool.get(conf).isEmpty

  /**
   * A pool keeps its size for life, so one that nobody has sized waits for others to leave
   * wherever RAPIDS alone would refuse to start beside them.
   */
  def tooFull(card: CardMemory, takenBytes: Long): Option[String] = {
    def refused(freeBytes: Long) = new PoolSizing(Map.empty)
      .refusal(card.copy(freeBytes = freeBytes), contextBytes(card))
      .isDefined
    val freeBytes = card.usableBytes - takenBytes
    if (!poolTakesRest || !refused(freeBytes) || refused(card.usableBytes)) None
    else {
      Some(s"Other processes leave only ${mib(freeBytes)} of ${mib(card.usableBytes)} MiB, and the " +
        s"RAPIDS pool would stay that small. Stop them, or set ${JvmPool.key}=50% to start anyway.")
    }
  }

  /** What to tell the user if RAPIDS runs out, where it has less than it would take alone. */
  def smallerPool(split: Split, card: CardMemory): Option[String] = for {
    theirs <- rapids if mode == Mode.Enforce && split.jvm == JvmUse.Pooled
    aloneBytes = theirs.sizing.poolBytes(card, contextBytes(card))
    if split.jvmPoolBytes < aloneBytes
  } yield {
    val lend = if (split.lends || obstacle.isDefined) Nil else List(s"set ${Lending.key}=true")
    val keys = List(JvmPool -> !split.lends, Budget -> hasBudget).collect { case (s, true) =>
      s"raise ${s.key}"
    }
    s"The plugin gave it a pool of ${mib(split.jvmPoolBytes)} MiB, where alone it would take " +
      s"${mib(aloneBytes)}. For more, ${(lend ++ keys :+ s"set ${ModeSetting.key}=off").mkString(", or ")}."
  }

  def droppedKey: Option[String] = rapids.filter(_.jvmUse != JvmUse.Absent).flatMap(_.droppedKey)

  /** Large cards have large contexts: PyTorch's takes 692 MiB of an 80 GB H100. */
  private def contextBytes(card: CardMemory) =
    ContextSize.get(conf).getOrElse(if (card.totalBytes > 64 * 1024 * MiB) 768 * MiB else 600 * MiB)

  private def unpooled(card: CardMemory, budgetBytes: Long) = {
    val batchBytes = rapids.fold(0L)(_.batchBytes)
    Split(budgetBytes, headroomBytes, contextBytes(card), jvmUse, 0, batchBytes = batchBytes)
  }

  private def keptBytes(split: Split) =
    JvmPool.get(conf).fold(0L)(_.of(split.divisibleBytes.max(0)))

  /** What to set on the executor, before RAPIDS starts, so that it keeps to the split. */
  def rapidsSettings(split: Split, card: CardMemory): Map[String, String] =
    rapids.fold(Map.empty[String, String])(_.settingsFor(split.jvmPoolBytes, card))

  /** Any key whose second part is close to "gpuArbiter" was meant for us. */
  private def misspelt: Seq[String] = conf.keys.toList.sorted.flatMap { key =>
    def distance(a: String, b: String): Int =
      LevenshteinDistance.getDefaultInstance.apply(
        a.toLowerCase(Locale.ROOT),
        b.toLowerCase(Locale.ROOT))
    val namespaces = Seq(2, 3).map(key.split('.').take(_).mkString("", ".", "."))
    val ours = namespaces.exists(distance(_, Prefix) <= 2)
    if (!ours || all.exists(_.key == key)) None
    else {
      val nearest = all.map(_.key).minBy(distance(_, key))
      val hint =
        if (distance(nearest, key) <= 5) s"Did you mean $nearest?"
        else s"The settings are ${all.map(_.key).mkString(", ")}."
      Some(s"$key is not a setting. $hint")
    }
  }

  private def outOfOrder: Option[String] =
    if (!plugins.takeWhile(_ != Plugin).contains(Rapids.Plugin) || !plugins.contains(Plugin)) None
    else
      Some(s"${Rapids.Plugin} would start before $Plugin and take the whole GPU. Set $pluginLine")

  private def poolClash: Option[String] = (jvmUse, JvmPool.get(conf)) match {
    case (JvmUse.UserSized(keys), Some(_)) =>
      Some(
        s"${JvmPool.key} and ${keys.mkString(" and ")} both size the RAPIDS pool. " +
          s"Remove ${keys.mkString(" and ")}, or remove ${JvmPool.key}.")
    case (JvmUse.Pooled, Some(pool)) if pool.of(1L << 40) < MiB =>
      Some(s"${JvmPool.key} leaves RAPIDS an empty pool. For no pool, set ${Rapids.Pool}=NONE.")
    case _ => None
  }
}

object Settings {

  /** The settings that one job can change. */
  final case class Job(autoLease: Boolean, reruns: Boolean)

  val Plugin = "gpuarbiter.GpuArbiterPlugin"
  val Version: String = ResourceBundle.getBundle("gpuarbiter.build").getString("version")

  /** In the order in which Spark starts them. */
  private val PluginKeys = List("spark.plugins.defaultList", "spark.plugins")
}
