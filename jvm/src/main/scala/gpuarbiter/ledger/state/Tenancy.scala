package gpuarbiter.ledger.state

import gpuarbiter.ledger.{Neighbours, Standing}
import gpuarbiter.ledger.Timing.LongAgo

/** This executor's dealings with its neighbours. */
private[ledger] final class Tenancy(var published: Standing) {
  var neighbours: Neighbours = Neighbours.Empty

  /** The budget that was published before `neighbours` were read, so that later takers have seen it. */
  var bookedBytes: Long = published.budgetBytes

  /** The part of that, and of what was last published, that is promised to leases with a size. */
  var bookedSizedBytes, publishedSizedBytes = 0L
  var ticket = 0L

  /** When it last granted a lease, and when its latest turn began. */
  var grantedMs: Long = LongAgo
  var turnMs: Long = LongAgo

  /** When a neighbour's holder last worked or released memory. */
  var progressMs: Long = LongAgo

  /** When a neighbour last found less room on the card than before. */
  var shrankMs: Long = LongAgo

  /** Since when some neighbour has been in the line, and since when it has been in a deadlock with one. */
  var wantedMs = Option.empty[Long]
  var deadlockedMs = Option.empty[Long]
}
