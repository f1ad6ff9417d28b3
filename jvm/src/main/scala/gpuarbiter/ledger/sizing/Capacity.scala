package gpuarbiter.ledger.sizing

import gpuarbiter.ledger.{Size, TaskInfo}
import gpuarbiter.ledger.state._

/** Tasks that finish together or not at all: one task, or those of a barrier stage. */
private[ledger] final class Group(val tasks: List[Task], val accounts: List[Account]) {
  val requests: List[Request] = accounts.flatMap(_.request)
  val chargeBytes: Long = accounts.map(_.chargeBytes).sum

  def warm: Boolean = chargeBytes > 0
  def leasing: Boolean = accounts.exists(_.leasing)
  def info: TaskInfo = tasks.head.info
  def barrier: Boolean = tasks.head.barrier
  def canRunAgain: Boolean = tasks.head.canRunAgain

  /** It cannot let go yet: a lease is open, or has left it more than a context's worth of arrays. */
  def committed: Boolean = leasing || accounts.exists(a => a.keptBytes > a.contextBytes)
}

/** Who is charged what, and what is free. Its sums are taken once, so any change outdates it. */
private[ledger] final class Capacity(val state: LedgerState) {
  val accounts: List[Account] = state.accounts.values.toList
  val waiting: List[Request] = state.waiting
  val chargeBytes: Long = accounts.map(_.chargeBytes).sum
  val residentBytes: Long = accounts.map(_.residentBytes).sum
  val unreadBytes: Long = accounts.map(_.unreadBytes).sum

  /** What is free once the next reading has borne out workers' reports and exits. */
  val freeBytes: Long = state.capacityBytes - state.neighbourBytes - chargeBytes

  /** The part of that which needs no further loan from RAPIDS. */
  def lentFreeBytes: Long = freeBytes - state.unlentBytes

  /** What processes hold that have no task and cannot be retired. */
  val stayingBytes: Long = accounts.filter(_.phase == Phase.Staying).map(_.afterRecallBytes).sum

  /** None if the card cannot be read. */
  lazy val card: Option[Card] = state.reading.filter(_ => state.readable).map(new Card(state, _))

  /** Oldest first. */
  lazy val groups: List[Group] = {
    val byTask = accounts.filter(_.task.isDefined).groupBy(_.task.get).withDefaultValue(Nil)
    val tasks = state.tasks.values.toList ::: byTask.keys.filter(_.ended).toList
    val together = tasks.groupBy[AnyRef](t => if (t.barrier) t.info.stage else t).values
    together.map(tasks => new Group(tasks, tasks.flatMap(byTask))).toList.sortBy(_.info.id)
  }

  private lazy val byTask = groups.flatMap(g => g.tasks.map(_ -> g)).toMap

  def groupOf(r: Request): Group = byTask(r.task)

  /** The other processes of the request's task: chained UDFs, and children. */
  def siblings(r: Request): List[Account] =
    groupOf(r).accounts.filter(a => a != r.account && a.task.contains(r.task))

  /** What of `partBytes` the request's worker could add to its leases. */
  def within(r: Request, partBytes: Long): Long =
    partBytes / r.ranks - r.account.contextBytes - r.account.grantBytes

  /**
   * The most that it could be given, once every other task has finished. Other barrier stages that
   * wait can be neither preempted nor retired, so their contexts stay.
   */
  def mostBytes(r: Request): Long = {
    val floorBytes =
      if (r.size == Size.All) state.rapidsKeepsBytes(_.besideAllBytes) else 0L
    val barrierBytes =
      waitingBarriers.filter(_ != groupOf(r)).flatMap(_.accounts).map(_.residentBytes).sum
    val keptBytes = floorBytes.max(r.unlendableBytes) + stayingBytes + barrierBytes
    within(r, state.capacityBytes - keptBytes) - siblings(r).map(_.afterRecallBytes).sum
  }

  private lazy val waitingBarriers = groups.filter(g => g.barrier && g.requests.nonEmpty)

  /** What other workers give back by themselves: as their leases end, or as they may be killed. */
  def returningBytes(r: Request): Long = {
    def leaves(task: Task) = task.mustRetry && task.canRunAgain || state.dying(task)
    def bytes(a: Account) =
      if (a.phase == Phase.Exiting || a.task.exists(leaves)) a.chargeBytes
      else if (a.blocked) 0
      else a.chargeBytes - a.residentBytes
    accounts.filter(_ != r.account).map(bytes).sum
  }

  /**
   * The most that other tasks could free as they end, native models included. One that has ended
   * counts until its worker has given up its lease, and a reading has shown what it left.
   */
  def runningBytes(r: Request): Long = {
    def mayFree(a: Account) = a.phaseMs >= state.readMs ||
      !a.blocked && a.phase != Phase.Staying && (a.task.isDefined || a.grantBytes > 0)
    accounts
      .filter(a => a != r.account && mayFree(a))
      .map(a => (a.chargeBytes - a.contextBytes).max(0))
      .sum
  }

  /**
   * Whether fewer contexts would let more of such leases run at once. Of 14000 MiB, four workers can
   * each lease 2800, but beside five contexts only three can. Leases that grow to sizes that vary
   * also hold one another up, so they get only as many workers as fit at their mean size.
   */
  def tooManyContexts(r: Request, joining: Int): Boolean = {
    val profile = state.profile(r.task)
    val leaseBytes = if (r.automatic) profile.meanBytes else profile.smallestBytes
    val roomBytes = state.planBytes - state.rapidsShareBytes
    val contexts = accounts.count(_.warm) + joining
    val fitting = roomBytes.toDouble / (leaseBytes + r.account.contextBytes).max(1)
    leaseBytes > 0 && {
      if (r.automatic && profile.varies) contexts > fitting.round.max(1)
      else ((roomBytes - contexts * r.account.contextBytes) / leaseBytes).max(0) < fitting.toLong
    }
  }

  /**
   * The most that the account's capped libraries could hold without waiting for another task. As on
   * the card itself, another's automatic lease counts only for what it has taken so far.
   */
  def availableBytes(account: Account): Long = {
    val othersBytes = accounts.filter(a => a != account && a.warm).map { a =>
      if (a.leasing && !a.automatic) a.chargeBytes
      else a.contextBytes + a.heldBytes + a.untrackedBytes
    }
    state.capacityBytes - state.rapidsKeepsBytes(_.besideAllBytes) - othersBytes.sum -
      state.neighbourBytes - account.contextBytes - account.untrackedBytes
  }
}
