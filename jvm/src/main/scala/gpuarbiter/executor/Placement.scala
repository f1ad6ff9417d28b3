package gpuarbiter.executor

import java.util.concurrent.TimeUnit

import scala.util.Try

import gpuarbiter.conf.{Mode, Setting, Settings}
import gpuarbiter.device.{ExclusiveMode, Gpu, Steering}
import gpuarbiter.host.Occupancy
import gpuarbiter.rpc.Messages

/**
 * Finds an executor's GPUs, and its budget on each.
 *
 * @param addresses those that Spark assigned to it
 * @param name the executor's, for messages
 */
private[executor] final class Placement(
    settings: Settings,
    addresses: Seq[String],
    reservations: Reservations,
    name: String,
    driver: DriverLink) {
  import Placement._

  private val enforcing = settings.mode == Mode.Enforce

  /** The budgets, in the order of the addresses, or why there is no GPU. Throws if there is no room. */
  def budgets(): Either[String, Seq[GpuBudget]] =
    if (addresses.nonEmpty) at(addresses)
    else if (!settings.choosesGpu) {
      Left(
        s"Spark assigned it no '${settings.resourceName}' resource. A job that needs one sets " +
          s"${settings.slots.executorGpusKey}=1, or ${Setting.Budget.key} to share a GPU")
    } else if (enforcing) chosen()
    else at(FirstGpu)

  /** Of a GPU that a job has turned out to use. Nothing is reserved, and it starts no CUDA. */
  def further(uuid: String): Either[String, GpuBudget] =
    Gpu.all(settings.deviceMemoryBytes).flatMap { found =>
      val gpu = found.flatMap(_.toOption).find(_.uuid.exists(_.drop(4) == uuid.drop(4)))
      gpu.toRight(s"NVML cannot size $uuid").map { gpu =>
        val strangerBytes =
          Occupancy.read(gpu, Try(reservations.neighbours(gpu)).getOrElse(Nil)).strangerBytes
        val split = settings.withoutJvm.split(gpu.atStart, gpu.atStart.usableBytes - strangerBytes)
        GpuBudget(gpu, split, strangerBytes)
      }
    }

  private def at(addresses: Seq[String]): Either[String, Seq[GpuBudget]] = {
    val found = addresses.map(Gpu.find(_, settings.deviceMemoryBytes))
    found.collectFirst { case Left(why) => why }.toLeft(found.flatMap(_.toOption)).flatMap { gpus =>
      if (enforcing) take(gpus, justOne = false) else Right(gpus.map(observe))
    }
  }

  private def observe(gpu: Gpu) =
    GpuBudget(gpu, settings.observedSplit(gpu.atStart), gpu.atStart.usedBytes)

  private def chosen(): Either[String, Seq[GpuBudget]] =
    Gpu.choices(settings.deviceMemoryBytes, startCuda = !settings.jvmUsesGpu) match {
      case Left(why) => firstGpu(why)
      case Right(gpus) if gpus.isEmpty => at(FirstGpu)
      case Right(gpus) =>
        val sharable = Some(gpus.filterNot(_.exclusive)).filter(_.nonEmpty)
        take(sharable.getOrElse(gpus), justOne = true).flatMap { budgets =>
          if (!settings.jvmUsesGpu || budgets.flatMap(_.gpu.uuid).forall(Steering.steer))
            Right(budgets)
          else {
            reservations.release()
            firstGpu("CUDA had already started in its JVM")
          }
        }
    }

  private def firstGpu(why: String): Either[String, Seq[GpuBudget]] = {
    val budgets = at(FirstGpu)
    if (budgets.exists(_.exists(_.gpu.nvml.isDefined))) {
      driver.warn(s"${name.capitalize} cannot choose a GPU, and takes the first: $why.")
    }
    budgets
  }

  private def take(gpus: Seq[Gpu], justOne: Boolean): Either[String, Seq[GpuBudget]] =
    if (settings.jvmUsesGpu && gpus.forall(_.exclusive)) {
      Left(ExclusiveMode.problem("its GPU", jvmUsesGpu = true))
    } else {
      val budgets = await(() => reservations.reserve(gpus, justOne))
      if (!settings.hasBudget && Gpu.mpsCapsProcesses) {
        driver.warn(
          s"MPS limits the GPU memory of each process on host ${driver.host}, but $name plans " +
            s"for the whole card. Set ${Setting.Budget.key} to that limit.")
      }
      if (budgets.exists(_.gpu.exclusive)) {
        val gpu = s"The GPU of $name on host ${driver.host}"
        driver.warn(s"${ExclusiveMode.problem(gpu, jvmUsesGpu = false)}.")
      }
      Right(budgets)
    }

  /** A local session waits only for memory that is coming back. Such a wait is told of only if it lasts. */
  private def await(reserve: () => Either[Reservations.NoRoom, Seq[GpuBudget]]): Seq[GpuBudget] = {
    def noRoom(why: String) =
      s"There is no room for $name on host ${driver.host}:\n  $why\n  A RAPIDS pool and " +
        s"${Setting.Budget.key} are taken at start. Make them smaller, here or in the holders, " +
        "or run fewer executors."

    val (beganNanos, timeoutMs) = (System.nanoTime(), settings.stallTimeoutMs)
    def waitedMs = TimeUnit.NANOSECONDS.toMillis(System.nanoTime() - beganNanos)
    var told = Option.empty[String]
    var outcome = reserve()
    while (outcome.left.exists(_.passing || !driver.local) && waitedMs < timeoutMs) {
      for (wait <- outcome.left.toOption
        if (!wait.passing || waitedMs > PatienceMs) && !told.contains(wait.why)) {
        if (told.isEmpty)
          driver.warn(
            s"${noRoom(wait.why)} It waits for up to ${timeoutMs / 1000} s (${Setting.StallTimeout.key}).")
        driver.send(Messages.AwaitsRoom(driver.executorId, driver.host, wait.why))
        told = Some(wait.why)
      }
      Thread.sleep(PollMs)
      outcome = reserve()
    }
    outcome.fold(wait => throw new IllegalStateException(noRoom(wait.why)), identity)
  }
}

private object Placement {

  /** What RAPIDS and Python's libraries take when they are told nothing. */
  private val FirstGpu = Seq("0")

  private val PollMs = 250L
  private val PatienceMs = 10000L
}
