package gpuarbiter.spark

import org.slf4j.LoggerFactory

/** Runs the tab's code, which links against Spark's private classes. A fault turns off the tab. */
final class TabGuard {
  private val optional =
    new Optional("The GPU Memory tab is off", LoggerFactory.getLogger(getClass).warn(_))

  def apply[T](body: => T): Option[T] = optional(body)
}
