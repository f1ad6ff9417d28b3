package gpuarbiter.ledger.changes

import gpuarbiter.ledger.{Ask, Reading, Timing, Usage}
import gpuarbiter.ledger.metering.{Attribution, HiddenPids, ListedPids}
import gpuarbiter.ledger.policy.Situation
import gpuarbiter.ledger.reporting.Outbox
import gpuarbiter.ledger.state._
import gpuarbiter.ledger.state.Phase._

/**
 * How grants, reports and readings change an account's charge.
 *
 *   - A **report** from the worker can raise a charge. If it lowers one, the difference stays
 *     charged as `unreadBytes`, since the worker knows only of its capped libraries.
 *   - A **reading** of the card moves it either way. One that began after the last report clears
 *     `unreadBytes`. A worker that has ended stays charged in the same way.
 */
private[changes] final class Charges(
    state: LedgerState,
    outbox: Outbox,
    situation: () => Situation,
    learning: Learning) {

  def enter(a: Account, phase: Phase): Unit = if (a.phase != phase) {
    val (task, wasLeasing) = (a.task, a.leasing)
    a.phase = phase
    a.phaseMs = state.nowMs
    if (a.task != task) {
      if (wasLeasing) a.changedMs = state.nowMs
      a.activeMs = state.nowMs
      a.threadsWait = false
    }
  }

  def open(lease: Lease): Unit = {
    import lease.{demand, request => r}
    val a = r.account
    val (earlierBytes, wasLeasing) = (a.chargeBytes, a.leasing)
    if (state.pidsHidden) {
      val allowedBytes = lease.bytes + demand.besideBytes + Guess.untrackedBytes(lease)
      a.metered = a.metered.copy(guess = a.metered.guess.granted(allowedBytes, r.changesOwner))
    }
    if (a.name != r.ask.name) a.peakBytes = 0
    warm(a, state.nowMs + Timing.SettleMs)
    a.lease = Some(lease)
    a.grantBytes = lease.bytes
    a.reserveBytes = demand.reserveBytes
    a.holdings = a.holdings.adoptedBy(r.owner)
    a.leasesRead = false
    a.reportedMs = None
    a.recalled = None
    a.threadsWait = false
    a.activeMs = state.nowMs
    state.progressMs = state.nowMs
    if (wasLeasing && a.chargeBytes < earlierBytes) awaitReading(a, earlierBytes)
  }

  /** Takes a worker's word on its memory. */
  def believe(a: Account, usage: Usage): Unit = {
    val earlierBytes = a.chargeBytes
    // If the card has been read since its last block, an unused grant cannot hide any memory.
    val mostBytes =
      if (a.leasesRead) earlierBytes.min(a.contextBytes + a.heldBytes + a.untrackedBytes)
      else earlierBytes
    val releases = usage.leasedBytes < a.grantBytes
    if (releases) a.activeMs = state.nowMs
    if (releases || !a.hasReadGrant || usage.heldBytes != a.heldBytes)
      a.reportedMs = Some(state.nowMs)
    if (usage.leasedBytes > 0) warm(a, state.nowMs + Timing.SettleMs)
    if (usage.heldBytes > 0) warm(a, state.nowMs)
    a.hasAllocated ||= usage.heldBytes > 0
    a.grantBytes = usage.leasedBytes
    a.heldBytes = usage.heldBytes
    hold(a, usage.liveBytes, a.untrackedBytes)
    if (usage.leasedBytes == 0) a.modelBytes = a.holdings.bytes
    if (a.chargeBytes < earlierBytes) state.progressMs = state.nowMs
    // A lease that has ended may have left untracked memory, which only a reading shows.
    if (releases && !a.leasesRead || a.chargeBytes < mostBytes) awaitReading(a, mostBytes)
  }

  /** The account stays charged `bytes` until the next reading. */
  private def awaitReading(a: Account, bytes: Long): Unit = {
    a.changedMs = state.nowMs
    if (state.readable) a.earlierChargeBytes = a.earlierChargeBytes.max(bytes)
  }

  /** It has a context, whose size will be known by `knownMs`. */
  private def warm(a: Account, knownMs: Long): Unit =
    a.contextMs = Some(a.contextMs.fold(knownMs)(_ min knownMs))

  /** What a worker loaded before its first lease is charged already, as untracked or as a stranger's. */
  def takeOver(a: Account, task: Task, ask: Ask, usage: Usage): Unit =
    if (a.warm || state.pidsHidden && ask.hasContext) {
      val bytes = if (a.warm) a.chargeBytes else HiddenPids.loadedEarlier(state, task, ask, usage)
      if (!a.warm) state.strangerBytes -= bytes
      val untrackedBytes = (bytes - a.contextBytes - usage.heldBytes).max(0)
      val owner = a.holdings.largestOwner.getOrElse(noLease(a))
      warm(a, state.nowMs)
      a.heldBytes = usage.heldBytes
      a.holdings = Holdings.Empty.resized(owner, usage.liveBytes.min(bytes), untrackedBytes)
      if (state.pidsHidden) a.metered = a.metered.copy(guess = Guess(mostBytes = untrackedBytes))
    }

  def bury(a: Account): Unit = {
    val guess = a.metered.guess
    val guessedBytes = a.contextBytes + a.heldBytes + guess.mostBytes + guess.overBytes
    awaitReading(a, a.chargeBytes.max(if (state.pidsHidden) guessedBytes else 0))
    if (a.warm) state.progressMs = state.nowMs
    if (a.warm) state.shownContexts = state.shownContexts.less(a.contextBytes)
    if (!a.warm || !state.readable) state.accounts -= a.pid
    a.phase = Gone
    a.phaseMs = state.nowMs
    a.grantBytes = 0
    a.modelBytes = 0
  }

  def read(reading: Reading): Unit = {
    val beforeBytes = chargeBytes
    state.reading = Some(reading.copy(neighbours = state.neighbourUse(reading)))
    state.readable = true
    enrol(reading.listed.fold(Set.empty[Int])(_.workers.keySet))
    for ((pid, answer) <- reading.capped; a <- state.accounts.get(pid) if a.phase != Gone)
      survey(a, answer)

    val attribution = reading.listed.fold(new HiddenPids(state, reading).attribution)(
      new ListedPids(state, reading, _).attribution)
    state.jvmOverBytes = attribution.jvmOverBytes
    if (attribution.strangerBytes > state.strangerBytes + state.noiseBytes)
      state.strangersGrewMs = state.nowMs
    state.strangerBytes = attribution.strangerBytes
    state.shownContexts = attribution.shown
    val accounts = state.accounts.values.toList
    for (a <- accounts; part <- attribution.living.get(a)) charge(a, part, reading)
    for (a <- accounts; bytes <- attribution.gone.get(a)) {
      a.earlierChargeBytes = if (bytes > state.noiseBytes) bytes else 0
      if (Attribution.overdue(a, reading)) state.accounts -= a.pid
    }
    state.justEnded = Nil
    val contexts = accounts.filter(_.warm).flatMap(_.contextMs)
    state.contextsKnown ||= contexts.nonEmpty && contexts.max <= reading.beganMs
    if (chargeBytes < beforeBytes - state.noiseBytes) state.progressMs = state.nowMs
    if (state.accounts.values.forall(offCard(_, reading)) && state.neighbourBytes == 0)
      state.strangersSeenMs = state.nowMs
  }

  /** A worker can be charged for a context, and then wait before it has made one. */
  private def offCard(a: Account, reading: Reading) = a.totalBytes == 0 ||
    a.request.exists(!_.ask.hasContext) && a.untrackedBytes == 0 && !reading.parents(a.pid)

  /** With no more readings to come, workers are taken at their word. */
  def endReadings(): Unit = {
    state.readable = false
    state.accounts --= state.accounts.filter(_._2.phase == Gone).keys
    state.accounts.values.foreach(_.earlierChargeBytes = 0)
  }

  private def chargeBytes = state.accounts.valuesIterator.map(_.chargeBytes).sum

  /** A worker that has never asked has an account for as long as the card lists it. */
  private def enrol(listed: Set[Int]): Unit = {
    state.accounts.values.toList
      .filter(a => a.lastAsk.isEmpty && a.phase != Gone && !listed(a.pid))
      .foreach(bury)
    for (pid <- (listed -- state.accounts.keys).toList.sorted) {
      val a = new Account(pid, state.split.contextBytes)
      state.accounts(pid) = a
      state.tasks.values.filter(_.pids(pid)).lastOption.foreach(task => a.phase = Running(task))
      a.phaseMs = state.nowMs
      val stageIds = suspects(a).map(_.info.stage.id).distinct.sorted
      if (!state.autoLease) outbox.warn("no lease")(situation().wording.noLease(stageIds))
    }
  }

  /** A report that has arrived since the reading began is the newer word, and stands. */
  private def survey(a: Account, answer: Reading.Capped): Unit = {
    if (answer.held.leastBytes > 0) warm(a, state.readMs)
    a.hasAllocated ||= answer.held.leastBytes > 0
    if (a.reportedMs.forall(_ < state.readMs)) {
      a.heldBytes = answer.held.mostBytes
      if (a.heldBytes > 0) warm(a, state.nowMs + Timing.SettleMs)
      hold(a, answer.liveBytes, a.untrackedBytes)
      if (a.leasing) a.peakBytes = a.peakBytes.max(answer.held.leastBytes - a.besideBytes)
    }
  }

  private def charge(a: Account, part: Metered, reading: Reading): Unit = {
    val grew = part.untrackedBytes > a.untrackedBytes || part.listed && !a.warm
    val contextShown = part.untrackedBytes > 2 * a.contextBytes || part.listed && a.lease.isEmpty
    if (contextShown) warm(a, state.nowMs)
    a.hasAllocated ||= part.listed && part.untrackedBytes > a.contextBytes
    a.metered = part
    if (a.leasing) a.reserveBytes = a.reserveBytes.max(part.outsideBytes)
    hold(a, a.holdings.cappedBytes, part.untrackedBytes)
    a.lease.filter(_ => !a.leasesRead || state.pidsHidden) match {
      // Managed memory passes for untracked memory where pids are hidden, but needs no room.
      case Some(_) if reading.capped.get(a.pid).exists(_.managedBytes > 0) =>
      case Some(lease) if lease.request.automatic => learning.fromAutomaticLease(a, lease)
      // Nothing caps an observed worker, so one that did not answer may hold any amount.
      case Some(lease) if !lease.request.ask.enforced && !reading.capped.contains(a.pid) =>
      case Some(lease) => learning.fromSizedLease(a, lease, reading)
      case None =>
        if (grew && state.autoLease) learning.fromUseWithNoLease(a, noLease(a), suspects(a).last)
    }
    if (a.changedMs < reading.beganMs) {
      a.earlierChargeBytes = 0
      if (!a.leasing && (reading.capped.contains(a.pid) || a.lastAsk.isEmpty)) {
        a.modelBytes = a.holdings.bytes
        a.leasesRead = true
      }
    }
  }

  /** Sets an account's totals. Growth goes to its latest lease, until a reading has closed that. */
  private def hold(a: Account, liveBytes: Long, untrackedBytes: Long): Unit =
    if (liveBytes != a.holdings.cappedBytes || untrackedBytes != a.untrackedBytes) {
      // A worker that allocates is at work, however little CPU that takes.
      if (liveBytes > a.holdings.cappedBytes) a.activeMs = state.nowMs
      val lease = a.lease.filter(_ => !a.leasesRead || state.pidsHidden)
      a.holdings =
        a.holdings.resized(lease.fold(noLease(a))(_.request.owner), liveBytes, untrackedBytes)
    }

  /** The tasks that may have run in a worker since the last reading. */
  private def suspects(a: Account): List[Task] = {
    val recent = state.justEnded.reverse ::: state.tasks.values.toList
    Some(recent.filter(_.pids(a.pid))).filter(_.nonEmpty).getOrElse(recent)
  }

  /** The owner of memory that appears in a worker outside any lease, as far as there is only one. */
  private def noLease(a: Account): Owner = {
    def only[T](values: List[T]) = values.headOption.filter(first => values.forall(_ == first))
    Owner(only(suspects(a).map(_.info.stage.id)), None, only(suspects(a).map(_.code)).flatten)
  }
}
