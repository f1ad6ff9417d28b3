package gpuarbiter.ledger

import gpuarbiter.ledger.Sizes.mib

/** Every refusal names the request, what is free, the top holders and the remedy. */
private[ledger] final class Wording(view: View, place: String) {
  import view.books
  import books.split

  def tooLarge(r: Request): String = {
    val nested = r.ask.nestedBytes
    val context = r.worker.contextBytes.min(split.contextBytes)
    val around = if (nested > 0) s" inside leases of ${mib(nested)} MiB" else ""
    message(
      s"${asked(r)}$around, but at most ${mib((split.pythonBytes - context).max(0))} MiB can be " +
        s"leased on $place:\n  ${split.arithmetic} - ${mib(context)} worker context.",
      s"Ask for less, or ${split.remedy(context + nested + view.leaseBytes(r))}."
    )
  }

  def tooLargeTogether(r: Request, neededBytes: Long): String = {
    val (who, fewer) =
      if (r.task.barrier) ("the tasks of its barrier stage", "run fewer of them on each GPU")
      else ("the overlapping leases of its task", "hold each lease for one batch at a time")
    message(
      s"${asked(r)}, but $who need ${mib(neededBytes)} MiB at once, contexts included, and Python " +
        s"has ${mib(split.pythonBytes)} MiB on $place:\n  ${split.arithmetic}.",
      s"Ask for less, $fewer, or ${split.remedy(neededBytes)}."
    )
  }

  def timedOut(r: Request): String =
    message(s"${asked(r)} and ${waited(r)}.", "Ask for less, or pass a longer timeout.")

  def stalled(r: Request): String = {
    val (why, remedy) =
      if (view.excludedByStrangers(r)) ("other processes fill the GPU", "Stop those processes")
      else if (r.task.barrier) ("a barrier task waits no longer", "Run the stage on its own")
      else ("no holder worked or released memory", "Find out why the holders are stuck")
    message(
      s"${asked(r)} and ${waited(r)}: $why.",
      s"$remedy, ask for less, or raise spark.gpuArbiter.stallTimeout.")
  }

  def barrierKnot(r: Request): String = message(
    s"${asked(r)} on $place, but barrier stages each hold memory that another needs, and a " +
      "barrier task cannot be preempted.",
    "Run the barrier stages one after another, or ask for less."
  )

  def preemptedTooOften(r: Request): String = message(
    s"${asked(r)} on $place, but every holder is waiting too, and its partition has already " +
      s"been restarted ${r.task.info.attempt} times.",
    "Take one lease for all that the task needs, or run fewer tasks on each GPU."
  )

  def cancelled(r: Request, why: String): String =
    message(s"${asked(r)} on $place, but $why.", "The lease itself needs no change.")

  def preemption: String = s"preempted for GPU memory on $place, where every holder was waiting"

  def longWait(r: Request): String =
    s"${asked(r)} in task ${r.task.info.id} and has ${waited(r)}. $state"

  private def asked(r: Request) = s"${r.ask.name} asked for ${mib(view.leaseBytes(r))} MiB"

  private def waited(r: Request) = s"waited ${books.elapsedMs(r.sinceMs) / 100 / 10.0} s on $place"

  private def message(what: String, remedy: String) = s"$what\n  $state\n  $remedy"

  private lazy val state = {
    val holders = view.workers.filter(_.chargeBytes > 0).sortBy(-_.chargeBytes)
    val (top, rest) = holders.splitAt(3)
    val named = top.map { w =>
      val task = w.task.fold("idle")(t => s"task ${t.info.id}, stage ${t.info.stage.id}")
      s"${w.leaseName} ${mib(w.chargeBytes)} MiB (pid ${w.pid}, $task)"
    }
    val others = Seq(
      s"${rest.size} more workers" -> rest.map(_.chargeBytes).sum,
      "other processes" -> books.strangerBytes)
    val all = named ++ others.collect {
      case (who, bytes) if bytes > 0 => s"$who ${mib(bytes)} MiB"
    }
    s"Free: ${mib(view.freeBytes.max(0))} of ${mib(split.pythonBytes)} MiB. " +
      s"Holders: ${if (all.isEmpty) "none" else all.mkString(", ")}."
  }
}
