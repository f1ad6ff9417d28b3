package gpuarbiter.driver

import scala.collection.immutable.TreeMap

import gpuarbiter.ledger.{LeaseStats, Snapshot, StageId}
import gpuarbiter.report.Report
import gpuarbiter.rpc.Messages.State

/** What has held up the latest 200 stages that asked for leases, all attempts of each together. */
private[driver] final class StageRows {
  import StageRows.Row

  @volatile private var rows = TreeMap.empty[Int, Row]

  /** One thread at a time. */
  def record(state: State): Unit = {
    import state.snapshot
    val holder = snapshot.workers.sortBy(-_.chargeBytes).headOption.fold("") { w =>
      s"; the largest holder was ${w.leaseName}${w.task.fold("")(t => s" in stage ${t.stage.id}")}"
    }
    for ((stage, stats) <- state.newStageStats) change(stage)(r => r.copy(stats = r.stats + stats))
    for (w <- snapshot.waiters) change(w.task.stage)(_.vote(w.why, holder))
  }

  /** With the waits that have yet to end, the longest first. */
  def beside(waiters: Seq[Snapshot.Waiter]): Seq[Report.Stage] = {
    val waiting = waiters.groupBy(_.task.stage.id).withDefaultValue(Nil)
    val stages = rows.toList.map { case (id, Row(attempt, stats, why, holder, _)) =>
      val waitS = (stats.waitMs + waiting(id).map(_.waitedMs).sum) / 1e3
      Report.Stage(
        id,
        attempt,
        waitS,
        stats.preemptions,
        stats.reruns,
        stats.retirements,
        why.map(_ + holder))
    }
    stages.sortBy(s => (-s.waitS, -s.stageId))
  }

  private def change(stage: StageId)(update: Row => Row): Unit = {
    val row = update(rows.getOrElse(stage.id, Row(stage.attempt)))
    rows = rows.updated(stage.id, row.copy(attempt = row.attempt.max(stage.attempt))).takeRight(200)
  }
}

private object StageRows {
  private final case class Row(
      attempt: Int,
      stats: LeaseStats = LeaseStats(),
      why: Option[String] = None,
      holder: String = "",
      votes: Int = 0) {

    /** Boyer and Moore's vote: a cause that most waiters give is the one that stands. */
    def vote(cause: String, largest: String): Row =
      if (votes == 0) Row(attempt, stats, Some(cause), largest, 1)
      else copy(votes = votes + (if (why.contains(cause)) 1 else -1))
  }
}
