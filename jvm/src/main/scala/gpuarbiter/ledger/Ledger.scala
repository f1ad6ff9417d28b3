package gpuarbiter.ledger

import scala.collection.mutable

import gpuarbiter.ledger.Decision._
import gpuarbiter.ledger.Event._
import gpuarbiter.ledger.Timing._

/**
 * Shares Python's part of one GPU among worker processes. Events go in and decisions come out: it
 * has no I/O, threads or clock, and is not thread-safe.
 *
 * A worker is charged context + max(grant, held) until it exits, and no grant takes the charges
 * above Python's part: of 10000 MiB, with contexts of 600, two workers can lease 4400 each. Every
 * request ends in exactly one `Grant` or `Refuse`, so long as `Tick` keeps coming.
 *
 * @param place where this is, for messages: "executor 3 (Tesla T4)"
 * @param observing keep the books, but grant every request at once
 */
final class Ledger(split: Split, place: String, stallTimeoutMs: Long, observing: Boolean = false) {
  private val books = new Books(split, observing)
  private val tally = new Tally(maxNames = 200)
  private var counters = Counters()
  private val decisions = mutable.ListBuffer.empty[Decision]

  def handle(event: Event, nowMs: Long): List[Decision] = {
    require(nowMs >= books.nowMs, "time runs backwards")
    books.nowMs = nowMs
    record(event)
    if (books.waiting.nonEmpty) admit()
    if (books.waiting.nonEmpty) expire()
    if (books.waiting.nonEmpty) reclaim(event == Tick)
    val result = decisions.toList
    decisions.clear()
    result
  }

  def hasWaiters: Boolean = books.waiting.nonEmpty

  def barrierWait: Option[BarrierWait] = new Knots(view).barrierWait

  /** A line on the oldest request, if it has waited that long. */
  def longWait(atLeastMs: Long): Option[String] = books.waiting.headOption.collect {
    case r if books.elapsedMs(r.sinceMs) >= atLeastMs => wording.longWait(r)
  }

  def snapshot: Snapshot = {
    val now = view
    val workers = now.workers.map { w =>
      Snapshot.Account(
        w.pid,
        w.leaseName,
        w.task.map(_.info),
        if (w.warm) w.contextBytes else 0,
        w.grantBytes,
        w.heldBytes,
        w.chargeBytes)
    }
    val waiters = books.waiting.toList.map { r =>
      val waitedMs = books.elapsedMs(r.sinceMs)
      Snapshot.Waiter(r.worker.pid, r.ask.name, r.task.info, now.leaseBytes(r), waitedMs)
    }
    Snapshot(books.split, books.strangerBytes, workers, waiters, counters)
  }

  /** The statistics gathered since the last call. */
  def takeLeaseStats(): Map[String, LeaseStats] = try tally.toMap
  finally tally.clear()

  private def view = new View(books)

  private def wording = new Wording(view, place)

  private def record(event: Event): Unit = event match {
    case TaskStarted(info) => if (!books.tasks.contains(info.id)) start(info)
    case TaskKilled(id) => books.tasks.get(id).foreach(kill(_, "its task was killed"))
    case TaskEnded(id) => books.tasks.get(id).foreach(end)
    case TaskUsedCpu(id) =>
      books.workers.values.filter(_.task.exists(_.info.id == id)).foreach(noteWork)
    case Asked(pid, taskId, ask, usage) =>
      val worker = books.workers.getOrElseUpdate(pid, new Worker(pid, books.split.contextBytes))
      if (!worker.lastAskId.contains(ask.id)) enqueue(worker, taskId, ask, usage)
    case report: Reported => books.workers.get(report.pid).foreach(hear(_, report))
    case Surveyed(leases) => leases.foreach { case (name, stats) => tally.add(name, stats) }
    case WorkerUsedCpu(pid) =>
      books.workers.get(pid).foreach { worker =>
        worker.activeMs = books.nowMs
        noteWork(worker)
      }
    case Measured(pid, usedBytes, sinceMs) =>
      books.workers.get(pid).foreach(measure(_, usedBytes, sinceMs))
    case WorkerGone(pid) =>
      books.workers.get(pid).foreach { worker =>
        cancel(worker, "its worker has exited")
        if (worker.chargeBytes > 0) books.progressMs = books.nowMs
        if (worker.retiredMs != Never)
          counters = counters.copy(retirements = counters.retirements + 1)
        books.workers -= pid
      }
    case Resized(newSplit, strangerBytes) =>
      books.split = newSplit
      books.strangerBytes = strangerBytes
    case BlockedElsewhere(taskIds) => books.blockedElsewhere = taskIds
    case Tick =>
      books.stages --= books.stages.toList.collect {
        case (id, s) if s.runningTasks == 0 && books.elapsedMs(s.endedMs) > StageMemoryMs => id
      }
  }

  private def start(info: TaskInfo): Unit = {
    val stage = books.stages.getOrElseUpdate(info.stage, new Stage)
    stage.runningTasks += 1
    books.tasks(info.id) = new Task(info, stage)
  }

  private def kill(task: Task, why: String): Unit = {
    task.killed = true
    books.workers.values.filter(_.task.contains(task)).foreach(cancel(_, why))
  }

  /** Its workers stay charged: one may still be inside a block, and all have contexts. */
  private def end(task: Task): Unit = {
    kill(task, "its task has ended")
    books.workers.values.filter(_.task.contains(task)).foreach(assign(_, None))
    books.tasks -= task.info.id
    task.stage.runningTasks -= 1
    task.stage.endedMs = books.nowMs
  }

  private def assign(worker: Worker, task: Option[Task]): Unit = if (worker.task != task) {
    worker.task = task
    worker.retiredMs = Never
    worker.parked = false
    worker.idleSinceMs = books.nowMs
    worker.activeMs = books.nowMs
    worker.recalledMs = Never
  }

  private def noteWork(worker: Worker): Unit =
    if (worker.chargeBytes > 0 && !worker.blocked) books.progressMs = books.nowMs

  private def enqueue(worker: Worker, taskId: Long, ask: Ask, usage: Usage): Unit = {
    cancel(worker, "its worker asked anew")
    worker.lastAskId = Some(ask.id)
    worker.recallUnanswered = false
    books.tasks.get(taskId) match {
      case None =>
        val message = s"${ask.name} got no lease: its task has ended."
        decisions += Refuse(worker.pid, ask.id, Refusal.Cancelled, message)
      case Some(task) =>
        assign(worker, Some(task))
        account(worker, usage)
        if (worker.leaseName.isEmpty) worker.leaseName = ask.name
        val request = new Request(worker, task, ask, books.nowMs)
        worker.request = Some(request)
        books.waiting += request
        if (observing) grant(view, request)
        else if (task.killed) cancel(worker, "its task was killed")
        else screen(request)
    }
  }

  /** Fails at once what can never be served, and learns the stage's needs from the rest. */
  private def screen(request: Request): Unit = {
    import request.{task, worker}
    val now = view
    val leaseBytes = now.leaseBytes(request)
    // A measured context may be a passing figure, so it cannot refuse a request at once.
    val ownBytes =
      worker.contextBytes.min(books.split.contextBytes) + request.ask.nestedBytes + leaseBytes
    // A peer's larger lease may be over by now, but one of this size is the same step of the job.
    val peersBytes =
      now.partyOf(request).tasks.filter(_ != task).map(_.askedBytes.min(ownBytes)).sum
    if (ownBytes > books.ceilingBytes) {
      refuse(request, Refusal.TooLarge, wording.tooLarge(request))
    } else if (ownBytes + peersBytes > books.ceilingBytes) {
      refuse(request, Refusal.TooLarge, wording.tooLargeTogether(request, ownBytes + peersBytes))
    } else {
      val overlapping = now.siblings(request).filter(_.grantBytes > 0)
      task.askedBytes = ownBytes
      task.stage.largestBytes = task.stage.largestBytes.max(worker.grantBytes + leaseBytes)
      if (task.barrier || worker.grantBytes > 0 || overlapping.nonEmpty) {
        val claimBytes = now.needBytes(request) + overlapping.map(_.chargeBytes).sum
        task.stage.claimBytes = task.stage.claimBytes.max(claimBytes)
      }
    }
  }

  private def hear(worker: Worker, report: Reported): Unit = {
    worker.recallUnanswered = false
    // A report that crossed a grant on the wire says nothing about that grant.
    if (report.waiting == worker.request.isDefined) {
      if (!report.waiting) assign(worker, report.taskId.flatMap(books.tasks.get))
      account(worker, report.usage)
      worker.parked = report.parked
    }
  }

  private def account(worker: Worker, usage: Usage): Unit = {
    val chargeBytes = worker.chargeBytes
    if (usage.insideBytes < worker.grantBytes) {
      worker.putDownBytes = chargeBytes
      worker.putDownMs = if (worker.task.isEmpty) worker.idleSinceMs else books.nowMs
      worker.activeMs = books.nowMs
    }
    if (!worker.confirmed || usage.heldBytes != worker.heldBytes) worker.reportedMs = books.nowMs
    worker.confirmed = true
    worker.warm ||= usage.heldBytes > 0 || usage.insideBytes > 0
    worker.grantBytes = usage.insideBytes
    worker.heldBytes = usage.heldBytes
    if (usage.insideBytes == 0) worker.keptBytes = usage.liveBytes
    if (worker.chargeBytes < chargeBytes) books.progressMs = books.nowMs
  }

  /** Outside a block, what a worker has beyond its allocators' memory is its context. */
  private def measure(worker: Worker, usedBytes: Long, sinceMs: Long): Unit =
    if (worker.grantBytes == 0 && worker.reportedMs < sinceMs && usedBytes > worker.heldBytes) {
      // Growth may be arrays made outside a block, which the next report would count again.
      val contextBytes = usedBytes - worker.heldBytes
      if (worker.measuredMs <= worker.reportedMs || contextBytes < worker.contextBytes) {
        worker.warm = true
        worker.contextBytes = contextBytes
        worker.measuredMs = sinceMs
      }
    }

  @scala.annotation.tailrec
  private def admit(): Unit = {
    val now = view
    val next = new Admission(now).next
    next.foreach(grant(now, _))
    if (next.isDefined && books.waiting.nonEmpty) admit()
  }

  private def grant(now: View, request: Request): Unit = {
    import request.worker
    assert(observing || now.fits(request), s"${request.ask} does not fit in ${now.freeBytes} bytes")
    val leaseBytes = now.leaseBytes(request)
    books.waiting.iterator.takeWhile(_ != request).foreach { older =>
      older.passedOver ||= older.task.stage != request.task.stage
    }
    close(request)
    worker.warm = true
    worker.grantBytes += leaseBytes
    worker.leaseName = request.ask.name
    worker.confirmed = false
    worker.parked = false
    worker.activeMs = books.nowMs
    worker.recalledMs = Never
    counters = counters.copy(grants = counters.grants + 1)
    decisions += Grant(worker.pid, request.ask.id, leaseBytes)
  }

  /** Waiting behind a working holder never stalls. Barrier tasks spin, and strangers are unseen. */
  private def expire(): Unit = books.waiting.toList.foreach { r =>
    val waitedMs = books.elapsedMs(r.sinceMs)
    def stalled = books.elapsedMs(books.progressMs) >= stallTimeoutMs || r.task.barrier ||
      books.strangerBytes > 0 && view.excludedByStrangers(r)
    if (r.ask.timeoutMs.exists(waitedMs >= _)) refuse(r, Refusal.Timeout, wording.timedOut(r))
    else if (waitedMs >= stallTimeoutMs && stalled) refuse(r, Refusal.Timeout, wording.stalled(r))
  }

  /** Reclaim escalates: recall, retire, and then, on a tick, untie one knot. */
  private def reclaim(tick: Boolean): Unit = {
    Reclaim.recalls(books).foreach { worker =>
      worker.recallUnanswered = true
      worker.recalledMs = books.nowMs
      counters = counters.copy(recalls = counters.recalls + 1)
      decisions += Recall(worker.pid)
    }
    val now = view
    Reclaim.retiree(now, new Admission(now).starving).foreach { worker =>
      worker.retiredMs = books.nowMs
      decisions += Retire(worker.pid)
    }
    if (tick) new Knots(now).remedy.foreach(untie(now, _))
  }

  private def untie(now: View, remedy: Knots.Remedy): Unit = {
    val words = new Wording(now, place)
    def fail(party: Party, refusal: Refusal)(message: Request => String): Unit =
      party.requests.foreach(r => refuse(r, refusal, message(r)))
    remedy match {
      case Knots.FailTooLarge(party) =>
        fail(party, Refusal.TooLarge)(words.tooLargeTogether(_, now.leastBytes(party)))
      case Knots.FailBarrier(party) => fail(party, Refusal.Deadlock)(words.barrierKnot)
      case Knots.FailPreempted(party) => fail(party, Refusal.Deadlock)(words.preemptedTooOften)
      case Knots.Preempt(party) =>
        party.tasks.foreach(_.preemptedMs = books.nowMs)
        counters = counters.copy(preemptions = counters.preemptions + 1)
        decisions += Preempt(party.info.id, words.preemption)
      case Knots.Waive(request) => grant(now, request)
    }
  }

  private def cancel(worker: Worker, why: String): Unit =
    worker.request.foreach(r => refuse(r, Refusal.Cancelled, wording.cancelled(r, why)))

  private def refuse(request: Request, refusal: Refusal, message: String): Unit = {
    close(request)
    if (refusal != Refusal.Cancelled) counters = counters.copy(refusals = counters.refusals + 1)
    decisions += Refuse(request.worker.pid, request.ask.id, refusal, message)
  }

  private def close(request: Request): Unit = {
    val waitedMs = books.elapsedMs(request.sinceMs)
    if (waitedMs > 0) {
      counters = counters.copy(waitMs = counters.waitMs + waitedMs)
      tally.add(request.ask.name, LeaseStats(0, 0, 0, waitedMs))
    }
    books.waiting -= request
    request.worker.request = None
  }
}
