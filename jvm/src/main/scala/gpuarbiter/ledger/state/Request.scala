package gpuarbiter.ledger.state

import gpuarbiter.ledger.{Ask, Library, Size}

/**
 * An [[Ask]] that has had no answer.
 *
 * @param cardRefusals how often in a row the card has refused its allocation
 */
private[ledger] final class Request(
    val account: Account,
    val task: Task,
    val ask: Ask,
    val sinceMs: Long,
    val cardRefusals: Int) {

  /** When processes beyond the ledger's control last left room for it. */
  var hadRoomMs: Long = sinceMs

  /** It was in a deadlock, so it goes by the card and asks only for what it is sure to need. */
  var droppedMargins = false

  /** What RAPIDS could not lend it, though every task waited. */
  var unlendableBytes = 0L

  /** How many younger requests have been granted. */
  var passes = 0

  /** How often all other tasks have been preempted so that RAPIDS could lend to it. */
  var preemptions = 0

  val automatic: Boolean = ask.size.isInstanceOf[Size.Auto]

  /** A barrier task cannot run again, so its lease for a measured library starts as "all". */
  private val startsAsAll =
    ask.size == Size.Auto(Library.Measured) && task.barrier && account.grantBytes == 0

  def size: Size = if (startsAsAll && !droppedMargins) Size.All else ask.size

  /** It starts an automatic lease for a library that cannot ask again. */
  def measured: Boolean = size == Size.Auto(Library.Measured)

  /** The allocation in hand. */
  def moreBytes: Long = Some(size).collect { case Size.Auto(_, bytes) => bytes }.getOrElse(0)

  /** Its room is divided by this: the barrier tasks on this GPU, or 1 for a lease that grows. */
  def ranks: Int = if (size.isInstanceOf[Size.Auto]) 1 else task.info.barrierTasks.max(1)

  /** An automatic lease may be named after its stage, so it also goes by its code. */
  val owner: Owner =
    Owner(Some(task.info.stage.id), Some(ask.name), task.code.filter(_ => automatic))

  /** What its worker has alive that the lease counts, and the rest: other jobs' leftovers. */
  def own: Holdings = account.holdings.filter(owner.includes)
  def leftovers: Holdings = account.holdings.filter(!owner.includes(_))

  /** The part of `own` that an earlier stage left under the same name. It may be another job's. */
  def namesakes: Holdings = own.filter(o => o.leaseName.isDefined && o.stageId != owner.stageId)

  /** The untracked part of its leftovers, with what is presumed to be so where pids are hidden. */
  def untrackedLeftoverBytes: Long = account.metered.guess
    .othersBytes(changesOwner)
    .min(account.untrackedBytes)
    .max(leftovers.untrackedBytes)

  /** Its worker's latest lease was another job's. */
  def changesOwner: Boolean = account.lease.exists(l => !owner.includes(l.request.owner))
}

/**
 * What a request would be given, on top of its account's context and open leases.
 *
 * @param besideBytes what the cap allows beyond the leases: leftover arrays, and pinned cache
 * @param reserveBytes what is set aside beyond the cap, for untracked memory
 * @param leastBytes the part that its own task is sure to need, and can be refused for
 * @param expectedBytes the untracked memory that the card itself must have room for
 * @param measuring its capped libraries get no room, so that their first allocation asks
 */
private[ledger] final case class Demand(
    leaseBytes: Long,
    besideBytes: Long,
    reserveBytes: Long,
    leastBytes: Long,
    expectedBytes: Long = 0,
    measuring: Boolean = false) {
  def bytes: Long = leaseBytes + besideBytes + reserveBytes
}
