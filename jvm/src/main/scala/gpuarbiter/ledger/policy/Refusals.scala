package gpuarbiter.ledger.policy

import gpuarbiter.ledger.{Refusal, Timing}
import gpuarbiter.ledger.policy.Action.Refuse
import gpuarbiter.ledger.sizing.{Group, Leftover}
import gpuarbiter.ledger.state.{Holdings, Request}

/** When a request is to wait no longer. */
private[ledger] final class Refusals(s: Situation) {
  import s.{capacity, needs, state, wording}

  /** The refusal that it is due, whatever other tasks do. */
  def of(r: Request): Option[Action] =
    doesWithout(r).orElse(besideLeftovers(r)).orElse(tooLarge(r)).orElse(timedOut(r))

  /** The refusal that ends a deadlock, when nothing else has. */
  def toEnd(deadlock: Deadlock): Option[Action] = deadlock match {
    case Deadlock.WithinGroup(g) if !g.requests.exists(needs.awaitsSecondReading) && answered(g) =>
      val r = g.requests.last
      Some(Refuse(r, Refusal.TooLarge, wording.tooLargeTogether(r, needs.leastBytes(g))))
    // It would fit in fresh workers, but cannot run again.
    case Deadlock.AmongTasks(List(g), true) if g.requests.nonEmpty && leftovers(g).bytes > 0 =>
      val left = Leftover(leftovers(g).bytes, leftovers(g).largestOwner)
      Some(Refuse(g.requests.last, Refusal.TooLarge, wording.noRoomBeside(g.requests.last, left)))
    // A task that waits for something else may yet go on, so it is no reason to fail another.
    case Deadlock.AmongTasks(groups, true)
        if groups.forall(g => g.requests.nonEmpty || g.barrier) =>
      val losers = groups.filter(g => g.barrier || g.warm).sortBy(g => (g.warm, g.info.id))
      losers
        .flatMap(_.requests)
        .lastOption
        .map(r => Refuse(r, Refusal.Deadlock, wording.noVictim(r)))
    // If the loan would do but for strangers, it waits for them to leave.
    case Deadlock.OnLoan(r)
        if needs.extraBytes(r) > capacity.lentFreeBytes + state.shortfallBytes =>
      Some(Refuse(r, Refusal.TooLarge, wording.unlent(r)))
    case _ => None
  }

  /**
   * A grant outlasts its block, so only the answer to a recall shows that a lease is still open.
   * Barrier tasks are not waited for, since they can spin in native code and never answer.
   */
  private def answered(g: Group) = g.barrier || g.accounts.forall(_.recalled.forall(_.answered))

  private def leftovers(g: Group) = Holdings(g.accounts.flatMap(_.holdings.parts))
    .filter(owner => !g.requests.exists(_.owner.includes(owner)))

  private def full(r: Request) = Refuse(r, Refusal.Full, wording.full(r))

  /**
   * Code that can do with less is told that the card is full, as it would be without us. A library
   * that only tries waits just for a recall's answer. Code that adapts waits for running leases, but
   * has no worker retired for it.
   */
  private def doesWithout(r: Request): Option[Action] = {
    def unserved = !needs.fits(r) || needs.awaitsLoan(r) && state.loan.refused
    def noLeaseWillFreeIt = capacity.card.exists(_.refuses(r, needs.demand(r))) &&
      needs.excessBytes(r) <= 0 &&
      needs.extraBytes(r) > capacity.freeBytes + capacity.returningBytes(r) &&
      (r.task.canRunAgain || needs.keptOutByOutsiders(r))
    val told =
      if (r.ask.optional) state.elapsedMs(r.sinceMs) >= Timing.GraceMs && unserved
      else state.adapts(r) && noLeaseWillFreeIt
    if (told) Some(full(r)) else None
  }

  /** A task that can run again is not refused for leftovers: [[KillReason.Leftovers]] moves it. */
  private def besideLeftovers(r: Request): Option[Action] =
    Refusals.lastingLeftover(s, r).collect {
      case left if !r.task.canRunAgain => Refuse(r, Refusal.TooLarge, wording.noRoomBeside(r, left))
      case _ if state.adapts(r) => full(r)
    }

  private def tooLarge(r: Request): Option[Action] = {
    def neverFits = needs.excessBytes(r) > 0 && !needs.awaitsSecondReading(r) &&
      !state.dying(r.task) && !(r.automatic && needs.leftoverInTheWay(r).isDefined)
    // With no reading to go by, the card's second refusal of one allocation is final.
    if (r.cardRefusals > 1 && capacity.card.isEmpty)
      Some(Refuse(r, Refusal.TooLarge, wording.full(r)))
    else if (!neverFits) None
    else if (r.ask.optional) Some(full(r))
    else Some(Refuse(r, Refusal.TooLarge, wording.tooLarge(r)))
  }

  /**
   * `stallTimeout` restarts whenever a holder works. It does not for a barrier task, whose peers spin
   * while they wait, nor while outsiders keep the request out. A request that fits gets 1 s more if
   * only a reading or a loan stands before the next grant.
   */
  private def timedOut(r: Request): Option[Action] = {
    def grantAtHand = needs.fits(r) && s.queue.next.orElse(s.queue.borrower).isDefined
    def over(ms: Long) =
      state.elapsedMs(r.sinceMs) >= ms && (!grantAtHand || state.lasted(r.sinceMs + ms))
    def stalled =
      r.task.barrier || state.elapsedMs(
        state.anyProgressMs.min(r.hadRoomMs)) >= state.stallTimeoutMs
    def obstacle = s.queue.whyWaiting(r)
    val message =
      if (r.ask.timeoutMs.exists(over)) Some(wording.timedOut(r, obstacle))
      else if (over(state.stallTimeoutMs) && stalled) Some(wording.stalled(r, obstacle))
      else None
    message.map(Refuse(r, Refusal.Timeout, _))
  }
}

private[policy] object Refusals {

  /** Leftovers that are still in its way after a recall, which drops cached models, and a reading. */
  def lastingLeftover(s: Situation, r: Request): Option[Leftover] =
    s.needs.leftoverInTheWay(r).filter { _ =>
      r.account.recalled.exists(last => last.answered && last.sinceMs >= r.sinceMs) &&
      !s.needs.leftoversUnread(r) && !s.needs.awaitsSecondReading(r) && !s.state.dying(r.task) &&
      !r.ask.optional
    }
}
