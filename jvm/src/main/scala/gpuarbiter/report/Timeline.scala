package gpuarbiter.report

import scala.annotation.tailrec

/**
 * A GPU's use since `startMs`, in at most 120 steps. Each keeps its busiest moment, so no peak is
 * lost when the steps double in length to make room.
 */
final case class Timeline(startMs: Long, stepMs: Long, steps: Vector[Use]) {

  def endMs: Long = startMs + stepMs * steps.size

  /** Notes that `before` lasted until `atMs`, and then became `after`. */
  @tailrec
  def add(atMs: Long, before: Use, after: Use): Timeline = {
    val count = ((atMs - startMs) / stepMs + 1).max(steps.size.toLong)
    if (count > Timeline.MaxSteps) {
      val pairs = (if (steps.size % 2 == 0) steps else steps :+ before).grouped(2)
      Timeline(startMs, stepMs * 2, pairs.map(_.reduce(_ busier _)).toVector)
        .add(atMs, before, after)
    } else {
      val filled = steps.padTo(count.toInt, before)
      copy(steps = filled.updated(filled.size - 1, filled.last.busier(after)))
    }
  }
}

object Timeline {
  val MaxSteps = 120

  def starting(atMs: Long, use: Use): Timeline = Timeline(atMs, 500, Vector(use))
}
