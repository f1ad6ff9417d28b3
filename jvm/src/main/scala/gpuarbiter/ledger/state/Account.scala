package gpuarbiter.ledger.state

import gpuarbiter.ledger.{Ask, Snapshot}
import gpuarbiter.ledger.Timing.LongAgo
import gpuarbiter.ledger.state.Phase._

/**
 * An account's latest grant.
 *
 * @param bytes the sum of its leases at that time
 * @param overdraft it did not fit with the ledger's margins, but the card had room
 * @param overranBytes how far it has been seen to pass `bytes`
 */
private[ledger] final case class Lease(
    request: Request,
    demand: Demand,
    bytes: Long,
    sinceMs: Long,
    overdraft: Boolean,
    overranBytes: Long = 0)

private[ledger] final case class Recalled(sinceMs: Long, lingerMs: Long, answered: Boolean = false)

/**
 * A process and its descendants, from when it first asks or shows on the card.
 *
 * charge = context + max(allowed, used)
 *
 * Three things can be said of its memory. It is `warm` once it has a context, and then has a charge.
 * It is `leasing` while a lease may be open. It is `blocked` if it waits inside all of those leases.
 */
private[ledger] final class Account(val pid: Int, val contextBytes: Long) {
  private var current: Phase = Idle
  var phaseMs: Long = LongAgo
  var lastAsk: Option[Ask] = None
  var lease: Option[Lease] = None

  /** By when its CUDA context will have reached its size. None if it has no context. */
  var contextMs: Option[Long] = None

  /** It is known to have allocated, which is when a context grows to its full size. */
  var hasAllocated = false
  var grantBytes = 0L

  /** Set aside on top of the grant, for untracked memory. */
  var reserveBytes = 0L

  /** What its capped libraries have on the card, caches included, and their peak in its lease. */
  var heldBytes = 0L
  var peakBytes = 0L
  var holdings: Holdings = Holdings.Empty
  var metered: Metered = Metered(0)

  /** What it had alive when last outside a lease, and what that was as its task first asked. */
  var modelBytes = 0L
  var inheritedBytes = 0L

  /** When it last released memory or ended a task, and its highest charge since the last reading. */
  var changedMs: Long = LongAgo
  var earlierChargeBytes = 0L

  /** A reading has shown all that its leases left, so any new memory is taken with no lease. */
  var leasesRead = true

  /** When it reported what it holds. None until it has read its latest grant. */
  var reportedMs: Option[Long] = Some(LongAgo)

  /** Its main thread, and each thread with a lease open, is blocked on Spark or on a lease. */
  var threadsWait = false
  var activeMs: Long = LongAgo
  var recalled: Option[Recalled] = None
  var retiredMs: Long = LongAgo

  def phase: Phase = current

  def phase_=(next: Phase): Unit = {
    assert(mayChange(current, next), s"an account cannot go from ${current.kind} to ${next.kind}")
    current = next
  }

  def task: Option[Task] = phase match {
    case Running(task) => Some(task)
    case Waiting(request) => Some(request.task)
    case Draining(task) => Some(task)
    case _ => None
  }

  def request: Option[Request] = Some(phase).collect { case Waiting(request) => request }

  /** It runs no UDF, so it is worth trying to retire it. */
  def retirable: Boolean = phase == Idle || phase == Staying || phase.isInstanceOf[Draining]

  def name: String = lease.map(_.request.ask).orElse(lastAsk).fold(Snapshot.NoLease)(_.name)

  def ancestors: Set[Int] = lastAsk.fold(Set.empty[Int])(_.ancestors)

  def automatic: Boolean = lease.exists(_.request.automatic)

  def grantedMs: Long = lease.fold(LongAgo)(_.sinceMs)

  def grantedInTask: Boolean = lease.exists(l => task.contains(l.request.task))

  def hasReadGrant: Boolean = reportedMs.isDefined

  def warm: Boolean = contextMs.isDefined && phase != Gone

  /** A grant outlasts its task, but a lease does so only in a child process. */
  def leasing: Boolean = grantBytes > 0 && (grantedInTask || task.forall(_.ended) && phase != Idle)

  def blocked: Boolean = request.exists(_.ask.nestedBytes >= grantBytes)

  def untrackedBytes: Long = holdings.untrackedBytes

  /** The part of its untracked memory that may be another process's. */
  def doubtBytes: Long = metered.guess.doubtBytes.min(untrackedBytes)

  def besideBytes: Long = lease.fold(0L)(_.demand.besideBytes)

  /** The most that its capped libraries may hold without asking. */
  def capBytes: Long = if (grantBytes > 0) grantBytes + besideBytes else 0

  private def allowedBytes = if (grantBytes > 0) capBytes + reserveBytes else 0

  /** Its capped libraries are expected to come back to their peak, as far as the cap lets them. */
  private def usedBytes = heldBytes.max((peakBytes + besideBytes).min(capBytes)) + untrackedBytes

  def chargeBytes: Long = if (warm) contextBytes + allowedBytes.max(usedBytes) else 0

  /** What it has given up, and no reading has yet shown to be free. */
  def unreadBytes: Long = (earlierChargeBytes - chargeBytes).max(0)

  def totalBytes: Long = chargeBytes + unreadBytes

  /** Its context and models: the part of its charge that only its exit is sure to give back. */
  def residentBytes: Long = chargeBytes.min(contextBytes + modelBytes)

  /** The part of that which is arrays from its task's earlier leases, and may well go with the task. */
  def keptBytes: Long =
    if (grantedInTask) (modelBytes.min(holdings.cappedBytes) - inheritedBytes).max(0) else 0

  /** The rest: its context, and the models that have outlasted a task. */
  def lastingBytes: Long = residentBytes - keptBytes

  /** What a recall would leave of its charge: all of it, if one has just been answered. */
  def afterRecallBytes: Long =
    if (hasReadGrant && recalled.forall(r => r.answered && r.lingerMs == 0)) chargeBytes
    else residentBytes
}
