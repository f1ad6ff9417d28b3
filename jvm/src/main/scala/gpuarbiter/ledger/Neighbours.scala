package gpuarbiter.ledger

import gpuarbiter.ledger.Timing.SettleMs

/** What an executor makes of its neighbours' standings, as it reads them again and again. */
final class Neighbours private (heard: Map[String, Neighbours.Heard], lookedMs: Long) {
  import Neighbours._

  /**
   * One that has had no beat for 5 s is *frozen*: it wants nothing, and gives nothing back. One that
   * has ended is still here for 5 s, since its workers' memory returns a little later.
   */
  val all: List[Neighbour] = heard.values.toList.sortBy(_.neighbour.id).map { h =>
    val last = h.neighbour.standing
    val frozen = h.seenMs == lookedMs && lookedMs - h.beatMs >= SettleMs
    val standing =
      if (h.seenMs < lookedMs) Standing(last.budgetBytes, 0, marginBytes = last.marginBytes)
      else if (!frozen) last
      else {
        val frozenBytes = last.budgetBytes - last.firmBytes
        last.copy(
          stayingBytes = frozenBytes,
          lendableBytes = 0,
          wantBytes = 0,
          ticket = 0,
          busy = false,
          stuck = None)
      }
    val silent = if (frozen && last.budgetBytes > last.firmBytes) " (not responding)" else ""
    h.neighbour.copy(name = h.neighbour.name + silent, standing = standing)
  }

  val living: List[Neighbour] = all.filter(n => heard(n.id).seenMs == lookedMs)

  val firmBytes: Long = sum(_.firmBytes)
  val stayingBytes: Long = sum(_.stayingBytes)
  val returnableBytes: Long = sum(_.returnableBytes)

  val lendableBytes: Long = sum(_.lendableBytes)

  /** The least that any of them finds the card to have for all. */
  val capacityBytes: Long =
    all.map(_.standing.capacityBytes).filter(_ > 0).foldLeft(Long.MaxValue)(_ min _)

  /** Those that wait for memory, in the line or not. */
  val wanting: List[Neighbour] = all.filter(_.standing.wantBytes > 0)

  /** Some of their memory comes back by itself, or is given back to whoever wants it. */
  def mayFree: Boolean = returnableBytes > sum(_.stuck.fold(0L)(_.bytes))

  def nextTicket: Long = all.map(_.standing.ticket).foldLeft(0L)(_ max _) + 1

  /** Those in the line before that place. With a ticket of 0, that is all who are in it. */
  def ahead(ticket: Long, id: String, midway: Boolean = false): List[Neighbour] = wanting.filter {
    n =>
      val theirs = (!n.standing.midway, n.standing.ticket, n.id)
      n.standing.inLine && (ticket == 0 || Place.lt(theirs, (!midway, ticket, id)))
  }

  /** After a look at the folder, which showed `seen`. */
  def updated(seen: Seq[Neighbour], nowMs: Long): Neighbours = {
    val ms = nowMs.max(lookedMs + 1)
    val fresh = seen.map { n =>
      n.id -> Heard(n, heard.get(n.id).filter(_.neighbour.beat == n.beat).fold(ms)(_.beatMs), ms)
    }
    new Neighbours(heard.filter(ms - _._2.seenMs < SettleMs) ++ fresh, ms)
  }

  private def sum(bytes: Standing => Long) = all.map(n => bytes(n.standing)).sum
}

object Neighbours {
  private final case class Heard(neighbour: Neighbour, beatMs: Long, seenMs: Long)

  private val Place = Ordering[(Boolean, Long, String)]

  val Empty = new Neighbours(Map.empty, Timing.LongAgo)
}
