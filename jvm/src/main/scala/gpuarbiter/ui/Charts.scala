package gpuarbiter.ui

import java.time.{Instant, ZoneId}
import java.time.format.DateTimeFormatter

import scala.xml.{Elem, Node}

import gpuarbiter.report.{Timeline, Use}

/** SVG with no script and no style sheet, which a content security policy could forbid. */
private[ui] object Charts {

  /** In the order of `Use.parts`. The colours are Okabe and Ito's, for colour-blind readers. */
  private val Kinds = Seq(
    "JVM pool" -> "#0072b2",
    "Contexts" -> "#56b4e9",
    "Leases" -> "#009e73",
    "Kept" -> "#e69f00",
    "Strangers" -> "#d55e00",
    "Free" -> "#e9ecef",
    "Headroom" -> "#adb5bd")

  private val Clock = DateTimeFormatter.ofPattern("yyyy/MM/dd HH:mm:ss")

  def time(ms: Long): String = Clock.format(Instant.ofEpochMilli(ms).atZone(ZoneId.systemDefault))

  def bar(use: Use): Elem = {
    val starts = use.parts.scanLeft(0L)(_ + _)
    val parts = Kinds.zip(use.parts).zip(starts).map { case (((kind, colour), mb), start) =>
      <rect x={start.toString} width={mb.toString} height="1" fill={colour}>
        <title>{s"$kind $mb MiB"}</title>
      </rect>
    }
    canvas("The budget now", height = 24, starts.last, 1)(parts)
  }

  def legend(use: Use): Elem = {
    val entries = Kinds.zip(use.parts).map { case ((kind, colour), mb) =>
      <li class="list-inline-item text-nowrap">
        <svg width="12" height="12"><rect width="12" height="12" fill={colour}/></svg>
        {s"$kind $mb MiB"}
      </li>
    }
    <ul class="list-inline mb-2">{entries}</ul>
  }

  /** Stacked steps. Each kind is filled down to the axis, so the topmost is drawn first. */
  def timeline(timeline: Timeline): Seq[Node] = {
    val tops = timeline.steps.map(_.parts.scanLeft(0L)(_ + _).tail)
    val topMb = tops.map(_.last).max
    val areas = Kinds.zipWithIndex.reverse.map { case ((kind, colour), k) =>
      val outline =
        tops.map(top => s"V${topMb - top(k)}h1").mkString(s"M0 $topMb", "", s"V${topMb}z")
      <path d={outline} fill={colour}><title>{kind}</title></path>
    }
    val axis =
      <div class="d-flex justify-content-between small mb-2">
        <span>{time(timeline.startMs)}</span>
        <span>{s"0 to $topMb MiB; the busiest moment of every ${timeline.stepMs / 1e3} s"}</span>
        <span>{time(timeline.endMs)}</span>
      </div>
    Seq(canvas("The budget over time", height = 140, tops.size.toLong, topMb)(areas)) ++
      contention(timeline) ++ axis
  }

  /** A strip on the same axis: a bar for each step's waiters, and a mark where tasks were preempted. */
  private def contention(timeline: Timeline): Seq[Node] = {
    val most = timeline.waiters.fold(1)(_ max _)
    val bars = timeline.waiters.zipWithIndex.filter(_._1 > 0).map { case (count, x) =>
      <rect x={s"$x"} y={s"${most - count}"} width="1" height={s"$count"} fill="#cc79a7"><title>{
        s"$count waiting"
      }</title></rect>
    }
    val marks = timeline.preemptions.zipWithIndex.filter(_._1 > 0).map { case (count, x) =>
      <rect x={s"$x.3"} width="0.4" height={s"$most"} fill="#000"><title>{
        s"$count preempted"
      }</title></rect>
    }
    val key = <div class="small">{
      s"Pink: requests that waited, up to $most at once. Black: preemptions."
    }</div>
    if (bars.isEmpty && marks.isEmpty) Nil
    else
      Seq(
        canvas("Waiters and preemptions", 24, timeline.steps.size.toLong, most.toLong)(
          bars ++ marks),
        key)
  }

  private def canvas(label: String, height: Int, columns: Long, rows: Long)(shapes: Seq[Node]) =
    <svg role="img" aria-label={label} class="d-block mb-1" width="100%" height={height.toString}
         viewBox={s"0 0 $columns $rows"} preserveAspectRatio="none"
         shape-rendering="crispEdges">{shapes}</svg>
}
