package gpuarbiter.ui

import scala.util.Try
import scala.xml.{Elem, Node, Text}

import gpuarbiter.report.{Report, Summary}

/**
 * The content of the GPU Memory tab, 20 GPUs at a time. Names come from users' code, and enter
 * only as text nodes.
 *
 * @param root the path of the application's UI, behind any proxy
 */
final class Page(report: Report, root: String) {
  private val GpusPerPage = 20
  private val MaxMishaps = 50
  private val MaxStages = 20
  private val ManyGpus = 3

  /** A page number that is out of range gives the nearest page, and any other text the first. */
  def render(page: Option[String]): Seq[Node] = {
    val pages = report.gpus.zipWithIndex.grouped(GpusPerPage).toVector
    val number = page.flatMap(p => Try(p.toInt).toOption).getOrElse(1).min(pages.size).max(1)
    val gpus = pages.lift(number - 1).toList.flatten.flatMap((gpu _).tupled)
    val plugin = ("spark-gpu-arbiter" :: report.version.toList).mkString(" ")
    note(s"$plugin, as of ${Charts.time(report.timeMs)}.") ++ verdict ++ advice ++ mishaps ++
      waitingExecutors ++ stages ++ overview ++ pager(number, pages.size) ++ gpus ++
      omitted(report.omittedGpus, "GPUs") ++ leases ++ note(Summary.totals(report))
  }

  private def verdict: Elem = {
    val waitingS = report.gpus.flatMap(_.waiters).map(_.waitS).sum
    val findings = Seq(
      "executors that wait for room" -> report.waitingExecutors.count(!_.ended).toLong,
      "tasks that wait now" -> report.gpus.map(g => g.waiters.size.toLong + g.omittedWaiters).sum,
      "leases refused" -> report.totals.refusals,
      "leases that ran out" -> report.leases.map(_.ranOut).sum,
      "tasks killed and run again" -> report.totals.preemptions,
      "seconds that tasks have waited" -> (report.totals.waitS + waitingS).round,
      "seconds that RAPIDS has waited" -> report.totals.rapidsWaitS.round
    ).collect { case (what, count) if count > 0 => s"${what.capitalize}: $count." }
    val calm =
      if (report.gpus.isEmpty) "No executor has reported a GPU, so no task is protected."
      else "Nothing has failed, or waited long, for GPU memory."
    <p class="lead">{if (findings.isEmpty) calm else findings.mkString(" ")}</p>
  }

  private def stages: Seq[Node] = {
    val (shown, rest) =
      report.stages.sortBy(s => s.preemptions + s.reruns + s.retirements == 0).splitAt(MaxStages)
    val rows = shown.map { s =>
      Seq[Any](
        stage(s.stageId, s.stageAttempt),
        s.waitS,
        s.preemptions,
        s.reruns,
        s.retirements,
        s.why.mkString)
    }
    section("Stages")(
      table(
        "stages",
        "Stage",
        "Waited (s)",
        "Preempted",
        "Run again",
        "Workers closed",
        "Why it waited")(rows)) ++
      omitted(rest.size, "stages")
  }

  private def advice: Seq[Node] =
    (Some(Summary.Observing).filter(_ => report.observing) ++ report.advice).toList.map { text =>
      <div class="alert alert-info">{text}</div>
    }

  /** First on the page, since whoever opens it after a failure has come for these. */
  private def mishaps: Seq[Node] = {
    val headings = Seq(
      "Name",
      "Refused",
      "Ran out",
      "Overran",
      "Preempted",
      "Run again",
      "Stage",
      "Latest error")
    val (shown, rest) = report.leases.filter(_.error.isDefined).splitAt(MaxMishaps)
    section("What has gone wrong")(table("mishaps", headings: _*)(shown.map { l =>
      val where = l.errorStageId.fold[Node](Text(""))(stage(_, l.errorStageAttempt.getOrElse(0)))
      Seq[Any](
        l.name,
        l.refusals,
        l.ranOut,
        l.overruns,
        l.preemptions,
        l.reruns,
        where,
        l.error.mkString)
    })) ++ omitted(rest.size, "names with errors")
  }

  private def waitingExecutors: Seq[Node] = section("Executors that wait for room")(
    table("waiting-executors", "Executor", "Host", "Waited (s)", "Who holds the GPU")(
      report.waitingExecutors.map { w =>
        Seq[Any](w.executorId + (if (w.ended) " (gave up)" else ""), w.host, w.waitS, w.why)
      }))

  private def overview: Seq[Node] = {
    val headings = Seq(
      "Executor",
      "Host",
      "GPU",
      "Budget (MiB)",
      "Leases (MiB)",
      "Kept (MiB)",
      "Strangers (MiB)",
      "Free (MiB)",
      "Waiters",
      "Longest wait (s)",
      "Preemptions")
    val rows = report.gpus.zipWithIndex.map { case (g, n) =>
      val label = g.executorId + (if (g.ended) " (ended)" else "")
      val link = <a href={s"$root/gpu-memory/?page=${n / GpusPerPage + 1}#gpu-$n"}>{label}</a>
      val waits =
        Seq[Any](g.waiters.size + g.omittedWaiters, g.waiters.map(_.waitS).fold(0.0)(_ max _))
      Seq[Any](
        link,
        g.host,
        g.name,
        g.budgetMb,
        g.use.leases,
        g.use.kept,
        g.use.strangers,
        g.use.free) ++
        waits :+ g.timeline.toList.flatMap(_.preemptions).sum
    }
    if (rows.size < ManyGpus) Nil else section("GPUs")(table("gpus", headings: _*)(rows))
  }

  private def section(title: String)(content: Seq[Node]): Seq[Node] =
    if (content.isEmpty) Nil else <h4>{title}</h4> +: content

  private def pager(number: Int, count: Int): Seq[Node] = {
    def link(to: Int, label: String): Seq[Node] =
      if (to < 1 || to > count) Nil else <a href={s"$root/gpu-memory/?page=$to"}>{label}</a>
    val place = s"Page $number of $count; GPUs with waiters come first."
    if (count < 2) Nil else <p>{place} {link(number - 1, "Previous")} {link(number + 1, "Next")}</p>
  }

  private def gpu(gpu: Report.Gpu, number: Int): Seq[Node] = {
    val ended = if (gpu.ended) " (ended)" else ""
    val facts = s"Budget ${gpu.budgetMb} MiB, of which ${gpu.pythonMb} for Python; largest lease " +
      s"${gpu.largestLeaseMb} MiB${if (gpu.jvmUncapped) "; the JVM is uncapped" else ""}." +
      (if (gpu.lendableMb == 0) ""
       else s" RAPIDS has lent ${gpu.lentMb} MiB of its pool of ${gpu.jvmPoolMb}.") +
      (if (gpu.jvmExtraMb == 0) ""
       else s" The executor's JVM has taken ${gpu.jvmExtraMb} MiB of Python's part.") +
      (if (gpu.neighbourMb == 0) ""
       else s" Other executors hold ${gpu.neighbourMb} MiB of the budget now.")
    <section class="gpu mb-3" id={s"gpu-$number"}>
      <h4>{s"Executor ${gpu.executorId} on ${gpu.host}: ${gpu.name}$ended"}</h4>
      <p class="mb-2">{facts} <small>{gpu.uuid.getOrElse("")}</small></p>
      {Charts.bar(gpu.use)}
      {Charts.legend(gpu.use)}
      {gpu.timeline.toList.flatMap(Charts.timeline)}
      {holders(gpu) ++ omitted(gpu.omittedHolders, "holders")}
      {waiters(gpu) ++ omitted(gpu.omittedWaiters, "waiters")}
    </section>
  }

  private def holders(gpu: Report.Gpu) =
    table("holders", "Holder", "Pid", "Stage", "Task", "Grant (MiB)", "Held (MiB)", "Charge (MiB)")(
      gpu.holders.map { h =>
        val where = h.stageId.fold[Node](Text("idle"))(stage(_, h.stageAttempt.getOrElse(0)))
        Seq[Any](h.name, h.pid, where, h.taskId.mkString, h.grantMb, h.heldMb, h.chargeMb)
      })

  private def waiters(gpu: Report.Gpu) =
    table("waiters", "Waiter", "Pid", "Stage", "Task", "Asked (MiB)", "Waited (s)", "Why")(
      gpu.waiters.map { w =>
        Seq[Any](
          w.name,
          w.pid,
          stage(w.stageId, w.stageAttempt),
          w.taskId,
          w.askedMb,
          w.waitS,
          w.why.mkString)
      })

  private def leases: Seq[Node] = {
    val rows = report.leases.map { l =>
      Seq[Any](
        l.name,
        l.blocks,
        l.askedMb,
        l.peakMb,
        l.waitS,
        l.suggestedMb.mkString,
        l.note.mkString)
    }
    val headings =
      Seq("Name", "Blocks", "Asked (MiB)", "Peak (MiB)", "Waited (s)", "Suggested mb", "Note")
    <h4>Leases</h4> +: (if (rows.isEmpty) note("No lease has ended.")
                        else table("leases", headings: _*)(rows))
  }

  private def stage(id: Int, attempt: Int): Elem =
    <a href={s"$root/stages/stage/?id=$id&attempt=$attempt"}>{id}</a>

  private def table(kind: String, headings: String*)(rows: Seq[Seq[Any]]): Seq[Node] =
    if (rows.isEmpty) Nil
    else {
      <table class={s"$kind table table-bordered table-sm table-striped sortable"}>
        <thead><tr>{headings.map(heading => <th>{heading}</th>)}</tr></thead>
        <tbody>{rows.map(row => <tr>{row.map(cell => <td>{cell}</td>)}</tr>)}</tbody>
      </table>
    }

  private def omitted(count: Int, what: String): Seq[Node] =
    if (count == 0) Nil else note(s"$count more $what are not shown.")

  private def note(text: String): Seq[Node] = <p>{text}</p>
}
