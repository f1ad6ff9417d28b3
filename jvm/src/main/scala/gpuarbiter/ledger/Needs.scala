package gpuarbiter.ledger

/**
 * What the requests of a task, or of a stage's recent tasks, have shown.
 *
 * @param largestBytes the most that one worker has needed in leases
 * @param claimBytes the most that a task has needed while it held memory, contexts included
 * @param heldBytes the most that it held as it asked for that
 */
private[ledger] final case class Needs(
    largestBytes: Long = 0,
    claimBytes: Long = 0,
    heldBytes: Long = 0) {

  def max(other: Needs): Needs = Needs(
    largestBytes.max(other.largestBytes),
    claimBytes.max(other.claimBytes),
    heldBytes.max(other.heldBytes))
}

private[ledger] object Needs {

  /** How many of a stage's tasks are remembered. */
  val RecentTasks = 32

  /** How many stages with no running task are remembered. */
  val IdleStages = 256

  /**
   * A stage's claim is its tasks' largest. Its `largestBytes` is what a quarter of them have needed,
   * and at least two: it is cheaper to close workers for a rare request than to keep room for it.
   */
  def of(tasks: Seq[Needs]): Needs = {
    val descending = tasks.map(_.largestBytes).sortBy(-_)
    val usualBytes = descending.lift((tasks.size / 4).max(1)).getOrElse(0L)
    tasks.foldLeft(Needs())(_ max _).copy(largestBytes = usualBytes)
  }
}
