package gpuarbiter.ledger.sim

import gpuarbiter.budget.Sizes.MiB
import gpuarbiter.ledger.{Library, Size}

/** @param names whether the code names the error, so that it seems to adapt */
sealed abstract class Catching(val names: Boolean)

object Catching {
  case object Nothing extends Catching(false)

  /** The row becomes null. */
  case object AnyError extends Catching(false)
  case object NamedError extends Catching(true)

  /** It tries again with half. */
  case object Halving extends Catching(true)
}

/** One step of a UDF. */
sealed trait Op

object Op {
  final case class Enter(size: Size, timeoutMs: Option[Long] = None) extends Op
  case object Exit extends Op
  final case class Work(ms: Int, usesCpu: Boolean) extends Op

  /** Waits for Spark, whose read from storage is slow, or for a lease on another GPU. */
  final case class Read(ms: Int) extends Op
  final case class Elsewhere(ms: Int) extends Op

  /** Starts a Python process, which takes leases of its own and can outlive the task. */
  final case class Spawn(ops: List[Op]) extends Op
  case object AwaitChild extends Op

  /** Has so much alive in an automatic lease, which grows to fit. */
  final case class Use(bytes: Long) extends Op

  /** Makes an array in an automatic lease, unless the worker still has one of that name. */
  final case class Make(name: String, bytes: Long) extends Op

  /** Frees an array into the cache: now, or from another thread after so long. */
  final case class Free(name: String, afterMs: Int = 0) extends Op
  case object EmptyCache extends Op

  /** Says what the task does with an out-of-memory error from its capped library. */
  final case class Catch(way: Catching) extends Op

  /** Ends a row, and writes it to a sink. */
  case object Post extends Op

  /** Makes a library's handle, once for each worker. No cap sees it, and it fails on a full card. */
  final case class Handle(bytes: Long) extends Op

  /** Loads a model that outlives the block. */
  final case class Keep(bytes: Long) extends Op

  /** The same for a model that the worker drops when it is recalled in another stage. */
  final case class Load(bytes: Long) extends Op

  /** Loads a model into a global, in these steps, unless the worker has it. */
  final case class Once(model: String, ops: List[Op]) extends Op

  /** Needs so much of a lease with a size, beside what the worker keeps, and runs out otherwise. */
  final case class Need(bytes: Long) extends Op

  /** Leaves the innermost lease to another thread, which ends it after so long, with no CPU. */
  final case class Detach(ms: Int) extends Op
  case object Join extends Op

  /** Takes memory that no cap sees: a model that outlives the block, or a child's that does not. */
  final case class Native(bytes: Long) extends Op
  final case class Child(bytes: Long) extends Op

  /** Takes such memory until the UDF ends, and runs out if the card has no room. */
  final case class Malloc(bytes: Long) extends Op
  case object FreeMalloc extends Op

  /** Passes a batch between chained UDFs, through a pipe that holds one. */
  case object Send extends Op
  case object Receive extends Op

  /** Waits for all the tasks of its stage: spinning, as NCCL does, or asleep. */
  case object Barrier extends Op
  case object Meet extends Op

  /** The UDF returns. Spark keeps its worker through the steps that follow, which are the task's. */
  case object Return extends Op

  /** A step of the task in RAPIDS, for which the worker waits. It returns whether it is done. */
  final case class Rapids(step: (SimPool, SimTask) => Boolean) extends Op

  def mib(n: Int): Size = Size.Exactly(n * MiB)
  def block(size: Size, inside: Op*): List[Op] = Enter(size) :: inside.toList ::: List(Exit)
  def times(n: Int)(ops: => List[Op]): List[Op] = List.fill(n)(ops).flatten

  def auto(inside: Op*): List[Op] = block(Size.Auto(Library.Measured), inside: _*)

  /** The lease that `autoLease` takes for a library that can ask. */
  def unasked(inside: Op*): List[Op] = block(Size.Auto(Library.Capped), inside: _*)

  /** Takes memory in five equal steps, during the first 60% of its time. */
  def ramp(peakMiB: Int, ms: Int): List[Op] = (1 to 5).toList.flatMap { step =>
    List(Use(peakMiB * MiB * step / 5), Work(ms * (if (step < 5) 15 else 40) / 100, true))
  }

  /** Loads a model in ten steps of a second, unless the worker has it, and predicts for 0.5 s. */
  def inference(name: String, modelMiB: Int): List[Op] = {
    val load = (1 to 10).toList.flatMap { step =>
      List(Make(s"model $name $step", modelMiB * MiB / 10), Work(1000, true))
    }
    List(Once(name, load), Make("batch", 300 * MiB), Work(500, true), Post)
  }

  /** Makes an array in one lease, and uses it in a larger one. */
  def handOver(firstMiB: Int, thenMiB: Int, work: Op): List[Op] =
    block(mib(firstMiB), Keep(firstMiB * MiB), work) ::: block(mib(thenMiB), work, Keep(0))

  /** Each of so many threads takes a lease, and does I/O in it. */
  def threads(n: Int, size: Size, ms: Int): List[Op] =
    times(n)(List(Enter(size), Detach(ms))) :+ Join
}

/**
 * Each task is a list of chained UDFs. Stages of one shape run the same code. Only an infeasible
 * stage may be refused.
 *
 * @param follows it starts once the stage before it is done, as a stream's next batch does
 */
final case class StagePlan(
    shape: String,
    startMs: Long,
    tasks: List[List[List[Op]]],
    barrier: Boolean = false,
    feasible: Boolean = true,
    follows: Boolean = false)

/**
 * @param fair Spark gives a free slot to the stage with the fewest running tasks
 * @param strangerMiB what strangers hold at each time, once the faults have ended
 * @param spareMiB what the card has beyond the budget, which grows once a stranger gives that up
 * @param contextMiB the real size of a context, which is charged as 600
 * @param pidsHidden if false, the seed decides
 */
final case class Workload(
    pythonMiB: Int,
    slots: Int,
    stages: List[StagePlan],
    fair: Boolean = false,
    strangerMiB: Long => Int = _ => 0,
    stallTimeoutMs: Long = 15 * 60000L,
    autoLease: Boolean = false,
    observing: Boolean = false,
    spareMiB: Int = 0,
    headroomMiB: Int = 128,
    contextMiB: Int = 600,
    stepMs: Long = 10,
    pidsHidden: Boolean = false)
