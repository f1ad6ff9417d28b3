package gpuarbiter.spark

import java.lang.management.ManagementFactory
import java.util.concurrent.{Executors, ScheduledExecutorService, TimeUnit}

import org.apache.spark.{SparkEnv, TaskContext}

import gpuarbiter.device.Gpu
import gpuarbiter.ledger._
import gpuarbiter.wire.{Arbiter, Protocol, Server}

/** Serves leases on one GPU of an executor, with the background work that they need. */
private[spark] final class GpuService(
    gpu: Gpu,
    split: Split,
    place: String,
    settings: Settings,
    driver: DriverLink)
    extends Arbiter.Reclaimer {
  import GpuService._

  private val observing = settings.mode == Mode.Observe
  private val arbiter =
    new Arbiter(new Ledger(split, place, settings.stallTimeoutMs, observing), this)
  private val server = new Server(arbiter)

  // One thread each, so that a slow driver or NVML delays nothing else.
  private val sampling = background("sampler")
  private val reporting = background("reporter")
  private val reclaiming = background("reclaimer")

  private val retiring =
    new Optional(s"Idle Python workers on $place will not be retired", driver.warn)
  private val reports = new Optional(s"The driver will hear no more of $place", driver.warn)
  private var reported = Option.empty[Messages.State]
  private var longWaitLoggedMs = 0L

  def start(): Unit = {
    server.start()
    gpu.nvml.map(new Sampler(_, gpu.atStart, arbiter, settings.budgetGrows)).foreach { sampler =>
      val optional = new Optional(s"Other processes on $place will not be followed", driver.warn)
      optional(sampler.sample())
      repeat(sampling, SampleMs)(optional(sampler.sample()))
    }
    repeat(reporting, ReportMs)(reports(report()))
  }

  /** Registers the task on its own thread, and returns its ticket. */
  def admit(context: TaskContext, info: TaskInfo): String = {
    val thread = Thread.currentThread().getId
    val cpuMs = () => ManagementFactory.getThreadMXBean.getThreadCpuTime(thread) / 1000000
    val token = arbiter.startTask(info, () => context.isInterrupted(), cpuMs)
    context.addTaskCompletionListener[Unit](_ => arbiter.endTask(token))
    Protocol.ticket(
      server.port,
      token,
      gpu.uuid,
      gpu.ordinal,
      sys.env.get("CUDA_VISIBLE_DEVICES"),
      observing)
  }

  def snapshot: Snapshot = arbiter.read(_.snapshot)

  def retire(pid: Int): Unit =
    reclaiming.execute(() => retiring(SparkInternals.retireWorker(SparkEnv.get, pid)))

  def preempt(taskId: Long, reason: String): Unit =
    reclaiming.execute(() => driver.send(Messages.Preempt(taskId, reason)))

  def close(): Unit = {
    server.close()
    // The last peaks, for the driver's closing summary.
    reporting.execute(() => reports(report()))
    Seq(sampling, reporting, reclaiming).foreach(_.shutdown())
    reporting.awaitTermination(ReportMs, TimeUnit.MILLISECONDS)
  }

  private def report(): Unit = {
    val state = arbiter.read { ledger =>
      driver
        .state(gpu, ledger.snapshot)
        .copy(barrierWait = ledger.barrierWait, newLeaseStats = ledger.takeLeaseStats())
    }
    if (!reported.contains(state) || state.newLeaseStats.nonEmpty) {
      val blocked = driver.ask(state).collect { case Messages.Verdict(stages) => stages }
      val tasks = state.snapshot.workers.flatMap(_.task).filter(t => blocked.exists(_(t.stage)))
      arbiter.submit(Event.BlockedElsewhere(tasks.map(_.id).toSet))
      reported = blocked.map(_ => state)
    }
    if (arbiter.nowMs - longWaitLoggedMs >= LongWaitMs) {
      arbiter.read(_.longWait(LongWaitMs)).foreach { line =>
        longWaitLoggedMs = arbiter.nowMs
        driver.warn(line)
      }
    }
  }
}

private object GpuService {
  private val SampleMs = 500L
  private val ReportMs = 500L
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
