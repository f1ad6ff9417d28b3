package gpuarbiter.ledger.policy

import gpuarbiter.ledger.{Decision, Release}
import gpuarbiter.ledger.Timing._
import gpuarbiter.ledger.state.Account

/** The terms of each recall. */
private[policy] final class Recalls(s: Situation) {
  import s.capacity.{accounts, waiting}
  import s.state

  /**
   * Leaving a block makes no call, so any worker may have memory to spare. Recalls are repeated,
   * since a worker does not tell us when it frees arrays or blocks on Spark either.
   */
  def due: List[Decision.Recall] =
    accounts.filter(a => a.warm && a.lastAsk.isDefined).flatMap { a =>
      val ms = lingerMs(a)
      val due = a.recalled.forall { last =>
        last.answered && (ms < last.lingerMs || state.elapsedMs(last.sinceMs) >= GraceMs)
      }
      if (due) Some(Decision.Recall(a.pid, ms, release(a))) else None
    }

  /**
   * How long a block that has ended keeps its grant and caches, in case another follows. With no
   * head that is 250 ms, which reaches from task to task. Against a head that is no larger it is
   * 20 ms, for up to 5 s. It is nothing against a larger head, the worker's own task, RAPIDS or
   * an executor that is ahead in the line.
   */
  private def lingerMs(a: Account): Long =
    if (state.rapidsWantsMemory || s.line.squeezed || waiting.exists(r => a.task.contains(r.task)))
      0
    else {
      s.queue.head.fold(GraceMs) { head =>
        val inTurn = a.task.isDefined && state.elapsedMs(head.sinceMs.max(a.grantedMs)) < TurnMs
        if (inTurn && s.needs.leastBytes(head) <= a.chargeBytes) LingerMs else 0
      }
    }

  private def longWait = waiting.exists(r => state.lasted(r.sinceMs)) || state.neighbourWants

  /**
   * When an automatic lease gives way. One for a measured library, a barrier task or a task that is
   * to run alone could not get its room back in time. So it gives way only to *kin*: another process
   * of its task, or a rank of its barrier stage that needs more than an equal part.
   */
  private def release(a: Account): Release =
    a.lease.map(_.request).filter(_.automatic).fold[Release](Release.Never) { held =>
      import held.task
      val kinWaits = waiting.exists { r =>
        r.account != a &&
        (r.task == task || task.barrier && r.task.info.stage == task.info.stage && r.ranks == 1)
      }
      val givesWay = kinWaits || !held.measured && !task.barrier && !task.alone
      // Ranks spin, so they never look idle.
      val idle = task.barrier || state.lasted(a.activeMs) && (kinWaits || longWait)
      val justGranted = state.elapsedMs(a.grantedMs) < GraceMs
      if (!justGranted && (givesWay && idle || a.task.isEmpty)) Release.Now
      else if (givesWay) Release.AtRest
      else Release.Never
    }
}
