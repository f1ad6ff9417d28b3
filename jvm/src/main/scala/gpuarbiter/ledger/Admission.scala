package gpuarbiter.ledger

/**
 * Chooses the next request to grant. A worker is *warm* once it has a CUDA context, and a request
 * is *cold* if granting it would add a task's first context to the card.
 */
private[ledger] final class Admission(capacity: Capacity) {
  import capacity.state

  private val candidates = state.waiting.toList.filterNot { r =>
    // With pids hidden, the card shows what strangers hold only once our contexts are off it.
    val testing = state.elapsedMs(state.testingStrangersMs) < state.timing.preemptMs
    state.doomed(r.task) || testing && !r.worker.warm
  }

  private val banker = new Banker(capacity)

  /**
   * Others may take only what this request does not need. A request that lacks a context or its
   * model would only displace a worker that has them and does the same work. So it can be first
   * only if it is unusually large, or starving.
   */
  val first: Option[Request] = (candidates.filter(growing) ::: candidates).find { r =>
    (!cold(r) && !lacksModel(r) || unusual(r) || starving(r)) && capacity.withinReach(r)
  }

  def next: Option[Request] = fitting.find(r => !capacity.awaitsLoan(r) && admits(r))

  /** The request to borrow for. Others may pass it with what has been lent so far. */
  def borrower: Option[Request] =
    if (state.split.lends) fitting.find(r => capacity.awaitsLoan(r) && admits(r)) else None

  private def admits(r: Request): Boolean = yieldsToRapids(r) && (r.waived || {
    (first.contains(r) || leavesRoomForFirst(r) && leavesRoomForUsual(r)) && banker.allows(r) &&
    leavesRapidsHalf(r)
  })

  /** Order: tasks that hold memory, the first, warm workers, cold ones; within each, by age. */
  def fitting: List[Request] = candidates.filter(capacity.fits).sortBy { r =>
    if (capacity.midway(r)) 0 else if (first.contains(r)) 1 else if (cold(r)) 3 else 2
  }

  private def growing(r: Request): Boolean = r.automatic && capacity.midway(r)

  private def cold(r: Request): Boolean = capacity.groupOf(r).chargeBytes == 0

  /** Other workers have loaded its lease's model, and there is no room for one more copy. */
  private def lacksModel(r: Request): Boolean = {
    def loaded(w: Worker) = w.lease.contains(r.owner) && w.residentBytes > state.noiseBytes
    capacity.excludedByFloors(r) && !capacity.midway(r) && !loaded(r.worker) &&
    capacity.workers.exists(loaded)
  }

  private def unusual(r: Request): Boolean = {
    val usualBytes = r.task.stage.needs.largestBytes
    usualBytes > 0 && r.task.needs.largestBytes > usualBytes
  }

  private def starving(r: Request): Boolean = r.preemptedFor || growing(r) ||
    r.ask.timeoutMs.exists(state.elapsedMs(r.sinceMs) >= _ / 2) ||
    state.elapsedMs(r.sinceMs) >= state.timing.starvationMs &&
    capacity.workers.exists(_.lease.exists(_.stageId != r.owner.stageId))

  /**
   * The first request must fit once the blocks that began before it have ended. Warm workers may
   * ignore that for one round of the slots, which packs the card better. They also go on while
   * contexts and models alone keep it out, so that their tasks end and they can be closed.
   */
  private def leavesRoomForFirst(r: Request): Boolean = first.forall { f =>
    def patient = f.passes < f.task.info.slots && !starving(f) || capacity.excludedByFloors(f)
    def stayingBytes = capacity.workers.filter(w => w != f.worker && w != r.worker).map { w =>
      if (w.grantedMs > f.sinceMs) w.chargeBytes else w.floorBytes
    }
    capacity.midway(r) && !pauses(r, f) || !cold(r) && patient ||
    !(r.automatic && growing(f)) &&
    stayingBytes.sum + capacity.needBytes(r) + capacity.needBytes(f) <= state.capacityBytes
  }

  /**
   * Threads whose blocks overlap would never let go. But a lease may be waiting for another thread's,
   * so that one pauses only in spells: from 1 s to 2 s of the first's wait, 4 to 8, 16 to 32 and so on.
   */
  private def pauses(r: Request, f: Request): Boolean =
    r.worker.grantBytes > 0 && r.ask.nestedBytes == 0 && !r.worker.parked &&
      BigInt(state.elapsedMs(f.sinceMs) / 1000).bitLength % 2 == 1

  /** A context stays until its worker exits, so it must leave room for what its stage often needs. */
  private def leavesRoomForUsual(r: Request): Boolean = !cold(r) || {
    val roomBytes = state.capacityBytes - r.worker.contextBytes
    !(r.automatic && capacity.crowded(r.task.stage.smallestBytes, Some(r.worker))) &&
    r.task.stage.needs.largestBytes.min(roomBytes) <=
      roomBytes - capacity.floorBytes + mostResidentBytes
  }

  /** A lease counts the model that its worker already holds. */
  private lazy val mostResidentBytes = capacity.workers.map(_.residentBytes).max

  /** While RAPIDS waits for the loan to come back, no task may enter a block. */
  private def yieldsToRapids(r: Request): Boolean =
    !Loans.outlasted(state, r) || capacity.groupOf(r).inside

  /**
   * RAPIDS keeps its usual half, unless the request is for "all" or could not fit beside that by
   * waiting. A task that is on the card already cannot wait for other tasks' contexts and models.
   */
  private def leavesRapidsHalf(r: Request): Boolean = !state.split.lends || {
    val group = capacity.groupOf(r)
    val sparedBytes = state.sparedBytes(_.usualBytes)
    def stayingBytes =
      if (group.chargeBytes == 0) 0
      else capacity.workers.filter(w => w != r.worker && w.task.isDefined).map(_.floorBytes).sum
    capacity.cautiousBytes(r) + sparedBytes <= capacity.freeBytes || r.ask.size.whole ||
    group.inside || capacity.needBytes(r) + stayingBytes + sparedBytes > state.capacityBytes
  }
}
