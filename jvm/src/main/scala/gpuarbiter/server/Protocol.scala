package gpuarbiter.server

import java.io.IOException

import com.fasterxml.jackson.databind.{JsonNode, ObjectMapper}
import com.fasterxml.jackson.databind.node.ObjectNode

import gpuarbiter.ledger.{Ask, Decision, LeaseStats, Library, Mishap, Room, Size, Usage}
import gpuarbiter.text.Text

/**
 * The JSON inside the frames, and a worker's ticket. See docs/internals/protocol.md.
 *
 * An `ask` replaces an unanswered one. Its `nested` is the thread's open leases, `pinned` is cache
 * that it cannot free, and `more` is the allocation in hand. An `ask` or a `report` gives up the grant
 * beyond the open leases, but a `report` that crosses an answer is ignored. Of what a `surveyed` says
 * is `held`, `least` is sure to be on the card and `live` is not cache.
 */
object Protocol {
  val Version = 11

  /** The task's local property that holds its ticket. */
  val TicketProperty = "gpuArbiter.ticket"

  /** Far above any GPU, and far enough below `Long.MaxValue` that sums cannot overflow. */
  private val MaxNumber = 1L << 50
  private val MaxNameLength = 200

  sealed trait Message
  final case class AskMessage(token: String, pid: Int, ask: Ask, usage: Usage) extends Message
  final case class ReportMessage(
      token: Option[String],
      usage: Usage,
      waiting: Boolean,
      threadsWait: Boolean)
      extends Message

  /** The blocks of one name that have ended since the worker was last surveyed, or one that ran out. */
  final case class PeakMessage(name: String, stats: LeaseStats) extends Message

  /**
   * The end of the answer to a survey.
   *
   * @param peakBytes the most held since the last one
   * @param answeringMs all the CPU time that the worker has spent on surveys and recalls
   */
  final case class SurveyedMessage(
      leastBytes: Long,
      heldBytes: Long,
      liveBytes: Long,
      peakBytes: Long,
      managedBytes: Long = 0,
      answeringMs: Long = 0)
      extends Message

  /** The peak in an automatic lease. */
  final case class UsedMessage(bytes: Long) extends Message

  /** The card has refused the worker so much memory, and it asks why. */
  final case class ShortageMessage(moreBytes: Long) extends Message

  /** The worker asks how much its automatic lease could have at once. */
  case object RoomMessage extends Message

  /** From the start-up hook, on a connection of its own: the code that a worker is about to run. */
  final case class RunsMessage(token: String, pid: Int, code: String) extends Message

  /** A block ran out of memory: `atLimit` if the user gave its size, or it could not grow. */
  final case class RanOutMessage(token: String, atLimit: Boolean) extends Message

  /** From the start-up hook: the task ends with an error, and its worker may have used the GPU. */
  final case class RaisedMessage(token: String, ranOut: Boolean) extends Message

  /** The worker's code was given an out-of-memory error, and is trying again. */
  case object AdaptedMessage extends Message

  /** The worker no longer waits for what it asked, if it asked for anything. */
  case object WithdrawMessage extends Message

  /** To a [[TicketServer]]: a child process asks for its task's ticket. */
  final case class WhoseMessage(secret: String, pid: Int) extends Message

  /** To a [[TicketServer]]: a process is about to use that GPU, and asks where it is served. */
  final case class OpenMessage(secret: String, uuid: String) extends Message

  /**
   * Where one GPU is served.
   *
   * @param ordinal its CUDA ordinal under the executor's CUDA_VISIBLE_DEVICES; none in a dry run, and
   *   where the executor chose the GPU, so that the worker must steer itself to `uuid`
   */
  final case class Address(port: Int, uuid: Option[String], ordinal: Option[Int])

  private val mapper = new ObjectMapper

  def decode(frame: Array[Byte]): Message = {
    val json =
      try mapper.readTree(frame)
      catch { case _: IOException => throw new ProtocolException("a frame must hold JSON") }

    def field(name: String)(valid: JsonNode => Boolean): JsonNode =
      Some(json.path(name)).filter(valid).getOrElse(throw new ProtocolException(s"bad '$name'"))
    def number(name: String, min: Long = 0, max: Long = MaxNumber): Long =
      field(name)(n =>
        n.isIntegralNumber && n.canConvertToLong && n.asLong >= min && n.asLong <= max).asLong
    def text(name: String): String = field(name)(_.isTextual).asText
    def flag(name: String): Boolean = field(name)(_.isBoolean).asBoolean
    def optional[T](name: String)(read: String => T): Option[T] =
      if (json.hasNonNull(name)) Some(read(name)) else None
    def short(name: String) = Text.label(text(name), MaxNameLength)
    def leaseName = short("name")
    def pid = number("pid", 1, Int.MaxValue).toInt
    def usage = Usage(number("inside"), number("held"), number("live"))
    def size = json.path("size").asText match {
      case "all" => Size.All
      case "fit" => Size.Fit
      case "share" => Size.Share
      case "grow" => Size.Auto(Library.Capped, number("more"))
      case "auto" => Size.Auto(Library.Measured)
      case _ => Size.Exactly(number("size", min = 1))
    }

    if (number("protocol") != Version) {
      throw new ProtocolException(
        s"the Python client speaks protocol ${number("protocol")} but the jar speaks $Version; " +
          "use the jar that `gpu-arbiter jar` prints")
    }
    text("type") match {
      case "ask" =>
        val timeoutMs = optional("timeoutMs")(number(_))
        val ask = Ask(
          number("id"),
          leaseName,
          short("site"),
          size,
          number("nested"),
          timeoutMs,
          number("pinned"),
          flag("hasContext"),
          optional = json.path("optional").asBoolean,
          outlives = json.path("outlives").asBoolean,
          refused = json.path("refused").asBoolean,
          adapts = json.path("adapts").asBoolean,
          swallowed = json.path("swallowed").asBoolean
        )
        AskMessage(text("token"), pid, ask, usage)
      case "report" =>
        ReportMessage(optional("token")(text), usage, flag("waiting"), flag("parked"))
      case "peak" =>
        PeakMessage(
          leaseName,
          LeaseStats(
            number("blocks"),
            number("asked"),
            number("peak"),
            neededBytes = number("needed")))
      case "failed" =>
        val latest = Some(Mishap(None, text("error")))
        PeakMessage(
          leaseName,
          LeaseStats(ranOut = 1, ranOutBytes = number("size"), latest = latest))
      case "surveyed" =>
        SurveyedMessage(
          number("least"),
          number("held"),
          number("live"),
          number("peak"),
          number("managed"),
          number("answeringMs"))
      case "used" => UsedMessage(number("bytes"))
      case "shortage" => ShortageMessage(number("more"))
      case "room" => RoomMessage
      case "runs" => RunsMessage(text("token"), pid, short("code"))
      case "ranOut" => RanOutMessage(text("token"), flag("atLimit"))
      case "raised" => RaisedMessage(text("token"), flag("ranOut"))
      case "adapted" => AdaptedMessage
      case "withdraw" => WithdrawMessage
      case "whose" => WhoseMessage(text("secret"), pid)
      case "open" => OpenMessage(text("secret"), short("uuid"))
      case _ => throw new ProtocolException("bad 'type'")
    }
  }

  def grant(grant: Decision.Grant): Array[Byte] = encode(
    typed("grant")
      .put("id", grant.askId)
      .put("bytes", grant.bytes)
      .put("beside", grant.besideBytes)
      .put("spare", grant.spareBytes))

  def shortage(text: String): Array[Byte] = encode(typed("shortage").put("message", text))

  def room(room: Room): Array[Byte] =
    encode(
      typed("room")
        .put("bytes", room.bytes)
        .put("unlent", room.unlentBytes)
        .put("promised", room.promisedBytes.getOrElse(MaxNumber)))

  def refusal(askId: Long, error: String, message: String): Array[Byte] =
    encode(typed("refusal").put("id", askId).put("error", error).put("message", message))

  def recall(recall: Decision.Recall): Array[Byte] =
    encode(typed("recall").put("lingerMs", recall.lingerMs).put("release", recall.release.name))

  def runs(leaseNow: Boolean): Array[Byte] = encode(typed("runs").put("lease", leaseNow))

  def whose(ticket: Option[String]): Array[Byte] = encode(
    typed("ticket").put("text", ticket.orNull))

  def opened(address: Either[String, Address]): Array[Byte] = encode(
    typed("opened")
      .put("port", address.toOption.map(a => Int.box(a.port)).orNull)
      .put("message", address.left.toOption.orNull))

  def address(port: Int, secret: String): String =
    mapper.createObjectNode().put("port", port).put("secret", secret).toString

  val noted: Array[Byte] = encode(typed("noted"))

  val survey: Array[Byte] = encode(typed("survey"))

  /** The last frame on a connection that the server closes. */
  def goodbye(message: String): Array[Byte] = encode(typed("goodbye").put("message", message))

  /**
   * @param own the task's GPU, or why `gpu_lease` finds none
   * @param visibleDevices the executor's CUDA_VISIBLE_DEVICES
   * @param auto the task is to take an automatic lease unasked
   * @param ranks how many tasks of its barrier stage have this GPU
   * @param followed if that lease is to follow the job to any GPU: those that are served already
   */
  def ticket(
      own: Either[String, Address],
      token: String,
      visibleDevices: Option[String],
      observing: Boolean,
      auto: Boolean,
      ranks: Int = 0,
      followed: Option[Seq[Address]] = None): String = {
    val json = versioned
      .put("mode", if (observing) "observe" else "enforce")
      .put("token", token)
      .put("visibleDevices", visibleDevices.orNull)
      .put("auto", auto)
      .put("ranks", ranks)
      .put("follows", followed.isDefined)
    own.fold(
      json.put("noGpu", _),
      gpu =>
        json
          .put("port", gpu.port)
          .put("uuid", gpu.uuid.orNull)
          .put("ordinal", gpu.ordinal.map(Int.box).orNull))
    val cards = json.putObject("cards")
    for (gpu <- followed.toList.flatten; uuid <- gpu.uuid) cards.put(uuid, gpu.port)
    json.toString
  }

  def noGpuTicket(message: String): String = versioned.put("noGpu", message).toString

  /** Makes every lease a no-op. */
  val offTicket: String = versioned.put("mode", "off").toString

  private def versioned = mapper.createObjectNode().put("protocol", Version)

  private def typed(name: String) = mapper.createObjectNode().put("type", name)

  private def encode(json: ObjectNode) = mapper.writeValueAsBytes(json)
}
