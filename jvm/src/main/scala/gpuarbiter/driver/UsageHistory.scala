package gpuarbiter.driver

import scala.collection.mutable

import gpuarbiter.budget.JvmUse
import gpuarbiter.budget.Sizes.mib
import gpuarbiter.conf.Settings
import gpuarbiter.ledger.{Counters, Snapshot, Tally}
import gpuarbiter.report.{Report, Timeline, Use}
import gpuarbiter.rpc.Messages.{AwaitsRoom, State}

/**
 * What executors have reported: the last state and a timeline of each live GPU and of the last 100
 * that ended, and figures for 500 lease names. Reports are built outside the lock, so a reader
 * delays no executor. Times are the driver's.
 */
private[driver] final class UsageHistory(observing: Boolean) {
  import UsageHistory._

  private val entries = mutable.LinkedHashMap.empty[(String, Option[String]), Entry]
  private val waiting = mutable.LinkedHashMap.empty[String, Waiting]
  private val tally = new Tally(MaxNames)
  private val stages = new StageRows
  private var forgotten = Counters()
  private var forgottenGpus = 0
  private var changes = 0L

  /** From the latest executor that has none. It is worth no record in the event log. */
  @volatile var whyNoGpu = Option.empty[String]

  /** Grows with every change. */
  def revision: Long = synchronized(changes)

  def record(state: State, nowMs: Long): Unit = synchronized {
    val key = (state.executorId, state.gpuUuid)
    import state.snapshot
    val now =
      Timeline.Moment(Use.of(snapshot), snapshot.waiters.size, snapshot.counters.preemptions)
    waiting -= state.executorId
    val kept = state.copy(newLeaseStats = Map.empty, newStageStats = Map.empty)
    // The driver may have had a batch whose answer was lost.
    val fresh =
      if (state.batch > 0 && entries.get(key).exists(_.state.batch == state.batch)) kept else state
    entries(key) = entries.get(key) match {
      case None => Entry(kept, now, Timeline.starting(nowMs, now), endedMs = None)
      // An executor's last report may arrive after Spark has said that it is gone.
      case Some(old) if old.endedMs.isDefined => old.copy(state = kept)
      case Some(old) => Entry(kept, now, old.timeline.add(nowMs, old.now, now), endedMs = None)
    }
    fresh.newLeaseStats.foreach { case (name, stats) => tally.add(name, stats) }
    stages.record(fresh)
    changes += 1
  }

  def record(message: AwaitsRoom, nowMs: Long): Unit = synchronized {
    val known = waiting.getOrElse(message.executorId, Waiting(message, nowMs, None))
    if (!entries.keys.exists(_._1 == message.executorId))
      waiting(message.executorId) = known.copy(message = message)
    waiting --= waiting.keys.toList.dropRight(MaxWaiting)
    changes += 1
  }

  def end(executorId: String, nowMs: Long): Unit = synchronized {
    waiting.get(executorId).foreach { w =>
      waiting(executorId) = w.copy(endedMs = Some(nowMs))
      changes += 1
    }
    for ((key, entry) <- entries.toList if key._1 == executorId) {
      entries(key) = entry.copy(timeline = entry.timelineUntil(nowMs), endedMs = Some(nowMs))
      changes += 1
    }
    val ended = entries.toList.filter(_._2.endedMs.isDefined).sortBy(_._2.endedMs)
    for ((key, entry) <- ended.dropRight(MaxEndedGpus)) {
      forgotten += entry.state.snapshot.counters
      forgottenGpus += 1
      entries -= key
    }
  }

  def liveSnapshots: Seq[Snapshot] =
    synchronized(entries.values.toList).filter(_.endedMs.isEmpty).map(_.state.snapshot)

  def waitingExecutors: Int = synchronized(waiting.values.count(_.endedMs.isEmpty))

  /** These include executors that have ended, so they never fall. */
  def counters: Counters =
    synchronized(entries.values.map(_.state.snapshot.counters).foldLeft(forgotten)(_ + _))

  /** For `status(spark)`: every live GPU, holder and waiter, without timelines. */
  def status(nowMs: Long): Report = {
    val live = synchronized(entries.values.toList).filter(_.endedMs.isEmpty)
    report(nowMs, live.map(describe(_, None, Int.MaxValue)), omittedGpus = 0, withEnded = false)
  }

  /** For the tab and the event log: live GPUs before ended ones, and those with waiters first. */
  def overview(nowMs: Long, maxGpus: Int): Report = {
    val (all, omitted) = synchronized((entries.values.toList, forgottenGpus))
    val (shown, rest) =
      all.sortBy(e => (e.endedMs.isDefined, e.state.snapshot.waiters.isEmpty)).splitAt(maxGpus)
    val gpus = shown.map(entry => describe(entry, Some(entry.timelineUntil(nowMs)), MaxRows))
    report(nowMs, gpus, omitted + rest.size, withEnded = true)
  }

  private def report(
      nowMs: Long,
      gpus: Seq[Report.Gpu],
      omittedGpus: Int,
      withEnded: Boolean): Report = {
    val (stats, splits, awaiting) = synchronized {
      (tally.toMap, entries.values.toList.map(_.state.snapshot.split), waiting.values.toList)
    }
    val leases = new LeaseRows(stats, splits.sortBy(-_.budgetBytes).headOption, observing)
    val executors = awaiting.filter(_.endedMs.isEmpty || withEnded).map { w =>
      val waitS = (w.endedMs.getOrElse(nowMs) - w.sinceMs) / 1e3
      Report.WaitingExecutor(
        w.message.executorId,
        w.message.host,
        w.message.why,
        waitS,
        w.endedMs.isDefined)
    }
    val c = counters
    val totals =
      Report.Totals(
        c.grants,
        c.refusals,
        c.recalls,
        c.retirements,
        c.preemptions,
        c.waitMs / 1e3,
        c.loans,
        mib(c.spilledBytes),
        c.rapidsWaitMs / 1e3,
        c.overdrafts)
    Report(
      nowMs,
      observing,
      totals,
      leases.rows,
      gpus,
      omittedGpus,
      executors,
      leases.advice.orElse(whyNoGpu.filter(_ => gpus.isEmpty)),
      stages.beside(liveSnapshots.flatMap(_.waiters)),
      Some(Settings.Version)
    )
  }
}

private object UsageHistory {
  private val MaxNames = 500
  private val MaxEndedGpus = 100
  private val MaxRows = 16
  private val MaxWaiting = 100

  private final case class Waiting(message: AwaitsRoom, sinceMs: Long, endedMs: Option[Long])

  private final case class Entry(
      state: State,
      now: Timeline.Moment,
      timeline: Timeline,
      endedMs: Option[Long]) {
    def timelineUntil(nowMs: Long): Timeline =
      if (endedMs.isDefined) timeline else timeline.add(nowMs, now, now)
  }

  private def describe(entry: Entry, timeline: Option[Timeline], maxRows: Int): Report.Gpu = {
    import entry.state
    import state.snapshot
    import snapshot.split
    val ended = entry.endedMs.isDefined
    val holders = if (ended) Nil else snapshot.workers.filter(_.chargeBytes > 0)
    val waiters = if (ended) Nil else snapshot.waiters
    Report.Gpu(
      state.executorId,
      state.host,
      state.gpuName,
      state.gpuUuid,
      ended,
      mib(split.budgetBytes),
      mib(split.headroomBytes),
      mib(split.jvmContextBytes),
      mib(split.jvmPoolBytes),
      split.jvm == JvmUse.Uncapped,
      mib(split.pythonBytes),
      mib(split.largestLeaseBytes),
      mib(snapshot.strangerBytes),
      entry.now.use,
      timeline,
      holders.sortBy(-_.chargeBytes).take(maxRows).map(holder),
      waiters.take(maxRows).map(waiter),
      (holders.size - maxRows).max(0),
      (waiters.size - maxRows).max(0),
      mib(snapshot.jvmExtraBytes),
      mib(split.lendableBytes),
      mib(snapshot.lentBytes),
      mib(snapshot.neighbourBytes)
    )
  }

  private def holder(w: Snapshot.Account) = Report.Holder(
    w.pid,
    w.leaseName,
    w.task.map(_.id),
    w.task.map(_.stage.id),
    w.task.map(_.stage.attempt),
    mib(w.grantBytes),
    mib(w.usedBytes),
    mib(w.chargeBytes))

  private def waiter(w: Snapshot.Waiter) = {
    import w.task.stage
    Report.Waiter(
      w.pid,
      w.leaseName,
      w.task.id,
      stage.id,
      stage.attempt,
      mib(w.bytes),
      w.waitedMs / 1e3,
      Some(w.why))
  }
}
