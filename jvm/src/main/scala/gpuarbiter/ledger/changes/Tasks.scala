package gpuarbiter.ledger.changes

import gpuarbiter.ledger.{Decision, Event, Fault, LeaseStats, Snapshot, StageId, TaskInfo}
import gpuarbiter.ledger.policy.{KillReason, Situation}
import gpuarbiter.ledger.reporting.Outbox
import gpuarbiter.ledger.state.{Account, LedgerState, Mark, Task}
import gpuarbiter.ledger.state.Phase._

/** A task's life: it runs some code, asks, and ends, fails or is killed. */
private[changes] final class Tasks(
    state: LedgerState,
    outbox: Outbox,
    situation: () => Situation,
    charges: Charges,
    requests: Requests,
    learning: Learning) {
  import learning.learn

  def run(task: Task, pid: Int, code: String, account: Option[Account]): Unit = {
    identify(task, code)
    task.pids += pid
    account.filter(_.request.isEmpty).foreach(charges.enter(_, Running(task)))
  }

  def hearAsk(a: Account, asked: Event.Asked): Unit = {
    import asked.{ask, taskId}
    requests.cancel(a, "its worker asked anew")
    val stage = a.lease.fold(StageId(-1, 0))(_.request.task.info.stage)
    val task =
      state.tasks.getOrElse(taskId, new Task(TaskInfo(taskId, stage, 0, 1, 0), 0, ended = true))
    task.killed ||= task.ended && !ask.outlives
    identify(task, s"${ask.name} ${ask.site}")
    val r = requests.enqueue(a, task, ask, asked.usage)
    if (task.killed)
      requests.cancel(a, if (task.ended) "its task has ended" else "its task was killed")
    else if (ask.swallowed && task.mustRetry) judge(task, None)
    // Code that adapts may well do without what it asks for, so it teaches only once it is granted.
    else if (!state.adapts(r)) learning.fromRequest(r, situation().needs, granted = false)
  }

  private def identify(task: Task, code: String): Unit = if (task.code.isEmpty) {
    task.code = Some(code)
    val last =
      state.profile(task).earlier(task.info).filter(_.task.attempt == task.info.attempt - 1)
    task.alone = last.exists(_.marks(Mark.Failed))
    task.sparesNeighbours = last.exists(_.marks(Mark.LikelyABug))
  }

  /** Any task's work may free what a loan lacks, unless it waits for a lease itself. */
  def noteWork(task: Task): Unit = {
    val accounts = state.accountsOf(task)
    val borrowing = state.loan.owed || state.loan.rests(state.nowMs)
    val holds = accounts.exists(a => a.warm && !a.blocked)
    if (holds || borrowing && accounts.forall(_.request.isEmpty)) state.progressMs = state.nowMs
  }

  def cancel(task: Task, why: String): Unit = {
    task.killed = true
    state.accountsOf(task).foreach(requests.cancel(_, why))
  }

  /** Its workers stay charged: one may still be inside a block, and all have contexts. */
  def end(task: Task): Unit = {
    judge(task, None)
    if (task.sample.leaseBytes > 0 && !state.dying(task)) learn(task)(_.copy(finished = true))
    state.loan.movedMs = state.nowMs
    cancel(task, "its task has ended")
    state.accountsOf(task).foreach(charges.enter(_, Idle))
    state.tasks -= task.info.id
    if (state.readable) state.justEnded ::= task
  }

  def fail(task: Task, fault: Option[Fault]): Unit = if (!state.dying(task)) {
    def explain(subject: String, text: String) = {
      outbox.warn(subject)(text)
      outbox.countMishap(nameOf(task), LeaseStats(), task.info.stage, text)
    }
    if (task.leftShortBytes > 0) explain("left short", situation().wording.leftShort(task))
    state.accountsOf(task).flatMap(_.request).foreach(requests.noteAbandoned)
    for (wait <- task.abandonedWait)
      explain(s"waited ${task.info.stage}", situation().wording.failedWaiting(task, wait))
    judge(task, fault)
  }

  /** Kills the task if it has met an error, and a re-run could do better. */
  private def judge(task: Task, fault: Option[Fault]): Unit =
    if (!state.dying(task) && (task.mustRetry || fault.isDefined)) {
      val s = situation()
      for (reason <- s.policy.kills.find(_.afterError(state, task, fault))) {
        // Spark's own retry needs the lease too.
        if (reason == KillReason.FailedBesideOthers && task.automatic.isEmpty)
          learn(task)(_.copy(unasked = true))
        if (task.canRunAgain) kill(task, reason, ranOut = fault.exists(_.ranOut))
        else if (!task.info.reruns)
          outbox.warn("reruns")(s.wording.notRerun(task, reason.told(s.wording)))
      }
    }

  /** Has Spark kill the task, and sees to it that its next attempt fares better. */
  def kill(task: Task, reason: KillReason, ranOut: Boolean = false): Unit = {
    import KillReason._
    reason match {
      case Leftovers | OldMemory =>
        // Its worker exits. So do idle ones like it, or the next attempt would meet the same.
        val stageId = Some(task.info.stage.id)
        state.accounts.values
          .filter(a => a.phase == Idle && a.holdings.filter(_.stageId != stageId).bytes > 0)
          .foreach(retire)
      case SwallowedError => learn(task)(_.marked(Mark.Swallows, Mark.FoundCardFull))
      case FailedBesideOthers =>
        learn(task)(_.marked(Mark.Failed, Mark.FoundCardFull))
        if (ranOut) learn(task)(_.marked(Mark.RanOut))
        else if (task.automatic.isDefined && !task.measured) learn(task)(_.marked(Mark.LikelyABug))
        if (task.besideOverdraft) learn(task)(_.marked(Mark.NeedsMargins))
      case Deadlocked | StuckLoan | RapidsIsStuck =>
    }
    val preempts = Set[KillReason](Deadlocked, StuckLoan, RapidsIsStuck)(reason)
    val stats = if (preempts) LeaseStats(preemptions = 1) else LeaseStats(reruns = 1)
    val why = reason.told(situation().wording)
    outbox.countMishap(nameOf(task), stats, task.info.stage, s"Task ${task.info.id} was $why.")
    task.preemptedMs = state.nowMs
    outbox.decide(Decision.Preempt(task.info.id, why))
  }

  def retire(a: Account): Unit = {
    a.retiredMs = state.nowMs
    outbox.decide(Decision.Retire(a.pid))
  }

  /** Its worker may have exited by now. */
  private def nameOf(task: Task): String = state.accounts.values
    .filter(a => a.task.contains(task) || a.lease.exists(_.request.task == task))
    .flatMap(_.lastAsk)
    .headOption
    .fold(Snapshot.NoLease)(_.name)
}
