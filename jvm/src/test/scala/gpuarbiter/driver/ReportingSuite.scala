package gpuarbiter.driver

import java.lang.management.ManagementFactory
import java.nio.charset.StandardCharsets.UTF_8

import scala.collection.mutable

import com.fasterxml.jackson.databind.ObjectMapper
import org.scalatest.funsuite.AnyFunSuite

import gpuarbiter.budget.{JvmUse, Split}
import gpuarbiter.budget.Sizes.MiB
import gpuarbiter.executor.Reporter
import gpuarbiter.ledger.{Counters, LeaseStats, Mishap, Snapshot, StageId, Tally, TaskInfo}
import gpuarbiter.report.{GpuMemoryEvent, Report, Summary, Timeline}
import gpuarbiter.rpc.Messages.{AwaitsRoom, State, decode, encode}
import gpuarbiter.ui.Page

class ReportingSuite extends AnyFunSuite {
  private val split = Split(14972 * MiB, 512 * MiB, 600 * MiB, JvmUse.Pooled, 6930 * MiB)
  private val idle = Snapshot.idle(split)
  private val task = TaskInfo(40, StageId(3, 1), 0, 2, 0)

  private def state(executor: Int, snapshot: Snapshot, stats: (String, LeaseStats)*) =
    State(
      s"$executor",
      s"host-$executor",
      "Tesla T4",
      Some(s"GPU-$executor"),
      snapshot,
      stats.toMap)

  private def worker(
      pid: Int,
      name: String,
      task: Option[TaskInfo],
      grantMb: Long,
      heldMb: Long) = {
    val chargeMb = 600 + grantMb.max(heldMb)
    Snapshot.Account(pid, name, task, 600 * MiB, grantMb * MiB, heldMb * MiB, chargeMb * MiB)
  }

  private def leasing(mb: Long) = idle.copy(workers = Seq(worker(1, "a", Some(task), mb, 0)))

  private def bytes(text: Any) = text.toString.getBytes(UTF_8).length

  private def usedHeapBytes() = {
    System.gc()
    ManagementFactory.getMemoryMXBean.getHeapMemoryUsage.getUsed
  }

  test("the tab names a JVM that has taken more than its part") {
    val history = new UsageHistory(observing = false)
    history.record(state(1, idle.copy(jvmExtraBytes = 5000 * MiB)), 0)
    val report = Report.parse(history.overview(0, 1).json.toString)
    val page = new Page(report, "").render(None).mkString
    assert(page.contains("JVM has taken 5000 MiB") && page.contains("Strangers 0 MiB"))
  }

  test("statistics count once, whether a report or its answer is lost") {
    val history = new UsageHistory(observing = false)
    val fates = Iterator("lost", "answered", "unanswered", "unanswered", "answered", "answered")
    var gathered = 0L
    def take() = {
      val stats = Map(task.stage -> LeaseStats(preemptions = gathered))
      gathered = 0
      (Map.empty[String, LeaseStats], stats)
    }
    val reporter = new Reporter(
      () => take(),
      { state =>
        val fate = fates.next()
        if (fate != "lost") history.record(state, 0)
        fate == "answered"
      })
    for (digit <- Seq(1, 10, 100, 1000, 10000, 100000)) {
      gathered += digit
      reporter.report(state(1, idle))
    }
    assert(history.status(0).stages.map(_.preemptions) == Seq(111111))
  }

  test("version 1 of the event-log record is written and read as in the sample") {
    val mapper = new ObjectMapper
    val sample = mapper.readTree(getClass.getResource("/event-v1.json"))
    val busy = Snapshot(
      split,
      700 * MiB,
      Seq(worker(12, "embed", None, 0, 300), worker(11, "score", Some(task), 4000, 3000)),
      Seq(Snapshot.Waiter(13, "train", task, 4000 * MiB, 250, "other workers hold the memory")),
      Counters(5, 1, 2, 3, 4, 1500)
    )
    val history = new UsageHistory(observing = false)
    history.record(state(1, idle), 1700000000000L)
    history.record(
      state(1, busy, "score" -> LeaseStats(7, 4000 * MiB, 3000 * MiB, 1500, 3000 * MiB)),
      1700000000600L)
    val report = history.overview(1700000001000L, 1)

    assert(sample.get("Event").asText == classOf[GpuMemoryEvent].getName)
    assert(sample.get("version").asInt == GpuMemoryEvent.Version)
    // Fields have been added since the sample was written.
    val earlier = report.copy(
      stages = Nil,
      version = None,
      gpus = report.gpus.map { gpu =>
        val timeline = gpu.timeline.map(_.copy(waiters = Vector(), preemptions = Vector()))
        gpu.copy(timeline = timeline, waiters = gpu.waiters.map(_.copy(why = None)))
      }
    )
    assert(mapper.readTree(earlier.json.toString) == sample.get("report"))
    assert(Report.parse(sample.get("report").toString) == earlier)
    assert(new Page(earlier, "").render(None).mkString.contains("<td>score</td>"))
    assert(Report.parse("""{"added":1,""" + report.json.toString.tail) == report)
  }

  test("a stage's row sums its executors and attempts, and only the latest 200 are kept") {
    val history = new UsageHistory(observing = false)
    def report(executor: Int, stage: StageId, stats: LeaseStats) =
      history.record(state(executor, idle).copy(newStageStats = Map(stage -> stats)), 0)
    (0 to 300).foreach(id => report(1, StageId(id, 0), LeaseStats(waitMs = 100, reruns = 1)))
    report(2, StageId(200, 1), LeaseStats(waitMs = 200, preemptions = 2, retirements = 3))
    val stages = Report.parse(history.overview(0, 1).json.toString).stages
    assert(stages.head == Report.Stage(200, 1, 0.3, 2, 1, 3, None))
    assert(stages.map(_.stageId).sorted == (101 to 300))
    val older = history.overview(0, 1).json.toString.replaceAll(""""retirements":\d+,""", "")
    assert(Report.parse(older).stages.head == stages.head.copy(retirements = 0))
  }

  test("a stage's row gives the usual cause of its waits, not the last") {
    val history = new UsageHistory(observing = false)
    for (why <- Seq("reading", "holders", "holders", "holders", "reading")) {
      val waiter = Snapshot.Waiter(13, "train", task, MiB, 500, why)
      history.record(state(1, leasing(100).copy(waiters = Seq(waiter))), 0)
    }
    val why = "holders; the largest holder was a in stage 3"
    assert(history.status(0).stages == Seq(Report.Stage(3, 1, 0.5, 0, 0, 0, Some(why))))
  }

  test("a timeline keeps a short peak for a year, and the quiet time after it") {
    val history = new UsageHistory(observing = false)
    Seq(0L -> 10L, 1000L -> 5000L, 1100L -> 10L).foreach { case (atMs, mb) =>
      history.record(state(1, leasing(mb)), atMs)
    }
    def timeline(atMs: Long) = history.overview(atMs, 1).gpus.head.timeline.get
    assert(timeline(2000).steps.map(_.leases) == Seq(10, 10, 5000, 10, 10))
    assert(timeline(-5000).steps.size == 3, "the clock may be set back")
    val yearMs = 365L * 86400000
    val year = timeline(yearMs)
    assert(year.steps.size <= Timeline.MaxSteps && year.endMs > yearMs)
    assert(year.steps.head.leases == 5000 && year.steps.tail.forall(_.leases == 10))
  }

  test("a timeline keeps the most waiters and every preemption as its steps grow") {
    val history = new UsageHistory(observing = false)
    val waiter = Snapshot.Waiter(13, "train", task, MiB, 0, "")
    for ((atMs, waiters, preemptions) <- Seq((0, 0, 0), (600, 3, 1), (700, 0, 3), (1600, 0, 3))) {
      val counters = Counters(preemptions = preemptions.toLong)
      history.record(
        state(1, idle.copy(waiters = Seq.fill(waiters)(waiter), counters = counters)),
        atMs)
    }
    def timeline(atMs: Long) = history.overview(atMs, 1).gpus.head.timeline.get
    assert(
      timeline(1600).waiters == Seq(0, 3, 0, 0) && timeline(1600).preemptions == Seq(0, 3, 0, 0))
    assert(timeline(86400000).waiters.sum == 3 && timeline(86400000).preemptions.sum == 3)
    val page = new Page(history.overview(1600, 1), "").render(None).mkString
    assert(page.contains("<title>3 waiting</title>") && page.contains("<title>3 preempted</title>"))
  }

  test("an executor that waited for room in vain stays in the tab, and one that started does not") {
    val history = new UsageHistory(observing = false)
    Seq("1", "2").foreach(id => history.record(AwaitsRoom(id, "host", "Held by <app>."), 0))
    history.record(state(1, idle), 1000)
    history.end("2", 5000)
    val report = Report.parse(history.overview(9000, 1).json.toString)
    assert(
      report.waitingExecutors == Seq(
        Report.WaitingExecutor("2", "host", "Held by <app>.", 5, true)))
    assert(new Page(report, "").render(None).mkString.contains("Held by &lt;app&gt;."))
    assert(history.status(9000).waitingExecutors.isEmpty)
  }

  test("with many executors, a sortable summary of them all comes first") {
    val history = new UsageHistory(observing = false)
    (1 to 25).foreach(n => history.record(state(n, idle), 0))
    val page = new Page(history.overview(0, 100), "").render(None).mkString
    val summary = page.take(page.indexOf("<section"))
    assert(summary.contains("sortable") && summary.contains("""?page=2#gpu-24">25</a>"""))
  }

  test("ended executors leave the status, and all but 100 the tab, but stay in the totals") {
    val history = new UsageHistory(observing = false)
    val once = leasing(100).copy(counters = Counters(grants = 1))
    for (executor <- 1 to 150) {
      history.record(state(executor, once), executor)
      history.end(s"$executor", executor)
    }
    history.record(state(150, once), 200)
    history.record(state(151, once), 200)
    assert(history.status(300).gpus.map(_.executorId) == Seq("151"))
    assert(history.liveSnapshots.size == 1)
    val report = history.overview(300, Int.MaxValue)
    assert(report.gpus.map(_.executorId) == (151 +: (51 to 150)).map(_.toString))
    assert(report.gpus.tail.forall(gpu => gpu.ended && gpu.holders.isEmpty))
    assert((report.omittedGpus, report.totals.grants) == ((50, 151)))
  }

  test("a record is written only after a change, and 30 s after the last at the soonest") {
    val history = new UsageHistory(observing = false)
    val written = mutable.ListBuffer.empty[Long]
    val recorder = new Recorder(history, written += _.report.get("time_ms").asLong / 1000)
    for (second <- 0L to 200L) {
      if (Set(5L, 6L, 7L, 150L)(second)) history.record(state(1, leasing(second)), second * 1000)
      recorder.writeIfDue(second * 1000)
    }
    assert(written == Seq(5, 35, 150))
  }

  test("1,000 executors and 10,000 lease names stay within the documented limits") {
    val hourMs = 3600000L
    val history = new UsageHistory(observing = false)
    val records = mutable.ListBuffer.empty[Int]
    val recorder = new Recorder(history, event => records += bytes(event.report))
    val names = Vector.tabulate(10000)(n => s"lease-$n-".padTo(200, 'x'))
    def name(n: Int) = names(n % names.size)
    def busy(n: Int) = idle.copy(
      workers = (1 to 8).map(i => worker(i, name(n + i), Some(task), 100 + n % 97, 50)),
      waiters = (1 to 8).map(i =>
        Snapshot.Waiter(i, name(n + 8 + i), task, 500 * MiB, 100, "other workers hold the memory"))
    )
    val mishap = Some(Mishap(Some(task.stage), "x" * 1000))
    val stats = LeaseStats(1, 500 * MiB, 400 * MiB, 3, 400 * MiB, refusals = 1, latest = mishap)
    val rounds = 120
    val heapBefore = usedHeapBytes()
    for (round <- 0 until rounds) {
      val nowMs = round * 32000L
      for (executor <- 0 until 1000) {
        val n = round * 1000 + executor
        val sent = state(executor, busy(n), name(n) -> stats)
        history.record(
          if (round < rounds - 1) sent else decode(encode(sent)).asInstanceOf[State],
          nowMs)
      }
      if (nowMs <= hourMs) recorder.writeIfDue(nowMs)
    }
    val heapBytes = usedHeapBytes() - heapBefore
    val endMs = (rounds - 1) * 32000L
    recorder.writeNow(endMs)
    val report = history.overview(endMs, Int.MaxValue)
    def page(number: String) = new Page(report, "").render(Some(number)).mkString
    info(s"heap $heapBytes, page ${bytes(page("1"))}, records $records bytes")

    assert(report.gpus.forall(_.timeline.get.steps.size == Timeline.MaxSteps))
    assert(report.leases.size == 501 && report.leases.map(_.blocks).sum == rounds * 1000)
    assert(report.leases.filter(_.suggestedMb.isEmpty).map(_.name) == Seq(Tally.OtherNames))
    assert(heapBytes < 32 * MiB)
    assert(bytes(page("1")) < MiB)
    assert(page("50").contains("Executor 999 on") && page("99") == page("50"))
    assert(records.max < 3 * MiB && records.dropRight(2).sum <= 3600 * 1024)
    assert(Summary(report).split('\n').length == 22)
  }

  test("the tab lists 16 holders of a GPU and counts the rest; status has all") {
    val history = new UsageHistory(observing = true)
    history.record(state(1, idle.copy(workers = (1 to 20).map(worker(_, "a", None, 0, 1)))), 0)
    val page = new Page(history.overview(0, 1), "").render(None).mkString
    assert(page.contains("4 more holders are not shown") && page.contains(Summary.Observing))
    assert(history.status(0).gpus.head.holders.size == 20)
  }
}
