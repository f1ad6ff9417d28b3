package gpuarbiter.executor

import org.apache.spark.{BarrierTaskContext, TaskContext}

import gpuarbiter.conf.Slots
import gpuarbiter.ledger.{StageId, TaskInfo}

/**
 * Describes an executor's tasks to the ledger.
 *
 * @param addresses the GPUs that Spark assigned to the executor
 */
private[executor] final class Tasks(slots: Slots, resourceName: String, addresses: Seq[String]) {
  private val gpus = addresses.size.max(1)
  private val cores = slots.cores.getOrElse(Runtime.getRuntime.availableProcessors)

  /** The index of the task's GPU in `addresses`. Tasks that were given none go by partition. */
  def gpuIndex(context: TaskContext): Int =
    assigned(context).getOrElse(context.partitionId() % gpus)

  /** @param sharers the most executors of the application that its GPU can have */
  def describe(context: TaskContext, sharers: => Int): TaskInfo = {
    // A resource profile sets this property.
    val profileCores = Option(context.getLocalProperty("resource.executor.cores")).map(_.toInt)
    def count(gpus: Double) =
      slots.count(profileCores.getOrElse(cores), gpus, context.cpus().max(1).toDouble)
    val takesTurns = gpus > 1 && assigned(context).isEmpty
    val gpuSlots = if (takesTurns) (count(Double.PositiveInfinity) + gpus - 1) / gpus else count(1)
    val peers = barrierPartitions(context)
    // A task is not told its peers' GPUs. Spark fills one before the next, so assume a full one.
    val barrierTasks =
      if (takesTurns) peers.count(_ % gpus == gpuIndex(context))
      else if (gpus > 1) peers.size.min(gpuSlots)
      else peers.size + ranksNextDoor(context, sharers)
    val stage = StageId(context.stageId(), context.stageAttemptNumber())
    TaskInfo(
      context.taskAttemptId(),
      stage,
      context.attemptNumber(),
      gpuSlots,
      barrierTasks,
      context.partitionId())
  }

  /** A lease is on one GPU, and there is no telling which of several a task's code will use. */
  def hasSeveralGpus(context: TaskContext): Boolean =
    Option(context.resourcesJMap().get(resourceName)).exists(_.addresses.distinct.length > 1)

  private def assigned(context: TaskContext): Option[Int] =
    Option(context.resourcesJMap().get(resourceName))
      .flatMap(_.addresses.headOption)
      .map(addresses.indexOf(_))
      .filter(_ >= 0)

  /** Those of its barrier stage in the host's other executors. If "all" left them out, they would hang. */
  private def ranksNextDoor(context: TaskContext, sharers: => Int): Int = context match {
    case barrier: BarrierTaskContext =>
      def host(address: String) = address.take(address.lastIndexOf(':'))
      val executors = barrier.getTaskInfos().toList.map(_.address)
      executors.lift(context.partitionId()).fold(0) { own =>
        val others = executors.filter(e => e != own && host(e) == host(own))
        others.groupBy(identity).values.toList.map(_.size).sorted.takeRight(sharers - 1).sum
      }
    case _ => 0
  }

  /** Those of a barrier stage that run on this executor, the task's own included. */
  private def barrierPartitions(context: TaskContext): Seq[Int] = context match {
    case barrier: BarrierTaskContext =>
      val executors = barrier.getTaskInfos().map(_.address)
      executors.lift(context.partitionId()).fold(Seq(context.partitionId())) { own =>
        executors.indices.filter(executors(_) == own)
      }
    case _ => Nil
  }
}
