package gpuarbiter.ledger

import gpuarbiter.ledger.Timing.Never

/** The account of a process and its descendants, from its first request until it exits. */
private[ledger] final class Worker(val pid: Int, val contextBytes: Long) {
  var task: Option[Task] = None
  var request: Option[Request] = None
  var lastAskId: Option[Long] = None
  var leaseName = ""

  /** Its latest grant, the sum of its leases at that time, and their capped libraries' peak. */
  var lease: Option[Owner.Lease] = None
  var leaseStage: Option[StageId] = None
  var leaseBytes = 0L
  var peakBytes = 0L
  var grantedInTask = false

  /** How far it has been seen to pass that grant. */
  var overranBytes = 0L

  /** The task that had that grant, if it was for an automatic lease. */
  var automaticFor: Option[Task] = None

  /** That lease has shown no capped library, and has this much of `reserveBytes` for others. */
  var uncapped = false
  var expectedBytes = 0L

  /** It has all the free memory, since nothing is known of its stage. */
  var runsAlone = false

  /** Empty for a process that Spark started: see [[Ask]]. */
  var ancestors = Set.empty[Int]

  /** It has had a grant or shown on the card, so it may have a CUDA context. */
  var warm = false
  var listed = false

  /** A reading has shown memory in its capped libraries, so its context is there too. */
  var hasAllocated = false
  var firstGrantMs: Long = Never
  var grantedMs: Long = Never
  var grantBytes = 0L

  /** Charged on top of a grant: see [[Terms]]. */
  var besideBytes = 0L
  var reserveBytes = 0L

  /** What its capped libraries have on the device, caches included. */
  var heldBytes = 0L
  var holdings: Holdings = Holdings.Empty

  /** All that its leases left has been seen, so any new memory is taken with no lease. */
  var leasesRead = true

  /** Its lease began before a reading had shown what an unrelated one left. */
  var followsUnread = false

  /** The part of its unseen memory that its descendants hold. */
  var childBytes = 0L
  var guess: Guess = Guess()

  /** What it had alive when last outside a block: a model, or a forgotten array. */
  var residentBytes = 0L

  /** How much that was when its task first asked. */
  var inheritedBytes = 0L

  /** When it last released memory or ended a task, and its highest charge since the last reading. */
  var changedMs: Long = Never
  var earlierChargeBytes = 0L

  /** It has reported since its last grant, so `grantBytes` is the sum of the leases in use. */
  var confirmed = true
  var reportedMs: Long = Never

  /** It waits for Spark or for a lease, and so does each thread that has a lease open. */
  var parked = false
  var activeMs: Long = Never
  var idleSinceMs: Long = Never

  var recallUnanswered = false
  var recalledMs: Long = Never
  var lingerMs = 0L
  var retiredMs: Long = Never

  /** The task in which it was last seen, until that ends. */
  var lastTask: Option[Task] = None

  /** How often it has answered after a retirement, and when it last did. */
  var survivals = 0
  var survivedMs: Long = Never

  /** The request has neither the stage nor the name of the latest lease. */
  def unrelated(request: Request): Boolean =
    lease.exists(l => l.stageId != request.owner.stageId && l.name != request.owner.name)

  /** What it has released may still be on the card, and the request's lease would not count it. */
  def unreadBeside(request: Request): Boolean = followsUnread || unrelated(request)

  def unseenBytes: Long = holdings.unseenBytes

  /** Its UDF has returned, but Spark will not close it until some task has read all its output. */
  def unreleased: Boolean = task.isEmpty && survivals >= Timing.MaxSurvivals

  /** It may be inside a block. */
  def open: Boolean = grantBytes > 0 && grantedInTask

  def measuring: Boolean = open && runsAlone

  /** Its automatic lease has only been opened, and waits for its first real allocation. */
  def starting: Boolean = automaticFor.isDefined && request.exists(_.automatic) &&
    grantBytes <= inheritedBytes + 2 * Terms.StepBytes

  def inside: Boolean = grantBytes > 0 && !starting

  /** The most that its capped libraries may hold inside a block. */
  def capBytes: Long = if (grantBytes > 0) grantBytes + besideBytes else 0

  /** Unseen memory counts once: inside the grant, as far as the capped libraries leave room. */
  def chargeBytes: Long = (if (warm) contextBytes else 0) + {
    if (grantBytes == 0) heldBytes + unseenBytes
    else {
      val cappedBytes = heldBytes.max(peakBytes.min(grantBytes) + besideBytes)
      (capBytes + reserveBytes).max(cappedBytes + unseenBytes)
    }
  }

  /** What it says it has released, and no reading has yet shown to be free. */
  def unreadBytes: Long = (earlierChargeBytes - chargeBytes).max(0)

  /** The part of its charge that only its exit is sure to give back. */
  def floorBytes: Long =
    chargeBytes.min(contextBytes + residentBytes.max(if (starting) grantBytes else 0))

  /**
   * The part of that which its task has added, and may well free as it ends. With pids hidden,
   * unseen memory is only a guess, and a stage must learn no claim from it.
   */
  def takenBytes: Long = if (!grantedInTask) 0
  else {
    val knownBytes = if (listed) holdings.bytes else holdings.cappedBytes
    (floorBytes - contextBytes - inheritedBytes).min(knownBytes).max(0)
  }

  def baseBytes: Long = floorBytes - takenBytes

  /** Its grant is exactly its open leases: none lingers, and it owes no report. */
  def exact: Boolean = confirmed && lingerMs == 0 && !recallUnanswered

  /** It waits in the thread that opened all its leases, so it can release nothing. */
  def blocked: Boolean = request.exists(_.ask.nestedBytes >= grantBytes)

  /** None of its threads will release anything by itself. `quiet` says if a time is long past. */
  def still(quiet: Long => Boolean): Boolean = blocked || parked && quiet(activeMs)
}
