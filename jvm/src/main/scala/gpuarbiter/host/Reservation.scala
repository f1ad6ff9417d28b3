package gpuarbiter.host

import java.io.IOException

import com.fasterxml.jackson.databind.ObjectMapper

import gpuarbiter.ledger.{Neighbour, Standing}
import gpuarbiter.text.Text

/**
 * One executor's budget on one GPU. This is a stored format: see docs/internals/records.md.
 *
 * @param pid the executor's JVM, as `pidNamespace` numbers it
 * @param strangerBytes its last estimate of the strangers on the card
 * @param beat counts how often its file has been written
 * @param id the name of that file
 */
final case class Reservation(
    gpu: String,
    application: String,
    applicationName: String,
    executor: String,
    pid: Int,
    pidNamespace: String,
    standing: Standing,
    strangerBytes: Long,
    user: String = "",
    beat: Long = 0,
    id: String = "") {

  def neighbour: Neighbour = {
    val owner = if (user.isEmpty) "" else s", user $user"
    Neighbour(id, s"$application ($applicationName$owner) executor $executor", standing, beat)
  }

  /** An optional field is left out if it has the value that its absence stands for. */
  def encode: Array[Byte] = {
    import standing._
    val json = Reservation.mapper
      .createObjectNode()
      .put("version", Reservation.Version)
      .put("gpu", gpu)
      .put("application", Reservation.plain(application))
      .put("applicationName", Reservation.plain(applicationName))
      .put("executor", Reservation.plain(executor))
      .put("pid", pid)
      .put("pidNamespace", pidNamespace)
      .put("budgetBytes", budgetBytes)
      .put("leastBytes", leastBytes)
      .put("strangerBytes", strangerBytes)
    def optional(name: String, value: Long, usual: Long = 0) =
      if (value != usual) json.put(name, value)
    if (user.nonEmpty) json.put("user", Reservation.plain(user))
    optional("beat", beat)
    optional("firmBytes", firmBytes, budgetBytes)
    optional("stayingBytes", stayingBytes)
    optional("marginBytes", marginBytes)
    optional("promisedBytes", promisedBytes, budgetBytes)
    optional("lendableBytes", lendableBytes)
    optional("usedBytes", usedBytes)
    optional("idleBytes", idleBytes)
    optional("waitingBytes", waitingBytes)
    optional("capacityBytes", capacityBytes)
    optional("wantBytes", wantBytes)
    optional("ticket", ticket)
    if (midway) json.put("midway", true)
    if (busy) json.put("busy", true)
    optional("progress", progress)
    stuck.foreach(s => json.put("stuckBytes", s.bytes).put("needBytes", s.needBytes))
    stuck.flatMap(_.victimBytes).foreach(bytes => json.put("victimBytes", bytes))
    optional("victimAttempt", stuck.fold(0L)(_.victimAttempt))
    Reservation.mapper.writeValueAsBytes(json)
  }
}

object Reservation {
  val Version = 1
  val MaxBytes = 4096

  /** Far above any GPU, and far enough below `Long.MaxValue` that sums cannot overflow. */
  private val MaxSize = 1L << 44

  private val mapper = new ObjectMapper

  /** Text from another user is bounded and made harmless before it reaches a log. */
  private[host] def plain(text: String): String =
    Text.label(text, 100)

  final class Malformed(why: String) extends IOException(why)

  /** Throws [[Malformed]], which never quotes the input. Unknown fields are ignored. */
  def decode(bytes: Array[Byte]): Reservation = {
    def refuse(why: String) = throw new Malformed(why)
    if (bytes.length > MaxBytes) refuse(s"it is larger than $MaxBytes bytes")
    val json =
      try mapper.readTree(bytes)
      catch { case _: IOException | _: StackOverflowError => refuse("it is not JSON") }

    def text(name: String) =
      if (json.path(name).isTextual) plain(json.get(name).asText) else refuse(s"it has a bad $name")
    def number(name: String, most: Long = MaxSize) = Some(json.path(name))
      .filter(n => n.isIntegralNumber && n.canConvertToLong && n.asLong >= 0 && n.asLong <= most)
      .fold[Long](refuse(s"it has a bad $name"))(_.asLong)
    def optional(name: String, most: Long = MaxSize) =
      if (json.has(name)) Some(number(name, most)) else None

    def standing = {
      val budgetBytes = number("budgetBytes")
      val firmBytes = optional("firmBytes", budgetBytes).getOrElse(budgetBytes)
      Standing(
        budgetBytes,
        firmBytes,
        number("leastBytes", budgetBytes),
        optional("stayingBytes", budgetBytes - firmBytes).getOrElse(0),
        optional("marginBytes", budgetBytes - firmBytes).getOrElse(0),
        optional("promisedBytes", budgetBytes).getOrElse(budgetBytes),
        optional("lendableBytes").getOrElse(0),
        optional("usedBytes").getOrElse(0),
        optional("idleBytes").getOrElse(0),
        optional("waitingBytes").getOrElse(0),
        optional("capacityBytes").getOrElse(0),
        optional("wantBytes").getOrElse(0),
        optional("ticket").getOrElse(0),
        json.path("midway").booleanValue,
        json.path("busy").booleanValue,
        optional("progress").getOrElse(0),
        optional("stuckBytes").map(
          Standing.Stuck(
            _,
            number("needBytes"),
            optional("victimBytes"),
            optional("victimAttempt").getOrElse(0)))
      )
    }

    if (number("version") != Version) {
      refuse(s"it has version ${number("version")}, and this release reads version $Version")
    }
    Reservation(
      text("gpu"),
      text("application"),
      text("applicationName"),
      text("executor"),
      number("pid", Int.MaxValue).toInt,
      text("pidNamespace"),
      standing,
      number("strangerBytes"),
      if (json.has("user")) text("user") else "",
      optional("beat").getOrElse(0)
    )
  }
}
