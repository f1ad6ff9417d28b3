package gpuarbiter.ledger.policy

import gpuarbiter.ledger.{BarrierWait, Timing}
import gpuarbiter.ledger.sizing.{Group, Needs}
import gpuarbiter.ledger.state.{Account, Phase}

/**
 * Which tasks are *stuck*: known to wait, with no thread that will release memory by itself.
 *
 * A task is known to wait only for a lease, for RAPIDS's memory, or for RAPIDS's semaphore while
 * stuck tasks have it. Using no CPU is no such fact, since the task may be reading from S3.
 */
private[ledger] final class Waits(needs: Needs) {
  import needs.capacity
  import capacity.state
  import state.loan

  /** The groups that go on only once some lease is granted. */
  lazy val onLeases: List[Group] = stuck(awaitsLease)

  /** Those, and the groups that go on only once RAPIDS has more memory. */
  lazy val onAnything: List[Group] = {
    val short = loan.shortages.filter(s => state.lasted(s._2)).keys.flatMap(_.taskId).toSet
    stuck(g => awaitsLease(g) || g.tasks.exists(t => short(t.info.id)))
  }

  /** Every holder is stuck, though no deadlock explains it: only the waiting rules are in the way. */
  def standstill: Boolean = holdAll(onLeases) && deadlocked(onLeases, 0).isEmpty &&
    !(awaitsTurn && state.neighboursMayFree)

  /** It is in the line, and no request has waited through 30 s without progress. */
  def awaitsTurn: Boolean = state.tenancy.ticket > 0 && !capacity.waiting.exists(state.noProgress)

  /** Whether `groups` have all the memory, apart from workers that will not be retired. */
  def holdAll(groups: List[Group]): Boolean = {
    val idleStay = !state.rapidsWantsMemory && !capacity.waiting.exists(needs.pressing)
    val idleBytes =
      capacity.accounts.filter(idleStay && _.phase == Phase.Idle).map(_.afterRecallBytes).sum
    groups.map(_.chargeBytes).sum + capacity.stayingBytes + idleBytes == capacity.chargeBytes
  }

  /** It could not go on even with every other worker gone. */
  private def hopeless(g: Group): Boolean =
    g.requests.nonEmpty && needs.leastBytes(g) > g.requests.map(needs.reachBytes).max

  /**
   * Those of `groups` that would still wait after all other tasks had finished and their workers had
   * exited, but for `keptBytes`. Empty if only outsiders are to blame.
   */
  def deadlocked(groups: List[Group], keptBytes: Long): List[Group] = {
    val debts = groups.map { g =>
      Debt(g, g.requests.map(needs.extraBytes).fold(Long.MaxValue)(_ min _), g.chargeBytes)
    }
    val freeBytes =
      state.capacityBytes - capacity.stayingBytes - groups.map(_.chargeBytes).sum - keptBytes
    val left = Debt.unpayable(debts, freeBytes)
    val ours =
      left.exists(g => g.requests.nonEmpty && !hopeless(g)) && left.exists(_.warm)
    if (ours) left else Nil
  }

  /** The barrier stages that are stuck here, should those that hold this GPU be waiting on another. */
  def barrierWait: Option[BarrierWait] = {
    val holding = capacity.groups.filter { g =>
      g.barrier && g.requests.isEmpty && g.warm && g.accounts.forall(_.hasReadGrant)
    }
    val assumed = (onLeases ++ holding).distinct
    val blocked = if (holdAll(assumed)) assumed else deadlocked(assumed, 0)
    val waiting = blocked.filter(g => g.barrier && g.requests.nonEmpty)
    if (waiting.isEmpty || holding.isEmpty) None
    else Some(BarrierWait(waiting.map(_.info.stage).toSet, holding.map(_.info.stage).toSet))
  }

  private def stuck(waits: Group => Boolean): List[Group] = {
    val still = capacity.groups.filter { g =>
      !g.tasks.exists(state.dying) && g.accounts.forall(a => a.hasReadGrant && isStill(g, a))
    }
    def among(ids: Set[Long])(g: Group) = g.tasks.exists(t => ids(t.info.id))
    val direct = still.filter(waits)
    val holding = loan.semaphore.holding
    val jammed = holding.nonEmpty && holding.subsetOf(direct.flatMap(_.tasks).map(_.info.id).toSet)
    still.filter(g => waits(g) || jammed && among(loan.semaphore.waiting)(g))
  }

  /** For 1 s; or 250 ms for an automatic lease, since those meet often and each wait holds up a task. */
  private def awaitsLease(g: Group): Boolean =
    g.tasks.exists(t => state.blockedElsewhere(t.info.id)) || g.requests.exists { r =>
      val ms = if (r.automatic && !g.barrier) Timing.GraceMs else state.timing.quietMs
      state.elapsedMs(r.sinceMs) >= ms
    }

  /**
   * Whether the process will release nothing by itself. A barrier task may spin in NCCL for as long
   * as its peer waits. We cannot see a parent wait for its child, or a pool's process for work. So
   * once a child has waited 5 s for a lease, its relatives that use no CPU are taken to wait too.
   */
  private def isStill(g: Group, a: Account): Boolean = {
    def awaitsRelative = g.requests.exists { r =>
      state.elapsedMs(r.sinceMs) >= state.timing.preemptMs &&
      (r.account.ancestors(a.pid) || a.ancestors.nonEmpty && a.grantBytes == 0)
    }
    // A worker that has never asked cannot be asked what it does, and has no lease to end.
    g.barrier || a.blocked ||
    state.lasted(a.activeMs) && (a.threadsWait || a.lastAsk.isEmpty || awaitsRelative)
  }
}
