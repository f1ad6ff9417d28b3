package gpuarbiter.ledger.policy

import scala.collection.mutable

import gpuarbiter.ledger.reporting.Obstacle
import gpuarbiter.ledger.state.Request

/** Puts the waiting requests in order, and finds the first that no [[WaitingRule]] holds back. */
private[ledger] final class Queue(s: Situation) {
  import s.{capacity, needs, state}
  import WaitingRule._

  /**
   * Whether memory is to be kept for it. A cold request would only displace a worker that does the
   * same work, and its model. So it is due only after 30 s, and only against another stage.
   */
  private def due(r: Request): Boolean = !s.cold(r) || r.task.alone ||
    state.elapsedMs(r.sinceMs) >= state.timing.starvationMs && !s.onlyReplaces(r)

  private val (midway, others) =
    capacity.waiting.filterNot(r => state.dying(r.task)).partition(s.midway)
  private val (dueNow, notDue) = others.partition(due)

  /** Those that are midway, then those that are due, then the rest. Each is oldest first. */
  val requests: List[Request] = midway ::: dueNow ::: notDue

  /** The first that is due, and that other workers' memory could make room for. */
  lazy val head: Option[Request] = (midway ::: dueNow).find(reachable)

  def reachable(r: Request): Boolean =
    needs.leastBytes(r) <= needs.reachBytes(r) && needs.leftoverInTheWay(r).isEmpty

  def heldByWaivable(r: Request): Boolean =
    s.policy.waiting.exists(rule => rule.kind == Waivable && rule.holds(s, r))

  /** The request to grant: at once, or when the `Brief` rule that holds it has let go. */
  lazy val next: Option[Request] = requests.find(heldBy(_).forall(_.kind == Brief))

  /** The request to borrow for. Others may pass it with what has been lent so far. */
  lazy val borrower: Option[Request] = requests.find(heldBy(_).contains(Loan))

  /** The same, if it waits only to be booked. */
  def toBook: Option[Request] = next.filter(heldBy(_).contains(Booking))

  def granted: Option[Request] = next.filter(heldBy(_).isEmpty)

  /** A request that no rule holds waits behind one that a `Brief` rule does. */
  def whyWaiting(r: Request): Obstacle = heldBy(r).fold(Obstacle.Reading)(_.obstacle(s, r))

  private val verdicts = mutable.HashMap.empty[Request, Option[WaitingRule]]

  /** A library that only tries for memory gets it if it is there. */
  private def byAllRules(r: Request) =
    verdicts.getOrElseUpdate(r, firstRule(r, withWaivable = !r.ask.optional))

  private def firstRule(r: Request, withWaivable: Boolean) =
    s.policy.waiting.find(rule => (withWaivable || rule.kind != Waivable) && rule.holds(s, r))

  private def heldBy(r: Request): Option[WaitingRule] = byAllRules(r) match {
    case Some(rule) if rule.kind == Waivable && excused.contains(r) =>
      firstRule(r, withWaivable = false)
    case verdict => verdict
  }

  /**
   * At a standstill the `Waivable` rules are waived for the first request that one of them holds.
   * While the pool may yet lend to a borrower, none is excused. Once it has refused, only a warm
   * request that needs no more of the loan is. Nor is a cold one while the executor is in the line.
   */
  private lazy val excused: Option[Request] = {
    val granting = requests.exists(byAllRules(_).forall(_.kind == Brief))
    val borrowing = requests.exists(byAllRules(_).contains(Loan))
    if (granting || borrowing && !state.loan.refused || !s.waits.standstill) None
    else {
      val inLine = s.waits.awaitsTurn && state.neighbourBytes > 0
      def helps(r: Request) =
        if (s.cold(r)) !borrowing && !inLine else !borrowing || !needs.awaitsLoan(r)
      requests.find(r => byAllRules(r).exists(_.kind == Waivable) && helps(r))
    }
  }
}
