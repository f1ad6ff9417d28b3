package gpuarbiter.report

import com.fasterxml.jackson.annotation.JsonIgnoreProperties
import com.fasterxml.jackson.databind.JsonNode
import org.apache.spark.scheduler.SparkListenerEvent

/**
 * The event-log record: a whole [[Report]], which replaces those before it. Logs name this class,
 * so it cannot move. The report stays a tree here, because Spark abandons the rest of a log at a
 * field that it cannot convert.
 */
@JsonIgnoreProperties(ignoreUnknown = true)
final case class GpuMemoryEvent(version: Int, report: JsonNode) extends SparkListenerEvent

object GpuMemoryEvent {
  val Version = 1
}
