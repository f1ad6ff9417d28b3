package gpuarbiter.conf

import scala.util.Try

/**
 * How many tasks an executor runs at once, by Spark's rules.
 *
 * @param resourceName the name under which Spark assigns GPUs
 */
final class Slots(conf: Map[String, String], resourceName: String) {
  private val Local = """local\[([^,\]]+).*""".r
  private val master = conf.getOrElse("spark.master", "").trim

  val executorGpusKey = s"spark.executor.resource.$resourceName.amount"
  val taskGpusKey = s"spark.task.resource.$resourceName.amount"

  val local: Boolean = master == "local" || master.startsWith("local[")

  val kubernetes: Boolean = master.startsWith("k8s")

  /** On YARN and Kubernetes an executor has one core by default. Elsewhere it has the host's. */
  val oneCoreByDefault: Boolean = master == "yarn" || kubernetes

  val configuredCores: Option[Int] = number("spark.executor.cores").map(_.toInt)
  val executorGpus: Option[Double] = number(executorGpusKey)
  val taskGpus: Option[Double] = number(taskGpusKey)

  /** None where an executor takes all the cores of its host, which may not be this one. */
  val cores: Option[Int] = master match {
    case "local" => Some(1)
    case Local("*") => Some(Runtime.getRuntime.availableProcessors)
    case Local(threads) => Try(threads.toInt).toOption
    case _ => configuredCores.orElse(if (oneCoreByDefault) Some(1) else None)
  }

  /** An executor's task slots. Where its cores are not known, a task's part of a GPU still bounds them. */
  def known: Option[Int] = cores.orElse(taskGpus.map(_ => Int.MaxValue)).map(count(_))

  /** The tasks that fit so many cores and GPUs. A resource profile can change `taskCpus`. */
  def count(
      cores: Int,
      gpus: Double = executorGpus.getOrElse(1),
      taskCpus: Double = number("spark.task.cpus").getOrElse(1)): Int = {
    val byCpus = (cores / taskCpus).toInt
    taskGpus.fold(byCpus)(amount => (gpus / amount).toInt.min(byCpus)).max(1)
  }

  private def number(key: String) =
    conf.get(key).flatMap(text => Try(text.trim.toDouble).toOption).filter(_ > 0)
}
