package gpuarbiter.ledger.changes

import gpuarbiter.ledger.{Neighbour, Standing, Timing}
import gpuarbiter.ledger.policy.{Deadlock, Situation}
import gpuarbiter.ledger.state.{LedgerState, Request}

/** How the executor's place on its card changes: it publishes, reads the others, and takes turns. */
private[ledger] final class Sharing(state: LedgerState) {
  import state.tenancy

  /** Whatever is not in it is given up now, before any neighbour can read that it is. */
  def publish(standing: Standing, sizedBytes: Long): Unit = {
    tenancy.published = standing
    tenancy.ticket = standing.ticket
    tenancy.bookedBytes = tenancy.bookedBytes.min(standing.budgetBytes)
    tenancy.publishedSizedBytes = sizedBytes
    tenancy.bookedSizedBytes = tenancy.bookedSizedBytes.min(sizedBytes)
  }

  private[changes] def hear(seen: Seq[Neighbour]): Unit = {
    def progress = tenancy.neighbours.all.map(n => n.id -> n.standing.progress).toSet
    val (before, capacityBytes) = (progress, tenancy.neighbours.capacityBytes)
    tenancy.neighbours = tenancy.neighbours.updated(seen, state.nowMs)
    tenancy.bookedBytes = tenancy.published.budgetBytes
    tenancy.bookedSizedBytes = tenancy.publishedSizedBytes
    if (progress != before) tenancy.progressMs = state.nowMs
    if (tenancy.neighbours.capacityBytes < capacityBytes) tenancy.shrankMs = state.nowMs
    tenancy.wantedMs = since(tenancy.wantedMs, tenancy.neighbours.all.exists(_.standing.inLine))
    tenancy.deadlockedMs = since(tenancy.deadlockedMs, Deadlock.executors(state).nonEmpty)
    // In a turn, a killed task's re-run would pass the line, and meet the same deadlock.
    if (tenancy.deadlockedMs.isDefined) tenancy.turnMs = Timing.LongAgo
    resize()
  }

  /** The most that it may hold is the card, less what is firm and the strangers that were there first. */
  private[changes] def resize(): Unit = for (card <- state.shared) {
    state.firstStrangerBytes =
      state.firstStrangerBytes.min(state.strangerBytes + state.jvmOverBytes)
    val bytes = card.usableBytes - tenancy.neighbours.firmBytes - state.firstStrangerBytes
    if (bytes != state.split.budgetBytes) state.split = state.split.copy(budgetBytes = bytes.max(0))
  }

  /** Before the grant. An executor that has been served goes to the back of the line. */
  private[changes] def serve(r: Request, s: Situation): Unit = {
    val hasModel = r.account.lastingBytes > r.account.contextBytes + state.noiseBytes
    if (tenancy.ticket > 0 && !state.inTurn && !hasModel && !s.line.running)
      tenancy.turnMs = state.nowMs
    tenancy.ticket = 0
    tenancy.grantedMs = state.nowMs
  }

  private def since(earlierMs: Option[Long], holds: Boolean) =
    earlierMs.orElse(Some(state.nowMs)).filter(_ => holds)
}
