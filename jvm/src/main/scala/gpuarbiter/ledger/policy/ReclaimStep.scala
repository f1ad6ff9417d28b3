package gpuarbiter.ledger.policy

import gpuarbiter.ledger.Refusal
import gpuarbiter.ledger.Timing.{GraceMs, IdleMs}
import gpuarbiter.ledger.state.{Account, Mark}

/** A way to get memory back that kills no task. It is tried only while somebody waits. */
private[ledger] sealed abstract class ReclaimStep(name: String, job: String, sentence: String)
    extends Entry(name, job, sentence) {
  def action(s: Situation): Option[Action]
}

private[ledger] object ReclaimStep {
  lazy val all: List[ReclaimStep] = List(
    Recall,
    RetireForHead,
    RetireSurplus,
    RetireIdle,
    RetireForRapids,
    RetireForNeighbour,
    DropMargins,
    TellCodeThatAdapts,
    MakeDoWithLoan)

  object Recall
      extends ReclaimStep(
        "Recall",
        job = "skewed sizes",
        "Every 250 ms, each holder is asked to give up its caches and its unused grant.") {
    def action(s: Situation): Option[Action] =
      Some(new Recalls(s).due).filter(_.nonEmpty).map(Action.Recall)
  }

  object RetireForHead
      extends ReclaimStep(
        "Retire for the head",
        job = "a large lease beside a stream of models",
        "If contexts and models keep out the head, and it is pressing, a worker is retired as " +
          "soon as its task ends. That is not done for a head that would only replace it."
      ) {
    def action(s: Situation): Option[Action] = {
      import s.{idle, needs}
      idle.retire(idleMs = 0) {
        s.queue.head.exists { r =>
          needs.pressing(r) && needs.residentExcessBytes(r) > idle.leavingBytes &&
          !s.onlyReplaces(r)
        }
      }
    }
  }

  object RetireSurplus
      extends ReclaimStep(
        "Retire a surplus worker",
        job = "equal sizes after small ones",
        "If fewer contexts would let more leases of every waiter's code run at once, some " +
          "waiter is automatic or has a context, and a pressing one has waited 250 ms, workers " +
          "are retired one at a time as soon as their tasks end."
      ) {
    def action(s: Situation): Option[Action] = {
      import s.idle
      val waiting = s.queue.requests
      idle.retire(idleMs = 0) {
        idle.leaving.isEmpty && waiting.exists(r => r.account.warm || r.automatic) &&
        waiting.forall(s.capacity.tooManyContexts(_, joining = 0)) &&
        waiting.exists(r => s.needs.pressing(r) && s.state.elapsedMs(r.sinceMs) >= GraceMs)
      }
    }
  }

  object RetireIdle
      extends ReclaimStep(
        "Retire an idle worker",
        job = "a model that fits once",
        "A worker that has been idle for 500 ms is retired, if that helps a request.") {
    def action(s: Situation): Option[Action] = s.idle.retire(IdleMs)(s.idle.helpsRequest)
  }

  object RetireForRapids
      extends ReclaimStep(
        "Retire for RAPIDS",
        job = "a model, then ETL",
        "Workers that have been idle for 500 ms are retired one at a time, while RAPIDS has " +
          "been short for 250 ms, or spills with less than its share, " +
          "though idle workers have had time to answer their recalls."
      ) {
    def action(s: Situation): Option[Action] = {
      import s.{capacity, idle, state}
      def recallPending(a: Account) =
        a.retirable && a.recalled.exists(r => !r.answered && state.elapsedMs(r.sinceMs) < GraceMs)
      idle.retire(IdleMs) {
        idle.leaving.isEmpty && state.rapidsWantsMemory &&
        !capacity.accounts.exists(recallPending) &&
        (state.rapidsShortMs >= GraceMs || capacity.freeBytes < state.rapidsShareBytes)
      }
    }
  }

  object RetireForNeighbour
      extends ReclaimStep(
        "Retire for a neighbour",
        job = "a model beside an idle notebook's",
        "Once a neighbour has been in the line for 1 s, workers that hold what it wants and " +
          "have been idle for 500 ms are retired one at a time. If contexts and models keep " +
          "out one that is ahead, a worker is retired as soon as its task ends."
      ) {
    def action(s: Situation): Option[Action] = {
      import s.{idle, line, state}
      if (!state.neighbourWants || !state.tenancy.wantedMs.exists(state.lasted)) None
      else {
        idle
          .retire(idleMs = 0)(line.residentExcessBytes > idle.leavingBytes)
          .orElse(idle.retire(IdleMs)(idle.leaving.isEmpty && line.holdsWanted))
      }
    }
  }

  object DropMargins
      extends ReclaimStep(
        "Drop the margins",
        job = "chained UDFs that need the headroom",
        "In a deadlock, automatic requests drop their margins and go by the card. Code that " +
          "has failed without margins keeps them, if a task can be killed instead."
      ) {
    def action(s: Situation): Option[Action] = s.deadlock.flatMap { deadlock =>
      val keepsMargins = deadlock match {
        case among: Deadlock.AmongTasks =>
          among.victim.isDefined && among.requests.size > 1 &&
          among.requests.exists(r => s.state.profile(r.task).has(Mark.NeedsMargins))
        case _ => false
      }
      Some(deadlock.requests.filter(r => r.automatic && !r.droppedMargins && !keepsMargins))
        .filter(_.nonEmpty)
        .map(Action.DropMargins)
    }
  }

  object TellCodeThatAdapts
      extends ReclaimStep(
        "Tell code that adapts",
        job = "halving batches beside what cannot spill",
        "In a deadlock among tasks or on a loan, the largest request whose code adapts gets " +
          "its library's out-of-memory error. A task that could not run again, should it swallow " +
          "that, gets it only among tasks of which none can be killed."
      ) {
    def action(s: Situation): Option[Action] = {
      val requests = s.deadlock.toList.flatMap {
        case among: Deadlock.AmongTasks if among.pressing =>
          among.requests.filter(_.task.canRunAgain || among.victim.isEmpty)
        case Deadlock.OnLoan(r) if r.task.canRunAgain => List(r)
        case _ => Nil
      }
      val largest = requests.filter(s.state.adapts).sortBy(-_.moreBytes).headOption
      largest.map(r => Action.Refuse(r, Refusal.Full, s.wording.full(r)))
    }
  }

  object MakeDoWithLoan
      extends ReclaimStep(
        "Make do with the loan",
        job = "a fit beside what cannot spill",
        "In a deadlock on a loan, the request is sized again by what RAPIDS has lent, so " +
          "`\"all\"` shrinks."
      ) {
    def action(s: Situation): Option[Action] = s.deadlock.collect {
      case Deadlock.OnLoan(r) if r.unlendableBytes == 0 => Action.MakeDoWithLoan(r)
    }
  }
}
