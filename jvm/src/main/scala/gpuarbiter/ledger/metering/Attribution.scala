package gpuarbiter.ledger.metering

import gpuarbiter.budget.Bounds
import gpuarbiter.ledger.{Reading, Timing}
import gpuarbiter.ledger.state.{Account, Metered, ShownContexts}

/**
 * Whose the memory in a reading is. [[ListedPids]] or [[HiddenPids]] works it out.
 *
 * @param living lacks the accounts of which the reading says nothing
 * @param gone what the card may still show of each process that has ended
 */
private[ledger] final case class Attribution(
    living: Map[Account, Metered],
    gone: Map[Account, Long],
    jvmOverBytes: Long,
    strangerBytes: Long,
    shown: ShownContexts)

private[ledger] object Attribution {

  /** A worker that did not answer the survey may hold anything that its grant allows. */
  def cappedBounds(a: Account, reading: Reading): Bounds =
    reading.capped.get(a.pid).map(_.held).getOrElse {
      val earlierBytes = if (a.changedMs < reading.beganMs) 0 else a.earlierChargeBytes
      Bounds(0, a.heldBytes.max(a.capBytes).max(earlierBytes - a.contextBytes))
    }

  /** Memory that has not come back by then belongs to an orphaned child, which is a stranger. */
  def overdue(gone: Account, reading: Reading): Boolean =
    reading.beganMs - gone.phaseMs >= Timing.SettleMs

  /** Divides up to `bytes` among ended processes, newest first. Also returns how much that came to. */
  def toGone(gone: List[Account], reading: Reading, bytes: Long): (Map[Account, Long], Long) = {
    // Those that ended during the reading stay charged in full, so they come last.
    val (later, earlier) = gone.sortBy(-_.phaseMs).partition(_.phaseMs >= reading.beganMs)
    val liable = earlier.filterNot(overdue(_, reading))
    val left =
      (liable ::: later).scanLeft(bytes.max(0))((bytes, a) => (bytes - a.unreadBytes).max(0))
    val charged = liable.zip(left).map { case (a, bytes) => a -> bytes.min(a.unreadBytes) }
    (earlier.map(_ -> 0L).toMap ++ charged, bytes.max(0) - left.last)
  }
}
