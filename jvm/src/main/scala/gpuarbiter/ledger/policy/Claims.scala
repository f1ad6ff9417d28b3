package gpuarbiter.ledger.policy

import gpuarbiter.ledger.sizing.{Group, Needs}
import gpuarbiter.ledger.state.{Account, Request}

/**
 * The banker's rule, for one request. A task's *claim* is the most that tasks like it have needed
 * while they were committed. The ledger is *safe* if every committed task can reach its claim in
 * some order, with no context or model coming back.
 */
private[policy] final class Claims(needs: Needs, r: Request) {
  import needs.capacity
  import capacity.state

  def safeNow: Boolean = safe(None)

  def safeIfGranted: Boolean = safe(Some(r))

  private def safe(granted: Option[Request]): Boolean = {
    def lastingBytes(accounts: List[Account]) = accounts.map { a =>
      if (granted.exists(_.account == a) && !a.warm) a.contextBytes else a.lastingBytes
    }.sum
    // Code that has yet to find the card full may count on the margins, and on RAPIDS's share.
    val marginBytes =
      if (needs.pressing(r)) -state.rapidsShareBytes else capacity.card.fold(0L)(_.marginBytes)
    val roomBytes = state.planBytes + marginBytes - lastingBytes(capacity.accounts)
    val groups = (capacity.groups.filter(_.committed) ++ granted.map(capacity.groupOf)).distinct
    val debts = groups.flatMap { g =>
      val extraBytes = granted.filter(g.requests.contains).fold(0L)(needs.extraBytes).max(0)
      val hasBytes = g.chargeBytes + extraBytes - lastingBytes(g.accounts)
      val wantsBytes = claimBytes(g) - lastingBytes(g.accounts)
      // A claim above the room is taken to mean all of it: its task runs alone.
      if (wantsBytes > hasBytes) Some(Debt(g, wantsBytes.min(roomBytes) - hasBytes, hasBytes))
      else None
    }
    Debt.unpayable(debts, roomBytes - debts.map(_.returnsBytes).sum).isEmpty
  }

  private def claimBytes(g: Group): Long = {
    val like = g.tasks.flatMap(t => t.sample +: state.profile(t).like(t.sample.leaseBytes))
    like.map(_.claimBytes).max * g.info.barrierTasks.max(1)
  }
}

/** A group may want `needBytes` more before it gives back `returnsBytes`. */
private[policy] final case class Debt(group: Group, needBytes: Long, returnsBytes: Long)

private[policy] object Debt {

  /** The groups that cannot finish in any order. Both the banker and deadlocks go by this. */
  def unpayable(debts: List[Debt], freeBytes: Long): List[Group] = {
    val ascending = debts.sortBy(_.needBytes)
    val available = ascending.scanLeft(freeBytes)(_ + _.returnsBytes)
    ascending.zip(available).dropWhile { case (d, bytes) => d.needBytes <= bytes }.map(_._1.group)
  }
}
