package gpuarbiter.ledger.policy

import gpuarbiter.ledger.{Neighbour, Timing}
import gpuarbiter.ledger.state.{Phase, Request}

/**
 * The line of executors that wait for one another's memory: what this one must leave to those ahead,
 * and what it wants itself. One whose `budget` is set is in no line.
 */
private[ledger] final class Line(s: Situation) {
  import s.{capacity, needs, state}
  import state.tenancy
  import tenancy.neighbours

  val ahead: List[Neighbour] =
    state.shared.fold(List.empty[Neighbour])(card =>
      neighbours.ahead(tenancy.ticket, card.id, tenancy.published.midway))

  /** What it has just failed to retire. After 5 s neighbours may want that again, so that it is tried again. */
  def stayingBytes: Long = capacity.accounts
    .filter(a => a.phase == Phase.Staying && state.elapsedMs(a.retiredMs) < Timing.SettleMs)
    .map(_.afterRecallBytes)
    .sum

  /** What its charges may come to, if those are to have what they want. */
  def leftBytes(wanting: List[Neighbour]): Long = {
    val views = wanting.map(_.standing.capacityBytes + stayingBytes)
    (state.capacityBytes :: views).min - state.neighbourBytes - wanting
      .map(_.standing.wantBytes)
      .sum
  }

  /** In a turn it may keep its share, or one worker of `workerBytes`, whoever is ahead. */
  private def allowedBytes(workerBytes: Long): Long =
    if (state.inTurn) leftBytes(ahead).max(state.shareBytes).max(workerBytes) else leftBytes(ahead)

  /** What neighbours' tasks hold, as far as their shares go. */
  def inSharesBytes: Long = (state.capacityBytes - state.planBytes)
    .min(state.neighbourBytes - neighbours.all.map(_.standing.idleBytes).sum)
    .max(0)

  private def largestBytes = capacity.accounts.map(_.chargeBytes).foldLeft(0L)(_ max _)

  /** Its leases are in the way of those ahead. */
  lazy val squeezed: Boolean = ahead.nonEmpty && capacity.chargeBytes > allowedBytes(largestBytes)

  /** How much of its contexts and models is in their way, so that only workers' exits will do. */
  def residentExcessBytes: Long =
    if (ahead.isEmpty) 0 else capacity.residentBytes - allowedBytes(largestBytes)

  /** It holds what some neighbour in the line wants, be that one ahead or not. */
  def holdsWanted: Boolean = {
    val inLine = neighbours.wanting.filter(_.standing.inLine)
    inLine.nonEmpty && capacity.chargeBytes + unspillableBytes > leftBytes(inLine)
  }

  /** A lease that has only started CUDA is no reason to pass other executors. */
  def midway(r: Request): Boolean = s.midway(r) && (r.preemptions > 0 ||
    capacity.groupOf(r).chargeBytes > r.account.contextBytes + state.noiseBytes)

  /**
   * A warm request goes on if its worker has to exit anyway, since its task must end first. So does
   * any while the pool cannot lend, since its task may hold what cannot spill.
   */
  def holds(r: Request): Boolean =
    ahead.nonEmpty && !midway(r) && !r.ask.optional && !state.loan.refused && (s.cold(
      r) || capacity.residentBytes <= leftBytes(ahead)) &&
      capacity.chargeBytes + needs.extraBytes(r) > allowedBytes(needs.bytes(r))

  /** Some task with a context works, and does not wait. */
  lazy val running: Boolean = capacity.groups.exists(g => g.warm && g.requests.isEmpty)

  /** The budget that it wants the line for, less what is firm. */
  lazy val wantedBytes: Option[Long] =
    if (state.neighbourBytes == 0 && ahead.isEmpty) None
    else (forRequest ++ forRapids).reduceOption(_ max _)

  /** What a request needs that neighbours' caches, unused grants or pools may yet serve. */
  def modestWantBytes: Long = s.queue.requests
    .find(r =>
      state.neighbourBytes > 0 && (needs.goesByCard(r) || state.neighbourLends) && !needs.fits(r))
    .fold(0L)(needs.extraBytes(_).max(1))

  def unspillableBytes: Long = if (state.loan.refused) state.unlentBytes else 0

  /** What it would hold with the request granted, less what is firm. */
  def withGrantBytes(r: Request): Long =
    (capacity.chargeBytes + needs.extraBytes(r) + unspillableBytes).min(state.capacityBytes)

  /**
   * For the first pressing request that only lacks room. It may pass the executor's share only if it
   * is midway or nothing else runs, so that a large executor cannot keep taking from a small one.
   * One that its own executor's running tasks keep out would only block the line.
   */
  private def forRequest: Option[Long] = {
    val reachable = s.queue.requests.filter(r => s.queue.reachable(r) && needs.pressing(r))
    // If the line holds the first, the want is for a holder that can go on and make way.
    def holder = reachable.find(r => reachable.headOption.exists(holds) && !s.cold(r) && !holds(r))
    val first =
      if (running) reachable.find(!s.queue.heldByWaivable(_))
      else holder.orElse(reachable.headOption)
    first.flatMap { r =>
      val bytes = capacity.chargeBytes + needs.extraBytes(r)
      val idleBytes = capacity.accounts.filter(_.phase == Phase.Idle).map(_.chargeBytes).sum
      val entitled =
        if (running && bytes - idleBytes > state.capacityBytes) None
        else if (midway(r) || bytes <= state.shareBytes) Some(bytes)
        else Some(bytes - idleBytes).filter(_ => !running || state.noProgress(r))
      entitled
        .map(_ + unspillableBytes)
        .filter(_ > leftBytes(ahead))
        .map(_.min(state.capacityBytes))
    }
  }

  /** RAPIDS that spills wants its share of the card, and all of its pool once it has to wait. */
  private def forRapids: Option[Long] = {
    val bytes = if (state.rapidsShortMs >= Timing.GraceMs) state.capacityBytes else state.shareBytes
    Some(bytes).filter(state.rapidsWantsMemory && _ > leftBytes(ahead))
  }
}
