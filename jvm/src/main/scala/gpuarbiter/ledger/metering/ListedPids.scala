package gpuarbiter.ledger.metering

import gpuarbiter.budget.Bounds
import gpuarbiter.ledger.Reading
import gpuarbiter.ledger.state.{Account, LedgerState, Metered, Phase}

/** Attributes a reading that has a figure for each of our processes. */
private[ledger] final class ListedPids(
    state: LedgerState,
    reading: Reading,
    listed: Reading.Listed) {
  private val (gone, living) = state.accounts.values.toList.partition(_.phase == Phase.Gone)

  /** The driver stops listing a process while it is still exiting, and holding its memory. */
  private val (exiting, present) = living.partition { a =>
    a.metered.listed && !listed.workers.contains(a.pid) && !reading.capped.contains(a.pid)
  }

  def attribution: Attribution = {
    // What dead and dying workers hold is part of the rest, even if it was still listed as theirs.
    val workerBytes = (listed.workers -- gone.map(_.pid)).values.map(_.bytes).sum
    val ours = Bounds.exactly(listed.jvmBytes + workerBytes)
    val rest =
      (ours + Bounds.sum(state.neighbourUse(reading).values)).restOf(reading.card.usedBytes)
    val unlisted = gone.filterNot(Attribution.overdue(_, reading)) ::: exiting
    val unlistedBytes = unlisted.map(_.totalBytes).sum
    val strangerBytes =
      rest.copy(leastBytes = rest.leastBytes - unlistedBytes).nearest(state.strangerBytes)
    val (left, _) = Attribution.toGone(gone, reading, rest.leastBytes - strangerBytes)
    val jvmMostBytes = reading.poolUse(state.split).mostBytes + state.split.jvmBesidePoolBytes
    val jvmOverBytes = (listed.jvmBytes - jvmMostBytes).max(0)
    Attribution(
      present.map(a => a -> part(a)).toMap,
      left,
      jvmOverBytes,
      strangerBytes,
      state.shownContexts)
  }

  private def part(a: Account): Metered = {
    val tree = listed.workers.getOrElse(a.pid, Reading.Tree(0))
    val untracked = Attribution.cappedBounds(a, reading).restOf(tree.bytes - a.contextBytes)
    Metered(untracked.nearest(a.untrackedBytes), tree.childBytes, listed = tree.bytes > 0)
  }
}
