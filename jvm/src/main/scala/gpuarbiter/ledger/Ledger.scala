package gpuarbiter.ledger

import scala.annotation.tailrec

import gpuarbiter.budget.Split
import gpuarbiter.ledger.changes.Transitions
import gpuarbiter.ledger.policy.{Policy, Situation}
import gpuarbiter.ledger.reporting.{Outbox, Snapshots}
import gpuarbiter.ledger.state.{Account, LedgerState, Request}

/**
 * Shares Python's part of one GPU among worker processes. Events go in and decisions come out: it
 * has no I/O, threads or clock, and is not thread-safe. `decide` is the place to start reading.
 *
 * A worker is charged its context, plus the larger of its grant and its use, until the card shows
 * that memory free. No grant takes the charges above Python's part: of 10000 MiB, with contexts of
 * 600, two workers can lease 4400 each. Those sums only delay an automatic lease, and the card itself
 * decides whether it fits. Every request ends in exactly one `Grant` or `Refuse`, so long as `Tick`
 * keeps coming. Where the RAPIDS pool lends, only what it has lent is granted.
 *
 * @param place where this is, for messages: "executor 3 (Tesla T4)"
 * @param strangerBytes what strangers had on the card when the split was made
 * @param shared if the budget is to follow its use, rather than stay as `split` has it
 * @param autoLease tasks take automatic leases unasked
 */
class Ledger(
    split: Split,
    place: String,
    stallTimeoutMs: Long,
    strangerBytes: Long = 0,
    shared: Option[SharedCard] = None,
    timing: Timing = Timing(),
    autoLease: Boolean = false,
    policy: Policy = Policy.All) {
  private val state =
    new LedgerState(split, timing, stallTimeoutMs, strangerBytes, shared, autoLease)
  private val outbox = new Outbox
  private val transitions = new Transitions(state, outbox, () => situation())
  private var bookingDue = false

  private def situation(tick: Boolean = false) = new Situation(state, policy, place, tick)

  def handle(event: Event, nowMs: Long): List[Decision] = {
    require(nowMs >= state.nowMs, "time runs backwards")
    transitions.record(event, nowMs)
    bookingDue = false
    if (state.split.lends || hasWaiters) decide(tick = event == Event.Tick)
    state.assertInvariants()
    outbox.takeDecisions()
  }

  /**
   * Takes one action at a time, until there is none to take: answers first, then the loan, and then
   * remedies for whoever still waits. RAPIDS is told to give up only at a tick, after all of those.
   */
  @tailrec
  private def decide(tick: Boolean): Unit = {
    val s = situation(tick)
    s.answer.orElse { moveLoan(s); s.remedy } match {
      case Some(action) =>
        transitions.carryOut(action, s)
        decide(tick)
      case None =>
        bookingDue = s.standings.bookingDue
        if (state.split.lends)
          Some(s.loans.advice).filter(_.worthIt || tick).foreach(transitions.lending.advise)
    }
  }

  private def moveLoan(s: Situation): Unit =
    if (state.split.lends) transitions.lending.move(s.loans)

  /** Whether a request, RAPIDS or a neighbour waits, so that it matters who is working. */
  def hasWaiters: Boolean = state.neighbourWants ||
    state.loan.shortages.nonEmpty || state.accounts.valuesIterator.exists(_.request.isDefined)

  /** Whether the card should be read now, rather than at the usual time. */
  def wantsReading: Boolean = state.readable && {
    val accounts = state.accounts.values
    def automatic(test: Request => Boolean) =
      accounts.exists(_.request.exists(r => r.automatic && test(r)))
    def beingMeasured(a: Account) = a.leasing && a.automatic && a.reserveBytes > a.untrackedBytes &&
      state.elapsedMs(a.grantedMs) < Timing.SettleMs
    val changed = accounts.exists(_.changedMs >= state.readMs) ||
      state.tasks.values.exists(_.preemptedMs >= state.readMs) || automatic(!state.readSince(_))
    def mayBeRefused =
      automatic(r => !state.readAgain(r) && !state.foundCardFull(r))
    def settling = !state.contextsKnown || accounts.exists(_.unreadBytes > 0) ||
      state.unreadNextDoorBytes + state.unreadStrangerBytes > 0
    val needed = hasWaiters || state.rapidsWantsMemory
    val rested = state.elapsedMs(state.readMs) >= Timing.RereadMs
    changed && needed ||
    rested && (changed || accounts.exists(beingMeasured) || mayBeRefused || needed && settling)
  }

  /** Whether no reading that began after `ms` has come yet, though one will. */
  def awaitsReading(ms: Long): Boolean = state.readable && state.readMs <= ms

  /** Whether the task is to take its automatic lease before it runs. */
  def leasesAtStart(taskId: Long): Boolean =
    state.tasks.get(taskId).exists(task => task.alone || state.usesGpuUnasked(task))

  /**
   * What to publish on the host. The caller then reads the others' standings, and submits `Met`. Of
   * two executors that take the same memory in that way, at least one sees the other.
   */
  def takeStanding(): Standing = {
    val standings = situation().standings
    transitions.sharing.publish(standings.current, standings.sizedBytes)
    state.tenancy.published
  }

  /** Whether to do that now, rather than at the usual time. */
  def wantsBooking: Boolean = bookingDue

  def strangerEstimateBytes: Long = state.strangerBytes

  /** What readings have shown since the last call that the user should hear of. */
  def takeWarnings(): List[String] = outbox.takeWarnings()

  /** The statistics gathered since the last call. */
  def takeLeaseStats(): Map[String, LeaseStats] = outbox.takeLeaseStats()
  def takeStageStats(): Map[StageId, LeaseStats] = outbox.takeStageStats()

  /** Why the card refused a worker `moreBytes`, which is 0 if its library's error did not say. */
  def shortage(pid: Int, moreBytes: Long): String =
    situation().wording.shortage(state.accounts.get(pid), moreBytes)

  def room(pid: Int): Room = {
    val capacity = situation().capacity
    val bytes = state.accounts.get(pid).fold(0L)(capacity.availableBytes)
    Room(bytes, state.unlentBytes, capacity.card.map(_.promisedBytes))
  }

  def barrierWait: Option[BarrierWait] = situation().waits.barrierWait

  /** All charges, with what no reading has yet shown to be free. */
  def totalBytes: Long = state.accounts.valuesIterator.map(_.totalBytes).sum

  /** A line on RAPIDS or else the oldest request, if it has waited that long. */
  def longWait(atLeastMs: Long): Option[String] = {
    val s = situation()
    if (state.loan.order.bytes > 0 && state.rapidsShortMs >= atLeastMs) Some(s.wording.rapidsWaits)
    else {
      s.capacity.waiting
        .find(r => state.elapsedMs(r.sinceMs) >= atLeastMs)
        .map(r => s.wording.longWait(r, s.queue.whyWaiting(r)))
    }
  }

  def snapshot: Snapshot = {
    val s = situation()
    Snapshots.of(s.needs, outbox.counters, s.queue.whyWaiting)
  }
}
