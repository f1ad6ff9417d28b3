package gpuarbiter.executor

import java.util
import java.util.concurrent.atomic.{AtomicBoolean, AtomicReference}

import scala.util.Try
import scala.util.control.NonFatal

import org.apache.spark.TaskContext
import org.apache.spark.api.plugin.{ExecutorPlugin, PluginContext}

import gpuarbiter.budget.JvmUse
import gpuarbiter.budget.Sizes.mib
import gpuarbiter.conf.{Checks, Mode, Setting, Settings}
import gpuarbiter.device.{Cuda, Steering}
import gpuarbiter.faults.OptionalPart
import gpuarbiter.ledger.Snapshot
import gpuarbiter.rapids.{Rapids, SmallPool}
import gpuarbiter.report.Metrics
import gpuarbiter.rpc.Messages
import gpuarbiter.server.Protocol

/** Finds the GPUs, splits them, sizes the RAPIDS pool, and gives every task a ticket for leases. */
final class ExecutorSide extends ExecutorPlugin {
  @volatile private var executor = Option.empty[ExecutorSide.Executor]

  override def init(context: PluginContext, extraConf: util.Map[String, String]): Unit = {
    val driver = new DriverLink(context)
    // Spark stops a local executor in the background, and not at all if its context failed to start.
    ExecutorSide.latest.getAndSet(Some(this)).foreach(_.shutdown())
    try {
      executor = Some(new ExecutorSide.Executor(context, driver))
      executor.foreach(_.start())
    } catch {
      case NonFatal(e) =>
        shutdown()
        // The executor is about to exit, and users read the driver's log rather than this one.
        val text = s"Executor ${driver.executorId} on ${driver.host} cannot start: ${e.getMessage}"
        if (!driver.local) driver.ask(Messages.Notice(text, warning = true))
        throw e
    }
  }

  override def onTaskStart(): Unit = executor.foreach(_.startTask(TaskContext.get()))

  override def shutdown(): Unit = synchronized {
    executor.foreach(_.close())
    executor = None
  }
}

private object ExecutorSide {

  /** A JVM runs one executor at a time. */
  private val latest = new AtomicReference(Option.empty[ExecutorSide])

  private final class Executor(context: PluginContext, driver: DriverLink) {
    private val conf = context.conf()
    private val settings = new Settings(conf.getAll.toMap)
    private val checks = new Checks(conf.getAll.toMap)
    private val enforcing = settings.mode == Mode.Enforce
    private val addresses =
      Option(context.resources().get(settings.resourceName)).toList.flatMap(_.addresses).distinct
    private val tasks = new Tasks(settings.slots, settings.resourceName, addresses)
    private val classLoader = Thread.currentThread().getContextClassLoader
    private val name = if (driver.local) "the local executor" else s"executor ${driver.executorId}"
    private val ticketFailed, ranOut = new AtomicBoolean
    private val lending =
      new Lending(classLoader, driver.warn, if (settings.lendingIsSet) driver.warn else driver.info)
    private val reservations = new Reservations(
      settings,
      () => (conf.get("spark.app.id", "local"), conf.get("spark.app.name", "")),
      driver.executorId,
      driver.warn)

    private val python = new PythonSide(settings.autoLease, name, open, driver)
    private val placement = new Placement(settings, addresses, reservations, name, driver)

    @volatile private var plan: Either[String, Seq[GpuBudget]] = Left("the plugin is off")
    @volatile private var smallerPool = Option.empty[String]
    private var closed = false
    private var actual = Option.empty[Seq[GpuBudget]]
    @volatile private var services = Option.empty[GpuServices]

    def start(): Unit = {
      python.start()
      if (enforcing) findGpus()
      if (settings.mode == Mode.Observe) {
        new OptionalPart(s"Nothing will be observed on $name", driver.warn)(findGpus())
      }
      new OptionalPart(s"There will be no GPU metrics from $name", driver.warn)(
        Metrics.register(context.metricRegistry(), () => snapshots))
    }

    /** Spark only logs what this throws, at INFO. The next task is tried as usual. */
    def startTask(task: TaskContext): Unit =
      try giveTicket(task)
      catch {
        case e @ (NonFatal(_) | _: LinkageError) if !ticketFailed.getAndSet(true) =>
          driver.warn(
            s"Task ${task.taskAttemptId()} on $name cannot take leases, and others may not either: $e")
      }

    private def giveTicket(task: TaskContext): Unit = {
      val ticket = plan match {
        case Left(_) if !enforcing => Protocol.offTicket
        case Left(why) if !follows => Protocol.noGpuTicket(why)
        case _ =>
          val budgets = plan.getOrElse(Nil)
          val job = settings.ofJob(task.getLocalProperty)
          val automatic = job.autoLease && !tasks.hasSeveralGpus(task)
          val info = tasks.describe(task, sharers(budgets)).copy(reruns = job.reruns)
          if (automatic) python.watch(task)
          val started = serve(budgets)
          explainShortage(task)
          val token = started.admit(task, info)
          Protocol.ticket(
            plan.map(_ => started.addresses(tasks.gpuIndex(task))),
            token,
            sys.env.get(Cuda.Visible),
            observing = !enforcing,
            automatic,
            info.barrierTasks,
            Some(started.addresses).filter(_ => follows)
          )
      }
      SparkInternals.setTaskProperty(task, Protocol.TicketProperty, ticket, shared = driver.local)
    }

    /** It has taken no GPU, or one of several. Either way, unedited code may use another. */
    private def follows = settings.followsJobs && addresses.isEmpty &&
      plan.fold(
        _ => !settings.choosesGpu,
        _.exists(b => b.gpu.uuid.isDefined && b.gpu.ordinal.isEmpty))

    private def open(uuid: String): Either[String, Protocol.Address] =
      services.filter(_ => follows).toRight(s"$name serves only its own GPUs").flatMap {
        _.open(uuid) {
          val budget = placement.further(uuid)
          budget
            .fold(why => driver.warn(s"Work on $uuid is not protected on $name: $why."), announce)
          budget
        }
      }

    private def explainShortage(task: TaskContext): Unit = for (text <- smallerPool) {
      task.addTaskFailureListener { (_: TaskContext, error: Throwable) =>
        if (SmallPool.ranOut(error) && !ranOut.getAndSet(true))
          driver.warn(
            s"RAPIDS ran out of GPU memory in task ${task.taskAttemptId()} on $name. $text")
      }
    }

    /**
     * A pool is on the card before any task has come, so its use is published, and it lends, from the start.
     * Spark tells a plugin nothing of when the others have started, but its thread shows that.
     */
    private def serveOnceRapidsHasStarted(budgets: Seq[GpuBudget]): Unit = {
      val starting = Thread.currentThread()
      val thread = new Thread(
        () => {
          while (starting.getStackTrace.exists(_.getClassName.endsWith("PluginContainer")))
            Thread.sleep(50)
          // If this fails, the first task tries again and tells of it.
          synchronized(
            if (!closed && Try(Rapids.readPoolBytes(classLoader)).isSuccess) Try(serve(budgets)))
        },
        "gpu-arbiter-start"
      )
      thread.setDaemon(true)
      thread.start()
    }

    def close(): Unit = {
      reservations.close()
      Steering.undo()
      python.close()
      synchronized {
        closed = true
        services.foreach(_.close())
      }
    }

    private def snapshots: Seq[Snapshot] =
      services.fold(plan.getOrElse(Nil).map(budget => Snapshot.idle(budget.split)))(_.snapshots)

    private def findGpus(): Unit = {
      plan = placement.budgets().left.map { why =>
        val text = s"$name on host ${driver.host} has no usable GPU: $why"
        // Elsewhere a host with no GPU is nothing unusual.
        val expected = settings.jvmUsesGpu || addresses.nonEmpty
        if (expected) driver.warn(text.capitalize) else driver.info(text.capitalize)
        driver.send(Messages.NoGpu(s"${text.capitalize}."))
        text
      }
      if (settings.lends) plan = plan.map(_.map(rehearse))
      plan.foreach(_.foreach(adopt))
      for (why <- settings.lendingObstacle if !settings.lendingIsSet)
        driver.info(Checks.noLending(s" on $name", why))
      if (enforcing && settings.jvmUsesGpu) plan.foreach(serveOnceRapidsHasStarted)
    }

    /** A pool that cannot lend is smaller than what was reserved for it. */
    private def rehearse(reserved: GpuBudget): GpuBudget = {
      val budget = lending.rehearse(reserved, place(reserved))
      Try(
        reservations
          .publish(budget.gpu, settings.standingAtStart(budget.split), budget.strangerBytes))
      budget
    }

    /** How many executors of this application may be on its GPU with no budget. */
    private def sharers(budgets: Seq[GpuBudget]): Int =
      if (settings.hasBudget || addresses.nonEmpty) 1
      else
        budgets.headOption
          .flatMap(b => Try(reservations.ownApplication(b.gpu)).toOption.flatten)
          .getOrElse(Int.MaxValue)

    private def place(budget: GpuBudget): String = {
      val which = budget.gpu.ordinal.filter(_ => addresses.size > 1).fold("")(n => s", GPU $n")
      s"$name (${budget.gpu.name}$which)"
    }

    private def adopt(budget: GpuBudget): Unit = {
      import budget.{gpu, split}
      settings.rapidsRefusal(gpu.atStart).foreach { why =>
        driver.warn(s"${place(budget).capitalize} is likely to exit. $why")
      }
      if (enforcing) conf.setAll(settings.rapidsSettings(split, gpu.atStart))
      if (gpu.nvml.isDefined && settings.deviceMemoryBytes.isDefined) {
        driver.warn(
          s"${Setting.DeviceMemory.key} is not used on ${place(budget)}: NVML knows its size.")
      }
      announce(budget)
      driver.ask(driver.state(gpu, Snapshot.idle(split)))
    }

    private def announce(budget: GpuBudget): Unit = {
      import budget.split
      driver.info(s"GPU memory on ${place(budget)}: ${split.describe}")
      checks.noLeaseFits(split, place(budget)).foreach(driver.warn)
    }

    /** Starts once RAPIDS has, so that its pool can be read back, and by the first task. */
    private def serve(budgets: Seq[GpuBudget]): GpuServices = synchronized {
      services.getOrElse {
        actual = actual.orElse(Some(budgets.map(readBack)))
        val started = new GpuServices(actual.get, place, settings, reservations, driver)
        services = Some(started)
        started
      }
    }

    private def readBack(budget: GpuBudget): GpuBudget = {
      val planned = budget.split
      val reading =
        new OptionalPart(
          s"The RAPIDS pool on ${place(budget)} is taken to be as planned",
          driver.warn)
      val found =
        (if (planned.pooled) reading(Rapids.readPoolBytes(classLoader)) else None) match {
          case Some(Some(poolBytes)) => planned.copy(jvmPoolBytes = poolBytes)
          case Some(None) => settings.withoutPool(planned)
          case None => planned
        }
      val sized = enforcing && planned.jvm == JvmUse.Pooled
      if (sized && found.pooled && mib(found.jvmPoolBytes) != mib(planned.jvmPoolBytes)) {
        driver.warn(
          s"RAPIDS on ${place(budget)} took a pool of ${mib(found.jvmPoolBytes)} MiB, not the " +
            s"${mib(planned.jvmPoolBytes)} MiB that ${Rapids.AllocSize} asked for.")
      }
      val result = lending.attach(budget.copy(split = found), place(budget))
      smallerPool = settings.smallerPool(result.split, budget.gpu.atStart)
      if (smallerPool.isDefined && !found.lends && settings.canLend) {
        new OptionalPart(s"If RAPIDS runs out, ${place(budget)} may exit", driver.info)(
          SmallPool.failOnlyTasks(classLoader))
      }
      if (result.split.describe != planned.describe) announce(result)
      result
    }
  }
}
