package gpuarbiter.ledger.changes

import gpuarbiter.budget.Floors
import gpuarbiter.ledger.{Counters, Decision}
import gpuarbiter.ledger.Event._
import gpuarbiter.ledger.Timing.{LongAgo, RapidsUseMs}
import gpuarbiter.ledger.policy.Loans
import gpuarbiter.ledger.reporting.Outbox
import gpuarbiter.ledger.state.LedgerState

/** The loan's life: what is ordered of the RAPIDS pool, and what it answers. */
private[ledger] final class Lending(state: LedgerState, outbox: Outbox) {
  import state.loan

  /** Memory is RAPIDS's again from this moment, but Python's only once the pool says so. */
  def move(loans: Loans): Unit = {
    loans.restUntilMs.foreach(loan.restsUntilMs = _)
    val bytes = loans.wantedBytes
    if (bytes != loan.order.bytes) {
      loan.order = Decision.Borrow(loan.order.number + 1, bytes)
      loan.movedMs = state.nowMs
      loan.answeredMs = LongAgo
      loan.lentBytes = loan.lentBytes.min(bytes)
      outbox.decide(loan.order)
    }
  }

  def advise(advice: Decision.AwaitLoan): Unit = {
    if (advice != loan.advice) outbox.decide(advice)
    loan.advice = advice
    if (!advice.worthIt) loan.dismissed = loan.shortages.keySet
    if (!advice.worthIt && loan.order.bytes > 0)
      for (id <- loan.shortages.keys.flatMap(_.taskId); task <- state.tasks.get(id))
        task.leftShortBytes = loan.order.bytes
  }

  private[changes] def record(event: FromRapids): Unit = event match {
    case Lent(number, bytes) => if (number == loan.order.number) hearLoan(bytes)
    case Spilled(bytes) =>
      outbox.count(Counters(spilledBytes = bytes))
      loan.spilledMs = state.nowMs
    case RapidsShort(shortages) =>
      // An executor that has been served goes to the back of the line.
      if (!loan.shortages.keySet.subsetOf(shortages)) state.tenancy.ticket = 0
      loan.shortages = shortages.map(s => s -> loan.shortages.getOrElse(s, state.nowMs)).toMap
    case semaphore: Semaphore => loan.semaphore = semaphore
    case RapidsUsed(bytes) => hearUse(bytes)
    case LendingEnded => end()
  }

  private[changes] def countWaits(passedMs: Long): Unit =
    if (loan.order.bytes > 0 && loan.shortages.nonEmpty)
      outbox.count(Counters(rapidsWaitMs = loan.shortages.size * passedMs))

  /** RAPIDS that spills or is short would use all of its pool. */
  private[changes] def tick(): Unit = if (state.rapidsWantsMemory) hearUse(state.split.jvmPoolBytes)

  private def hearLoan(bytes: Long): Unit = {
    if (loan.owed && bytes >= loan.order.bytes) outbox.count(Counters(loans = 1))
    if (bytes.min(loan.order.bytes) > loan.lentBytes) loan.grewMs = state.nowMs
    loan.answeredMs = state.nowMs
    loan.lentBytes = bytes.max(0).min(loan.order.bytes)
  }

  private def hearUse(bytes: Long): Unit = {
    val larger = loan.uses.filter(use => use._2 > bytes && state.elapsedMs(use._1) < RapidsUseMs)
    loan.uses = larger :+ (state.nowMs -> bytes)
  }

  /** The split is fixed from now on. Python keeps what it has borrowed, up to half of the pool. */
  private def end(): Unit = {
    val split = state.split
    val keptBytes = split.jvmPoolBytes - loan.lentBytes.min(split.lendableBytes(_.usualBytes))
    state.split = split.copy(floors = Some(Floors(keptBytes, keptBytes, keptBytes, keptBytes)))
    loan.ended = true
  }
}
