package gpuarbiter.spark

import java.util

import scala.util.control.NonFatal

import org.apache.spark.TaskContext
import org.apache.spark.api.plugin.{ExecutorPlugin, PluginContext}

import gpuarbiter.device.Gpu
import gpuarbiter.ledger.{JvmUse, Snapshot, Split}
import gpuarbiter.ledger.Sizes.{MiB, mib}
import gpuarbiter.rapids.Rapids
import gpuarbiter.wire.Protocol

/** Finds the GPU, splits it, sizes the RAPIDS pool, and gives every task a ticket for leases. */
final class ExecutorSide extends ExecutorPlugin {
  @volatile private var executor = Option.empty[ExecutorSide.Executor]

  override def init(context: PluginContext, extraConf: util.Map[String, String]): Unit = {
    val driver = new DriverLink(context)
    try executor = Some(new ExecutorSide.Executor(context, driver))
    catch {
      case NonFatal(e) if !driver.local =>
        // The executor exits, and its own log is the last place that a user looks.
        val text = s"Executor ${driver.executorId} on ${driver.host} cannot start: ${e.getMessage}"
        driver.ask(Messages.Notice(text, warning = true))
        throw e
    }
  }

  override def onTaskStart(): Unit = executor.foreach(_.startTask(TaskContext.get()))

  override def shutdown(): Unit = executor.foreach(_.close())
}

private object ExecutorSide {
  private final class Executor(context: PluginContext, driver: DriverLink) {
    private val settings = new Settings(context.conf().getAll.toMap)
    private val tasks = new Tasks(context.conf(), settings.resourceName)
    private val classLoader = Thread.currentThread().getContextClassLoader
    private val name = if (driver.local) "the local executor" else s"executor ${driver.executorId}"
    private val ticketing = new Optional(s"Tasks on $name cannot take leases", driver.warn)
    private var service = Option.empty[GpuService]

    private val plan: Either[String, (Gpu, Split)] =
      if (settings.mode == Mode.Off) Left("the plugin is off") else findGpu()

    new Optional(s"There will be no GPU metrics from $name", driver.warn)(
      Metrics.register(context.metricRegistry(), () => snapshots))

    private def snapshots: Seq[Snapshot] = synchronized(service)
      .map(_.snapshot)
      .orElse(plan.toOption.map { case (_, split) => Snapshot.idle(split) })
      .toList

    private def findGpu(): Either[String, (Gpu, Split)] = {
      val address =
        Option(context.resources().get(settings.resourceName)).flatMap(_.addresses.headOption)
      Gpu
        .find(address.fold(0)(_.toInt), settings.deviceMemoryBytes)
        .map(gpu => gpu -> divide(gpu))
        .left
        .map { why =>
          val text = s"$name on host ${driver.host} has no usable GPU: $why"
          driver.info(text.capitalize)
          text
        }
    }

    def startTask(task: TaskContext): Unit = ticketing {
      val ticket = plan match {
        case Left(_) if settings.mode != Mode.Enforce => Protocol.offTicket
        case Left(why) => Protocol.noGpuTicket(why)
        case Right((gpu, split)) => serviceFor(gpu, split).admit(task, tasks.describe(task))
      }
      SparkInternals.setTaskProperty(task, Protocol.TicketProperty, ticket, shared = driver.local)
    }

    def close(): Unit = synchronized(service.foreach(_.close()))

    private def place(gpu: Gpu) = s"$name (${gpu.name})"

    private def divide(gpu: Gpu): Split = {
      val enforcing = settings.mode == Mode.Enforce
      val split =
        if (enforcing) settings.split(gpu.atStart) else settings.observedSplit(gpu.atStart)
      if (enforcing) context.conf().setAll(settings.rapidsSettings(split, gpu.atStart))
      if (gpu.nvml.isDefined && settings.deviceMemoryBytes.isDefined) {
        driver.warn(
          s"${Setting.DeviceMemory.key} is not used on ${place(gpu)}: NVML knows its size.")
      }
      announce(gpu, split)
      driver.ask(driver.state(gpu, Snapshot.idle(split)))
      split
    }

    private def announce(gpu: Gpu, split: Split): Unit = {
      driver.info(s"GPU memory on ${place(gpu)}: ${split.describe}")
      if (split.largestLeaseBytes < MiB && settings.mode == Mode.Enforce) {
        driver.warn(
          s"No lease fits on ${place(gpu)}: ${split.describe}. For leases of 128 MiB, " +
            s"${split.remedy(split.contextBytes + 128 * MiB)}.")
      }
    }

    /** Starts at the first task, when RAPIDS has started too and its pool can be read back. */
    private def serviceFor(gpu: Gpu, planned: Split): GpuService = synchronized {
      service.getOrElse {
        val started = new GpuService(gpu, readBack(gpu, planned), place(gpu), settings, driver)
        started.start()
        service = Some(started)
        started
      }
    }

    private def readBack(gpu: Gpu, planned: Split): Split = {
      val reading =
        new Optional(s"The RAPIDS pool on ${place(gpu)} is taken to be as planned", driver.warn)
      val actual =
        (if (planned.pooled) reading(Rapids.readPoolBytes(classLoader)) else None) match {
          case Some(Some(poolBytes)) => planned.copy(jvmPoolBytes = poolBytes)
          case Some(None) => settings.withoutPool(planned)
          case None => planned
        }
      val sized = settings.mode == Mode.Enforce && planned.jvm == JvmUse.Pooled
      if (sized && actual.pooled && mib(actual.jvmPoolBytes) != mib(planned.jvmPoolBytes)) {
        driver.warn(
          s"RAPIDS on ${place(gpu)} took a pool of ${mib(actual.jvmPoolBytes)} MiB, not the " +
            s"${mib(planned.jvmPoolBytes)} MiB that ${Rapids.AllocSize} asked for.")
      }
      if (actual.describe != planned.describe) announce(gpu, actual)
      actual
    }
  }
}
