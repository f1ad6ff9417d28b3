package gpuarbiter.spark

import scala.util.Try

import org.apache.spark.{BarrierTaskContext, SparkConf, TaskContext}

import gpuarbiter.ledger.{StageId, TaskInfo}

/** Describes an executor's tasks to the ledger. */
private[spark] final class Tasks(conf: SparkConf, resourceName: String) {
  private def number(key: String) = conf.getOption(key).flatMap(v => Try(v.trim.toDouble).toOption)

  private val LocalMaster = """local\[(\d+).*""".r

  private val cores: Int = conf.get("spark.master", "") match {
    case "local" => 1
    case LocalMaster(threads) => threads.toInt
    case master =>
      // Unless told otherwise, an executor has one core on YARN and Kubernetes, and elsewhere all.
      val single = master == "yarn" || master.startsWith("k8s")
      val configured = number("spark.executor.cores").filterNot(_ => master.startsWith("local["))
      configured.fold(if (single) 1 else Runtime.getRuntime.availableProcessors)(_.toInt)
  }

  private val gpuAmount = number(s"spark.task.resource.$resourceName.amount").filter(_ > 0)

  def describe(context: TaskContext): TaskInfo = {
    // A resource profile sets this property.
    val profileCores = Option(context.getLocalProperty("resource.executor.cores")).map(_.toInt)
    val cpuSlots = profileCores.getOrElse(cores) / context.cpus().max(1)
    val slots = gpuAmount.fold(cpuSlots)(amount => cpuSlots.min((1 / amount).toInt)).max(1)
    val stage = StageId(context.stageId(), context.stageAttemptNumber())
    TaskInfo(context.taskAttemptId(), stage, context.attemptNumber(), slots, barrierTasks(context))
  }

  private def barrierTasks(context: TaskContext): Int = context match {
    case barrier: BarrierTaskContext =>
      val executors = barrier.getTaskInfos().map(_.address)
      executors.lift(context.partitionId()).fold(1)(own => executors.count(_ == own))
    case _ => 0
  }
}
