package gpuarbiter.ledger.policy

import gpuarbiter.budget.Sizes.MiB
import gpuarbiter.ledger.{Decision, Timing}

/**
 * Chooses how much of the RAPIDS pool Python borrows, and whether RAPIDS waits to get it back.
 *
 * The loan follows Python's charges. It grows for one request at a time, which is granted once the
 * pool has lent enough. RAPIDS lends what it can spill, so an attempt can stop half way, and leave
 * RAPIDS short for nobody's gain. It then gets that part back, and is left in peace for a while.
 */
private[ledger] final class Loans(s: Situation) {
  import s.{capacity, queue, state, waits}
  import state.{loan, split}

  /** The part of the charges that only the pool can cover. */
  private val chargedBytes = split.lendableBytes - capacity.freeBytes

  /** The same with what has been released, but that no reading has yet shown to be free. */
  private val inUseBytes = chargedBytes + capacity.unreadBytes

  /** More has been ordered for a request than the pool has yet lent. */
  private def attempting = loan.owed && loan.order.bytes > roundUp(inUseBytes)

  /** Until when to borrow for no request, if the present attempt has kept RAPIDS short for 1 s. */
  def restUntilMs: Option[Long] =
    if (attempting && loan.refused && state.rapidsShortMs >= state.timing.quietMs)
      Some(state.nowMs + Loans.RestFactor * state.timing.quietMs)
    else None

  /** RAPIDS gets memory back only once the executor has booked it. */
  def wantedBytes: Long = neededBytes.max(s.standings.unbookedLoanBytes)

  def neededBytes: Long =
    if (loan.ended) inUseBytes.max(split.lendableBytes).min(loan.lentBytes)
    else {
      val resting = loan.rests(state.nowMs)
      // A request that only awaits a reading keeps its loan.
      val keptBytes =
        queue.next.fold(0L)(_ => if (resting) loan.lentBytes else loan.order.bytes)
      val requestBytes =
        queue.borrower.filterNot(_ => resting).map(chargedBytes + s.needs.borrowBytes(_))
      val bytes = inUseBytes
        .max(keptBytes)
        .max(requestBytes.getOrElse(0))
        .max(if (resting) 0 else neighbourBytes)
      if (loan.shortages.nonEmpty) roundUp(bytes, MiB)
      else if (bytes > loan.order.bytes) roundUp(bytes)
      else roundUp(bytes).min(loan.order.bytes)
    }

  /** Busy neighbours keep what they have borrowed between their leases, unless RAPIDS misses it. */
  private def neighbourBytes: Long = {
    import state.tenancy.neighbours
    val wanting = if (state.rapidsWantsMemory) s.line.ahead else neighbours.wanting
    val keeps = neighbours.all.exists(_.standing.busy) && !state.rapidsWantsMemory
    val lackBytes = split.lendableBytes + capacity.chargeBytes - s.line.leftBytes(wanting)
    if (state.shared.isEmpty) 0 else lackBytes.max(if (keeps) loan.order.bytes else 0)
  }

  /** Steps spare RAPIDS a synchronize for each small change, but never take it below a floor. */
  private def roundUp(bytes: Long, stepBytes: Long = Loans.StepBytes): Long = {
    val marks =
      List(split.lendableBytes - state.rapidsShareBytes, split.lendableBytes(_.besideAllBytes))
    val steppedBytes = (bytes.max(0) + stepBytes - 1) / stepBytes * stepBytes
    (steppedBytes :: split.lendableBytes :: marks.filter(_ >= bytes)).min
  }

  lazy val holdersStuck: Boolean = waits.holdAll(waits.onAnything) && !state.neighboursMayFree

  /** RAPIDS waits for as long as some of the loan can come back without it. */
  def advice: Decision.AwaitLoan = {
    val long = state.rapidsShortMs >= state.timing.quietMs
    val inPython = capacity.groups.filter { group =>
      if (loan.order.bytes == 0) long && group.requests.nonEmpty
      else loan.shortages.nonEmpty && (group.requests.nonEmpty || group.leasing)
    }
    // Another executor's dying worker passes for a new stranger until its memory has returned.
    val settling = state.elapsedMs(state.strangersGrewMs).max(state.rapidsShortMs) < Timing.SettleMs
    val returning = attempting || queue.next.isDefined || capacity.unreadBytes > 0 || settling ||
      s.standings.bookingDue
    val stalled =
      state.rapidsShortMs.min(state.elapsedMs(state.anyProgressMs)) >= state.stallTimeoutMs
    Decision.AwaitLoan(
      !long || returning || !holdersStuck && !stalled,
      inPython.flatMap(_.tasks).map(_.info.id).toSet)
  }
}

private[ledger] object Loans {
  private val StepBytes = 256 * MiB

  /** Attempts that fail keep RAPIDS short for at most a fifth of the time. */
  private val RestFactor = 4
}
