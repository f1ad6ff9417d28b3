package gpuarbiter.ledger

import scala.collection.mutable

/**
 * What a ledger has done since it started.
 *
 * @param waitMs the sum of the requests' waits that have ended
 * @param loans how often the RAPIDS pool has lent all that it was asked for, and more than before
 * @param spilledBytes what RAPIDS has spilled to make a loan, or during one
 * @param rapidsWaitMs the sum of the times that RAPIDS's threads have been short during a loan
 * @param overdrafts the grants that spent some of the headroom
 */
final case class Counters(
    grants: Long = 0,
    refusals: Long = 0,
    recalls: Long = 0,
    retirements: Long = 0,
    preemptions: Long = 0,
    waitMs: Long = 0,
    loans: Long = 0,
    spilledBytes: Long = 0,
    rapidsWaitMs: Long = 0,
    overdrafts: Long = 0) {

  def +(other: Counters): Counters = Counters(
    grants + other.grants,
    refusals + other.refusals,
    recalls + other.recalls,
    retirements + other.retirements,
    preemptions + other.preemptions,
    waitMs + other.waitMs,
    loans + other.loans,
    spilledBytes + other.spilledBytes,
    rapidsWaitMs + other.rapidsWaitMs,
    overdrafts + other.overdrafts
  )

  /** A retirement counts only once it has worked. */
  private[ledger] def after(decision: Decision): Counters = decision match {
    case _: Decision.Grant => copy(grants = grants + 1)
    case r: Decision.Refuse if r.refusal.isMishap => copy(refusals = refusals + 1)
    case _: Decision.Recall => copy(recalls = recalls + 1)
    case _: Decision.Preempt => copy(preemptions = preemptions + 1)
    case _ => this
  }
}

/** The latest thing to go wrong under a lease name. */
final case class Mishap(stage: Option[StageId], text: String)

/**
 * What has happened under one lease name.
 *
 * @param askedBytes the largest size of a block that has ended, and `peakBytes` their highest peak
 * @param neededBytes the highest peak that says what the work needs, so not that of a block that ran out
 * @param ranOutBytes the largest size in which a block has run out
 * @param retirements workers that were closed for room, after such a lease
 */
final case class LeaseStats(
    blocks: Long = 0,
    askedBytes: Long = 0,
    peakBytes: Long = 0,
    waitMs: Long = 0,
    neededBytes: Long = 0,
    ranOut: Long = 0,
    ranOutBytes: Long = 0,
    refusals: Long = 0,
    overruns: Long = 0,
    preemptions: Long = 0,
    reruns: Long = 0,
    retirements: Long = 0,
    latest: Option[Mishap] = None) {

  /** `later` is the more recent. */
  def +(later: LeaseStats): LeaseStats = LeaseStats(
    blocks + later.blocks,
    askedBytes.max(later.askedBytes),
    peakBytes.max(later.peakBytes),
    waitMs + later.waitMs,
    neededBytes.max(later.neededBytes),
    ranOut + later.ranOut,
    ranOutBytes.max(later.ranOutBytes),
    refusals + later.refusals,
    overruns + later.overruns,
    preemptions + later.preemptions,
    reruns + later.reruns,
    retirements + later.retirements,
    later.latest.orElse(latest)
  )
}

/** [[LeaseStats]] for at most `maxNames` names. Any further names are counted together. */
final class Tally(maxNames: Int) {
  private val byName = mutable.HashMap.empty[String, LeaseStats]

  def add(name: String, stats: LeaseStats): Unit = {
    val key = if (byName.contains(name) || byName.size < maxNames) name else Tally.OtherNames
    byName(key) = byName.get(key).fold(stats)(_ + stats)
  }

  def toMap: Map[String, LeaseStats] = byName.toMap

  def clear(): Unit = byName.clear()
}

object Tally {
  val OtherNames = "(other names)"
}
