package gpuarbiter.report

import scala.annotation.tailrec

import com.fasterxml.jackson.annotation.{JsonInclude, JsonSetter, Nulls}
import com.fasterxml.jackson.annotation.JsonInclude.Include.NON_EMPTY

/**
 * A GPU's use since `startMs`, in at most 120 steps. Each keeps its busiest moment, so no peak is
 * lost when the steps double in length to make room.
 *
 * @param waiters for each step, the most requests that waited at once. Older records have none.
 * @param preemptions for each step, the tasks that were preempted or run again. Likewise.
 */
final case class Timeline(
    startMs: Long,
    stepMs: Long,
    steps: Vector[Use],
    @JsonInclude(NON_EMPTY) @JsonSetter(nulls = Nulls.AS_EMPTY) waiters: Vector[Int],
    @JsonInclude(NON_EMPTY) @JsonSetter(nulls = Nulls.AS_EMPTY) preemptions: Vector[Int]) {
  import Timeline.Moment

  def endMs: Long = startMs + stepMs * steps.size

  /** Notes that `before` lasted until `atMs`, and then became `after`. */
  @tailrec
  def add(atMs: Long, before: Moment, after: Moment): Timeline = {
    val count = ((atMs - startMs) / stepMs + 1).max(steps.size.toLong)
    if (count > Timeline.MaxSteps) {
      def halved[T](values: Vector[T], filler: T)(merge: (T, T) => T) =
        values.grouped(2).map(_.padTo(2, filler).reduce(merge)).toVector
      Timeline(
        startMs,
        stepMs * 2,
        halved(steps, before.use)(_ busier _),
        halved(waiters, before.waiters)(_ max _),
        halved(preemptions, 0)(_ + _)).add(atMs, before, after)
    } else {
      def extended[T](values: Vector[T], filler: T)(change: T => T) = {
        val filled = values.padTo(count.toInt, filler)
        filled.updated(filled.size - 1, change(filled.last))
      }
      copy(
        steps = extended(steps, before.use)(_.busier(after.use)),
        waiters = extended(waiters, before.waiters)(_.max(after.waiters)),
        preemptions = extended(preemptions, 0)(_ + (after.preemptions - before.preemptions).toInt)
      )
    }
  }
}

object Timeline {
  val MaxSteps = 120

  /** @param preemptions since the executor started */
  final case class Moment(use: Use, waiters: Int, preemptions: Long)

  def starting(atMs: Long, now: Moment): Timeline =
    Timeline(atMs, 500, Vector(now.use), Vector(now.waiters), Vector(now.preemptions.toInt))
}
