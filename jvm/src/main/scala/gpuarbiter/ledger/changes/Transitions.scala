package gpuarbiter.ledger.changes

import gpuarbiter.ledger.{Event, LeaseStats, Reading}
import gpuarbiter.ledger.Event._
import gpuarbiter.ledger.policy.{Action, Situation}
import gpuarbiter.ledger.reporting.Outbox
import gpuarbiter.ledger.state.{Account, LedgerState, Phase, Recalled, Task}
import gpuarbiter.ledger.state.Phase._

/**
 * The two ways in which the state changes: an event is recorded, or an action is carried out.
 *
 * @param situation looks at the state afresh
 */
private[ledger] final class Transitions(
    state: LedgerState,
    outbox: Outbox,
    situation: () => Situation) {
  private val learning = new Learning(state, outbox, situation)
  private val charges = new Charges(state, outbox, situation, learning)
  private val requests = new Requests(state, outbox, situation, charges, learning)
  private val tasks = new Tasks(state, outbox, situation, charges, requests, learning)
  val lending = new Lending(state, outbox)
  val sharing = new Sharing(state)

  def record(event: Event, nowMs: Long): Unit = {
    lending.countWaits(nowMs - state.nowMs)
    state.nowMs = nowMs
    def task(id: Long) = state.tasks.get(id)
    def account(pid: Int) = state.accounts.get(pid).filter(_.phase != Gone)
    event match {
      case TaskStarted(info) =>
        state.tasks.getOrElseUpdate(info.id, new Task(info, state.strangerBytes, ended = false))
      case Runs(pid, id, code) => task(id).foreach(tasks.run(_, pid, code, account(pid)))
      case TaskKilled(id) => task(id).foreach(tasks.cancel(_, "its task was killed"))
      case TaskFailed(id, fault) => task(id).foreach(tasks.fail(_, fault))
      case TaskEnded(id) => task(id).foreach(tasks.end)
      case TaskUsedCpu(id) => task(id).foreach(tasks.noteWork)
      case asked: Asked =>
        val a = account(asked.pid).getOrElse(new Account(asked.pid, state.split.contextBytes))
        if (!a.lastAsk.exists(_.id == asked.ask.id)) tasks.hearAsk(a, asked)
      case report: Reported => account(report.pid).foreach(hearReport(_, report))
      case Surveyed(leases, pid) =>
        leases.foreach { case (name, stats) => hearPeak(account(pid), name, stats) }
      case Used(pid, bytes) => account(pid).foreach(learning.fromPeak(_, bytes))
      case Adapted(pid) => account(pid).flatMap(_.task).foreach(_.mustRetry = false)
      case Withdrawn(pid) => account(pid).foreach(requests.cancel(_, "its worker stopped waiting"))
      case WorkerUsedCpu(pid) => account(pid).foreach(noteWork)
      case Retired(pid) =>
        // Its exit may have been heard of first.
        outbox.countRetirement(
          state.accounts.get(pid).flatMap(_.lease).map(_.request.task.info.stage))
        account(pid).filter(_.request.isEmpty).foreach(charges.enter(_, Exiting))
      case NotRetired(pid, id) =>
        val phase = id.fold[Phase](Staying)(task(_).fold[Phase](Idle)(Draining))
        account(pid).filter(_.retirable).foreach(charges.enter(_, phase))
      case WorkerGone(pid) =>
        account(pid).foreach { a =>
          requests.cancel(a, "its worker has exited")
          charges.bury(a)
        }
      case CardRead(reading) => if (reading.beganMs >= state.readMs) read(reading)
      case ReadingsEnded => charges.endReadings()
      case Met(neighbours) => sharing.hear(neighbours)
      case BlockedElsewhere(taskIds) => state.blockedElsewhere = taskIds
      case event: FromRapids => lending.record(event)
      case Tick =>
        lending.tick()
        requests.tick()
    }
  }

  def carryOut(action: Action, s: Situation): Unit = action match {
    case Action.Grant(r) =>
      sharing.serve(r, s)
      requests.grant(r, s)
    case Action.Refuse(r, refusal, message) => requests.refuse(r, refusal, message)
    case Action.Recall(recalls) =>
      for (recall <- recalls) {
        state.accounts(recall.pid).recalled = Some(Recalled(state.nowMs, recall.lingerMs))
        outbox.decide(recall)
      }
    case Action.Retire(a) => tasks.retire(a)
    case Action.DropMargins(dropping) =>
      for (r <- dropping) {
        r.droppedMargins = true
        r.task.alone = false
      }
    case Action.MakeDoWithLoan(r) => r.unlendableBytes = state.unlentBytes
    case Action.Kill(victims, reason, borrower) =>
      borrower.foreach(_.preemptions += 1)
      victims.foreach(tasks.kill(_, reason))
  }

  private def read(reading: Reading): Unit = {
    charges.read(reading)
    sharing.resize()
    learning.fromFullCard()
  }

  private def noteWork(a: Account): Unit = {
    a.activeMs = state.nowMs
    if (a.warm && !a.blocked && a.phase != Staying) state.progressMs = state.nowMs
  }

  private def hearReport(a: Account, report: Reported): Unit = {
    a.recalled = a.recalled.map(_.copy(answered = true))
    // A report that was sent before the worker had read its grant says nothing about that grant.
    if (report.waiting == a.request.isDefined) {
      if (!report.waiting) report.taskId.flatMap(state.tasks.get) match {
        case Some(task) => charges.enter(a, Running(task))
        case None => if (a.phase.isInstanceOf[Running]) charges.enter(a, Idle)
      }
      charges.believe(a, report.usage)
      a.threadsWait = report.threadsWait || report.taskId.isEmpty
    }
  }

  private def hearPeak(account: Option[Account], name: String, stats: LeaseStats): Unit = {
    val stage = account.flatMap(_.lease).map(_.request.task.info.stage)
    outbox.countBlocks(name, stats.copy(latest = stats.latest.map(_.copy(stage = stage))))
    for (a <- state.accounts.values if a.name == name)
      a.peakBytes = a.peakBytes.max(stats.peakBytes)
  }
}
