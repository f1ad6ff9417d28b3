package gpuarbiter.ledger.sizing

import gpuarbiter.budget.Sizes.{MiB, wholeMiB}
import gpuarbiter.ledger.Size
import gpuarbiter.ledger.state._

/**
 * Works out a request's [[Demand]].
 *
 * A lease counts what its own stage or name left in the worker. Other jobs' leftovers are charged
 * beside it: 2000 beside another job's model of 1500 costs 3500.
 */
private[ledger] final class Sizing(capacity: Capacity, r: Request) {
  import capacity.state
  import r.{account, ask, task}
  import Sizing._

  private val (own, leftovers) = (r.own, r.leftovers)
  private val profile = state.profile(task)
  private lazy val mostBytes = capacity.mostBytes(r)

  /** What it asks for with no guess at its future. */
  val bare: Demand = r.size match {
    case Size.Auto(_, moreBytes) => automatic(moreBytes)
    case Size.Exactly(bytes) => sized(bytes)
    case Size.All | Size.Fit => sized(atLeastOwn(allBytes))
    case Size.Share => sized(atLeastOwn(shareBytes))
  }

  /** The same, with what its profile says that an automatic lease will come to need. */
  lazy val padded: Demand =
    if (!r.size.isInstanceOf[Size.Auto] || r.droppedMargins || ask.optional) bare
    else withNextPeak(withUntrackedMargin(bare))

  /** As much of `wantedBytes` as could ever fit on top of `takenBytes`. */
  private def upTo(takenBytes: Long, wantedBytes: Long) =
    if (wantedBytes <= 0) 0 else wantedBytes.min(mostBytes - takenBytes).max(0)

  /** The most untracked memory of such tasks. Ranks run together, so none can wait for another's. */
  private def learnedBytes(otherStages: Boolean): Long =
    if (task.barrier && r.measured) 0
    else profile.peers(task.info, otherStages).foldLeft(0L)(_ max _.untrackedBytes)

  private def learnedBytes: Long = learnedBytes(otherStages = state.profileApplies(r))

  // Leases with a size

  /** The leftovers that it must have room beside. A guess must not fail a task for good. */
  def leftoverBytes: Long =
    leftoverArrayBytes + (if (state.pidsHidden && !task.canRunAgain) 0
                          else large(r.untrackedLeftoverBytes))

  /** Untracked memory up to a context's size may be only a large context. */
  private def large(untrackedBytes: Long) =
    if (untrackedBytes > account.contextBytes) untrackedBytes else 0L

  /** With the cache that they may be keeping from being freed. */
  private def leftoverArrayBytes =
    if (leftovers.cappedBytes > 0) leftovers.cappedBytes + ask.pinnedBytes else 0

  private def sized(bytes: Long): Demand = {
    val besideBytes = leftovers.cappedBytes + upTo(bytes + leftovers.cappedBytes, ask.pinnedBytes)
    val capBytes = bytes + besideBytes
    val reserveBytes = upTo(capBytes, wantedReserveBytes).max(leastReserveBytes(capBytes))
    Demand(bytes, besideBytes, reserveBytes, leastBytes = bytes)
  }

  /** Its worker's untracked memory that is another job's, or where pids are hidden may be. */
  private def notItsOwnBytes =
    if (state.pidsHidden && large(r.untrackedLeftoverBytes) > 0) account.untrackedBytes
    else (r.untrackedLeftoverBytes + account.doubtBytes).min(account.untrackedBytes)

  /**
   * What is set aside if it can be: that memory, and any excess over `contextSize` that earlier tasks
   * of its code have shown. A re-run leaves out the excess, which may be why it had no room.
   */
  private def wantedReserveBytes =
    if (r.size.whole) account.untrackedBytes
    else if (task.info.attempt > 0) notItsOwnBytes
    else notItsOwnBytes + learnedBytes.min(account.contextBytes)

  /**
   * What it waits for, however long. That can end in a kill, so a task that cannot run again waits
   * only for what could ever fit beside its cap.
   */
  private def leastReserveBytes(capBytes: Long) =
    if (task.canRunAgain) large(notItsOwnBytes)
    else {
      val roomBytes = state.pythonBytes - account.contextBytes - ask.nestedBytes - capBytes
      large(r.untrackedLeftoverBytes).min(roomBytes)
    }

  /**
   * "all" makes do with what is left beside leftovers, unless they are large and a fresh worker can
   * be had. Below 2048 MiB it waits rather than shrink further.
   */
  private def allBytes: Long = {
    val moves = task.canRunAgain && leftoverBytes > account.contextBytes
    val keptBytes = if (moves) 0 else leftoverArrayBytes + account.untrackedBytes
    val leastBytes = (capacity.within(r, state.pythonBytes) - keptBytes).min(SmallestShareBytes)
    wholeMiB((mostBytes - keptBytes).max(leastBytes)).max(MiB)
  }

  private def shareBytes: Long = {
    val slotBytes = (state.capacityBytes - state.rapidsKeepsBytes(_.usualBytes)) / task.info.slots
    wholeMiB(slotBytes - account.contextBytes).max(SmallestShareBytes).min(allBytes)
  }

  private def atLeastOwn(bytes: Long): Long = {
    val ownBytes = own.cappedBytes + (own.untrackedBytes - account.doubtBytes).max(0)
    val largestBytes = wholeMiB(capacity.within(r, state.pythonBytes))
    bytes.max(wholeUp(ownBytes - account.grantBytes).min(largestBytes))
  }

  // Automatic leases

  /** All that the worker has alive, and the allocation in hand. */
  private def automatic(moreBytes: Long): Demand = {
    val nowBytes = (wholeUp((own.cappedBytes + moreBytes).max(1)) - account.grantBytes).max(0)
    // A task that runs again waits for what it needed before, rather than come to the same halt.
    val earlierBytes = profile.earlier(task.info).foldLeft(0L)(_ max _.leaseBytes)
    val bytes = wholeMiB(upTo(leftovers.bytes, earlierBytes - account.grantBytes)).max(nowBytes)
    // Another thread's allocation passes for cache until it is complete.
    val cacheBytes = (account.heldBytes - account.holdings.cappedBytes).max(0)
    val besideBytes = leftovers.cappedBytes + ask.pinnedBytes.min(cacheBytes)
    val wantedBytes =
      if (task.alone) state.pythonBytes
      else account.untrackedBytes.max(r.untrackedLeftoverBytes + learnedBytes)
    val sparedBytes = if (task.alone && task.sparesNeighbours) nextDoorBytes else 0
    val reserveBytes = upTo(bytes + besideBytes + sparedBytes, wantedBytes)
      .max(if (moreBytes > 0) account.untrackedBytes else 0)
    Demand(
      leaseBytes = bytes,
      besideBytes = besideBytes,
      reserveBytes = reserveBytes,
      leastBytes = nowBytes + besideBytes,
      expectedBytes = if (task.alone) reserveBytes else measuredBytes,
      measuring = r.measured && !profile.sized && state.readable
    )
  }

  /**
   * A measured library has no allocation in hand, so what tasks of its own stage have shown stands
   * for one. A first attempt stops waiting for that once profiles have lapsed.
   */
  private def measuredBytes: Long = {
    val bytes = learnedBytes(otherStages = false)
    val waits = r.measured && bytes > 0 && (state.profileApplies(r) || task.info.attempt > 0)
    if (waits) leftovers.untrackedBytes + bytes else 0
  }

  /** A guess never takes RAPIDS's share, nor `keptBytes`. */
  private def guess(demand: Demand, wantedBytes: Long, keptBytes: Long = 0) =
    wholeMiB(upTo(demand.bytes + state.rapidsShareBytes + keptBytes, wantedBytes))

  /** Unknown code gets all that is free, and so runs alone. Code that has failed gets a quarter more. */
  private def withUntrackedMargin(demand: Demand): Demand = {
    val wantedBytes =
      if (demand.measuring) state.pythonBytes
      else if (profile.has(Mark.Failed)) r.untrackedLeftoverBytes + learnedBytes * 5 / 4
      else 0
    if (wantedBytes <= demand.reserveBytes) demand
    else {
      val moreBytes = guess(demand, wantedBytes - demand.reserveBytes, keptBytes = busyBytes)
      demand.copy(reserveBytes = demand.reserveBytes + moreBytes)
    }
  }

  /** What it cannot have without closing a worker, or waiting for another job. */
  private def busyBytes = capacity.accounts
    .filterNot(a => a.phase == Phase.Staying || a.task.contains(task))
    .map(a => if (a.task.forall(_.code == task.code)) a.residentBytes else a.chargeBytes)
    .sum + nextDoorBytes

  private def nextDoorBytes =
    state.neighbourBytes + state.tenancy.neighbours.wanting.map(_.standing.wantBytes).sum

  /**
   * It asks at once for the smallest peak of its code that covers its need, and so holds nothing
   * while it waits. Otherwise a new worker would load half of a model, and be in the way of the
   * worker with the whole. Until the first task has finished, a cold one goes by the largest so far.
   */
  private def withNextPeak(demand: Demand): Demand = {
    val bytes = account.grantBytes + demand.leaseBytes
    val peak = profile
      .peakCovering(bytes)
      .orElse(profile.peakSoFar.filterNot(_ => capacity.groupOf(r).warm))
      .filter(_ => !task.barrier && state.profileApplies(r))
    demand.copy(leaseBytes =
      demand.leaseBytes + peak.fold(0L)(p => guess(demand, wholeUp(p) - bytes)))
  }
}

private object Sizing {
  private val SmallestShareBytes = 2048 * MiB

  private def wholeUp(bytes: Long) = wholeMiB(bytes + MiB - 1)
}
