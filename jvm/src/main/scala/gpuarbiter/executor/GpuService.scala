package gpuarbiter.executor

import java.lang.management.ManagementFactory
import java.util.concurrent.{Executors, ScheduledExecutorService, TimeUnit}

import org.apache.spark.{SparkEnv, TaskContext}

import gpuarbiter.conf.{Mode, Settings}
import gpuarbiter.device.Cuda
import gpuarbiter.faults.OptionalPart
import gpuarbiter.host.Processes
import gpuarbiter.ledger.{Decision, Event, Ledger, Snapshot, TaskInfo, Timing}
import gpuarbiter.rpc.Messages
import gpuarbiter.server.{Arbiter, Protocol, Server}

/**
 * Serves leases on one GPU of an executor, with the background work that they need.
 *
 * @param waitingBeside the tasks that wait on the executor's other GPUs, if it has any
 */
private[executor] final class GpuService(
    budget: GpuBudget,
    place: String,
    settings: Settings,
    reservations: Reservations,
    waitingBeside: Option[() => Set[Long]],
    driver: DriverLink)
    extends Arbiter.Reclaimer {
  import GpuService._
  import budget.{gpu, split}

  private val observing = settings.mode == Mode.Observe
  // The budget grows by strangers' memory, but not by another executor's, which will be replaced.
  private val mostBudgetBytes =
    if (settings.budgetGrows) gpu.atStart.usableBytes - budget.peerBytes else 0
  private val timing = Timing.from(sys.props)
  private val arbiter = new Arbiter(
    new Ledger(
      split,
      place,
      settings.stallTimeoutMs,
      observing,
      budget.strangerBytes,
      mostBudgetBytes,
      timing,
      settings.autoLease),
    this)
  private val server = new Server(arbiter)
  private val sampler = new Sampler(
    gpu,
    place,
    arbiter,
    driver.warn,
    () => reservations.peers(),
    booking =>
      reservations.update(GpuBudget(gpu, booking.split, booking.strangerBytes, booking.peerBytes)),
    () => budget.lender.map(_.use)
  )

  // One thread each, so that a slow driver delays nothing else.
  private val reporting = background("reporter")
  private val judging = background("barriers")
  private val reclaiming = background("reclaimer")

  private val retiring =
    new OptionalPart(s"Idle Python workers on $place will not be retired", driver.warn)
  private val reports = new OptionalPart(s"The driver will hear no more of $place", driver.warn)
  private var reported = Option.empty[Messages.State]
  @volatile private var blockedByVerdict = Set.empty[Long]
  private var strangers = List(0L)
  private var barrierWaitSent = false
  private var longWaitLoggedMs = 0L

  def start(): Unit = {
    server.start()
    budget.lender.foreach {
      _.start(
        arbiter.submit,
        why => driver.warn(s"RAPIDS on $place will lend no more than it has, up to half: $why"))
    }
    if (gpu.nvml.isDefined) sampler.start()
    repeat(reporting, ReportMs)(reports(report()))
    repeat(judging, ReportMs)(askForVerdict())
    if (waitingBeside.isDefined) repeat(reclaiming, Timing.RecallMs)(submitBlocked())
  }

  /** Registers the task, on its own thread. */
  def register(context: TaskContext, info: TaskInfo, token: String): Unit = {
    val thread = Thread.currentThread().getId
    val cpuMs = () => ManagementFactory.getThreadMXBean.getThreadCpuTime(thread) / 1000000
    arbiter.startTask(info, () => context.isInterrupted(), cpuMs, token)
    context.addTaskFailureListener { (_: TaskContext, error: Throwable) =>
      // Spark counts no failure for a task that has been killed by the time it ends.
      if (arbiter.failTask(token, PythonErrors.ranOut(error))) {
        val deadlineMs = arbiter.nowMs + timing.preemptMs
        while (!context.isInterrupted() && arbiter.nowMs < deadlineMs) Thread.sleep(10)
      }
    }
    context.addTaskCompletionListener[Unit](_ => arbiter.endTask(token))
  }

  def ticket(token: String, info: TaskInfo, automatic: Boolean): String = {
    def when = if (arbiter.read(_.leasesAtStart(info.stage))) "atStart" else "onUse"
    val auto = if (automatic) Some(when) else None
    val visible = sys.env.get(Cuda.Visible)
    Protocol.ticket(
      server.port,
      token,
      gpu.uuid,
      gpu.ordinal,
      visible,
      observing,
      auto,
      info.barrierTasks)
  }

  def waitingTasks: Seq[Long] =
    snapshot.waiters.filter(_.waitedMs >= timing.quietMs).map(_.task.id)

  def snapshot: Snapshot = arbiter.read(_.snapshot)

  /** A child process is retired with the worker that started it. */
  def retire(pid: Int): Unit = reclaiming.execute { () =>
    val worker = Processes.ancestorsUpToWorker(pid).lastOption.getOrElse(pid)
    retiring(SparkInternals.retireWorker(SparkEnv.get, worker))
  }

  def preempt(taskId: Long, reason: String): Unit =
    reclaiming.execute(() => driver.send(Messages.Preempt(taskId, reason)))

  override def tellRapids(decision: Decision.ForRapids): Unit =
    budget.lender.foreach(_.carryOut(decision))

  def close(): Unit = {
    // The last peaks, for the driver's closing summary.
    arbiter.finishSurveys(ReportMs)
    sampler.close()
    budget.lender.foreach(_.close())
    server.close()
    reporting.execute(() => reports(report()))
    Seq(reporting, judging, reclaiming).foreach(_.shutdown())
    reporting.awaitTermination(ReportMs, TimeUnit.MILLISECONDS)
  }

  private def submitBlocked(): Unit = synchronized {
    val waiting = waitingBeside.fold(Set.empty[Long])(_())
    arbiter.submit(Event.BlockedElsewhere(blockedByVerdict ++ waiting))
  }

  /** Only the driver can see that barrier stages on several executors wait for one another. */
  private def askForVerdict(): Unit = {
    val wait = arbiter.read(_.barrierWait)
    if (wait.isDefined || barrierWaitSent) {
      val stages = driver.ask(Messages.BarrierWaiting(driver.executorId, gpu.uuid, wait)).collect {
        case Messages.Verdict(blocked) => blocked
      }
      val tasks = snapshot.workers.flatMap(_.task).filter(task => stages.exists(_(task.stage)))
      blockedByVerdict = tasks.map(_.id).toSet
      barrierWaitSent = wait.isDefined
      submitBlocked()
    }
  }

  /** A reading that meets memory on its way in or out can show a stranger for a moment. */
  private def steady(snapshot: Snapshot): Snapshot = {
    strangers = (snapshot.strangerBytes :: strangers).take(SteadyReports)
    snapshot.copy(strangerBytes = strangers.min)
  }

  private def report(): Unit = {
    val state = arbiter.read { ledger =>
      driver.state(gpu, steady(ledger.snapshot)).copy(newLeaseStats = ledger.takeLeaseStats())
    }
    if (!reported.contains(state) || state.newLeaseStats.nonEmpty)
      reported = driver.ask(state).map(_ => state)
    if (arbiter.nowMs - longWaitLoggedMs >= LongWaitMs) {
      arbiter.read(_.longWait(LongWaitMs)).foreach { line =>
        longWaitLoggedMs = arbiter.nowMs
        driver.warn(line)
      }
    }
  }
}

private[executor] object GpuService {

  private val ReportMs = 500L
  private val SteadyReports = 3
  private val LongWaitMs = 60000L

  private def background(name: String): ScheduledExecutorService =
    Executors.newSingleThreadScheduledExecutor { work =>
      val thread = new Thread(work, s"gpu-arbiter-$name")
      thread.setDaemon(true)
      thread
    }

  private def repeat(executor: ScheduledExecutorService, everyMs: Long)(work: => Unit): Unit =
    executor.scheduleWithFixedDelay(() => work, 0, everyMs, TimeUnit.MILLISECONDS)
}
