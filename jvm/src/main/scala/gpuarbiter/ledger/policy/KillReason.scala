package gpuarbiter.ledger.policy

import gpuarbiter.ledger.Fault
import gpuarbiter.ledger.reporting.Wording
import gpuarbiter.ledger.state.{Account, LedgerState, Mark, Task}

/**
 * A reason to have Spark kill a task and run it again, with no failure counted. There is no other.
 * Each overrides one of the two methods: a task is killed only if it waits, or has already failed.
 */
private[ledger] sealed abstract class KillReason(name: String, job: String, sentence: String)
    extends Entry(name, job, sentence) {

  /** Asked once no [[ReclaimStep]] has anything to do. */
  def whileWaiting(s: Situation): Option[Action] = None

  /**
   * Asked as a task fails, or goes on after an out-of-memory error that it did not retry.
   *
   * @param fault what is known, if it is Python that has failed
   */
  def afterError(state: LedgerState, task: Task, fault: Option[Fault]): Boolean = false

  /** Ends the sentence "Task 7 was". */
  def told(wording: Wording): String
}

private[ledger] object KillReason {
  lazy val all: List[KillReason] =
    List(
      Leftovers,
      Deadlocked,
      StuckLoan,
      RapidsIsStuck,
      SwallowedError,
      OldMemory,
      FailedBesideOthers)

  object Leftovers
      extends KillReason(
        "Leftovers",
        job = "a large lease after another job's models",
        "Its lease cannot fit beside what earlier work left in its worker, even after a " +
          "recall. It moves to a fresh worker, and idle workers with other stages' memory are " +
          "retired."
      ) {
    def told(wording: Wording): String = wording.moved

    override def whileWaiting(s: Situation): Option[Action] = s.queue.requests
      .find(r => r.task.canRunAgain && Refusals.lastingLeftover(s, r).isDefined)
      .map(r => Action.Kill(List(r.task), this))
  }

  object Deadlocked
      extends KillReason(
        "Deadlock",
        job = "nested leases",
        "It is the youngest holder that can run again in a deadlock among tasks, and some " +
          "request in that deadlock is pressing. Of several executors in one deadlock, the one " +
          "whose victim has been restarted least, or else holds least, kills it, after 500 ms."
      ) {
    def told(wording: Wording): String = wording.preemption

    override def whileWaiting(s: Situation): Option[Action] = s.deadlock
      .collect { case among: Deadlock.AmongTasks if among.pressing => among.victim }
      .flatten
      .map(victim => Action.Kill(victim.tasks, this))
  }

  object StuckLoan
      extends KillReason(
        "A stuck loan",
        job = "leases beside what cannot spill",
        "Another task's request is in a deadlock on a loan. There is no telling which tasks " +
          "hold what RAPIDS cannot spill, so all others are killed, twice at most."
      ) {
    def told(wording: Wording): String = wording.preemptionForLoan

    override def whileWaiting(s: Situation): Option[Action] = s.deadlock.flatMap {
      case Deadlock.OnLoan(r) if r.preemptions < 2 =>
        val others = s.capacity.groups.flatMap(_.tasks).filter(t => t != r.task && t.canRunAgain)
        if (others.isEmpty) None else Some(Action.Kill(others, this, Some(r)))
      case _ => None
    }
  }

  object RapidsIsStuck
      extends KillReason(
        "RAPIDS is stuck",
        job = "ETL inside leases",
        "RAPIDS has been short for 1 s with less than half of its pool, and every holder is " +
          "stuck. It is the youngest holder that is not short itself, and has been restarted " +
          "fewer than five times."
      ) {
    def told(wording: Wording): String = wording.preemptionForLoan

    /** With half of the pool, RAPIDS is no worse off than under a fixed split, and may as well split. */
    override def whileWaiting(s: Situation): Option[Action] = {
      import s.state.{loan, split}
      def short(task: Task) = loan.shortages.keys.exists(_.taskId.contains(task.info.id))
      // A task's last restarts are saved for deadlocks among leases, which no split can end.
      def victim = s.waits.onAnything
        .filter(_.warm)
        .flatMap(_.tasks)
        .filter(t => t.canRunAgain && t.info.attempt < Task.MaxAttempts / 2 && !short(t))
        .lastOption
      val belowHalf = loan.order.bytes > split.lendableBytes(_.usualBytes)
      if (s.tick && belowHalf && !s.loans.advice.worthIt && s.loans.holdersStuck)
        victim.map(task => Action.Kill(List(task), this))
      else None
    }
  }

  object SwallowedError
      extends KillReason(
        "A swallowed error",
        job = "tasks that turn the error into a null",
        "Its code was given an out-of-memory error in place of a kill, and did not try again. " +
          "So it may have lost a row."
      ) {
    def told(wording: Wording): String = wording.swallowed

    override def afterError(state: LedgerState, task: Task, fault: Option[Fault]): Boolean =
      task.mustRetry
  }

  object OldMemory
      extends KillReason(
        "Old memory",
        job = "two jobs with one lease name",
        "It ran out of memory in a lease that counted what may be another job's: memory that " +
          "an earlier stage left under the same name, or untracked memory that kept an automatic " +
          "lease from growing."
      ) {
    def told(wording: Wording): String = wording.moved

    override def afterError(state: LedgerState, task: Task, fault: Option[Fault]): Boolean =
      task.countsOldMemory && fault.exists(_.ranOut)
  }

  object FailedBesideOthers
      extends KillReason(
        "A failure beside others",
        job = "native code",
        "It used the GPU with no size given, and failed in any way while it was not alone on " +
          "the card. Its re-run waits to have the card to itself, but for what neighbours hold if " +
          "it used only capped libraries and did not run out. That happens once, or again if " +
          "it ran out without having the card."
      ) {
    def told(wording: Wording): String = wording.failedBesideOthers

    /** A native library or a child process can report a lack of memory in any words, or just abort. */
    override def afterError(state: LedgerState, task: Task, fault: Option[Fault]): Boolean =
      fault.filterNot(_.atLimit).exists { fault =>
        val (own, others) = state.accounts.values.partition(served(task))
        val usedGpu = task.automatic.getOrElse(
          state.autoLease && task.pids.nonEmpty &&
            (fault.startedCuda || own.exists(_.contextMs.isDefined)))
        // Tasks of the same code may have collided with it, and left the card before any reading.
        val rivals =
          (state.tasks.values ++ state.justEnded).exists(t => t != task && t.code == task.code)
        // What its worker had before it counts as a holder too, since a fresh one would be without that.
        val inherited = own.exists { a =>
          a.holdings.filter(!_.stageId.contains(task.info.stage.id)).bytes > state.noiseBytes ||
          fault.ranOut && a.inheritedBytes > state.noiseBytes
        }
        val beside = rivals || inherited || others.exists(_.contextMs.isDefined) ||
          state.shortfallBytes + state.neighbourBytes + state.split.jvmPoolBytes > 0
        // Where pids are hidden, workers with no lease pass for strangers, whom it does not outwait.
        val hadCard = task.alone && !(task.sparesNeighbours && state.neighbourBytes > 0) &&
          !(state.pidsHidden && state.shortfallBytes > 0)
        val first = !state.profile(task).earlier(task.info).exists(_.marks(Mark.Failed))
        usedGpu && beside && (first || fault.ranOut && !hadCard)
      }

    /** It works for the task, or did until its worker failed. */
    private def served(task: Task)(a: Account) =
      a.task.contains(task) || task.pids(a.pid) || a.lease.exists(_.request.task == task)
  }
}
