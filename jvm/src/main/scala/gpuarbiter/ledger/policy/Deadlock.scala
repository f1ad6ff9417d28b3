package gpuarbiter.ledger.policy

import gpuarbiter.ledger.sizing.Group
import gpuarbiter.ledger.state.Request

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
   * @param pressing some request of theirs is pressing
   */
  final case class AmongTasks(groups: List[Group], pressing: Boolean) extends Deadlock {

    /** The holders' requests, if there are any: a newcomer's context would only deepen it. */
    def requests: List[Request] = {
      val warm = groups.filter(_.warm).flatMap(_.requests)
      if (warm.nonEmpty) warm else groups.flatMap(_.requests)
    }

    /** The youngest holder that can run again. */
    def victim: Option[Group] =
      groups.filter(g => g.warm && g.canRunAgain).sortBy(_.info.id).lastOption
  }

  /** Every task is stuck, and for 5 s RAPIDS has not been able to lend what the request needs. */
  final case class OnLoan(request: Request) extends Deadlock {
    def requests: List[Request] = List(request)
  }

  def find(s: Situation): Option[Deadlock] =
    withinGroup(s).orElse(amongGrowers(s)).orElse(among(s, s.waits.onLeases, 0)).orElse(onLoan(s))

  private def withinGroup(s: Situation): Option[Deadlock] = s.waits.onLeases
    .find(g => g.requests.nonEmpty && s.needs.leastBytes(g) > s.state.pythonBytes)
    .map(WithinGroup)

  /**
   * Leases that grow count as deadlocked already if they cannot go on beside other workers' contexts
   * and models. Killing one of them is cheaper than waiting for the rest to end and be retired.
   */
  private def amongGrowers(s: Situation): Option[AmongTasks] = {
    val growers =
      s.waits.onLeases.filter(g => g.leasing && !g.barrier && g.requests.exists(_.automatic))
    val othersBytes = s.capacity.groups.diff(growers).flatMap(_.accounts).map(_.residentBytes).sum
    among(s, growers, othersBytes).filter { d =>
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
    loan.owed && stillMs >= timing.preemptMs && s.waits.onLeases == s.capacity.groups
  }
}
