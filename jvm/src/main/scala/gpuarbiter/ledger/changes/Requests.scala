package gpuarbiter.ledger.changes

import gpuarbiter.ledger.{Ask, Counters, Decision, LeaseStats, Refusal, Usage}
import gpuarbiter.ledger.Timing._
import gpuarbiter.ledger.policy.Situation
import gpuarbiter.ledger.reporting.Outbox
import gpuarbiter.ledger.state._
import gpuarbiter.ledger.state.Phase._

/** A request's life: it joins the queue, and is granted, refused or cancelled. */
private[changes] final class Requests(
    state: LedgerState,
    outbox: Outbox,
    situation: () => Situation,
    charges: Charges,
    learning: Learning) {

  def enqueue(a: Account, task: Task, ask: Ask, usage: Usage): Request = {
    state.accounts(a.pid) = a
    if (a.lease.isEmpty) charges.takeOver(a, task, ask, usage)
    a.lastAsk = Some(ask)
    if (!task.ended) charges.enter(a, Running(task))
    charges.believe(a, usage)
    if (!a.grantedInTask) a.inheritedBytes = a.modelBytes
    val r = new Request(a, task, ask, state.nowMs, cardRefusals(a, ask))
    charges.enter(a, Waiting(r))
    r
  }

  /** It is the same allocation as last time if it has that size, and the worker has gained nothing. */
  private def cardRefusals(a: Account, ask: Ask): Int = {
    val same = a.lease.filter { l =>
      l.request.size == ask.size && l.bytes - l.request.moreBytes >= a.heldBytes - a.besideBytes &&
      state.elapsedMs(l.sinceMs) < SettleMs
    }
    if (ask.refused) same.fold(0)(_.request.cardRefusals) + 1 else 0
  }

  def tick(): Unit = {
    lazy val s = situation()
    for (r <- state.waiting) {
      if (!s.queue.toBook.contains(r)) state.waitedMs = state.nowMs
      if (!s.needs.keptOutByOutsiders(r)) r.hadRoomMs = state.nowMs
      // A failure that does not read as a lack of memory may be a plain bug, which should show soon.
      def ranOut = state.profile(r.task).earlier(r.task.info).exists(_.marks(Mark.RanOut))
      def long = state.elapsedMs(r.sinceMs) > state.timing.starvationMs
      if (r.task.alone && (long && !ranOut || !state.profileApplies(r))) r.task.alone = false
    }
  }

  def grant(r: Request, s: Situation): Unit = {
    import r.{account => a, task}
    import s.needs
    val demand = needs.demand(r)
    val spareBytes = needs.spareBytes(r)
    val overdraft =
      needs.goesByCard(r) && needs.paddedBytes(r) - a.chargeBytes > s.capacity.freeBytes
    if (overdraft && needs.surplusBytes(r) < state.split.headroomBytes) {
      outbox.count(Counters(overdrafts = 1))
      state.tasks.values.foreach(_.besideOverdraft = true)
    }
    if (overdraft || r.ask.adapts) learning.fromRequest(r, needs, granted = true)
    if (state.noProgress(r)) state.tasks.values.foreach(_.profilesLapsed = true)
    task.automatic = Some(r.automatic)
    task.measured ||= r.measured
    task.countsOldMemory ||= !r.automatic &&
      (r.namesakes.cappedBytes > state.noiseBytes || r.namesakes.untrackedBytes > a.contextBytes)
    val bytes = demand.leaseBytes + spareBytes
    val withheldBytes = if (demand.measuring) a.grantBytes + bytes - r.own.cappedBytes else 0
    s.capacity.waiting.takeWhile(_ != r).foreach(_.passes += 1)
    close(r)
    charges.open(Lease(r, demand, a.grantBytes + bytes, state.nowMs, overdraft))
    learning.learn(task)(identity)
    outbox.decide(
      Decision.Grant(a.pid, r.ask.id, bytes, demand.besideBytes - withheldBytes, spareBytes))
  }

  def refuse(r: Request, refusal: Refusal, message: String): Unit = {
    import r.task
    task.countsOldMemory ||= refusal == Refusal.TooLarge && mayBeOldMemory(r)
    close(r)
    task.mustRetry ||= refusal == Refusal.Full && !r.ask.optional
    if (refusal == Refusal.Deadlock && !task.info.reruns) outbox.warn("reruns")(message)
    if (refusal.isMishap)
      outbox.countMishap(r.ask.name, LeaseStats(refusals = 1), task.info.stage, message)
    outbox.decide(Decision.Refuse(r.account.pid, r.ask.id, refusal, message))
  }

  /** Untracked memory may predate the task, whoever seems to own it. A fresh worker settles that. */
  private def mayBeOldMemory(r: Request): Boolean = r.automatic && r.task.info.attempt == 0 && {
    val excessBytes = situation().needs.excessBytes(r)
    0 < excessBytes && excessBytes <= r.leftovers.cappedBytes + r.account.untrackedBytes
  }

  def cancel(a: Account, why: String): Unit = a.request.foreach { r =>
    if (!r.task.killed && a.ancestors.nonEmpty) noteAbandoned(r)
    refuse(r, Refusal.Cancelled, situation().wording.cancelled(r, why))
  }

  /** A parent may give up on a child that waits, with an error that does not mention the GPU. */
  def noteAbandoned(r: Request): Unit = if (state.lasted(r.sinceMs)) {
    val s = situation()
    r.task.abandonedWait = Some(s.wording.longWait(r, s.queue.whyWaiting(r)))
  }

  private def close(r: Request): Unit = {
    outbox.countWait(r.ask.name, r.task.info.stage, state.elapsedMs(r.sinceMs))
    val taskless = if (r.ask.outlives) Staying else Idle
    charges.enter(r.account, if (r.task.ended) taskless else Running(r.task))
  }
}
