package gpuarbiter.ledger

import gpuarbiter.budget.Floors
import gpuarbiter.budget.Sizes.wholeMiB
import gpuarbiter.ledger.Decision._
import gpuarbiter.ledger.Event._
import gpuarbiter.ledger.Phase._
import gpuarbiter.ledger.Timing._

/** With [[Charges]], every change to the ledger's state. The other files only read it, and choose. */
private[ledger] final class Transitions(
    state: LedgerState,
    outbox: Outbox,
    place: String,
    autoLease: Boolean) {
  import state.loan

  private val charges = new Charges(state, outbox, place, autoLease)
  import charges.learn

  def record(event: Event, nowMs: Long): Unit = {
    if (loan.order.bytes > 0 && loan.shortages.nonEmpty)
      outbox.count(Counters(rapidsWaitMs = loan.shortages.size * (nowMs - state.nowMs)))
    state.nowMs = nowMs
    def task(id: Long) = state.tasks.get(id)
    def account(pid: Int) = state.accounts.get(pid).filter(_.phase != Gone)
    event match {
      case TaskStarted(info) =>
        state.tasks.getOrElseUpdate(info.id, new Task(info, state.strangerBytes, ended = false))
      case Runs(pid, id, code) => task(id).foreach(run(_, pid, code, account(pid)))
      case TaskKilled(id) => task(id).foreach(kill(_, "its task was killed"))
      case TaskFailed(id, fault) => task(id).foreach(fail(_, fault))
      case TaskEnded(id) => task(id).foreach(end)
      case TaskUsedCpu(id) => task(id).foreach(noteWork)
      case Asked(pid, id, ask, usage) =>
        val a = account(pid).getOrElse(new Account(pid, state.split.contextBytes))
        if (!a.lastAsk.exists(_.id == ask.id)) enqueue(a, id, ask, usage)
      case report: Reported => account(report.pid).foreach(hear(_, report))
      case Surveyed(leases, pid) =>
        leases.foreach { case (name, stats) => hearPeak(account(pid), name, stats) }
      case Used(pid, bytes) => account(pid).flatMap(_.lease).foreach(hearUse(_, bytes))
      case Adapted(pid) => account(pid).flatMap(_.task).foreach(_.erred = false)
      case Withdrawn(pid) => account(pid).foreach(cancel(_, "its worker stopped waiting"))
      case WorkerUsedCpu(pid) => account(pid).foreach(noteWork)
      case Retired(pid) =>
        outbox.count(Counters(retirements = 1))
        account(pid).filter(_.request.isEmpty).foreach(enter(_, Exiting))
      case NotRetired(pid, id) =>
        val phase = if (id.exists(task(_).isEmpty)) Idle else Kept(id.flatMap(task))
        account(pid).filter(_.retirable).foreach(enter(_, phase))
      case WorkerGone(pid) =>
        account(pid).foreach { a =>
          cancel(a, "its worker has exited")
          charges.bury(a)
        }
      case CardRead(reading) => if (reading.beganMs >= state.readMs) read(reading)
      case ReadingsEnded => charges.endReadings()
      case Reserved(budgetBytes) => state.split = state.split.copy(budgetBytes = budgetBytes)
      case BlockedElsewhere(taskIds) => state.blockedElsewhere = taskIds
      case Lent(number, bytes) => if (number == loan.order.number) hearLoan(bytes)
      case Spilled(bytes) =>
        outbox.count(Counters(spilledBytes = bytes))
        loan.spilledMs = nowMs
      case RapidsShort(shortages) =>
        loan.shortages = shortages.map(s => s -> loan.shortages.getOrElse(s, nowMs)).toMap
      case semaphore: Semaphore => loan.semaphore = semaphore
      case RapidsUsed(bytes) => hearRapidsUse(bytes)
      case LendingEnded => endLending()
      case Tick => tick()
    }
  }

  private def wording(capacity: Capacity = new Capacity(state)) = new Wording(capacity, place)

  private def enter(a: Account, phase: Phase): Unit = if (a.phase != phase) {
    val (task, open) = (a.task, a.open)
    a.phase = phase
    a.phaseMs = state.nowMs
    if (a.task != task) {
      if (open) a.changedMs = state.nowMs
      a.activeMs = state.nowMs
      a.parked = false
    }
  }

  private def tick(): Unit = {
    if (state.rapidsWantsMemory) hearRapidsUse(state.split.jvmPoolBytes)
    lazy val capacity = new Capacity(state)
    for (r <- state.waiting) {
      state.waitedMs = state.nowMs
      if (!capacity.keptOutByOutsiders(r)) r.hadRoomMs = state.nowMs
      // A failure that does not read as a lack of memory may be a plain bug, which should show soon.
      def ranOut = state.profile(r.task).earlier(r.task.info).exists(_.marks(Mark.RanOut))
      def long = state.elapsedMs(r.sinceMs) > state.timing.starvationMs
      if (r.task.alone && (long && !ranOut || !state.trusts(r))) r.task.alone = false
    }
  }

  private def read(reading: Reading): Unit = {
    charges.read(reading)
    val capacity = new Capacity(state)
    for (card <- capacity.card; r <- capacity.waiting if card.judges(r)) {
      val needs = !r.ask.optional && !Refusals.adapts(state, r) && capacity.excessBytes(r) <= 0
      if (needs && card.refuses(r, capacity.demand(r))) learn(r.task)(_.marked(Mark.Crowded))
    }
  }

  // Tasks

  private def identify(task: Task, code: String): Unit = if (task.work.isEmpty) {
    task.work = Some(code)
    task.alone = state.profile(task).earlier(task.info).exists { s =>
      s.task.attempt == task.info.attempt - 1 && s.marks(Mark.Failed)
    }
  }

  private def run(task: Task, pid: Int, code: String, account: Option[Account]): Unit = {
    identify(task, code)
    task.pids += pid
    account.filter(_.request.isEmpty).foreach(enter(_, Running(task)))
  }

  private def kill(task: Task, why: String): Unit = {
    task.killed = true
    state.accountsOf(task).foreach(cancel(_, why))
  }

  /** Its workers stay charged: one may still be inside a block, and all have contexts. */
  private def end(task: Task): Unit = {
    if (task.erred && !state.doomed(task)) rerun(task, Rerun.Swallowed)
    if (task.sample.leaseBytes > 0 && !state.doomed(task)) learn(task)(_.copy(finished = true))
    loan.movedMs = state.nowMs
    kill(task, "its task has ended")
    state.accountsOf(task).foreach(enter(_, Idle))
    state.tasks -= task.info.id
    if (state.following) state.justEnded ::= task
  }

  /** Any task's work may free what a loan lacks, unless it waits for a lease itself. */
  private def noteWork(task: Task): Unit = {
    val accounts = state.accountsOf(task)
    val borrowing = loan.owed || state.nowMs < loan.restsUntilMs
    val holds = accounts.exists(a => a.chargeBytes > 0 && !a.blocked)
    if (holds || borrowing && accounts.forall(_.request.isEmpty)) state.progressMs = state.nowMs
  }

  private def noteWork(a: Account): Unit = {
    a.activeMs = state.nowMs
    if (a.chargeBytes > 0 && !a.blocked && !a.stays) state.progressMs = state.nowMs
  }

  private def fail(task: Task, fault: Option[Fault]): Unit = if (!state.doomed(task)) {
    def explain(subject: String, text: String) = {
      outbox.warn(subject)(text)
      outbox.countMishap(nameOf(task), LeaseStats(), task.info.stage, text)
    }
    if (task.leftShortBytes > 0) explain("left short", wording().leftShort(task))
    state.accountsOf(task).flatMap(_.request).foreach(noteAbandoned)
    for (wait <- task.abandonedWait)
      explain(s"waited ${task.info.stage}", wording().failedWaiting(task, wait))
    for (why <- Rerun.after(state, task, fault, autoLease)) {
      // Spark's own retry needs the lease too.
      if (why == Rerun.Crowded && task.automatic.isEmpty) learn(task)(_.copy(unasked = true))
      rerun(task, why, fault.exists(_.ranOut))
    }
  }

  private def rerun(task: Task, why: Rerun, ranOut: Boolean = false): Unit =
    if (!task.canRunAgain) {
      if (!task.info.reruns) outbox.warn("reruns")(wording().notRerun(task, why))
    } else {
      why match {
        case Rerun.Swallowed => learn(task)(_.marked(Mark.Swallows, Mark.Crowded))
        case Rerun.Cramped =>
          // Its worker exits. So do idle ones like it, or the next attempt would meet the same.
          val stageId = Some(task.info.stage.id)
          state.accounts.values
            .filter(a => a.phase == Idle && a.holdings.filter(_.stageId != stageId).bytes > 0)
            .foreach(retire)
        case Rerun.Crowded =>
          learn(task)(_.marked(Mark.Failed, Mark.Crowded))
          if (ranOut) learn(task)(_.marked(Mark.RanOut))
          if (task.besideOverdraft) learn(task)(_.marked(Mark.NeedsMargins))
      }
      preempt(task, wording().rerun(why), LeaseStats(reruns = 1))
    }

  // Requests

  private def enqueue(a: Account, taskId: Long, ask: Ask, usage: Usage): Unit = {
    cancel(a, "its worker asked anew")
    val stage = a.lease.fold(StageId(-1, 0))(_.request.task.info.stage)
    val task =
      state.tasks.getOrElse(taskId, new Task(TaskInfo(taskId, stage, 0, 1, 0), 0, ended = true))
    task.killed ||= task.ended && !ask.outlives
    identify(task, s"${ask.name} ${ask.site}")
    state.accounts(a.pid) = a
    if (a.lease.isEmpty) charges.takeOver(a, task, ask, usage)
    a.lastAsk = Some(ask)
    if (!task.ended) enter(a, Running(task))
    charges.believe(a, usage)
    if (!a.grantedInTask) a.inheritedBytes = a.residentBytes
    val request = requestFor(a, task, ask)
    enter(a, Waiting(request))
    if (state.observing) grant(new Capacity(state), request)
    else if (task.killed) cancel(a, if (task.ended) "its task has ended" else "its task was killed")
    else if (ask.swallowed && task.erred && !state.doomed(task)) rerun(task, Rerun.Swallowed)
    else if (!Refusals.adapts(state, request)) study(new Capacity(state), request)
  }

  /** A barrier task cannot run again, so its lease for a library that cannot ask starts as "all". */
  private def requestFor(a: Account, task: Task, ask: Ask): Request = {
    val (automatic, bytes) = ask.size match {
      case Size.Auto(_, moreBytes) => (true, a.holdings.cappedBytes + moreBytes)
      case Size.Exactly(bytes) => (false, a.grantBytes + bytes)
      case size => (false, if (size.whole) state.ceilingBytes else 0)
    }
    val whole = ask.size == Size.Auto(Library.Unseen) && task.barrier && a.grantBytes == 0 &&
      !state.observing
    val sameAllocation = a.lease.filter { l =>
      l.request.ask.size == ask.size && l.bytes - l.request.moreBytes >= a.heldBytes - a.besideBytes &&
      state.elapsedMs(l.sinceMs) < SettleMs
    }
    val refusals = if (ask.refused) sameAllocation.fold(0)(_.request.refusals) + 1 else 0
    val keeps =
      state.accountsOf(task).exists(w => w.grantBytes == 0 && w.takenBytes > state.noiseBytes)
    val grows = keeps && bytes > task.sample.leaseBytes
    new Request(
      a,
      task,
      if (whole) ask.copy(size = Size.All) else ask,
      state.nowMs,
      automatic,
      grows,
      refusals)
  }

  /** Learns from a request, unless it may well be one that its task does without. */
  private def study(capacity: Capacity, r: Request, granted: Boolean = false): Unit = {
    import r.{account, task}
    val demand = capacity.demand(r)
    val fits = account.contextBytes + r.ask.nestedBytes + demand.leastBytes <= state.ceilingBytes
    if (!r.ask.optional && (fits || granted)) {
      task.sample = task.sample.leasing(account.grantBytes + demand.leaseBytes - demand.aheadBytes)
      // A claim is what a task needs while it cannot let go: of an open lease, or of its arrays.
      val siblingBytes = capacity.siblings(r).filter(capacity.holds).map(_.chargeBytes).sum
      val heldBytes = if (account.grantBytes > 0) account.chargeBytes else account.floorBytes
      val expectedBytes =
        if (r.automatic) (demand.reserveBytes - demand.paddingBytes - account.unseenBytes).max(0)
        else 0
      // Two barrier stages could not get out of a deadlock, so one that grows claims everything.
      val claimBytes =
        if (task.barrier && r.automatic) 2 * state.limitBytes
        else
          account.contextBytes + account.grantBytes + demand.bytes - demand.wishBytes - expectedBytes
      if (task.barrier || capacity.midway(r))
        learn(task)(_.claiming(claimBytes + siblingBytes, heldBytes + siblingBytes))
    }
  }

  def grant(capacity: Capacity, r: Request): Unit = {
    import r.{account => a}
    assert(state.observing || capacity.fits(r), s"${r.ask} does not fit")
    assert(!capacity.awaitsLoan(r), s"${r.ask} needs more than RAPIDS has lent")
    val demand = capacity.demand(r)
    val cramped = demand.leftover.map(wording(capacity).cramped(r, _))
    val spare = spareBytes(capacity, r)
    val overdraft =
      capacity.spends(r) && capacity.paddedBytes(r) - a.chargeBytes > capacity.freeBytes
    if (overdraft && capacity.surplusBytes(r) < state.split.headroomBytes) {
      outbox.count(Counters(overdrafts = 1))
      state.tasks.values.foreach(_.besideOverdraft = true)
    }
    if (!state.observing && (overdraft || r.ask.adapts)) study(capacity, r, granted = true)
    r.task.cramped ||= cramped.isDefined
    if (state.stagnant(r)) state.tasks.values.foreach(_.outwaited = true)
    r.task.automatic = Some(r.automatic)
    val (chargeBytes, wasOpen) = (a.chargeBytes, a.open)
    val lease = Lease(r, demand, a.grantBytes + demand.leaseBytes + spare, state.nowMs, overdraft)
    val allowedBytes = lease.bytes + demand.besideBytes + Guess.unseenBytes(lease)
    if (state.pidsHidden)
      a.seen = a.seen.copy(guess = a.seen.guess.granted(allowedBytes, r.changesOwner))
    if (a.name != r.ask.name) a.peakBytes = 0
    capacity.waiting.takeWhile(_ != r).foreach(_.passes += 1)
    close(r)
    learn(r.task)(identity)
    charges.warm(a, state.nowMs + SettleMs)
    a.lease = Some(lease)
    a.grantBytes = lease.bytes
    a.reserveBytes = demand.reserveBytes
    a.holdings = a.holdings.adoptedBy(r.owner)
    a.leasesRead = false
    a.reportedMs = None
    a.recalled = None
    a.parked = false
    a.activeMs = state.nowMs
    state.progressMs = state.nowMs
    if (wasOpen && a.chargeBytes < chargeBytes) charges.awaitReading(a, chargeBytes)
    val capBytes = demand.besideBytes - demand.withheldBytes
    outbox.decide(Grant(a.pid, r.ask.id, demand.leaseBytes + spare, capBytes, cramped, spare))
  }

  /**
   * What a growing lease gets on top, if that is free, so that it seldom has to ask. While nobody has
   * had to wait it is half as much again, or enough for its cache. A recall takes back what is unused.
   */
  private def spareBytes(capacity: Capacity, r: Request): Long = {
    val calm = capacity.waiting.size == 1 && state.elapsedMs(state.waitedMs) >= TurnMs &&
      !capacity.spends(r)
    val bytes = r.account.grantBytes + capacity.demand(r).leaseBytes
    val wantedBytes = r.ask.size match {
      case _ if r.ask.optional || state.observing || state.rapidsWantsMemory => 0
      case Size.Auto(Library.Asks, moreBytes) =>
        (if (calm) (bytes / 2).max(r.account.heldBytes - bytes) else 0)
          .max(Demand.StepBytes - moreBytes)
      case _ => 0
    }
    // The card can round small allocations up to twice their size.
    wholeMiB(wantedBytes.min(capacity.surplusBytes(r) / (if (capacity.spends(r)) 2 else 1))).max(0)
  }

  private def refuse(r: Request, refusal: Refusal, message: String): Unit = {
    close(r)
    r.task.erred ||= refusal == Refusal.Full && !r.ask.optional
    if (refusal == Refusal.Deadlock && !r.task.info.reruns) outbox.warn("reruns")(message)
    if (refusal.isMishap)
      outbox.countMishap(r.ask.name, LeaseStats(refusals = 1), r.task.info.stage, message)
    outbox.decide(Refuse(r.account.pid, r.ask.id, refusal, message))
  }

  private def cancel(a: Account, why: String): Unit = a.request.foreach { r =>
    if (!r.task.killed && a.ancestors.nonEmpty) noteAbandoned(r)
    refuse(r, Refusal.Cancelled, wording().cancelled(r, why))
  }

  /** A parent may give up on a child that waits, with an error that does not mention the GPU. */
  private def noteAbandoned(r: Request): Unit = if (state.quiet(r.sinceMs)) {
    val capacity = new Capacity(state)
    r.task.abandonedWait = Some(wording(capacity).longWait(r, new Admission(capacity).obstacle(r)))
  }

  private def close(r: Request): Unit = {
    outbox.countWait(r.ask.name, r.task.info.stage, state.elapsedMs(r.sinceMs))
    val taskless = if (r.ask.outlives) Kept(None) else Idle
    enter(r.account, if (r.task.ended) taskless else Running(r.task))
  }

  // Reports

  private def hear(a: Account, report: Reported): Unit = {
    a.recalled = a.recalled.map(_.copy(answered = true))
    // A report that was sent before the worker had read its grant says nothing about that grant.
    if (report.waiting == a.request.isDefined) {
      if (!report.waiting) report.taskId.flatMap(state.tasks.get) match {
        case Some(task) => enter(a, Running(task))
        case None => if (a.phase.isInstanceOf[Running]) enter(a, Idle)
      }
      charges.believe(a, report.usage)
      a.parked = report.parked || report.taskId.isEmpty
    }
  }

  private def hearPeak(account: Option[Account], name: String, stats: LeaseStats): Unit = {
    val stage = account.flatMap(_.lease).map(_.request.task.info.stage)
    outbox.countBlocks(name, stats.copy(latest = stats.latest.map(_.copy(stage = stage))))
    for (a <- state.accounts.values if a.name == name)
      a.peakBytes = a.peakBytes.max(stats.peakBytes)
  }

  /** A lease that had more than it asked for has not shown its need in its requests. */
  private def hearUse(lease: Lease, bytes: Long): Unit = {
    val moreBytes = bytes - lease.request.task.sample.leaseBytes
    if (moreBytes > 0 && lease.demand.aheadBytes > 0)
      learn(lease.request.task)(s => s.leasing(bytes).claiming(s.claimBytes + moreBytes, bytes))
  }

  // Loans

  /** Memory is RAPIDS's again from this moment, but Python's only once the pool says so. */
  def borrow(bytes: Long): Unit = if (bytes != loan.order.bytes) {
    loan.order = Borrow(loan.order.number + 1, bytes)
    loan.movedMs = state.nowMs
    loan.answeredMs = Never
    loan.lentBytes = loan.lentBytes.min(bytes)
    outbox.decide(loan.order)
  }

  private def hearLoan(bytes: Long): Unit = {
    if (loan.owed && bytes >= loan.order.bytes) outbox.count(Counters(loans = 1))
    if (bytes.min(loan.order.bytes) > loan.lentBytes) loan.grewMs = state.nowMs
    loan.answeredMs = state.nowMs
    loan.lentBytes = bytes.max(0).min(loan.order.bytes)
  }

  private def hearRapidsUse(bytes: Long): Unit = {
    val larger = loan.uses.filter(use => use._2 > bytes && state.elapsedMs(use._1) < RapidsUseMs)
    loan.uses = larger :+ (state.nowMs -> bytes)
  }

  def restLoan(untilMs: Long): Unit = loan.restsUntilMs = untilMs

  def advise(advice: AwaitLoan): Unit = {
    if (advice != loan.advice) outbox.decide(advice)
    loan.advice = advice
    if (!advice.worthIt) loan.dismissed = loan.shortages.keySet
    if (!advice.worthIt && loan.order.bytes > 0)
      for (id <- loan.shortages.keys.flatMap(_.taskId); task <- state.tasks.get(id))
        task.leftShortBytes = loan.order.bytes
  }

  /** The split is fixed from now on. Python keeps what it has borrowed, up to half of the pool. */
  private def endLending(): Unit = {
    val split = state.split
    val keptBytes = split.jvmPoolBytes - loan.lentBytes.min(split.lendableBytes(_.usualBytes))
    state.split = split.copy(floors = Some(Floors(keptBytes, keptBytes, keptBytes, keptBytes)))
    loan.ended = true
  }

  // Getting memory back

  def recall(recall: Recall): Unit = {
    state.accounts(recall.pid).recalled = Some(Recalled(state.nowMs, recall.lingerMs))
    outbox.decide(recall)
  }

  def retire(a: Account): Unit = {
    a.retiredMs = state.nowMs
    outbox.decide(Retire(a.pid))
  }

  def apply(remedy: Remedy): Unit = remedy match {
    case Remedy.Settle(r, 0) if r.wishesAll =>
      val ask = r.ask.copy(size = Size.Auto(Library.Unseen))
      val modest = new Request(r.account, r.task, ask, state.nowMs, true, r.grows, r.refusals)
      enter(r.account, Waiting(modest))
      apply(Remedy.Settle(modest, 0))
    case Remedy.Settle(r, unlendableBytes) =>
      r.modest = true
      r.task.alone = false
      r.unlendableBytes = unlendableBytes
      r.preemptions = r.preemptions.min(1) // The others make way once more for what is left.
    case Remedy.Preempt(victims, winner, why) =>
      winner.foreach(_.preemptions += 1)
      victims.foreach(preempt(_, why, LeaseStats(preemptions = 1)))
    case Remedy.Spend(requests) => requests.foreach(_.spends = true)
    case Remedy.Move(r) => rerun(r.task, Rerun.Cramped)
    case Remedy.Fail(r, refusal, message, cramped) =>
      r.task.cramped ||= cramped
      refuse(r, refusal, message)
  }

  /** Its worker may have exited by now. */
  private def nameOf(task: Task): String = state.accounts.values
    .filter(a => a.task.contains(task) || a.lease.exists(_.request.task == task))
    .flatMap(_.lastAsk)
    .headOption
    .fold(Snapshot.NoLease)(_.name)

  private def preempt(task: Task, reason: String, stats: LeaseStats): Unit = {
    outbox.countMishap(nameOf(task), stats, task.info.stage, s"Task ${task.info.id} was $reason.")
    task.preemptedMs = state.nowMs
    outbox.decide(Preempt(task.info.id, reason))
  }
}
