package gpuarbiter.ledger

import scala.collection.mutable

import gpuarbiter.ledger.Timing._

/** What a stage's requests have taught us. */
private[ledger] final class Stage {
  var runningTasks = 0
  var endedMs: Long = Never

  /** The most that one worker has needed. */
  var largestBytes = 0L

  /** The least that one worker has needed. */
  var smallestBytes: Long = Long.MaxValue

  /** The most that one task has needed in overlapping leases, contexts included. */
  var claimBytes = 0L
}

private[ledger] final class Task(val info: TaskInfo, val stage: Stage) {
  var killed = false
  var preemptedMs: Long = Never

  /** What its latest request needed, context included. */
  var askedBytes = 0L

  def barrier: Boolean = info.barrierTasks > 0
}

private[ledger] final class Request(
    val worker: Worker,
    val task: Task,
    val ask: Ask,
    val sinceMs: Long) {

  /** A younger request of another stage has been granted. */
  var passedOver = false

  /** It was in a knot for which a task was preempted. */
  var preemptedFor = false
}

/** The account of one process, from its first request until it exits. */
private[ledger] final class Worker(val pid: Int, var contextBytes: Long) {
  var task: Option[Task] = None
  var request: Option[Request] = None
  var lastAskId: Option[Long] = None
  var leaseName = ""

  /** It has had a grant, so it may have a CUDA context. */
  var warm = false
  var grantBytes = 0L
  var heldBytes = 0L

  /** What it had alive when last outside a block: a model, or a forgotten array. */
  var keptBytes = 0L

  /** It has spoken since its last grant, so `grantBytes` is the sum of its open leases. */
  var confirmed = true
  var reportedMs: Long = Never
  var measuredMs: Long = Never
  var parked = false
  var activeMs: Long = Never
  var idleSinceMs: Long = Never

  var recallUnanswered = false
  var recalledMs: Long = Never
  var retiredMs: Long = Never
  var putDownBytes = 0L
  var putDownMs: Long = Never

  def chargeBytes: Long = (if (warm) contextBytes else 0) + grantBytes.max(heldBytes)

  /** The part of its charge that only its exit is sure to give back. */
  def floorBytes: Long = chargeBytes.min(contextBytes + keptBytes)

  /** It waits in the thread that opened all its leases, so it can release nothing. */
  def blocked: Boolean = request.exists(_.ask.nestedBytes >= grantBytes)
}

/** The ledger's state, which the rules read. */
private[ledger] final class Books(var split: Split, val observing: Boolean) {
  var nowMs = 0L
  var strangerBytes = 0L
  var counters: Counters = Counters()

  /** When memory last came back, or a holder last worked. */
  var progressMs: Long = Never
  var blockedElsewhere = Set.empty[Long]

  val stages = mutable.HashMap.empty[StageId, Stage]
  val tasks = mutable.HashMap.empty[Long, Task]
  val workers = mutable.LinkedHashMap.empty[Int, Worker]

  /** Oldest first. */
  val waiting = mutable.LinkedHashSet.empty[Request]

  /** The most that Python could ever have. */
  def ceilingBytes: Long = split.pythonBytes

  /** What Python can have beside today's strangers. */
  def capacityBytes: Long = (ceilingBytes - strangerBytes).max(0)

  def chargeBytes: Long = workers.valuesIterator.map(_.chargeBytes).sum

  def elapsedMs(sinceMs: Long): Long = nowMs - sinceMs

  /** Killed or about to be: it gets nothing more, and what it has is on its way back. */
  def doomed(task: Task): Boolean = task.killed || elapsedMs(task.preemptedMs) < PreemptMs
}
