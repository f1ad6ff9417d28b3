package gpuarbiter.ledger.sizing

import gpuarbiter.budget.Bounds
import gpuarbiter.budget.Sizes.MiB
import gpuarbiter.ledger.{Library, Reading, Size, Standing}
import gpuarbiter.ledger.state._

/**
 * What the card itself has for an automatic request, by one reading and with no margins.
 *
 * room = free - promised - granted. Memory is *promised* to leases with a size, to budgets that are
 * set and to JVMs, and *granted* to other automatic leases, in this executor or another. The card
 * shows both as free until they are used.
 */
private[ledger] final class Card(state: LedgerState, reading: Reading) {
  import state.split

  private val accounts = state.accounts.values.filter(_.phase != Phase.Gone).toList
  private val neighbours = {
    lazy val use = state.neighbourUse(reading)
    state.countedNeighbours.map(n => n.standing -> use(n.id))
  }

  /** A library that nothing caps could take what is promised, so it keeps to the ledger's sums. */
  def judges(r: Request): Boolean = r.size match {
    case Size.Auto(library, _) => library == Library.Capped || promisedBytes <= state.noiseBytes
    case _ => false
  }

  /**
   * How much more room the request needs for the allocation in hand, even if no other lease uses what
   * it has been granted. Negative if it has enough. Memory that RAPIDS can still lend, or that has been
   * released since the reading, counts as room.
   */
  def lacksBytes(r: Request): Long = {
    val bytes = needBytes(r) - roomBytes(r)
    if (needBytes(r) == 0) bytes.min(-pendingBytes(r)) else bytes
  }

  /** How much more it needs if every lease is filled, its own to all that `demand` would allow. */
  def lacksBytes(r: Request, demand: Demand): Long = {
    val capBytes = r.account.grantBytes + demand.leaseBytes + demand.besideBytes
    val unusedBytes = capBytes - shownHeldBytes(r.account) - r.moreBytes
    val ownBytes =
      needBytes(r) + (if (unusedBytes > MiB) unusedBytes else 0) + missingBytes(r.account, demand)
    val othersBytes =
      accounts.filter(_ != r.account).map(grantedBytes(_, r)).sum + grantedNextDoorBytes
    if (ownBytes == 0) lacksBytes(r) else ownBytes + othersBytes - roomBytes(r)
  }

  /** The request would fail without the plugin too: no other lease's grant is to blame. */
  def refuses(r: Request, demand: Demand): Boolean = {
    val bytes = needBytes(r) + missingBytes(r.account, demand)
    state.readAgain(r) && bytes > 0 && bytes > roomBytes(r)
  }

  /** What the ledger's sums keep that the card does not need. */
  def marginBytes: Long =
    split.headroomBytes - split.setAsideBytes + accounts.size * (split.contextBytes - contextBytes)

  /** What the card shows as free, but no automatic lease may take. */
  lazy val promisedBytes: Long = {
    val leases = accounts.filter(a => a.leasing && !a.automatic).map { a =>
      a.chargeBytes - listedBytes(a).getOrElse {
        val contextBytes = if (contextPending(a) || !a.hasAllocated) 0 else a.contextBytes
        contextBytes + shownHeldBytes(a) + a.untrackedBytes - a.doubtBytes
      }
    }
    leases.map(_.max(0)).sum + unusedJvmBytes + promisedNextDoorBytes
  }

  /** What the JVM has yet to use of its pool, and of what is set aside for it. */
  def unusedJvmBytes: Long = {
    val jvmBytes = reading.listed.fold(0L)(_.jvmBytes - split.jvmContextBytes)
    val poolBytes = if (split.pooled) reading.poolUse(split).leastBytes else jvmBytes.max(0)
    (split.jvmPoolBytes - state.loan.lentBytes - poolBytes).max(0) +
      (split.setAsideBytes - (jvmBytes - poolBytes).max(0)).max(0)
  }

  /** What the executor has on the card. Where pids are hidden, it is only what is sure to be there. */
  def usedBytes: Long = reading.listed.fold {
    state.shownContexts.bytes + reading.poolUse(split).leastBytes + accounts.map(shownHeldBytes).sum
  }(listed => listed.jvmBytes + listed.workers.values.map(_.bytes).sum)

  /** The part of the charges that is neither on the card nor a worker's to take without asking. */
  def estimatedBytes: Long = state.accounts.values.map { a =>
    val expectedBytes = a.lease.filter(_ => a.leasing).fold(0L)(_.demand.expectedBytes)
    val full = promisedBytes > 0 || a.leasing && !a.automatic
    val mostBytes = (if (full) a.contextBytes else contextBytes) + a.capBytes.max(a.heldBytes) +
      a.untrackedBytes.max(expectedBytes)
    a.unreadBytes + (if (a.leasing && !a.automatic) 0 else (a.chargeBytes - mostBytes).max(0))
  }.sum

  /** Beside a budget that is set, all the rest of the card counts as promised. */
  private lazy val promisedNextDoorBytes = {
    val beyondBudgetBytes = reading.card.usableBytes - state.limitBytes - state.strangerBytes
    // A neighbour's margin can be a worker that has died since the reading listed it.
    def usedBytes(n: Standing, use: Bounds) =
      if (n.marginBytes > 0) use.leastBytes.min(n.usedBytes) else use.leastBytes
    neighbours
      .map { case (n, use) => n.promisedBytes.min(n.mostBytes - usedBytes(n, use)).max(0) }
      .sum
      .max(beyondBudgetBytes - neighbours.map(_._2.leastBytes).sum)
  }

  /** Where a neighbour's pids are hidden it is taken at its word, unless a promise is at stake. */
  private lazy val grantedNextDoorBytes = {
    val unused = neighbours.map { case (n, use) =>
      (n.mostBytes - (if (promisedBytes > 0) use.leastBytes else use.nearest(n.usedBytes))).max(0)
    }
    (unused.sum - promisedNextDoorBytes).max(0)
  }

  /**
   * Rounding, fragments or a context that grows can make the card refuse what a reading says it has
   * room for. So each further refusal of one allocation doubles an allowance for those.
   */
  private def needBytes(r: Request): Long = {
    val allowanceBytes = if (r.cardRefusals > 1) MiB << r.cardRefusals.min(20) else 0
    val hasContext = r.ask.hasContext && promisedBytes == 0
    val newContextBytes = if (hasContext) 0 else missingContextBytes(r.account, r)
    (if (r.measured) MiB else r.moreBytes) + allowanceBytes + newContextBytes
  }

  private def roomBytes(r: Request): Long =
    reading.card.freeBytes + evictableBytes - promisedBytes + pendingBytes(r)

  /** What RAPIDS can still lend, and what others have released since the reading. */
  private def pendingBytes(r: Request): Long = state.unreadNextDoorBytes +
    state.unlentBytes + state.accounts.values.filter(_ != r.account).map(_.unreadBytes).sum

  /** The driver moves managed memory to the host when its room is needed. NVML lists no owner. */
  private lazy val evictableBytes = reading.capped.values
    .map(_.managedBytes)
    .sum
    .min(state.strangerBytes + accounts.map(_.untrackedBytes).sum)

  /** What the account may take, or has taken since the reading, without asking. */
  private def grantedBytes(a: Account, r: Request): Long =
    if (a.leasing && !a.automatic) 0
    else {
      // A thread that has just been granted its lease can still be reported as waiting.
      val rests = a.threadsWait && state.lasted(a.activeMs)
      val works = a.leasing && a.request.isEmpty && !rests && !a.task.contains(r.task) &&
        state.profileApplies(r)
      (a.capBytes.max(a.heldBytes) - shownHeldBytes(a)).max(0) +
        (if (a.leasing || a.heldBytes > 0) missingContextBytes(a, r) else 0) +
        a.lease.filter(_ => works).fold(0L)(lease => missingBytes(a, lease.demand))
    }

  /** What its uncapped libraries are expected to take, and have yet to. */
  private def missingBytes(a: Account, demand: Demand) =
    (demand.expectedBytes - a.untrackedBytes).max(0)

  /** What its context may yet take. Beside a promise, or in a re-run, it is taken to be full size. */
  private def missingContextBytes(a: Account, r: Request): Long = {
    val bytes = if (promisedBytes > 0 || r.task.info.attempt > 0) a.contextBytes else contextBytes
    if (contextPending(a) || promisedBytes > 0 && !a.hasAllocated)
      (bytes - listedBytes(a).getOrElse(if (a.warm) Card.LeastContextBytes else 0)).max(0)
    else 0
  }

  /** The mean of the contexts on the card. With none to go by, the least that any card needs. */
  private lazy val contextBytes = {
    val started = accounts.filterNot(contextPending)
    val bytes = reading.listed.fold {
      val jvmBytes = reading.poolUse(split).leastBytes + split.jvmContextBytes
      reading.card.usedBytes - state.strangerBytes - state.neighbourUsedBytes(reading) - jvmBytes
    }(_ => started.flatMap(listedBytes).sum) - started.map(shownHeldBytes).sum
    (if (started.isEmpty) 0 else bytes / started.size).max(Card.LeastContextBytes)
  }.min(split.contextBytes)

  /** It has yet to allocate, so its context may be missing or still to grow. */
  private def contextPending(a: Account) = a.contextMs.forall(_ > reading.beganMs) &&
    shownHeldBytes(a) == 0

  private def listedBytes(a: Account) = reading.listed.map(_.workers.get(a.pid).fold(0L)(_.bytes))

  /** A worker that missed the survey is taken at its word only if it has been still since before. */
  private def shownHeldBytes(a: Account) = {
    val still = (!a.leasing || a.request.isDefined) && a.reportedMs.forall(_ < reading.beganMs)
    reading.capped.get(a.pid).fold(if (still) a.heldBytes else 0)(_.held.leastBytes)
  }
}

private[ledger] object Card {
  private val LeastContextBytes = 100 * MiB
}
