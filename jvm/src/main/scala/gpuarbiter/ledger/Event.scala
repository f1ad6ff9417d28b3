package gpuarbiter.ledger

/** One attempt of a stage. */
final case class StageId(id: Int, attempt: Int)

/**
 * @param slots how many such tasks the GPU runs at once
 * @param barrierTasks how many tasks of its barrier stage share the GPU; 0 in other stages
 * @param reruns whether its job lets it be killed to run again
 */
final case class TaskInfo(
    id: Long,
    stage: StageId,
    attempt: Int,
    slots: Int,
    barrierTasks: Int,
    partition: Int = 0,
    reruns: Boolean = true)

/** @param whole it is as large as can be had */
sealed abstract class Size(val whole: Boolean)

object Size {
  final case class Exactly(bytes: Long) extends Size(false)

  /** The most that the task could get. */
  case object All extends Size(true)

  /** The same for a fit, which has read its input, so that RAPIDS need keep only its floor. */
  case object Fit extends Size(true)

  /** A task slot's share. */
  case object Share extends Size(false)

  /** What an automatic lease needs to start, or to allocate `moreBytes` beside its live arrays. */
  final case class Auto(library: Library, moreBytes: Long = 0) extends Size(false)
}

/** The kind of library for which an automatic lease asks. */
sealed trait Library

object Library {

  /** CuPy, RMM or PyTorch, which ask again whenever they meet the cap. */
  case object Capped extends Library

  /** One that no cap sees, or one that has yet to show itself. */
  case object Measured extends Library
}

/**
 * A worker's request for one more lease.
 *
 * @param site where the code that asks is defined
 * @param nestedBytes the open leases of the asking thread, which cannot end while it waits
 * @param pinnedBytes cache that the worker cannot free, since live arrays were cut from it
 * @param hasContext the worker has used the GPU already
 * @param ancestors if a Python worker started it: its parent, and so on up to that worker
 * @param optional a library only tries for this memory, and does without if it is refused
 * @param outlives it is a child process, and is to be served even though its task has ended
 * @param refused the card has just refused this allocation
 * @param adapts the code that allocates seems ready for an out-of-memory error
 * @param swallowed it was given that error, and has gone on without trying again
 * @param enforced its capped libraries keep to the lease
 */
final case class Ask(
    id: Long,
    name: String,
    site: String,
    size: Size,
    nestedBytes: Long,
    timeoutMs: Option[Long],
    pinnedBytes: Long = 0,
    hasContext: Boolean = false,
    ancestors: Set[Int] = Set.empty,
    optional: Boolean = false,
    outlives: Boolean = false,
    refused: Boolean = false,
    adapts: Boolean = false,
    swallowed: Boolean = false,
    enforced: Boolean = true)

/**
 * A worker's word on its memory. By giving it, the worker gives up all but `leasedBytes` of its grant.
 *
 * @param leasedBytes the sum of its open leases, and of one that lingers
 * @param heldBytes what its allocators have on the device
 * @param liveBytes the part of that which is not cache
 */
final case class Usage(leasedBytes: Long, heldBytes: Long, liveBytes: Long)

/**
 * One wait of one of RAPIDS's threads, which found no room in the pool and nothing to spill.
 *
 * @param taskId none for a thread that belongs to no one task
 */
final case class Shortage(number: Long, taskId: Option[Long])

/**
 * How a task's Python failed.
 *
 * @param startedCuda its worker had, or may have: it has died, or has run another process
 * @param ranOut its error reads as a lack of GPU memory. Many such errors do not.
 * @param atLimit it ran out at a size that the user gave, or in a lease that could not grow
 */
final case class Fault(startedCuda: Boolean, ranOut: Boolean, atLimit: Boolean = false)

/** All that can happen to a [[Ledger]]. */
sealed trait Event

object Event {
  final case class TaskStarted(task: TaskInfo) extends Event
  final case class TaskKilled(taskId: Long) extends Event

  /**
   * The task is about to end with an error.
   *
   * @param fault what is known, if it was Python that failed
   */
  final case class TaskFailed(taskId: Long, fault: Option[Fault] = None) extends Event

  final case class TaskEnded(taskId: Long) extends Event
  final case class TaskUsedCpu(taskId: Long) extends Event

  /** Under `autoLease`: the worker is about to run that code for the task. */
  final case class Runs(pid: Int, taskId: Long, code: String) extends Event

  /** Replaces the worker's unanswered request, if it has one. */
  final case class Asked(pid: Int, taskId: Long, ask: Ask, usage: Usage) extends Event

  /**
   * The answer to a recall.
   *
   * @param taskId the task that the worker is running, which may have taken no lease
   * @param waiting the worker has yet to read the answer to its request
   * @param threadsWait its main thread, and each with a lease open, is blocked on Spark or a lease
   */
  final case class Reported(
      pid: Int,
      taskId: Option[Long],
      usage: Usage,
      waiting: Boolean,
      threadsWait: Boolean)
      extends Event

  /** A worker's blocks that have ended. */
  final case class Surveyed(leases: Map[String, LeaseStats], pid: Int = 0) extends Event

  /** The peak in the worker's latest automatic lease. */
  final case class Used(pid: Int, bytes: Long) extends Event

  /** The worker's code was given an out-of-memory error, and is trying again. */
  final case class Adapted(pid: Int) extends Event

  /** The worker's wait was interrupted, and its task goes on. */
  final case class Withdrawn(pid: Int) extends Event

  final case class WorkerUsedCpu(pid: Int) extends Event

  /** Spark has closed the worker, which will now exit. */
  final case class Retired(pid: Int) extends Event

  /** The process cannot be closed: that task still uses it or, with none, it is there to stay. */
  final case class NotRetired(pid: Int, taskId: Option[Long]) extends Event

  /** The process has exited. Its memory may come back later. */
  final case class WorkerGone(pid: Int) extends Event

  final case class CardRead(reading: Reading) extends Event

  /** The card can no longer be read. */
  case object ReadingsEnded extends Event

  /** The other executors on the card, as read after the ledger's latest standing was published. */
  final case class Met(neighbours: Seq[Neighbour]) extends Event

  /** The tasks that cannot go on until some other ledger grants a request. */
  final case class BlockedElsewhere(taskIds: Set[Long]) extends Event

  sealed trait FromRapids extends Event

  /** How much of the `Borrow` of that number is off the pool, and cannot be taken by RAPIDS. */
  final case class Lent(number: Long, bytes: Long) extends FromRapids

  /** RAPIDS has moved data to the host, to make a loan or for want of what it has lent. */
  final case class Spilled(bytes: Long) extends FromRapids

  /** All of RAPIDS's waits that have yet to end. */
  final case class RapidsShort(shortages: Set[Shortage]) extends FromRapids

  /** The tasks that wait for RAPIDS's semaphore, and those that have it. */
  final case class Semaphore(waiting: Set[Long], holding: Set[Long]) extends FromRapids

  /** The most that RAPIDS has had allocated since the last such event. */
  final case class RapidsUsed(bytes: Long) extends FromRapids

  /** After a lasting fault the pool will lend no more, but can take back what it has lent. */
  case object LendingEnded extends FromRapids

  /** Time has passed. */
  case object Tick extends Event
}
