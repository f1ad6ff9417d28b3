package gpuarbiter.ledger.policy

import scala.annotation.tailrec

import gpuarbiter.ledger.{Standing, Timing}
import gpuarbiter.ledger.sizing.Group
import gpuarbiter.ledger.state.{LedgerState, Request}

/** A wait that no release will end. */
private[ledger] sealed trait Deadlock {

  /** The requests that could end it by asking for less. */
  def requests: List[Request]
}

private[ledger] object Deadlock {

  /** One task's leases, or one barrier stage's, cannot be open together, whatever others do. */
  final case class WithinGroup(group: Group) extends Deadlock {
    def requests: List[Request] = group.requests
  }

  /**
   * Stuck tasks could not go on even if all others finished.
   *
   * @param pressing a task may be killed or failed to end it
   */
  final case class AmongTasks(groups: List[Group], pressing: Boolean) extends Deadlock {

    /** The holders' requests, if there are any: a newcomer's context would only deepen it. */
    def requests: List[Request] = {
      val warm = groups.filter(_.warm).flatMap(_.requests)
      if (warm.nonEmpty) warm else groups.flatMap(_.requests)
    }

    def victim: Option[Group] = youngest(groups)
  }

  /** The youngest holder that can run again. */
  def youngest(groups: List[Group]): Option[Group] =
    groups.filter(g => g.warm && g.canRunAgain).sortBy(_.info.id).lastOption

  /** Every task is stuck, and for 5 s RAPIDS has not been able to lend what the request needs. */
  final case class OnLoan(request: Request) extends Deadlock {
    def requests: List[Request] = List(request)
  }

  def find(s: Situation): Option[Deadlock] = withinGroup(s)
    .orElse(amongGrowers(s))
    .orElse(among(s, s.waits.onLeases, 0))
    .orElse(onLoan(s))
    .orElse(amongExecutors(s))

  /**
   * The executors, by id, whose stuck tasks could not go on even if all others finished. Empty unless
   * this executor is among them. It rests only on what each has published, so all find the same.
   */
  def executors(state: LedgerState): Map[String, Standing] = {
    @tailrec
    def unpayable(left: Map[String, Standing]): Map[String, Standing] = {
      val heldBytes = left.values.flatMap(_.stuck).map(_.bytes).sum
      val still = left.filter { case (_, s) => heldBytes + s.stuck.get.needBytes > s.capacityBytes }
      if (still.size == left.size) left else unpayable(still)
    }
    val own = state.shared.map(_.id -> state.tenancy.published).toMap
    val all = own ++ state.tenancy.neighbours.all.map(n => n.id -> n.standing)
    val left = unpayable(all.filter(_._2.stuck.isDefined))
    val onlyOutsiders =
      left.values.forall(s => s.stuck.exists(t => t.bytes + t.needBytes > s.capacityBytes))
    if (left.size < 2 || onlyOutsiders || !own.keys.exists(left.contains)) Map.empty else left
  }

  /**
   * The holders in all of them drop their margins. If that has not helped after 500 ms, the one with the cheapest
   * victim ends it: the one restarted least, or else the smallest.
   */
  private def amongExecutors(s: Situation): Option[AmongTasks] = s.state.tenancy.deadlockedMs.map {
    sinceMs =>
      val all = executors(s.state)
      val holders = all.toList.collect {
        case (id, n) if n.stuck.get.bytes > 0 => id -> n.stuck.get
      }
      val cheapest = holders.sortBy { case (id, t) =>
        (t.victimBytes.isEmpty, t.victimAttempt, t.victimBytes, all(id).firmBytes, t.bytes, id)
      }
      val acts = cheapest.headOption.exists({ case (id, stuck) =>
        // What it published is out of date once it has killed a task.
        s.state.shared.exists(_.id == id) && stuck.bytes == s.standings.stuckBytes
      })
      // If it is the only holder, and its pool cannot lend, then it is a deadlock on the loan.
      val onLoan = holders.size == 1 && s.line.unspillableBytes > 0
      AmongTasks(
        s.waits.onLeases.filter(_.warm),
        acts && !onLoan && s.state.elapsedMs(sinceMs) >= 2 * Timing.GraceMs && all.values.exists(
          _.inLine))
  }

  private def withinGroup(s: Situation): Option[Deadlock] = s.waits.onLeases
    .find(g => g.requests.nonEmpty && s.needs.leastBytes(g) > s.state.pythonBytes)
    .map(WithinGroup)

  /**
   * Leases that grow count as deadlocked already if they cannot go on beside other workers' contexts
   * and models, and what neighbours use of their shares. Killing one of them is cheaper than waiting
   * for the rest to end and be retired.
   */
  private def amongGrowers(s: Situation): Option[AmongTasks] = {
    val growers =
      s.waits.onLeases.filter(g => g.leasing && !g.barrier && g.requests.exists(_.automatic))
    val othersBytes = s.capacity.groups.diff(growers).flatMap(_.accounts).map(_.residentBytes).sum
    among(s, growers, othersBytes + s.line.inSharesBytes).filter { d =>
      val largest = d.groups.maxBy(_.chargeBytes)
      d.groups.size > 1 && d.victim.isDefined &&
      largest.requests.exists(s.needs.residentExcessBytes(_) <= 0)
    }
  }

  private def among(s: Situation, stuck: List[Group], keptBytes: Long): Option[AmongTasks] =
    Some(s.waits.deadlocked(stuck, keptBytes))
      .filter(_.nonEmpty)
      .map(groups => AmongTasks(groups, groups.flatMap(_.requests).exists(s.needs.pressing)))

  private def onLoan(s: Situation): Option[Deadlock] = s.queue.borrower.map(OnLoan).filter { _ =>
    import s.state.{loan, timing}
    val stillMs = loan.answeredMs - loan.movedMs.max(s.capacity.waiting.last.sinceMs)
    loan.owed && stillMs >= timing.preemptMs && s.waits.onLeases == s.capacity.groups &&
    s.queue.borrower.exists(
      s.needs.extraBytes(_) > s.capacity.lentFreeBytes + s.state.neighbourBytes)
  }
}
