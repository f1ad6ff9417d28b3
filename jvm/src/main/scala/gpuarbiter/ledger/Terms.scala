package gpuarbiter.ledger

import gpuarbiter.budget.Sizes.{MiB, wholeMiB}

/**
 * The terms on which a request would be granted now.
 *
 * A lease counts what its own stage or name left in the worker. What others left is charged beside
 * it: a lease of 2000 on a worker with another job's 1500 model costs 3500. Where that cannot fit,
 * the lease has to count that too, and is *cramped*.
 */
private[ledger] final class Terms(capacity: Capacity, request: Request) {
  import request.{ask, task, worker}
  import capacity.state

  private val (own, others) = worker.holdings.split(request.owner)

  /** The most that this worker's leases, and all beside them, could have of `partBytes`. */
  private def room(partBytes: Long): Long =
    partBytes / task.info.barrierTasks.max(1) - worker.contextBytes - worker.grantBytes

  private lazy val roomBytes = {
    // A sibling's grant may be unused: only its recall tells.
    val siblings =
      capacity.siblings(request).map(w => if (w.exact) w.chargeBytes else w.floorBytes)
    val rapidsBytes = (if (ask.size == Size.All) state.sparedBytes(_.besideAllBytes) else 0L)
      .max(request.withheldBytes)
    room(state.capacityBytes - rapidsBytes - capacity.queuedBarrierBytes(request)) - siblings.sum
  }

  val leaseBytes: Long = ask.size match {
    case Size.Exactly(bytes) => bytes
    case Size.All | Size.Fit => atLeastCounted(allBytes)
    case Size.Share =>
      val partBytes = state.capacityBytes - state.sparedBytes(_.usualBytes)
      val shareBytes = partBytes / task.info.slots - worker.contextBytes
      atLeastCounted(wholeMiB(shareBytes).max(Terms.SmallestShareBytes).min(allBytes))
  }

  /**
   * "all" is Python's part less other processes, this task's other workers, and the worker's own
   * unseen memory. Below 2048 MiB the request waits rather than shrink further.
   */
  private def allBytes: Long = {
    val mostBytes = if (state.observing) Long.MaxValue else room(state.ceilingBytes)
    val leastBytes = (mostBytes - worker.unseenBytes).min(Terms.SmallestShareBytes)
    wholeMiB((roomBytes - worker.unseenBytes).max(leastBytes)).max(MiB)
  }

  private def atLeastCounted(bytes: Long): Long = {
    val countedBytes = own.cappedBytes + (own.unseenBytes - worker.guess.doubtBytes).max(0)
    bytes.max(wholeMiB((countedBytes - worker.grantBytes + MiB - 1).min(room(state.ceilingBytes))))
  }

  private val leasesBytes = worker.grantBytes + leaseBytes

  private def upTo(takenBytes: Long)(wantedBytes: Long): Long =
    if (wantedBytes <= 0) 0 else wantedBytes.min(roomBytes - leaseBytes - takenBytes).max(0)

  private val othersBesideBytes =
    if (upTo(0)(others.cappedBytes) == others.cappedBytes) others.cappedBytes else 0

  /** What the cap allows beyond the leases: others' arrays, and cache that cannot be freed. */
  val besideBytes: Long = othersBesideBytes + upTo(othersBesideBytes)(ask.pinnedBytes)

  /** With pids hidden: the most unseen memory that the worker could have after this lease. */
  def guess: Guess = {
    val before = worker.guess
    val earlierBytes = if (worker.unrelated(request)) before.mostBytes else before.earlierBytes
    val mostBytes = before.mostBytes.max(earlierBytes + leasesBytes + besideBytes)
    before.copy(mostBytes = mostBytes, earlierBytes = earlierBytes)
  }

  private def earlierBytes = if (guess.earlierBytes > 0) guess.earlierBytes + guess.overBytes else 0

  private val othersUnseenBytes =
    if (state.pidsHidden) worker.unseenBytes.min(earlierBytes).max(others.unseenBytes)
    else others.unseenBytes

  /** What is set aside beyond the cap: others' memory that it does not cover, and expected overruns. */
  val reserveBytes: Long = {
    val overrunBytes = state.overruns.get(ask.name).fold(0L)(_.bytes)
    val doubtBytes = worker.guess.doubtBytes.min(worker.unseenBytes)
    val wantedBytes =
      if (ask.size.whole) worker.unseenBytes
      else
        (othersUnseenBytes + overrunBytes).max(doubtBytes) + others.cappedBytes - othersBesideBytes
    // Doubt is settled by a preemption, which a barrier task cannot have, nor a context deserve.
    val firm = doubtBytes > worker.contextBytes && !task.barrier
    upTo(besideBytes)(wantedBytes).max(if (firm) doubtBytes else 0)
  }

  /** The worker's context and leases, this one included. */
  def leastBytes: Long = worker.contextBytes + leasesBytes

  /** What the worker needs of Python's part. */
  def needBytes: Long = leastBytes + besideBytes + reserveBytes

  /**
   * Others' unseen memory that the lease has to count. A little is only a context, unless pids are
   * hidden and the rest of it may be passing for a stranger's.
   */
  private def unseenInsideBytes = {
    val littleBytes = if (state.pidsHidden && state.shortfallBytes > 0) 0 else worker.contextBytes
    if (othersUnseenBytes > littleBytes) (othersUnseenBytes - reserveBytes).max(0) else 0
  }

  /** All that others left that the lease has to count. */
  def crampedBytes: Long = others.cappedBytes - othersBesideBytes + unseenInsideBytes

  /** What the cap is to differ from the leases by. A mere guess must not fail a task for good. */
  def capChangeBytes: Long =
    besideBytes - (if (task.canRunAgain || !state.pidsHidden) unseenInsideBytes else 0)

  /** Cache that earlier tasks have pinned, and that the lease has to count. */
  def pinnedInsideBytes: Long =
    if (worker.grantedInTask) 0 else ask.pinnedBytes - (besideBytes - othersBesideBytes)

  /** What earlier stages left under this name, which may be the same model or another job's. */
  def namesakes: Holdings = Holdings(own.parts.filter(_.owner match {
    case Owner.Lease(stageId, _) => stageId != task.info.stage.id
    case _ => false
  }))

  def cramped: Boolean = crampedBytes > 0 || pinnedInsideBytes > 0 ||
    namesakes.cappedBytes > state.noiseBytes || namesakes.unseenBytes > worker.contextBytes

  /** The terms are worse for unseen memory that the worker may have freed since the last reading. */
  def provisional: Boolean =
    state.following && worker.unseenBytes > 0 && !worker.open && !worker.leasesRead &&
      (unseenInsideBytes > 0 || ask.size.whole)

  /** What others left leaves the lease no room at all. */
  def crowdedOut: Boolean =
    crampedBytes > 0 && crampedBytes + own.cappedBytes > leasesBytes && !provisional

  def largestOtherOwner: Option[Owner] = others.largestOwner
}

private[ledger] object Terms {
  val SmallestShareBytes: Long = 2048 * MiB
}
