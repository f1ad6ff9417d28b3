package gpuarbiter.ledger.policy

import gpuarbiter.ledger.Standing
import gpuarbiter.ledger.state.Request

/** Works out what the executor is to publish. */
private[ledger] final class Standings(s: Situation) {
  import s.{capacity, needs, state}
  import state.{loan, split, tenancy}

  /**
   * Its budget, but for the part of the pool that can be lent. Memory that is charged only for want
   * of another suspect is left out: each neighbour sees that on the card, and counts it for itself.
   */
  private lazy val heldBytes = state.firmBytes + state.jvmOverBytes +
    capacity.accounts.map(a => (a.totalBytes - a.metered.guess.overBytes).max(0)).sum

  /** What a grant would add to that. */
  private def addedBytes(r: Request): Long = {
    import r.account
    val bytes = account.grantBytes + needs.demand(r).bytes + needs.spareBytes(r)
    (account.contextBytes + bytes - account.totalBytes).max(0)
  }

  /** A promise is booked too, since a neighbour's automatic lease may take whatever else is unused. */
  def unbooked(r: Request): Boolean = state.shared.isDefined &&
    (heldBytes + addedBytes(r) + state.unlentBytes > tenancy.bookedBytes ||
      !r.automatic && sizedBytes(Some(r)) > tenancy.bookedSizedBytes)

  /** What is promised to leases with a size, with the one that waits to be booked. */
  def sizedBytes: Long = sizedBytes(s.queue.toBook.filterNot(_.automatic))

  private def sizedBytes(next: Option[Request]): Long = next.fold(0L)(needs.bytes) +
    capacity.accounts.filter(a => a.leasing && !a.automatic).map(_.chargeBytes).sum

  /** The least that RAPIDS must go on lending, until more has been booked. */
  def unbookedLoanBytes: Long =
    if (state.shared.isEmpty) 0
    else (heldBytes + split.lendableBytes - tenancy.bookedBytes).min(loan.order.bytes)

  /** Whether a grant, or the return of a loan, waits only to be booked. */
  def bookingDue: Boolean = state.shared.isDefined &&
    (s.queue.toBook.isDefined || split.lends && s.loans.neededBytes < unbookedLoanBytes)

  def current: Standing = {
    val held =
      if (state.shared.isDefined) following
      else Standing.firm(split.budgetBytes, split.jvmLeastBytes.min(split.budgetBytes))
    val waiting = capacity.waiting.filter(r => state.lasted(r.sinceMs))
    held.copy(
      usedBytes = capacity.card.fold(heldBytes + state.unlentBytes)(_.usedBytes),
      idleBytes = capacity.accounts.filter(_.task.isEmpty).map(_.chargeBytes).sum,
      waitingBytes = waiting.map(needs.extraBytes(_).max(0)).sum
    )
  }

  private def following: Standing = {
    val lentBytes = if (split.lends) loan.lentBytes.min(s.loans.neededBytes) else 0
    val budgetBytes =
      heldBytes + s.queue.toBook.fold(0L)(addedBytes) + split.lendableBytes - lentBytes
    val firmBytes = state.firmBytes.min(budgetBytes)
    val stayingBytes = (s.line.stayingBytes + state.jvmOverBytes).min(budgetBytes - firmBytes)
    // A request, or RAPIDS, keeps its place until it has the memory that was made free for it.
    val served = tenancy.ticket > 0 &&
      (s.queue.next
        .orElse(s.queue.borrower)
        .isDefined || loan.order.bytes > 0 && loan.shortages.nonEmpty)
    val inLine = s.line.wantedBytes.isDefined || served
    val wantedBytes = s.line.wantedBytes.orElse(s.queue.borrower.map(s.line.withGrantBytes))
    val lackBytes = wantedBytes.fold(0L)(_ + firmBytes - budgetBytes).max(1)
    val busy = capacity.waiting.nonEmpty || capacity.groups.exists(_.leasing) ||
      state.rapidsWantsMemory || state.elapsedMs(tenancy.grantedMs) < state.timing.starvationMs
    Standing(
      budgetBytes,
      firmBytes,
      leastBytes = split.jvmLeastBytes.min(budgetBytes),
      stayingBytes = stayingBytes,
      marginBytes = capacity.card.fold(0L)(_.estimatedBytes).min(budgetBytes - firmBytes),
      promisedBytes = promisedBytes.min(budgetBytes),
      lendableBytes =
        if (loan.mayGrow(state.nowMs) && !state.rapidsWantsMemory) state.unlentBytes else 0,
      capacityBytes = (state.capacityBytes - s.line.stayingBytes).max(0),
      wantBytes = if (inLine) lackBytes else s.line.modestWantBytes,
      ticket =
        if (!inLine) 0
        else if (tenancy.ticket > 0) tenancy.ticket
        else tenancy.neighbours.nextTicket,
      midway = inLine && s.queue.head.exists(s.line.midway),
      busy = busy,
      progress = state.progressMs.max(0) / 1000,
      stuck = stuck
    )
  }

  private def promisedBytes: Long =
    sizedBytes + capacity.card.fold(state.firmBytes)(_.unusedJvmBytes)

  /** If every task is stuck, they also hold whatever the pool cannot lend. */
  def stuckBytes: Long = s.waits.onLeases.map(_.chargeBytes).sum +
    (if (s.waits.onLeases == capacity.groups) s.line.unspillableBytes else 0)

  /** What the pool cannot lend, unless a task that is still running may free it. */
  private def stuckPoolBytes: Long = {
    val waiting = loan.shortages.keySet.flatMap(_.taskId) ++
      s.waits.onAnything.flatMap(_.tasks).map(_.info.id)
    if (loan.mayGrow(state.nowMs) || !loan.semaphore.holding.subsetOf(waiting)) 0
    else state.unlentBytes
  }

  /** RAPIDS cannot say what it needs. It is in no deadlock, since it gives up once nothing can come back. */
  private def stuck: Option[Standing.Stuck] = {
    val groups = s.waits.onLeases
    val holders = groups.filter(_.warm)
    val requests = (if (holders.isEmpty) groups else holders).flatMap(_.requests)
    if (state.lasted(state.nowMs - state.rapidsShortMs) && s.waits.holdAll(s.waits.onAnything))
      Some(Standing.Stuck(capacity.chargeBytes - capacity.stayingBytes + stuckPoolBytes, 0, None))
    else if (requests.isEmpty) None
    else {
      val needBytes = requests
        .filterNot(r => if (holders.isEmpty) s.queue.heldByWaivable(r) else s.line.holds(r))
        .map(needs.extraBytes)
        .foldLeft(state.capacityBytes)(_ min _)
      val victim = Deadlock.youngest(holders)
      Some(
        Standing.Stuck(
          stuckBytes,
          needBytes.max(0),
          victim.map(_.chargeBytes),
          victim.fold(0L)(_.info.attempt.toLong)))
    }
  }
}
