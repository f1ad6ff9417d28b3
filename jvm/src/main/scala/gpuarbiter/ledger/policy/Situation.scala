package gpuarbiter.ledger.policy

import gpuarbiter.ledger.reporting.Wording
import gpuarbiter.ledger.sizing.{Capacity, Needs}
import gpuarbiter.ledger.state.{LedgerState, Request}

/**
 * The ledger at one moment, as the policy sees it. Any change to the state outdates it.
 *
 * @param tick only time has passed. Deadlocks are looked for then, and not amid a burst of events.
 */
private[ledger] final class Situation(
    val state: LedgerState,
    val policy: Policy,
    place: String,
    val tick: Boolean = false) {
  val capacity = new Capacity(state)
  val needs = new Needs(capacity)
  val wording = new Wording(needs, place)
  lazy val queue = new Queue(this)
  lazy val waits = new Waits(needs)
  private[policy] lazy val idle = new IdleWorkers(this)
  lazy val loans = new Loans(this)
  lazy val line = new Line(this)
  lazy val standings = new Standings(this)

  /** A request waits for more than a reading, its booking or the pool's answer. */
  lazy val conflict: Boolean = {
    val loanDue =
      queue.borrower.isDefined && !state.loan.refused && !state.loan.rests(state.nowMs)
    capacity.waiting.nonEmpty && queue.next.isEmpty && !loanDue
  }

  lazy val deadlock: Option[Deadlock] = if (tick && conflict) Deadlock.find(this) else None

  /** Answers a request, if any can be answered: with a grant, or else with a refusal. */
  def answer: Option[Action] = queue.granted
    .map(Action.Grant)
    .orElse(first(capacity.waiting)(new Refusals(this).of))

  /** Gets memory back in the cheapest way that is open. If there is none, a deadlock fails a request. */
  def remedy: Option[Action] =
    if (!conflict && !state.rapidsWantsMemory && !state.neighbourWants) None
    else {
      first(policy.reclaim)(_.action(this))
        .orElse(first(policy.kills)(_.whileWaiting(this)))
        .orElse(deadlock.flatMap(new Refusals(this).toEnd))
    }

  /** Its task has no context on the card, so a grant would add one. */
  def cold(r: Request): Boolean = !capacity.groupOf(r).warm

  /** Its task has a lease open, or others have been killed for its loan. Either way it goes first. */
  def midway(r: Request): Boolean = capacity.groupOf(r).leasing || r.preemptions > 0

  /**
   * All workers are its own stage's, and its process has less than one of them keeps between tasks.
   * So it would only load what that one has, and then do the same work.
   */
  def onlyReplaces(r: Request): Boolean = !r.task.alone &&
    capacity.accounts.exists(_.lastingBytes > r.account.chargeBytes) &&
    capacity.accounts.flatMap(_.lease).forall(_.request.owner.stageId == r.owner.stageId)

  private def first[T](items: List[T])(action: T => Option[Action]): Option[Action] =
    items.iterator.map(action).collectFirst { case Some(found) => found }
}
