package gpuarbiter.executor

import gpuarbiter.ledger.{LeaseStats, StageId}
import gpuarbiter.rpc.Messages.State

/**
 * Keeps the driver up to date on one GPU, with no statistics lost.
 *
 * @param takeStats gives those gathered since its last call
 * @param deliver says whether the driver answered
 */
private[gpuarbiter] final class Reporter(
    takeStats: () => (Map[String, LeaseStats], Map[StageId, LeaseStats]),
    deliver: State => Boolean) {
  private var delivered = Option.empty[State]
  private var unanswered = Option.empty[(Map[String, LeaseStats], Map[StageId, LeaseStats])]
  private var batch = 0L

  def report(state: State): Unit = {
    val (leases, stages) = unanswered.getOrElse { batch += 1; takeStats() }
    if (!delivered.contains(state) || leases.nonEmpty || stages.nonEmpty) {
      val answered =
        deliver(state.copy(newLeaseStats = leases, newStageStats = stages, batch = batch))
      delivered = Some(state).filter(_ => answered)
      unanswered = Some(leases -> stages).filterNot(_ => answered)
    }
  }
}
