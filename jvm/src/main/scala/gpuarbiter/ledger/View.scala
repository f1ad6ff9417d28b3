package gpuarbiter.ledger

import gpuarbiter.ledger.Sizes.{MiB, wholeMiB}

/** Workers that finish together or not at all: a task's, or a barrier stage's. */
private[ledger] final class Party(val workers: List[Worker]) {
  val tasks: List[Task] = workers.flatMap(_.task).distinct
  val requests: List[Request] = workers.flatMap(_.request)
  val chargeBytes: Long = workers.map(_.chargeBytes).sum
  val floorBytes: Long = workers.map(_.floorBytes).sum
  val inside: Boolean = workers.exists(_.grantBytes > 0)

  def info: TaskInfo = tasks.head.info
  def barrier: Boolean = tasks.head.barrier
  def claimBytes: Long = tasks.head.stage.claimBytes * info.barrierTasks.max(1)
}

/** Sums over the books, taken once so that a pass is linear. Stale after any change to them. */
private[ledger] final class View(val books: Books) {
  val workers: List[Worker] = books.workers.values.toList
  val freeBytes: Long = books.capacityBytes - books.chargeBytes
  val floorBytes: Long = workers.map(_.floorBytes).sum

  private def key(task: Task): AnyRef = if (task.barrier) task.stage else task

  private val byKey: Map[AnyRef, Party] =
    workers.filter(_.task.isDefined).groupBy(w => key(w.task.get)).map { case (key, members) =>
      key -> new Party(members)
    }

  /** In order of their first task's start. */
  lazy val parties: List[Party] = byKey.values.toList.sortBy(_.info.id)

  def partyOf(request: Request): Party = byKey(key(request.task))

  /** The other workers of the request's task: the UDFs chained with it. */
  def siblings(request: Request): List[Worker] =
    partyOf(request).workers.filter(w => w != request.worker && w.task.contains(request.task))

  /** The size of the lease, were it granted now. */
  def leaseBytes(request: Request): Long = request.ask.size match {
    case Size.Exactly(bytes) => bytes
    case Size.All => allBytes(request)
    case Size.Share =>
      val share = books.capacityBytes / request.task.info.slots - request.worker.contextBytes
      wholeMiB(share).max(View.SmallestShareBytes).min(allBytes(request))
  }

  /** Strangers and siblings shrink "all" only so far: then it waits for them. */
  private def allBytes(request: Request): Long = {
    def room(partBytes: Long): Long = partBytes / request.task.info.barrierTasks.max(1) -
      request.worker.contextBytes - request.worker.grantBytes
    // A sibling's grant may be unused: only its recall tells.
    val beside = siblings(request).map(w => if (w.confirmed) w.chargeBytes else w.floorBytes)
    val now = room(books.capacityBytes - queuedBarrierBytes(partyOf(request))) - beside.sum
    val most = if (books.observing) Long.MaxValue else room(books.ceilingBytes)
    wholeMiB(now.max(most.min(View.SmallestShareBytes))).max(MiB)
  }

  /** Waiting barrier tasks can be neither preempted nor retired, so their contexts stay. */
  private def queuedBarrierBytes(except: Party): Long =
    queuedBarriers.filter(_ != except).map(_.floorBytes).sum

  private lazy val queuedBarriers =
    byKey.values.filter(p => p.barrier && p.requests.nonEmpty).toList

  /** The worker's context and leases, this one included. */
  def needBytes(request: Request): Long =
    request.worker.contextBytes + request.worker.grantBytes + leaseBytes(request)

  /** What granting the request adds to the charges. */
  def extraBytes(request: Request): Long = {
    val worker = request.worker
    needBytes(request).max(worker.contextBytes + worker.heldBytes) - worker.chargeBytes
  }

  def fits(request: Request): Boolean = extraBytes(request) <= freeBytes

  /** Contexts and kept memory leave no room for it, even with every block ended. */
  def excludedByFloors(request: Request): Boolean =
    floorBytes - request.worker.floorBytes + needBytes(request) > books.capacityBytes

  /** Strangers leave no room for it, whatever our own workers do. */
  def excludedByStrangers(request: Request): Boolean = needBytes(request) > books.capacityBytes

  /** The least with which a waiting party can take its next step. */
  def leastBytes(party: Party): Long =
    party.workers.map(w => w.contextBytes + w.grantBytes).sum + party.requests.map(leaseBytes).min
}

private[ledger] object View {
  val SmallestShareBytes: Long = 2048 * MiB
}
