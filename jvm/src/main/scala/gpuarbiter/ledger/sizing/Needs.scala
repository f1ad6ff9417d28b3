package gpuarbiter.ledger.sizing

import scala.collection.mutable

import gpuarbiter.budget.Sizes.{MiB, wholeMiB}
import gpuarbiter.ledger.{Library, Size, Timing}
import gpuarbiter.ledger.state._

/** What earlier work left in a worker, and a lease cannot fit beside. */
private[ledger] final case class Leftover(bytes: Long, owner: Option[Owner])

/**
 * What each request needs, and whether that fits.
 *
 * A need is the charge that the request's account would have once it was granted. An automatic
 * request that [[Margins]] lets go by the card has the card's figure restated as such a charge, so
 * every rule reads the same for both.
 */
private[ledger] final class Needs(val capacity: Capacity) {
  import capacity.{freeBytes, state}

  private val margins = new Margins(this)
  private val sizings = mutable.HashMap.empty[Request, Sizing]
  private val cards = mutable.HashMap.empty[Request, Option[Card]]

  def sizing(r: Request): Sizing = sizings.getOrElseUpdate(r, new Sizing(capacity, r))

  /** The card, if the request goes by that and not by the ledger's sums. */
  private def cardFor(r: Request): Option[Card] =
    if (!r.automatic) None
    else cards.getOrElseUpdate(r, capacity.card.filter(margins.spends(r, _)))

  def goesByCard(r: Request): Boolean = cardFor(r).isDefined

  /** Whether a worker may be retired or a task killed for it. Only [[Margins]] ever says no. */
  def pressing(r: Request): Boolean = capacity.card.forall(margins.pressing(r, _))

  def demand(r: Request): Demand = if (goesByCard(r)) sizing(r).bare else sizing(r).padded

  /** Its need by the ledger's sums, with all margins. */
  def paddedBytes(r: Request): Long = bySums(r, sizing(r).padded.bytes)

  /** Its account's charge, were it granted `moreBytes`. */
  private def bySums(r: Request, moreBytes: Long) =
    r.account.contextBytes + r.account.grantBytes + moreBytes

  /**
   * Its need. By the card, that includes untracked memory that is expected of it and of others. That
   * part is a guess, so it is cut to what the request could have with all other tasks gone.
   */
  def bytes(r: Request): Long = cardFor(r).fold(paddedBytes(r)) { card =>
    val siblingBytes = capacity.siblings(r).map(_.afterRecallBytes).sum
    val reachBytes = state.capacityBytes - capacity.stayingBytes - siblingBytes
    asCharge(r, card.lacksBytes(r, demand(r))).min(reachBytes.max(asCharge(r, card.lacksBytes(r))))
  }

  /**
   * A charge that is as far above what is free as the card is short. Until there is a reading for
   * the request it is taken to fit, so nothing is refused or killed.
   */
  private def asCharge(r: Request, lackingBytes: Long): Long =
    r.account.chargeBytes + freeBytes +
      (if (state.readSince(r)) lackingBytes else lackingBytes.min(-state.unlentBytes))

  /** What it needs beyond its charge now. Negative if it needs less. */
  def extraBytes(r: Request): Long = bytes(r) - r.account.chargeBytes

  /** What messages say that it asked for. */
  def askedBytes(r: Request): Long =
    if (r.automatic) r.account.grantBytes + demand(r).bytes else demand(r).leaseBytes

  def fits(r: Request): Boolean = extraBytes(r) <= freeBytes

  /**
   * What to borrow for it. One that goes by the card has its margins lent too, or a library's handle
   * could find the card full while the pool was still being trimmed.
   */
  def borrowBytes(r: Request): Long =
    bytes(r).max(bySums(r, demand(r).bytes)) - r.account.chargeBytes

  /** It is to wait until RAPIDS has lent more. It does without margins that the pool cannot lend. */
  def awaitsLoan(r: Request): Boolean = state.unlentBytes > 0 &&
    (if (state.loan.mayGrow(state.nowMs)) borrowBytes(r)
     else extraBytes(r)) > capacity.lentFreeBytes

  /** What is sure to be free once it has been granted. */
  def surplusBytes(r: Request): Long =
    capacity.lentFreeBytes - (capacity.unreadBytes - r.account.unreadBytes) - extraBytes(r) -
      state.unreadNextDoorBytes - state.unreadStrangerBytes

  /**
   * What a growing lease gets on top, if that is free, so that it seldom has to ask. While nobody has
   * had to wait it is half as much again, or enough for its cache. A recall takes back what is unused.
   */
  def spareBytes(r: Request): Long = {
    val calm = capacity.waiting.size == 1 && state.elapsedMs(state.waitedMs) >= Timing.TurnMs &&
      !goesByCard(r) && !state.neighbourWants
    val bytes = r.account.grantBytes + sizing(r).bare.leaseBytes
    val aheadBytes = r.account.grantBytes + demand(r).leaseBytes - bytes
    val wantedBytes = r.size match {
      case Size.Auto(Library.Capped, moreBytes) if !r.ask.optional && !state.rapidsWantsMemory =>
        val calmBytes = if (calm) (bytes / 2).max(r.account.heldBytes - bytes) else 0
        calmBytes.max(Needs.LeastStepBytes - moreBytes) - aheadBytes
      case _ => 0
    }
    // The card can round small allocations up to twice their size.
    wholeMiB(wantedBytes.min(surplusBytes(r) / (if (goesByCard(r)) 2 else 1))).max(0)
  }

  /** Its demand depends on what its own worker has left, which no reading has shown yet. */
  def leftoversUnread(r: Request): Boolean =
    state.readable && r.account.changedMs >= state.readMs &&
      (r.changesOwner || r.size.whole && r.account.untrackedBytes > 0)

  /** It goes by the card, which has yet to be read the second time that a refusal takes. */
  def awaitsSecondReading(r: Request): Boolean = goesByCard(r) && !state.readAgain(r)

  /** How much of other workers' contexts and models must go before it fits, with all leases ended. */
  def residentExcessBytes(r: Request): Long =
    capacity.residentBytes - r.account.residentBytes + bytes(r) -
      state.planBytes.max(bytes(r).min(state.capacityBytes))

  // What can never fit

  /**
   * The least need with which it can go on. Where pids are hidden, what other workers would free is
   * not known, and that of neighbours never is. The card can then only lower the sums until they
   * have gone.
   */
  def leastBytes(r: Request): Long = {
    val sumBytes = bySums(r, demand(r).leastBytes)
    cardFor(r).fold(sumBytes) { card =>
      val bytes = asCharge(r, card.lacksBytes(r) - doubtBytes(r))
      val othersHold = capacity.chargeBytes > r.account.chargeBytes
      if (state.pidsHidden && othersHold || state.neighbourBytes > 0) bytes.min(sumBytes) else bytes
    }
  }

  /**
   * Where pids are hidden, what seems to be its worker's may be another task's or a stranger's. It is
   * not refused for that while other tasks run, nor before a new worker has had the chance to tell.
   */
  private def doubtBytes(r: Request): Long = {
    val untried = r.task.info.attempt == 0 || r.account.inheritedBytes + state.shortfallBytes > 0
    val unsettled = state.tasks.values.exists(
      _ != r.task) || state.neighbourBytes > 0 || untried && r.task.canRunAgain
    if (state.pidsHidden && unsettled) r.account.untrackedBytes else 0
  }

  /** The least need of a group that waits, on workers that hold nothing of other jobs'. */
  def leastBytes(g: Group): Long = g.requests.map { r =>
    val others = g.accounts.filter(a => a != r.account && a.grantedInTask)
    val leftoverBytes = if (r.automatic && g.canRunAgain) r.leftovers.bytes else 0
    leastBytes(r) - leftoverBytes + others.map(a => a.contextBytes + a.grantBytes).sum
  }.min

  /** How far its least need passes Python's part, even once its other threads' leases have ended. */
  def excessBytes(r: Request): Long =
    leastBytes(r) - r.account.grantBytes + r.ask.nestedBytes - state.pythonBytes

  /**
   * The most that its task could have if all other workers exited. Where pids are hidden, strangers
   * may be a wrong guess. After 30 s they are left out, so that our workers go and a reading tells.
   */
  def reachBytes(r: Request): Long = {
    val doubtful = state.pidsHidden &&
      state.elapsedMs(r.sinceMs.max(state.strangersSeenMs)) >= state.timing.starvationMs
    (if (doubtful) state.pythonBytes else state.capacityBytes) - capacity.stayingBytes
  }

  /** Processes beyond the ledger's control leave no room for it, whatever the holders do. */
  def keptOutByOutsiders(r: Request): Boolean = {
    val bytes = leastBytes(r)
    state.capacityBytes - capacity.stayingBytes < bytes && bytes <= state.pythonBytes
  }

  /** What is in its way in its own worker, if it would fit in a fresh one. */
  def leftoverInTheWay(r: Request): Option[Leftover] = {
    def some(holdings: Holdings, bytes: Long) = Some(Leftover(bytes, holdings.largestOwner))
    if (r.account.holdings.bytes == 0) None
    else if (r.automatic) {
      val inTheWay = 0 < excessBytes(r) && excessBytes(r) <= r.leftovers.bytes
      if (inTheWay) some(r.leftovers, r.leftovers.bytes) else None
    } else {
      val leftoverBytes = sizing(r).leftoverBytes
      // Strangers and other tasks may leave, so they are no reason to fail a task that cannot move.
      val mostBytes =
        if (r.task.canRunAgain) capacity.mostBytes(r) + r.account.grantBytes
        else state.pythonBytes - r.account.contextBytes
      if (leftoverBytes > (mostBytes - r.ask.nestedBytes - demand(r).leaseBytes).max(0))
        some(r.leftovers, leftoverBytes)
      else if (r.namesakes.cappedBytes > r.account.grantBytes + demand(r).leaseBytes)
        some(r.namesakes, r.namesakes.bytes)
      else None
    }
  }
}

private object Needs {
  private val LeastStepBytes = 64 * MiB
}
