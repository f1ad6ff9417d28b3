package gpuarbiter.rpc

import java.nio.ByteBuffer

import org.apache.spark.SparkConf
import org.apache.spark.network.util.JavaUtils
import org.apache.spark.serializer.JavaSerializer

import gpuarbiter.ledger.{BarrierWait, LeaseStats, Snapshot, StageId}

/** What executors tell the driver. None of it is on the lease path, and none holds a token. */
private[gpuarbiter] object Messages {
  sealed trait Message extends Serializable

  /** A line for the driver's log. */
  final case class Notice(text: String, warning: Boolean) extends Message

  /** An executor's books can no longer be trusted. */
  final case class Failed(text: String) extends Message

  final case class Preempt(taskId: Long, reason: String) extends Message

  final case class NoGpu(why: String) extends Message

  /** An executor cannot start until others leave its GPU. Its first [[State]] ends that. */
  final case class AwaitsRoom(executorId: String, host: String, why: String) extends Message

  /**
   * Sent when a GPU's state has changed.
   *
   * @param batch numbers the statistics, which cover the time since the batch before. A batch that
   *   got no answer comes again.
   */
  final case class State(
      executorId: String,
      host: String,
      gpuName: String,
      gpuUuid: Option[String],
      snapshot: Snapshot,
      newLeaseStats: Map[String, LeaseStats] = Map.empty,
      newStageStats: Map[StageId, LeaseStats] = Map.empty,
      batch: Long = 0)
      extends Message

  /** The answer to a [[State]]. Without it the state is sent again. */
  case object Received extends Message

  /** Sent while barrier stages wait for one another on a GPU, and once when they stop. */
  final case class BarrierWaiting(
      executorId: String,
      gpuUuid: Option[String],
      barrierWait: Option[BarrierWait])
      extends Message

  /** The answer: barrier stages that hold memory here and cannot go on until this executor gives way. */
  final case class Verdict(blocked: Set[StageId]) extends Message

  private val serializer = new JavaSerializer(new SparkConf(false))

  /** Messages travel as bytes, since Spark's RPC threads may not see this jar's classes. */
  def encode(message: Message): Array[Byte] =
    JavaUtils.bufferToArray(serializer.newInstance().serialize(message))

  def decode(bytes: AnyRef): Message = serializer
    .newInstance()
    .deserialize[Message](ByteBuffer.wrap(bytes.asInstanceOf[Array[Byte]]), getClass.getClassLoader)
}
