package gpuarbiter.ledger

/** The fixed times and counts of admission. */
object Timing {

  /** How long a warm worker has to come back for its memory, or to get its next task. */
  val GraceMs = 250L

  /** How long a task that has started has to take an idle worker. */
  val TaskStartMs = 2000L

  /** How often a recall is repeated while anyone waits. */
  val RecallMs = 250L

  /** How long a waiting task must show no work before it counts as stuck. */
  val QuietMs = 1000L

  /** How long a preemption has to land before the task counts as running again. */
  val PreemptMs = 5000L

  /** How long another stage may pass a request. */
  val StarvationMs = 30000L

  /** How long a stage's claim outlives its last task. */
  val StageMemoryMs = 60000L

  /** A partition that has run this often is not preempted again. */
  val MaxAttempts = 10

  private[ledger] val Never = Long.MinValue / 2
}
