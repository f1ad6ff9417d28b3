package gpuarbiter.ledger.sim

import scala.collection.mutable

import gpuarbiter.budget.{Bounds, CardMemory, Sizes}
import gpuarbiter.ledger.Reading

/** One executor's part of a card with little headroom, as it really is and as a reading shows it. */
final class SimCard(
    host: SimHost,
    id: String,
    private val workers: () => Iterable[SimWorker],
    private val pool: Option[SimPool]) {
  import host.totalBytes

  host.cards(id) = this
  val pidsHidden: Boolean = host.pidsHidden

  /** When its executor last published a standing that rested on a reading. */
  var publishedMs = 0L
  private var killed = false
  private var strangerBytes, strangerMs = 0L
  private var strangerSeenMs = Long.MinValue

  /** Dead workers' memory, and when it comes back. */
  private val lingering = mutable.Map.empty[SimWorker, Long]

  def setStrangers(bytes: Long, nowMs: Long): Unit = {
    if (bytes > strangerBytes) strangerMs = nowMs
    if (strangerBytes > 0) strangerSeenMs = nowMs
    strangerBytes = bytes
  }

  def hadStrangers(sinceMs: Long): Boolean =
    host.cards.values.exists(c => c.strangerBytes > 0 || c.strangerSeenMs >= sinceMs)

  def poolAtFault: Boolean = poolIsBroken || pool.exists(_.pinnedBytes > 0)

  def poolIsBroken: Boolean = pool.exists(_.broken)

  private def nextDoor = host.cards.values.filter(_ != this)

  def poolBrokenNextDoor: Boolean = nextDoor.exists(_.poolIsBroken)

  def heldInVainNextDoor: Boolean = nextDoor.flatMap(_.pool).exists(_.heldInVain)

  def uncappedNextDoor: Boolean = pidsHidden &&
    nextDoor.flatMap(_.workers()).exists(w => w.loadedWithNoLease || w.untrackedBytes > 0)

  def unretirableNextDoor: Boolean =
    nextDoor.flatMap(_.workers()).exists(_.children.exists(_.exitMs.isEmpty))

  def kill(): Unit = {
    killed = true
    strangerBytes = 0
  }

  def linger(dead: SimWorker, untilMs: Long): Unit = lingering(dead) = untilMs

  def advance(nowMs: Long): Unit = lingering --= lingering.filter(_._2 <= nowMs).keys

  def usedBytes: Long = strangerBytes + jvmBytes + holders.map(_.usedBytes).sum

  def jvmBytes: Long = pool.filterNot(_ => killed).fold(0L)(_.reservedBytes + 600 * Sizes.MiB)

  /**
   * How far the card is overdrawn, but for what was taken with no lease at `sinceMs` or later. With
   * pids hidden, that can pass for a lease's memory however often the card is read. So can what a
   * worker took with no lease just before it took one. A neighbour's shows only once it has published.
   */
  def overdrawnBytes(sinceMs: Long): Long = host.usedBytes - totalBytes - host.cards.values.map {
    c =>
      c.excusedBytes(if (c == this) sinceMs else sinceMs.min(c.publishedMs) - 1000)
  }.sum

  private def excusedBytes(sinceMs: Long): Long = {
    val rogues = (strangerBytes -> strangerMs) :: holders.map { w =>
      // A dead worker's can pass for what a neighbour has just released.
      val hidden = w.hasAsked && w.loadedWithNoLease || lingering.contains(w) && host.cards.size > 1
      w.rogueBytes -> (if (hidden) sinceMs else w.rogueMs)
    }
    // A context is presumed to be full size, so one that is not yet can hide the difference.
    val grownBytes = holders.filter(pidsHidden && _.grewMs >= sinceMs).size * 490 * Sizes.MiB
    // Where pids are hidden, a neighbour's unused budget hides as much of what no cap sees.
    val maskedBytes =
      holders.filter(_ => pidsHidden && host.cards.size > 1).map(_.untrackedBytes).sum
    grownBytes + maskedBytes + rogues.filter(pidsHidden || _._2 >= sinceMs).map(_._1).sum
  }

  def read(nowMs: Long, answers: SimWorker => Boolean): Reading = {
    val trees = workers().filter(_.usedBytes > 0).map { w =>
      w.pid -> Reading.Tree(w.usedBytes, w.childBytes)
    }
    val capped = workers().filter(w => w.hasAsked && answers(w)).map { w =>
      w.pid -> Reading.Capped(Bounds.exactly(w.heldBytes), w.liveBytes)
    }
    val listed = if (pidsHidden) None else Some(Reading.Listed(jvmBytes, trees.toMap))
    val parents = workers().filter(_.childBytes > 0).map(_.pid).toSet
    val memory = CardMemory(totalBytes, 0, totalBytes - host.usedBytes)
    val neighbours = host.files.toMap.filter(_._1 != id).map { case (other, n) =>
      val card = host.cards(other)
      val usedBytes = card.jvmBytes + card.workers().map(_.usedBytes).sum
      other -> n.standing.use(Some(usedBytes).filterNot(_ => pidsHidden))
    }
    Reading(
      nowMs,
      memory,
      listed,
      capped.toMap,
      parents,
      neighbours,
      pool.map(p => Bounds.exactly(p.reservedBytes)))
  }

  private def holders = workers().toList ++ lingering.keys
}
