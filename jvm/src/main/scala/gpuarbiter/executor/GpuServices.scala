package gpuarbiter.executor

import scala.collection.mutable

import org.apache.spark.TaskContext

import gpuarbiter.conf.Settings
import gpuarbiter.ledger.{Snapshot, TaskInfo}
import gpuarbiter.server.{Arbiter, Protocol}

/**
 * The services of all of an executor's GPUs: its own, and any other that its jobs turn out to use.
 *
 * A reused worker can keep memory on one GPU while its task waits on another. So each ledger knows
 * every task, and which of them wait elsewhere, and can end a deadlock that spans GPUs.
 *
 * @param budgets its own
 */
private[executor] final class GpuServices(
    budgets: Seq[GpuBudget],
    place: GpuBudget => String,
    settings: Settings,
    reservations: Reservations,
    driver: DriverLink) {

  private val secret = Arbiter.newSecret()
  private val running = mutable.Map.empty[String, GpuService.Task]
  private var closed = false
  @volatile private var all = Vector.empty[GpuService]

  budgets.foreach(start)

  /** Registers the task on its own thread, and returns its token. */
  def admit(context: TaskContext, info: TaskInfo): String = {
    val (token, task) =
      (Arbiter.token(secret, info.id), GpuService.Task(context, info, Thread.currentThread()))
    synchronized { running(token) = task; all }.foreach(_.register(task))
    context.addTaskCompletionListener[Unit](_ => synchronized(running -= token))
    token
  }

  /** Its own come first, in the order of `budgets`. */
  def addresses: Seq[Protocol.Address] = all.map(_.address)

  /**
   * Where that GPU is served, from now on if it has not been.
   *
   * @param find gives the budget of a GPU that is new to the executor, or why there is none
   */
  def open(uuid: String)(find: => Either[String, GpuBudget]): Either[String, Protocol.Address] = {
    val (service, tasks) = synchronized {
      // CUDA and NVML can disagree on whether a UUID begins with GPU- or MIG-.
      all.find(_.address.uuid.exists(_.drop(4) == uuid.drop(4))) match {
        case Some(known) => Right(known) -> Nil
        case None if closed => Left("the executor has stopped") -> Nil
        case None => find.map(start) -> running.values.toList
      }
    }
    service.foreach(started => tasks.foreach(started.register))
    service.map(_.address)
  }

  def snapshots: Seq[Snapshot] = all.map(_.snapshot)

  def close(): Unit = synchronized { closed = true; all }.foreach(_.close())

  private def start(budget: GpuBudget): GpuService = {
    val index = all.size
    def waitingBeside = all.patch(index, Nil, 1).flatMap(_.waitingTasks).toSet
    val service =
      new GpuService(
        budget,
        place(budget),
        settings,
        reservations,
        () => waitingBeside,
        secret,
        driver)
    service.start()
    all :+= service
    service
  }
}
