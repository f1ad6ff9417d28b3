package gpuarbiter.rapids

import org.apache.spark.network.util.JavaUtils

import gpuarbiter.budget.CardMemory
import gpuarbiter.budget.Sizes.mib
import gpuarbiter.rapids.Rapids._

/**
 * How RAPIDS sizes its pool from the user's settings, which it does even under `pool=NONE`. Its
 * methods throw `IllegalArgumentException` for a value that RAPIDS cannot read.
 */
final class PoolSizing(conf: Map[String, String]) {
  import PoolSizing._

  private def read[T](key: String, form: String)(parse: String => Option[T]): Option[T] =
    conf.get(key).map { value =>
      val parsed =
        try parse(value.trim)
        catch { case _: NumberFormatException => None }
      parsed.getOrElse {
        throw new IllegalArgumentException(
          s"RAPIDS cannot read $key=$value. Give it $form, or remove $key.")
      }
    }

  private def fraction(key: String) =
    read(key, "a fraction from 0 to 1")(text => Some(text.toDouble).filter(f => f >= 0 && f <= 1))

  private def size(key: String) = read(key, "a whole size such as 640m") { text =>
    Some(JavaUtils.byteStringAsBytes(text.stripPrefix("-")) * (if (text.startsWith("-")) -1 else 1))
  }

  /** With this one set, RAPIDS reads none of the others. */
  private lazy val exactBytes = size(AllocSize)
  private lazy val reserveBytes = size(Reserve).getOrElse(DefaultReserveBytes)
  private lazy val wantedFraction = fraction(AllocFraction).getOrElse(1.0)
  private lazy val mostFraction = fraction(MaxAllocFraction).getOrElse(1.0)

  /** The least that the user has said the pool may be. */
  lazy val usersLeastFraction: Option[Double] = fraction(MinAllocFraction)

  def readAll(): Unit = if (exactBytes.isEmpty) {
    size(Reserve)
    Seq(AllocFraction, MaxAllocFraction, MinAllocFraction).foreach(fraction)
  }

  /** RAPIDS reads what is free once it has made its context. */
  def poolBytes(card: CardMemory, contextBytes: Long): Long = {
    def sizedBytes = wantedBytes(card, contextBytes).min(mostBytes(card) - reserveBytes)
    aligned(exactBytes.getOrElse(sizedBytes)).max(0)
  }

  /** Why RAPIDS would end the executor rather than take that pool. */
  def refusal(card: CardMemory, contextBytes: Long): Option[String] =
    if (exactBytes.isDefined) None
    else {
      val leastFraction = usersLeastFraction.getOrElse(DefaultLeastFraction)
      val leastBytes = aligned((leastFraction * card.usableBytes).toLong)
      val bytes = wantedBytes(card, contextBytes)
      val pool =
        s"$wantedFraction x (${mib(card.freeBytes)} free - ${mib(contextBytes)} context - " +
          s"${mib(reserveBytes)} reserve) = ${mib(bytes)} MiB"
      val most = s"its maximum of ${mib(mostBytes(card))} MiB (maxAllocFraction is $mostFraction)"
      if (bytes < leastBytes)
        Some(
          s"$pool is under its minimum of ${mib(leastBytes)} MiB (minAllocFraction is $leastFraction)")
      else if (bytes > mostBytes(card)) Some(s"$pool is over $most")
      else if (reserveBytes >= mostBytes(card))
        Some(s"its reserve of ${mib(reserveBytes)} MiB is not under $most")
      else None
    }

  private def wantedBytes(card: CardMemory, contextBytes: Long) =
    aligned((wantedFraction * (card.freeBytes - contextBytes - reserveBytes)).toLong)

  private def mostBytes(card: CardMemory) = aligned((mostFraction * card.usableBytes).toLong)
}

private object PoolSizing {
  private val DefaultLeastFraction = 0.25

  private def aligned(bytes: Long) = bytes & ~511L
}
