package gpuarbiter.ledger

/**
 * The ledger's long times. They are not settings, but tests shorten them with system properties.
 *
 * @param quietMs how long a waiting task must show no work before it counts as stuck
 * @param preemptMs how long Spark has to kill a preempted task before it counts as running again
 * @param starvationMs how long other stages, or unlisted strangers, may keep a cold request out
 * @param stageMemoryMs how long a stage's claim outlives its tasks, and an overrun its last sighting
 */
final case class Timing(
    quietMs: Long = 1000,
    preemptMs: Long = 5000,
    starvationMs: Long = 30000,
    stageMemoryMs: Long = 60000)

object Timing {
  def from(properties: collection.Map[String, String]): Timing = {
    def ms(name: String, usual: Long) =
      properties.get(s"gpuarbiter.timing.$name").fold(usual)(_.toLong)
    val usual = Timing()
    Timing(
      ms("quietMs", usual.quietMs),
      ms("preemptMs", usual.preemptMs),
      ms("starvationMs", usual.starvationMs),
      ms("stageMemoryMs", usual.stageMemoryMs))
  }

  /** How long a worker has to come back for its memory before a cold request gets it. */
  val GraceMs = 250L

  /** The same before a warm request gets it, and for how long it can go on coming back. */
  val LingerMs = 20L
  val TurnMs = 5000L

  /** How long a task that has started has to take an idle worker. */
  val TaskStartMs = 2000L

  /** How often a recall is repeated while anyone waits. */
  val RecallMs = 250L

  /** How often the card is read in any case. */
  val SampleMs = 500L

  /** The least time between readings that no request is waiting for. */
  val RereadMs = 50L

  /** For how long the card is read that often, while a stage's first task is measured. */
  val MeasureMs = 10000L

  /** How long a request outlasts its `timeout`, if only a reading stands between it and its grant. */
  val ReadingMs = 1000L

  /** How long the first workers have to show the size of their contexts. */
  val FirstContextsMs = 3000L

  /** How long a dead worker's memory may take to come back before it counts as a stranger's. */
  val ReturnMs = 5000L

  /** How long memory is reclaimed for RAPIDS after it has spilled. */
  val SpillMs = 2000L

  /** The longest that RAPIDS is kept short for a loan that has not been granted yet. */
  val MaxPatienceMs = 2500L

  /** Spark closes an idle worker after a minute, and looks for such workers every ten seconds. */
  val IdleTimeoutMs = 90000L

  /** A partition that has run this often is not preempted again. */
  val MaxAttempts = 10

  /** Nor is one that has run this often, on a mere guess that it is in the way. */
  val MaxAttemptsOnSuspicion = 5

  /** A worker that outlives so many retirements is still needed by a task. */
  val MaxSurvivals = 6

  /** How often the other tasks are preempted for one request's loan. */
  val MaxLoanPreemptions = 2

  private[ledger] val Never = Long.MinValue / 2
}
