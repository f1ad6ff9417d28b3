package gpuarbiter.ledger

/**
 * The ledger's long times. They are not settings, but tests shorten them with system properties.
 *
 * @param quietMs how long a wait must last before it is acted on as more than a passing one
 * @param preemptMs how long Spark has to kill a task before it counts as running again, and how long
 *   a loan or a child process must wait before that counts as a deadlock
 * @param starvationMs how long a guess, another stage or a neighbour's turn may keep a request out
 */
final case class Timing(quietMs: Long = 1000, preemptMs: Long = 5000, starvationMs: Long = 30000)

object Timing {
  def from(properties: collection.Map[String, String]): Timing = {
    def ms(name: String, usual: Long) =
      properties.get(s"gpuarbiter.timing.$name").fold(usual)(_.toLong)
    val usual = Timing()
    Timing(
      ms("quietMs", usual.quietMs),
      ms("preemptMs", usual.preemptMs),
      ms("starvationMs", usual.starvationMs))
  }

  /** How long a worker has to come back for its memory, and how often it is asked for it. */
  val GraceMs = 250L

  /** How long a worker is idle before it is retired. By then a grant that lingers has come back. */
  val IdleMs = 500L

  /** Against the head of the queue: how long it has to come back, and how long it may keep doing so. */
  val LingerMs = 20L
  val TurnMs = 5000L

  /** How often the card is read in any case, and at most while no request awaits a reading. */
  val SampleMs = 500L
  val RereadMs = 50L

  /** How long a new worker's memory may take to show on the card, and a dead one's to leave it. */
  val SettleMs = 5000L

  /** How long RAPIDS keeps as much of its pool as it has used. */
  val RapidsUseMs = 60000L

  /** Stands for the time of something that has not happened. */
  private[ledger] val LongAgo = Long.MinValue / 2
}
