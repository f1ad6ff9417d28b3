package gpuarbiter.executor

import java.io.IOException
import java.util.concurrent.{Executors, ScheduledExecutorService, TimeUnit}
import java.util.concurrent.atomic.AtomicBoolean

import scala.util.Try

import org.apache.spark.{SparkEnv, TaskContext}
import org.slf4j.LoggerFactory

import gpuarbiter.conf.{Mode, Settings}
import gpuarbiter.faults.{OptionalPart, Retried}
import gpuarbiter.host.Processes
import gpuarbiter.ledger.{Decision, Event, Ledger, Observer, SharedCard, Snapshot, TaskInfo, Timing}
import gpuarbiter.rpc.Messages
import gpuarbiter.server.{Arbiter, Failure, Protocol, Server}

/**
 * Serves leases on one GPU of an executor, with the background work that they need.
 *
 * @param waitingBeside the tasks that wait on the executor's other GPUs
 */
private[executor] final class GpuService(
    budget: GpuBudget,
    place: String,
    settings: Settings,
    reservations: Reservations,
    waitingBeside: () => Set[Long],
    secret: String,
    driver: DriverLink)
    extends Arbiter.Reclaimer {
  import GpuService._
  import budget.{gpu, split}

  private val observing = settings.mode == Mode.Observe
  private val shared = Some(SharedCard(reservations.id(gpu), gpu.atStart.usableBytes))
    .filter(_ => !settings.hasBudget)
  private val timing = Timing.from(sys.props)
  private val arbiter = {
    import budget.strangerBytes
    import settings.{autoLease, stallTimeoutMs}
    val ledger =
      if (observing) new Observer(split, place, strangerBytes, shared, autoLease)
      else
        new Ledger(split, place, stallTimeoutMs, strangerBytes, shared, timing, autoLease)
    new Arbiter(ledger, this, secret)
  }
  private val server = new Server(arbiter)
  private val booker = new Booker(
    arbiter,
    reservations.exchange(gpu),
    e =>
      driver.warn(
        s"${place.capitalize} cannot use ${settings.nodeDir}, and may overbook its GPU: $e")
  )
  private val sampler = {
    // The booker tells of a fault, and the ledger goes by what that last read.
    def neighbours() = Try(reservations.neighbours(gpu, quick = true)).getOrElse(Nil)
    new Sampler(
      gpu,
      place,
      arbiter,
      driver.warn,
      () => neighbours(),
      () => budget.lender.map(_.use))
  }

  // One thread each, so that a slow driver delays nothing else.
  private val reporting = background("reporter")
  private val judging = background("barriers")
  private val reclaiming = background("reclaimer")

  private val retiring =
    new OptionalPart(s"Idle Python workers on $place will not be retired", driver.warn)
  private val taskWork = new TaskWork(place, driver.warn)
  private val failed = new AtomicBoolean
  private val reporter = new Reporter(
    () => arbiter.read(ledger => (ledger.takeLeaseStats(), ledger.takeStageStats())),
    driver.ask(_).isDefined)
  @volatile private var blockedByVerdict = Set.empty[Long]
  private var blockedElsewhere = Set.empty[Long]
  private var strangers = List(0L)
  private var barrierWaitSent = false
  private var longWaitLoggedMs = 0L

  def start(): Unit = {
    server.start()
    budget.lender.foreach {
      _.start(arbiter.submit, what => driver.warn(s"RAPIDS on $place $what"))
    }
    if (!observing) booker.start()
    if (gpu.nvml.isDefined) sampler.start()
    repeat(reporting, ReportMs, "report to the driver")(report())
    repeat(judging, ReportMs, "look for deadlocks of barrier stages")(askForVerdict())
    repeat(reclaiming, Timing.GraceMs, "tell which tasks wait and which work") {
      submitBlocked()
      if (arbiter.read(_.hasWaiters))
        taskWork.worked(arbiter.nowMs).foreach(id => arbiter.submit(Event.TaskUsedCpu(id)))
    }
  }

  def register(task: Task): Unit = {
    import task.{context, info}
    val token = arbiter.startTask(info, () => context.isInterrupted())
    taskWork.watch(context, task.thread)
    // Spark counts no failure, and uses no result, of a task that has been killed by the time it ends.
    def awaitKill(): Unit = {
      val deadlineMs = arbiter.nowMs + timing.preemptMs
      while (!context.isInterrupted() && arbiter.nowMs < deadlineMs) Thread.sleep(10)
    }
    context.addTaskFailureListener { (_: TaskContext, error: Throwable) =>
      if (arbiter.failTask(token, Failure.of(error))) awaitKill()
    }
    context.addTaskCompletionListener[Unit](_ => if (arbiter.endTask(token)) awaitKill())
  }

  def address: Protocol.Address = Protocol.Address(server.port, gpu.uuid, gpu.ordinal)

  def waitingTasks: Seq[Long] =
    snapshot.waiters.filter(_.waitedMs >= timing.quietMs).map(_.task.id)

  def snapshot: Snapshot = arbiter.read(_.snapshot)

  /** Only Spark's own workers are closed, and none that has started a process which still runs. */
  def retire(pid: Int): Unit = reclaiming.execute { () =>
    try {
      val closable = Processes.startTime(pid).isEmpty ||
        Processes.ancestorsUpToWorker(pid).contains(Nil) && !Processes.hasDescendants(pid)
      val outcome = retiring {
        if (closable && SparkInternals.retireWorker(SparkEnv.get, pid)) Some(Event.Retired(pid))
        else {
          val taskId = SparkInternals.tasksOfWorkers(SparkEnv.get).get(pid).map(_.taskAttemptId())
          // With neither reason it is between two tasks, and the ledger will try again.
          Some(Event.NotRetired(pid, taskId)).filter(_ => taskId.isDefined || !closable)
        }
      }
      outcome.getOrElse(Some(Event.NotRetired(pid, None))).foreach(arbiter.submit)
    } catch { case e: IOException => log.debug(s"Could not look at process $pid", e) }
  }

  /** The thread that fails may hold the ledger's monitor, so another one ends the executor. */
  def fail(fault: Throwable): Unit = if (!failed.getAndSet(true))
    new Thread(() => driver.giveUp(s"Leases on $place have failed", fault), "gpu-arbiter-failure")
      .start()

  def preempt(taskId: Long, reason: String): Unit =
    reclaiming.execute(() => driver.send(Messages.Preempt(taskId, reason)))

  override def tellRapids(decision: Decision.ForRapids): Unit =
    budget.lender.foreach(_.carryOut(decision))

  def close(): Unit = {
    // The last peaks, for the driver's closing summary.
    arbiter.finishSurveys(ReportMs)
    sampler.close()
    booker.close()
    budget.lender.foreach(_.close())
    server.close()
    reporting.execute(() => report())
    Seq(reporting, judging, reclaiming).foreach(_.shutdown())
    reporting.awaitTermination(ReportMs, TimeUnit.MILLISECONDS)
  }

  /** A fault neither ends the work nor goes unreported. */
  private def repeat(executor: ScheduledExecutorService, everyMs: Long, what: String)(
      work: => Unit): Unit = {
    val retried = new Retried(what)(e => driver.warn(s"${place.capitalize} cannot $what: $e"))
    executor.scheduleWithFixedDelay(() => retried(work), 0, everyMs, TimeUnit.MILLISECONDS)
  }

  private def submitBlocked(): Unit = synchronized {
    val blocked = blockedByVerdict ++ waitingBeside()
    if (blocked != blockedElsewhere) arbiter.submit(Event.BlockedElsewhere(blocked))
    blockedElsewhere = blocked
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
    reporter.report(driver.state(gpu, steady(snapshot)))
    if (arbiter.nowMs - longWaitLoggedMs >= LongWaitMs) {
      arbiter.read(_.longWait(LongWaitMs)).foreach { line =>
        longWaitLoggedMs = arbiter.nowMs
        driver.warn(line)
      }
    }
  }
}

private[executor] object GpuService {
  final case class Task(context: TaskContext, info: TaskInfo, thread: Thread)

  private val log = LoggerFactory.getLogger(classOf[GpuService])

  private val ReportMs = 500L
  private val SteadyReports = 3
  private val LongWaitMs = 60000L

  private def background(name: String): ScheduledExecutorService =
    Executors.newSingleThreadScheduledExecutor { work =>
      val thread = new Thread(work, s"gpu-arbiter-$name")
      thread.setDaemon(true)
      thread
    }
}
