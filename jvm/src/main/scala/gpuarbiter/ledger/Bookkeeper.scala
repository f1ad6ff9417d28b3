package gpuarbiter.ledger

import gpuarbiter.ledger.Event._
import gpuarbiter.ledger.Timing._

/** Enters events in the books. */
private[ledger] final class Bookkeeper(books: Books, requests: Requests) {
  def record(event: Event): Unit = event match {
    case TaskStarted(info) => if (!books.tasks.contains(info.id)) start(info)
    case TaskKilled(id) => books.tasks.get(id).foreach(kill(_, "its task was killed"))
    case TaskEnded(id) => books.tasks.get(id).foreach(end)
    case TaskUsedCpu(id) =>
      books.workers.values.filter(_.task.exists(_.info.id == id)).foreach(noteWork)
    case Asked(pid, taskId, ask, usage) =>
      val worker = books.workers.getOrElseUpdate(pid, new Worker(pid, books.split.contextBytes))
      if (!worker.lastAskId.contains(ask.id)) enqueue(worker, taskId, ask, usage)
    case report: Reported => books.workers.get(report.pid).foreach(hear(_, report))
    case Surveyed(leases) =>
      leases.foreach { case (name, stats) => requests.tally.add(name, stats) }
    case WorkerUsedCpu(pid) =>
      books.workers.get(pid).foreach { worker =>
        worker.activeMs = books.nowMs
        noteWork(worker)
      }
    case Measured(pid, usedBytes, sinceMs) =>
      books.workers.get(pid).foreach(measure(_, usedBytes, sinceMs))
    case WorkerGone(pid) =>
      books.workers.get(pid).foreach { worker =>
        requests.cancel(worker, "its worker has exited")
        if (worker.chargeBytes > 0) books.progressMs = books.nowMs
        if (worker.retiredMs != Never)
          books.counters = books.counters.copy(retirements = books.counters.retirements + 1)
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
    books.workers.values.filter(_.task.contains(task)).foreach(requests.cancel(_, why))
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
    requests.cancel(worker, "its worker asked anew")
    worker.lastAskId = Some(ask.id)
    worker.recallUnanswered = false
    books.tasks.get(taskId) match {
      case None =>
        val message = s"${ask.name} got no lease: its task has ended."
        requests.decide(Decision.Refuse(worker.pid, ask.id, Refusal.Cancelled, message))
      case Some(task) =>
        assign(worker, Some(task))
        account(worker, usage)
        if (worker.leaseName.isEmpty) worker.leaseName = ask.name
        requests.open(worker, task, ask)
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
}
