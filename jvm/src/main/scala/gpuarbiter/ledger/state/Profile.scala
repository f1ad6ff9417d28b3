package gpuarbiter.ledger.state

import gpuarbiter.budget.Sizes.MiB
import gpuarbiter.ledger.TaskInfo

/** Something that befell a task, and changes how later tasks of its code are treated. */
private[ledger] sealed trait Mark

private[ledger] object Mark {

  /** It found the card full, so its job would have run out without us. */
  case object FoundCardFull extends Mark

  /** It failed beside other holders, and was run again. */
  case object Failed extends Mark

  /** It used only capped libraries, which wait for memory, and that error read as something else. */
  case object LikelyABug extends Mark

  /** That error read as a lack of memory. */
  case object RanOut extends Mark

  /** That happened while the headroom was spent. */
  case object NeedsMargins extends Mark

  /** It was given an out-of-memory error, and did not try again. */
  case object Swallows extends Mark
}

/**
 * What one task has needed.
 *
 * @param leaseBytes the most in the leases of one worker
 * @param claimBytes the most in all, contexts included, that it asked for while it held memory
 * @param peakBytes the most that it used in an automatic lease
 * @param untrackedBytes the most that a reading has shown beyond its leases
 * @param unasked it uses the GPU in a way that its worker cannot see coming
 */
private[ledger] final case class Sample(
    task: TaskInfo,
    leaseBytes: Long = 0,
    claimBytes: Long = 0,
    peakBytes: Long = 0,
    untrackedBytes: Long = 0,
    finished: Boolean = false,
    unasked: Boolean = false,
    marks: Set[Mark] = Set.empty) {

  def marked(more: Mark*): Sample = copy(marks = marks ++ more)

  def leasing(bytes: Long): Sample = copy(leaseBytes = leaseBytes.max(bytes))

  def claiming(bytes: Long): Sample = copy(claimBytes = claimBytes.max(bytes))
}

/**
 * What the latest tasks that ran one piece of code have needed, in whichever stages. It only ever
 * makes a request wait or sets memory aside, so a wrong one costs time and nothing else.
 */
private[ledger] final case class Profile(samples: List[Sample] = Nil) {

  def +(sample: Sample): Profile =
    Profile((sample :: samples.filter(_.task.id != sample.task.id)).take(Profile.MaxSamples))

  private lazy val ascending =
    samples.filter(_.leaseBytes > 0).sortBy(s => (s.leaseBytes, s.claimBytes)).toVector

  private lazy val marks = samples.flatMap(_.marks).toSet

  def has(mark: Mark): Boolean = marks(mark)

  def smallestBytes: Long = ascending.headOption.fold(0L)(_.leaseBytes)

  private lazy val peaks = samples.filter(_.finished).map(_.peakBytes).sorted

  /** The smallest peak of a finished task that is at least `bytes`. */
  def peakCovering(bytes: Long): Option[Long] = peaks.find(_ >= bytes)

  /** The largest lease, while its first tasks have found the card full and none has finished. */
  def peakSoFar: Option[Long] =
    ascending.lastOption.map(_.leaseBytes).filter(_ => peaks.isEmpty && has(Mark.FoundCardFull))

  /**
   * The tasks that one with such a lease may turn out to be like, smallest first. Those above twice
   * the 90th percentile are left out: it is cheaper to make room for them than to keep it.
   */
  def like(leaseBytes: Long): Vector[Sample] = {
    val larger = ascending.dropWhile(_.leaseBytes < leaseBytes)
    val finished = larger.filter(_.finished)
    val ninetieth = finished.lift(finished.size * 9 / 10)
    larger.takeWhile(s => ninetieth.forall(s.leaseBytes <= 2 * _.leaseBytes))
  }

  /** The mean lease of the tasks that have finished, and whether some needed half as much again. */
  lazy val (meanBytes, varies) = {
    val sizes = like(0).filter(_.finished).map(_.leaseBytes)
    val mean = sizes.sum / sizes.size.max(1)
    (mean, sizes.exists(_ > mean * 3 / 2))
  }

  /**
   * The tasks that say what untracked memory to expect. The same code can load another model, or none,
   * so other stages count only if `otherStages`, and only until a task of this one has finished.
   */
  def peers(task: TaskInfo, otherStages: Boolean = true): List[Sample] = {
    val own = samples.filter(_.task.stage == task.stage)
    if (!otherStages || own.exists(_.finished)) own
    else own ::: samples.take(Profile.FromOtherStages)
  }

  /** The task's earlier attempts. */
  def earlier(task: TaskInfo): List[Sample] = samples.filter { s =>
    s.task.stage == task.stage && s.task.partition == task.partition && s.task.id != task.id
  }

  /** Some task has been measured, has finished, or has grown, so none need run alone. */
  def sized: Boolean = samples.exists(s => s.untrackedBytes > 0 || s.finished || s.leaseBytes > MiB)
}

private[ledger] object Profile {
  val MaxSamples = 100
  val MaxProfiles = 256
  private val FromOtherStages = 16
}
