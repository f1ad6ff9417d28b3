package gpuarbiter.ledger.changes

import gpuarbiter.ledger.{LeaseStats, Reading}
import gpuarbiter.ledger.metering.Attribution
import gpuarbiter.ledger.policy.Situation
import gpuarbiter.ledger.reporting.Outbox
import gpuarbiter.ledger.sizing.Needs
import gpuarbiter.ledger.state._

/** What requests, reports and readings teach a task's [[Profile]]. */
private[changes] final class Learning(
    state: LedgerState,
    outbox: Outbox,
    situation: () => Situation) {

  def learn(task: Task)(change: Sample => Sample): Unit = {
    task.sample = change(task.sample)
    for (code <- task.code if !state.profile(task).samples.exists(_ == task.sample)) {
      state.profiles(code) = state.profiles.remove(code).getOrElse(Profile()) + task.sample
      if (state.profiles.size > Profile.MaxProfiles) state.profiles -= state.profiles.head._1
    }
  }

  /** A request teaches nothing if a library only tries for it, or if it could never fit. */
  def fromRequest(r: Request, needs: Needs, granted: Boolean): Unit = {
    import needs.capacity
    import r.{account, task}
    val demand = needs.sizing(r).bare
    val fits = account.contextBytes + r.ask.nestedBytes + demand.leastBytes <= state.pythonBytes
    if (!r.ask.optional && (fits || granted)) {
      task.sample = task.sample.leasing(account.grantBytes + demand.leaseBytes)
      val reserveBytes =
        if (r.automatic) demand.reserveBytes.min(account.untrackedBytes) else demand.reserveBytes
      val ownBytes =
        account.contextBytes + account.grantBytes + demand.leaseBytes + demand.besideBytes + reserveBytes
      // Two barrier stages could not get out of a deadlock, so one that grows claims everything.
      val claimBytes =
        if (task.barrier && r.automatic) 2 * state.limitBytes
        else ownBytes + siblingBytes(account, task)
      if (task.barrier || capacity.groupOf(r).committed) learn(task)(_.claiming(claimBytes))
    }
  }

  /** What the task's other processes are charged, if they have leases open. */
  private def siblingBytes(a: Account, task: Task): Long =
    state.accountsOf(task).filter(w => w != a && w.leasing).map(_.chargeBytes).sum

  /** An automatic lease can use more than it ever asked for, in what it was given ahead or to spare. */
  def fromPeak(a: Account, bytes: Long): Unit = a.lease.foreach { lease =>
    import lease.request.task
    val claimBytes = a.contextBytes + bytes + siblingBytes(a, task)
    learn(task)(s => s.copy(peakBytes = s.peakBytes.max(bytes)).leasing(bytes).claiming(claimBytes))
  }

  /**
   * After a reading. A mark lasts for 100 tasks, and a job whose model fits once can run thousands
   * while the same few wait. So a request that still does not fit keeps the mark fresh.
   */
  def fromFullCard(): Unit = {
    val s = situation()
    import s.needs
    for (card <- s.capacity.card; r <- s.capacity.waiting if card.judges(r)) {
      def refused = !r.ask.optional && !state.adapts(r) && needs.excessBytes(r) <= 0 &&
        card.refuses(r, needs.demand(r))
      val marked =
        r.task.sample.marks(Mark.FoundCardFull) || state.foundCardFull(r)
      if (refused || marked && !needs.fits(r)) learn(r.task)(_.marked(Mark.FoundCardFull))
    }
  }

  /** A native library's memory, which workers cannot see coming. Later tasks lease as they start. */
  def fromUseWithNoLease(a: Account, owner: Owner, task: => Task): Unit = {
    val bytes = a.holdings.filter(_ == owner).untrackedBytes
    if (owner.code.isDefined && (a.lease.isEmpty || bytes > a.contextBytes))
      learn(task)(s => s.copy(untrackedBytes = s.untrackedBytes.max(bytes), unasked = true))
  }

  def fromAutomaticLease(a: Account, lease: Lease): Unit = {
    import lease.request.task
    val bytes = lease.request.own.untrackedBytes - a.doubtBytes - a.metered.guess.cappedBytes
    // With pids hidden, a little may well be the context of a worker that has just exited.
    val littleBytes = if (state.pidsHidden) a.contextBytes else state.noiseBytes
    if (bytes > littleBytes.max(task.sample.untrackedBytes)) {
      val peakBytes = a.peakBytes + bytes
      outbox.countBlocks(a.name, LeaseStats(0, peakBytes, peakBytes, neededBytes = peakBytes))
      expect(task, bytes)
    }
  }

  /**
   * Use beyond a lease with a size. Up to a context's size it is taken for a large context, which
   * other workers will have too. More is an overrun: it is charged and named, but not remembered.
   */
  def fromSizedLease(a: Account, lease: Lease, reading: Reading): Unit = {
    val untrackedBytes = a.holdings.filter(_ == lease.request.owner).untrackedBytes
    def overBytes(cappedBytes: Long) =
      if (state.pidsHidden) a.metered.guess.overBytes
      else untrackedBytes + cappedBytes.min(lease.bytes) - lease.bytes
    val bytes = overBytes(a.peakBytes)
    if (0 < bytes && bytes <= a.contextBytes) expect(lease.request.task, bytes)

    val cappedBytes = Attribution.cappedBounds(a, reading).leastBytes - a.besideBytes
    val sureBytes = overBytes(if (a.leasing) cappedBytes.max(0) else 0)
    if (sureBytes > a.contextBytes.max(lease.overranBytes)) {
      val text = situation().wording.overrun(a, lease.bytes, sureBytes)
      val peakBytes = lease.bytes + sureBytes
      val count = if (lease.overranBytes == 0) 1L else 0L
      val stats = LeaseStats(peakBytes = peakBytes, neededBytes = peakBytes, overruns = count)
      outbox.warn(s"overrun ${a.name}")(text)
      outbox.countMishap(a.name, stats, lease.request.task.info.stage, text)
      a.lease = Some(lease.copy(overranBytes = sureBytes))
    }
  }

  /** Other workers run the same code, so their leases set as much aside: even those that are open. */
  private def expect(task: Task, bytes: Long): Unit = {
    val unasked = state.usesGpuUnasked(task)
    learn(task)(s => s.copy(untrackedBytes = s.untrackedBytes.max(bytes), unasked = unasked))
    for (a <- state.accounts.values
      if a.leasing && a.lease.exists(_.request.task.code == task.code))
      a.reserveBytes = a.reserveBytes.max(bytes)
  }
}
