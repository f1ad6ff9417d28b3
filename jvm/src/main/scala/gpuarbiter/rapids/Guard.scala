package gpuarbiter.rapids

import scala.collection.mutable

import org.apache.spark.TaskContext

import gpuarbiter.ledger.Shortage

/**
 * Makes RAPIDS's tasks wait for memory that has been lent.
 *
 * RAPIDS blocks a task whose allocation fails. When all tasks are blocked it makes them roll back
 * and then split their input, which is fatal in the many steps that cannot split. So while a task is
 * short, the loan is registered with RAPIDS as one more task, which is always running.
 *
 * @param owner the thread that calls `tick`, and stands for the loan
 */
private[rapids] final class Guard(rapids: Internals, owner: Guard.Owner) {
  import Guard._

  /** By RAPIDS's id of the thread. */
  private val threads = mutable.Map.empty[Long, ShortThread]
  private var shortages = 0L
  private var raised = false
  private var shownBlocked = Set.empty[Long]
  private var ticks = 0L

  /**
   * Called in a thread that found no room. If it is to `wait`, that is arranged before it blocks.
   * Returns whether RAPIDS will block it, which it does only to the threads of tasks.
   */
  def noteShortage(wait: Boolean): Boolean = synchronized {
    val (id, task) = (rapids.currentThreadId, Option(TaskContext.get()))
    val thread = threads.get(id).filter(_.task == task).getOrElse(new ShortThread(task))
    threads(id) = thread
    if (!thread.short) {
      shortages += 1
      thread.shortage = Shortage(shortages, task.map(_.taskAttemptId()))
    }
    thread.runningTicks = 0
    if (wait) raise()
    rapids.stateOf(id) != Unknown
  }

  /** To be called every 20 ms. Returns the waits that have yet to end. */
  def tick(wait: Boolean, inPython: Set[Long]): Set[Shortage] = synchronized {
    ticks += 1
    for ((id, thread) <- threads if thread.short) thread.see(rapids.stateOf(id))
    threads --= threads.filter(_._2.ended).keys
    val short = threads.filter(_._2.short)
    showBlocked(inPython -- short.values.flatMap(_.shortage.taskId))
    if (wait && short.nonEmpty) {
      raise()
      val blocked = short.values.filter(_.blocked)
      val blockedTasks = blocked.flatMap(_.task).toSet
      // Spark's kill does not reach a thread that RAPIDS has blocked.
      if (short.values.exists(_.killed)) wakeAll()
      // Something may have become spillable.
      else if (blocked.nonEmpty && ticks % TicksPerWake == 0) wake()
      // Tasks that are short of each other's memory need not wait for the loan.
      else if (blockedTasks.size >= 2 && blocked.forall(_.rollbacks < MaxRollbacks))
        owner.seemingBlocked(rapids.breakDeadlock())
    } else drop()
    short.values.map(_.shortage).toSet
  }

  /**
   * A task that waits for Python is reading a socket, and looks busy. RAPIDS would wait for it to
   * free memory, and make no other task roll back. So it gets one more thread, which never runs.
   * A task that is short must not: it would pass for one that has rolled back, and bring on a split.
   */
  private def showBlocked(taskIds: Set[Long]): Unit = {
    (shownBlocked -- taskIds).foreach(id => rapids.removeThread(id, FirstIdleThread + id))
    (taskIds -- shownBlocked).foreach(id => rapids.addThread(id, FirstIdleThread + id, new Thread))
    shownBlocked = taskIds
  }

  /** Has every short thread try again, those that have rolled back too. */
  def wakeAll(): Unit = synchronized(if (raised) (1 to 2).foreach(_ => wake()))

  def drop(): Unit = synchronized {
    if (raised) {
      wakeAll()
      rapids.endTask(LoanTask)
      raised = false
    }
  }

  private def raise(): Unit = if (!raised) {
    rapids.addThread(LoanTask, LoanThread, owner)
    raised = true
  }

  /** RAPIDS wakes threads whenever a task ends. */
  private def wake(): Unit = {
    rapids.addThread(WakerTask, WakerThread, owner)
    rapids.endTask(WakerTask)
  }
}

private[rapids] object Guard {
  val TickMs = 20L

  private val TicksPerWake = 10

  /** RAPIDS fails a task at its 501st. */
  private val MaxRollbacks = 100

  // Spark counts tasks from 0, and RAPIDS names a thread by its address, so these are free.
  private val LoanTask = Long.MaxValue / 4
  private val WakerTask = LoanTask + 1
  private val LoanThread = 1L
  private val WakerThread = 2L
  private val FirstIdleThread = 3L

  // RAPIDS's states of a thread. It has several for one that rolls back, which all begin alike.
  val Unknown = "UNKNOWN"
  private val Running = "THREAD_RUNNING"
  private val Blocked = "THREAD_BLOCKED"
  private val RolledBack = "THREAD_BUFN"

  /** RAPIDS asks a task's thread for its state. This one seems to run, however long it sleeps. */
  final class Owner(work: Runnable, name: String) extends Thread(work, name) {
    private var blocked = false

    /** Seems blocked to `body` alone, and not to RAPIDS's watchdog, which would go on to split. */
    def seemingBlocked(body: => Unit): Unit = {
      blocked = true
      try body
      finally blocked = false
    }

    override def getState: Thread.State =
      if (Thread.currentThread() == this && blocked) Thread.State.WAITING else Thread.State.RUNNABLE
  }

  private final class ShortThread(val task: Option[TaskContext]) {
    var shortage: Shortage = _
    var runningTicks: Int = Int.MaxValue
    var rollbacks = 0
    var blocked = false
    private var rolledBack = false

    /** A thread that is woken runs for a moment before it fails again. */
    def short: Boolean = runningTicks < 3

    def see(state: String): Unit = {
      runningTicks = if (state == Running || state == Unknown) runningTicks + 1 else 0
      if (state.startsWith(RolledBack) && !rolledBack) rollbacks += 1
      rolledBack = state.startsWith(RolledBack)
      blocked = state == Blocked
    }

    def killed: Boolean = task.exists(_.isInterrupted())

    /** Once its task has completed, the thread may be running another. */
    def ended: Boolean = task.fold(!short)(_.isCompleted())
  }
}
