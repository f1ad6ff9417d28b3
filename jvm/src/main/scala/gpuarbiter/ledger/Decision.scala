package gpuarbiter.ledger

/** What a [[Ledger]] wants done. */
sealed trait Decision

object Decision {

  /**
   * The worker may open a lease of `bytes` on top of those it has open.
   *
   * @param besideBytes what its cap allows beyond its leases; less than 0 if it allows less
   * @param spareBytes the part of an automatic lease that it has only while nobody else waits
   */
  final case class Grant(
      pid: Int,
      askId: Long,
      bytes: Long,
      besideBytes: Long = 0,
      spareBytes: Long = 0)
      extends Decision

  final case class Refuse(pid: Int, askId: Long, refusal: Refusal, message: String) extends Decision

  /**
   * Have the worker empty its caches and report: now, and as it leaves each open block.
   *
   * @param lingerMs how long a block that has ended still counts as open, in case another follows
   */
  final case class Recall(pid: Int, lingerMs: Long, release: Release) extends Decision

  /** Have Spark close the worker, if it is still idle. If a task has taken it, `NotRetired` follows. */
  final case class Retire(pid: Int) extends Decision

  /**
   * Have Spark kill the task and run it again. In answer to that task's `TaskFailed` or `TaskEnded`,
   * the caller holds the task until the kill has landed, so Spark never takes its result.
   */
  final case class Preempt(taskId: Long, reason: String) extends Decision

  sealed trait ForRapids extends Decision

  /** Have the RAPIDS pool lend `bytes` in all. Whatever it has lent beyond that is its own again. */
  final case class Borrow(number: Long, bytes: Long) extends ForRapids

  /**
   * Whether RAPIDS's threads are to wait for the loan, or else split their work or fail.
   *
   * @param inPython the tasks that hold or await a lease. They look busy, but free nothing in RAPIDS.
   */
  final case class AwaitLoan(worthIt: Boolean, inPython: Set[Long] = Set.empty) extends ForRapids
}

/** When a recalled worker is to release an automatic lease that is still open. It can ask again. */
sealed abstract class Release(val name: String)

object Release {
  case object Never extends Release("never")

  /** At the end of a batch, or while it waits for Spark. */
  case object AtRest extends Release("atRest")
  case object Now extends Release("now")
}

/** Why a request ended without a grant. The client raises one error for each name. */
sealed abstract class Refusal(val name: String) {
  def isMishap: Boolean = this != Refusal.Full && this != Refusal.Cancelled
}

object Refusal {
  case object TooLarge extends Refusal("tooLarge")
  case object Timeout extends Refusal("timeout")
  case object Deadlock extends Refusal("deadlock")

  /** The card has no room just now, and the code that asked can do with less. Nothing has failed. */
  case object Full extends Refusal("full")

  /** Nobody wants the lease now: its task is over, or its worker no longer waits for it. */
  case object Cancelled extends Refusal("cancelled")
}
