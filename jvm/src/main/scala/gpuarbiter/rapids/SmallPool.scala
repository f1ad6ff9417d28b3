package gpuarbiter.rapids

import scala.collection.JavaConverters._

import org.apache.commons.lang3.exception.ExceptionUtils

import gpuarbiter.budget.Sizes.mib

/** What happens when RAPIDS runs out in a pool that the plugin has made smaller. */
object SmallPool {

  /**
   * On a thread that it does not know, RAPIDS gives up with an `OutOfMemoryError`, for which Spark
   * ends the executor. After this it fails only the task. Call it before any task has started, and
   * not for a pool that lends, whose [[Lender]] does the same.
   */
  def failOnlyTasks(loader: ClassLoader): Unit = {
    val rapids = new Internals(loader)
    rapids.interceptFailures { (bytes, own) =>
      own() || rapids.stateOf(rapids.currentThreadId) == Guard.Unknown &&
      (throw rapids.split(s"RAPIDS has no room for ${mib(bytes)} MiB"))
    }
  }

  def ranOut(error: Throwable): Boolean = ExceptionUtils
    .getThrowableList(error)
    .asScala
    .exists(cause => Errors(cause.getClass.getSimpleName))

  private val Errors = Set("GpuOOM", "GpuRetryOOM", "GpuSplitAndRetryOOM")
}
