package gpuarbiter.ledger.sim

import scala.collection.mutable

import gpuarbiter.ledger.{Decision, Event, Shortage}

/**
 * A RAPIDS pool that lends, with RAPIDS's way of handling a lack of memory: spill, block, and when
 * every task is blocked, roll one back and at last split.
 *
 * @param grew called when it has taken more of the card
 * @param split called when a task has had to split, which many of RAPIDS's steps do not survive
 */
final class SimPool(sizeBytes: Long, send: Event => Unit, grew: () => Unit, split: () => Unit) {
  val inbox = new Wire[Decision.ForRapids]

  /** What fragments keep from being trimmed. */
  var pinnedBytes = 0L

  /** It fails to take anything off the pool, and can only take back. */
  var broken = false
  var reservedBytes: Long = sizeBytes
  var takenBytes = 0L

  private var order = Decision.Borrow(0, 0)
  private var answered = Option(order)
  private var advice = Decision.AwaitLoan(worthIt = true)
  private var spillableBytes, shortages, nowMs = 0L
  private val scans = mutable.Map.empty[SimTask, Long]
  private var reported = Set.empty[Shortage]
  private var reportedQueue = Event.Semaphore(Set.empty, Set.empty)
  private val held = mutable.Map.empty[SimTask, Long].withDefaultValue(0)
  private val short = mutable.LinkedHashMap.empty[SimTask, Shortage]
  private val rolledBack, splitting = mutable.Set.empty[SimTask]
  private var semaphore = Option.empty[SimTask]
  private val queued = mutable.Set.empty[SimTask]

  def lentBytes: Long = sizeBytes - limitBytes.max(reservedBytes)

  def holdsUp(task: SimTask): Boolean = short.contains(task) || queued(task)

  /** What cannot spill is held by a task that can never finish. */
  def heldInVain: Boolean = held.exists { case (task, n) => n > 0 && !task.stage.plan.feasible }

  private def limitBytes = sizeBytes - takenBytes

  private def usedBytes = held.values.sum + spillableBytes

  /** Brings what the task cannot spill up to `bytes`, and returns whether it may go on. */
  def hold(task: SimTask, bytes: Long): Boolean = {
    spill(usedBytes - held(task) + bytes - limitBytes)
    val fits = bytes <= held(task) || usedBytes - held(task) + bytes <= limitBytes
    val done = splitting.remove(task) || fits && !rolledBack(task)
    if (done) short -= task
    else if (!short.contains(task)) {
      shortages += 1
      short(task) = Shortage(shortages, Some(task.id))
    }
    if (done && fits) held(task) = bytes
    reserve()
    done
  }

  /** What the task holds becomes a batch that can be spilled. */
  def cache(task: SimTask): Unit = spillableBytes += held.remove(task).getOrElse(0L)

  /**
   * Reads `bytes` of batches that it keeps as spillable. Those that have been spilled, or that have
   * no room, cost 1 ms for each MiB, as a disk of 1 GB/s would. Returns whether it is done.
   */
  def scan(task: SimTask, bytes: Long): Boolean = {
    val endMs = scans.getOrElseUpdate(
      task, {
        val missingBytes = (bytes - spillableBytes).max(0)
        val readBytes = missingBytes.min(limitBytes - usedBytes).max(0)
        spillableBytes += readBytes
        if (readBytes < missingBytes) send(Event.Spilled(missingBytes - readBytes))
        reserve()
        nowMs + (missingBytes >> 20)
      }
    )
    nowMs >= endMs && scans.remove(task).isDefined
  }

  private def reserve(): Unit = if (usedBytes > reservedBytes) {
    reservedBytes = usedBytes
    grew()
  }

  def acquire(task: SimTask): Boolean = {
    semaphore = semaphore.orElse(Some(task))
    if (semaphore.contains(task)) queued -= task else queued += task
    !queued(task)
  }

  def release(task: SimTask): Unit = semaphore = semaphore.filter(_ != task)

  def end(task: SimTask): Unit = {
    release(task)
    held -= task
    short -= task
    queued -= task
    splitting -= task
    rolledBack.clear()
  }

  /** @param busy whether RAPIDS takes a task that it has not blocked to be running */
  def step(nowMs: Long, running: List[SimTask], busy: SimTask => Boolean): Unit = {
    this.nowMs = nowMs
    inbox.deliver(nowMs) {
      case borrow: Decision.Borrow => order = borrow
      case latest: Decision.AwaitLoan =>
        if (advice.worthIt && !latest.worthIt) rolledBack.clear()
        advice = latest
    }
    lend()
    if (short.values.toSet != reported) send(Event.RapidsShort(short.values.toSet))
    reported = short.values.toSet
    val queue = Event.Semaphore(queued.map(_.id).toSet, semaphore.map(_.id).toSet)
    if (queue != reportedQueue) send(queue)
    reportedQueue = queue
    if (nowMs % 500 == 0) send(Event.RapidsUsed(usedBytes))
    def blocked(t: SimTask) = short.contains(t) || queued(t) || advice.inPython(t.id) || !busy(t)
    if (running.forall(blocked)) breakDeadlock()
  }

  private def lend(): Unit = {
    if (order.bytes < takenBytes) {
      takenBytes = order.bytes
      rolledBack.clear()
    }
    if (!broken) {
      spill(usedBytes - (sizeBytes - order.bytes))
      takenBytes = order.bytes.min(sizeBytes - usedBytes)
      reservedBytes = reservedBytes.min(limitBytes.max(pinnedBytes))
      if (!answered.contains(order)) send(Event.Lent(order.number, lentBytes))
      if (lentBytes >= order.bytes) answered = Some(order)
    }
  }

  private def breakDeadlock(): Unit = {
    val guarded = takenBytes > 0 && advice.worthIt && !broken
    val blocked = short.keys.toList.filterNot(rolledBack)
    if (blocked.size > (if (guarded) 1 else 0)) {
      rolledBack += blocked.last
      held -= blocked.last
    } else if (!guarded && short.nonEmpty && splitting.isEmpty) {
      splitting += short.keys.head
      rolledBack -= short.keys.head
      if (takenBytes > 0 && !broken) split()
    }
  }

  private def spill(wantedBytes: Long): Unit = if (wantedBytes > 0 && spillableBytes > 0) {
    val bytes = wantedBytes.min(spillableBytes)
    spillableBytes -= bytes
    if (takenBytes > 0 || order.bytes > 0) send(Event.Spilled(bytes))
  }
}
