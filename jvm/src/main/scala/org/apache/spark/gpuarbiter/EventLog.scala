package org.apache.spark.gpuarbiter

import org.apache.spark.SparkContext
import org.apache.spark.scheduler.SparkListenerEvent

/** Writes to the application's event log, also from a plugin's `shutdown`. */
object EventLog {

  /** Spark 3.5 stops its plugins after it has drained the bus, but before it closes the log. */
  def write(sc: SparkContext, event: SparkListenerEvent): Unit =
    if (sc.listenerBus.listeners.isEmpty) sc.eventLogger.foreach(_.onOtherEvent(event))
    else sc.listenerBus.post(event)
}
