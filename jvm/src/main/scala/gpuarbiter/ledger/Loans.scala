package gpuarbiter.ledger

import gpuarbiter.budget.Sizes.MiB
import gpuarbiter.ledger.Timing._

/**
 * Chooses how much of the RAPIDS pool Python borrows, and whether RAPIDS waits to get it back.
 *
 * The loan follows Python's charges. It grows for one request at a time, which is granted once the
 * pool has lent enough. RAPIDS lends what it can spill, so an attempt can stop half way, and leave
 * RAPIDS short for nobody's gain. It then gets that part back, and is left in peace for a while.
 */
private[ledger] final class Loans(capacity: Capacity) {
  import capacity.state
  import state.{loan, split}

  private val admission =
    if (loan.ended || state.waiting.isEmpty) None else Some(new Admission(capacity))
  private val borrower = admission.flatMap(_.borrower)

  /** A request has its loan, and only awaits a reading. */
  private val grantDue = admission.exists(_.next.isDefined)

  /** The part of the charges that only the pool can cover. */
  private val chargedBytes = split.lendableBytes - capacity.freeBytes

  /** The same with what has been released, but that no reading has yet shown to be free. */
  private val heldBytes =
    chargedBytes + capacity.workers.map(_.unreadBytes).sum + state.departedBytes

  private def attempting = loan.owed && loan.askedBytes > roundUp(heldBytes)

  /** Until when to borrow for no request, if the present attempt is to be given up. */
  def restUntilMs: Option[Long] =
    if (!attempting || state.elapsedMs(loan.owedSinceMs) < GraceMs) None
    else {
      borrower
        .orElse(state.waiting.headOption)
        .filter(Loans.shortFor(state, _).nonEmpty)
        .map(r => state.nowMs + Loans.RestFactor * Loans.patienceMs(state, r))
    }

  lazy val wantedBytes: Long =
    if (loan.ended) heldBytes.max(split.lendableBytes).min(loan.lentBytes)
    else {
      val resting = state.nowMs < loan.restsUntilMs
      val keptBytes = if (!grantDue) 0 else if (resting) loan.lentBytes else loan.askedBytes
      val requestBytes =
        borrower.filterNot(_ => resting).map(chargedBytes + capacity.cautiousBytes(_))
      val bytes = heldBytes.max(keptBytes).max(requestBytes.getOrElse(0))
      if (loan.shortages.nonEmpty) roundUp(bytes, MiB)
      else if (bytes > loan.askedBytes) roundUp(bytes)
      else roundUp(bytes).min(loan.askedBytes)
    }

  /** Steps spare RAPIDS a synchronize for each small change, but never take it below a floor. */
  private def roundUp(bytes: Long, stepBytes: Long = Loans.StepBytes): Long = {
    val marks = List(split.lendableBytes(_.usualBytes), split.lendableBytes(_.besideAllBytes))
    val steppedBytes = (bytes.max(0) + stepBytes - 1) / stepBytes * stepBytes
    (steppedBytes :: split.lendableBytes :: marks.filter(_ >= bytes)).min
  }

  private val shortMs = state.rapidsShortMs

  def advice(stallTimeoutMs: Long): Decision.AwaitLoan = {
    val long = shortMs >= state.timing.quietMs
    val inPython = capacity.groups.filter { group =>
      if (loan.askedBytes == 0) long && group.requests.nonEmpty
      else loan.shortages.nonEmpty && (group.requests.nonEmpty || group.inside)
    }
    val taskIds = inPython.flatMap(_.tasks).map(_.info.id).toSet
    Decision.AwaitLoan(!long || worthWaiting(stallTimeoutMs), taskIds)
  }

  /**
   * RAPIDS waits only while some of the loan can come back without it. A holder's task may need the
   * short task's output, or the semaphore that it holds, and then shows no work at all.
   */
  private def worthWaiting(stallTimeoutMs: Long): Boolean =
    attempting || grantDue || heldBytes > chargedBytes ||
      !allHoldersStuck && shortMs.min(state.elapsedMs(state.progressMs)) < stallTimeoutMs

  /** With half of the card, RAPIDS is no worse off than under a fixed split, and may as well split. */
  def holderToPreempt: Option[Task] =
    if (loan.askedBytes <= split.lendableBytes(_.usualBytes) || !allHoldersStuck) None
    else {
      val shortTasks = loan.shortages.keySet.flatMap(_.taskId)
      val holders = capacity.groups.filter(_.chargeBytes > 0).flatMap(_.tasks)
      // Its last restarts are saved for deadlocks among leases, which no split can end.
      holders.filter(t => t.canRunAgain && !t.oftenRestarted && !shortTasks(t.info.id)).lastOption
    }

  private lazy val allHoldersStuck = {
    val working = state.tasks.values.exists(t => state.elapsedMs(t.activeMs) < state.timing.quietMs)
    val strayBytes = if (working) 0 else capacity.strays.map(_.chargeBytes).sum
    capacity.groups.filter(isStuck).map(_.chargeBytes).sum + strayBytes == state.chargeBytes
  }

  /** A barrier task is given longer, since it may only be waiting for a slow peer. */
  private def isStuck(group: TaskGroup): Boolean = {
    val patient = group.barrier && group.requests.isEmpty
    val quietMs = if (patient) state.timing.starvationMs else state.timing.quietMs
    def quiet(activeMs: Long) = state.elapsedMs(activeMs) >= quietMs
    def still(w: Worker) =
      w.request.forall(r => quiet(r.sinceMs)) && w.still(quiet)
    group.barrier && group.requests.exists(r => quiet(r.sinceMs)) ||
    group.tasks.forall(task => !state.doomed(task) && quiet(task.activeMs)) &&
    group.workers.forall(w => w.confirmed && still(w))
  }
}

private[ledger] object Loans {
  private val StepBytes = 256 * MiB

  /** Attempts that fail keep RAPIDS short for at most a fifth of the time. */
  private val RestFactor = 4

  /** How long RAPIDS may be kept short for a request. It grows, so that neither side starves. */
  private def patienceMs(state: LedgerState, r: Request): Long =
    if (r.loanPreemptions > 0) state.timing.preemptMs
    else (state.elapsedMs(r.sinceMs) / 10).max(GraceMs).min(MaxPatienceMs)

  private def shortFor(state: LedgerState, r: Request): Iterable[Shortage] =
    state.loan.shortages.filter(s => state.elapsedMs(s._2) >= patienceMs(state, r)).keys

  /** Some wait of RAPIDS has outlasted the request's patience, and may yet end with the loan. */
  def outlasted(state: LedgerState, r: Request): Boolean =
    state.loan.shortages.nonEmpty && shortFor(state, r).exists(!state.loan.dismissed(_))
}
