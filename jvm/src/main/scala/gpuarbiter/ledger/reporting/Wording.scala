package gpuarbiter.ledger.reporting

import gpuarbiter.budget.{Sizes, Split}
import gpuarbiter.budget.Sizes.mib
import gpuarbiter.ledger.sizing.{Leftover, Needs}
import gpuarbiter.ledger.state._

/** Every refusal names the request, what is free, the top holders and the remedy. */
private[ledger] final class Wording(needs: Needs, place: String) {
  import needs.capacity
  import capacity.state
  import state.split
  import state.tenancy.neighbours

  private val Forbidden = "spark.gpuArbiter.reruns is false for the job, or it has opted out"

  def tooLarge(r: Request): String = {
    val nested = if (r.automatic) r.account.grantBytes else r.ask.nestedBytes
    val around = if (nested > 0 && !r.automatic) s" inside leases of ${mib(nested)} MiB" else ""
    val neededBytes = nested + needs.demand(r).leastBytes
    if (!r.automatic) pastLimit(s"${asked(r)}$around", "Ask for less", neededBytes)
    else if (!needs.goesByCard(r)) pastLimit(asked(r), "Hold less at once", neededBytes)
    else {
      val wantedBytes = (split.contextBytes + needs.askedBytes(r))
        .max(state.pythonBytes + needs.excessBytes(r))
      message(
        s"${asked(r)} on $place, which is ${wholeUp(needs.excessBytes(r))} MiB more than the " +
          s"GPU can give it, even with the headroom:\n  ${split.arithmetic}.",
        s"Hold less at once, or ${enlarge(wantedBytes)}."
      )
    }
  }

  def full(r: Request): String =
    message(
      s"${asked(r)} on $place, but the GPU is full.",
      s"Hold less at once.${forbidden(r.task)}")

  private def forbidden(holders: Task*) =
    if (holders.forall(_.info.reruns)) ""
    else s" No task was killed to make room, since $Forbidden."

  /** The card itself has refused memory to a library that the lease does not cap. */
  def shortage(account: Option[Account], moreBytes: Long): String = {
    def neededBytes(a: Account) = a.holdings.bytes + moreBytes
    account.filter(a => a.automatic && a.lastAsk.forall(_.enforced)) match {
      case Some(a) if a.contextBytes + neededBytes(a) > split.pythonBytes =>
        pastLimit(s"It needed ${wholeUp(neededBytes(a))} MiB", "Use less", neededBytes(a))
      case Some(a) if a.chargeBytes >= state.pythonBytes - state.noiseBytes =>
        pastLimit("It needed more", "Use less", split.pythonBytes + split.headroomBytes)
      case _ => s"The GPU refused the memory, not the lease. $holders"
    }
  }

  private def pastLimit(what: String, less: String, neededBytes: Long) = message(
    s"$what, but at most ${mib(split.largestLeaseBytes)} MiB can be leased " +
      s"on $place:\n  ${split.arithmetic} - ${mib(split.contextBytes)} worker context.",
    s"$less, or ${enlarge(split.contextBytes + neededBytes)}."
  )

  def tooLargeTogether(r: Request, neededBytes: Long): String = {
    val (who, fewer) =
      if (r.task.barrier) ("the tasks of its barrier stage", "run fewer of them on each GPU")
      else ("the overlapping leases of its task", "hold each lease for one batch at a time")
    val chained =
      if (r.task.barrier || capacity.siblings(r).isEmpty) ""
      else
        "\n  If a sort is between the UDFs, take the second one's lease once its first batch has come."
    message(
      s"${asked(r)}, but $who need ${mib(neededBytes)} MiB at once, contexts included, and Python " +
        s"has ${mib(split.pythonBytes)} MiB on $place:\n  ${split.arithmetic}.",
      s"Ask for less, $fewer, or ${enlarge(neededBytes)}.$chained"
    )
  }

  /** The one that takes most off the budget, where that follows use. */
  private def firmNeighbour = neighbours.all
    .filter(_.standing.firmBytes > 0 && state.shared.isDefined)
    .sortBy(_.standing.firmBytes)
    .lastOption

  /** They are left out of a budget that follows use, and it would fit without them. */
  private def strangersCameFirst(neededBytes: Long) =
    state.shared.isDefined && state.firstStrangerBytes > state.noiseBytes &&
      neededBytes <= split.pythonBytes + state.firstStrangerBytes

  private def enlarge(neededBytes: Long): String =
    if (state.loan.ended) "restart the executor: a fault stopped RAPIDS from lending it more"
    else if (firmNeighbour.isDefined && neededBytes <= split.pythonBytes + neighbours.firmBytes) {
      s"use another GPU: ${firmNeighbour.get.name} keeps " +
        s"${mib(firmNeighbour.get.standing.firmBytes)} MiB of this one for life, as its budget or its RAPIDS pool"
    } else if (strangersCameFirst(neededBytes)) {
      s"free the GPU: other processes have had ${mib(state.firstStrangerBytes)} MiB of it since " +
        "before the executor started. `gpu-arbiter status` names them"
    } else if (split.lendingWouldFit(neededBytes)) {
      s"${split.remedy(neededBytes)}.\n  It would also fit with spark.gpuArbiter.lending=true, " +
        "under which RAPIDS lends its pool to Python"
    } else split.remedy(neededBytes)

  def unlent(r: Request): String = message(
    s"${asked(r)} on $place, but RAPIDS can lend only ${mib(state.loan.lentBytes)} MiB, and " +
      s"${mib(r.account.contextBytes)} of that is for the worker's context. It cannot spill the " +
      "rest, and no task that could free it can go on.",
    s"Ask for less, or do this work in a stage of its own.${forbidden(r.task)}"
  )

  def timedOut(r: Request, obstacle: Obstacle): String =
    message(s"${waited(r, obstacle)}.", "Ask for less, or pass a longer timeout.")

  def stalled(r: Request, obstacle: Obstacle): String = {
    val (more, remedy) =
      if (needs.keptOutByOutsiders(r)) ("", obstacle.remedy)
      else if (r.task.barrier) (", and a barrier task waits no longer", "Run the stage on its own")
      else (", and no holder worked or released memory", obstacle.remedy)
    message(
      s"${waited(r, obstacle)}$more.",
      s"$remedy, ask for less, or raise spark.gpuArbiter.stallTimeout.")
  }

  def noVictim(r: Request): String = {
    val why =
      if (r.task.barrier)
        "barrier stages each hold memory that another needs, and a barrier task cannot be preempted"
      else if (r.task.ended) "every holder is waiting too, and it has outlived its task"
      else if (!r.task.info.reruns)
        s"every holder is waiting too, and none may be killed: $Forbidden"
      else
        s"every holder is waiting too, and its partition has already been restarted ${r.task.info.attempt} times"
    val remedy =
      if (r.task.barrier) "Run the barrier stages one after another, or ask for less."
      else "Take one lease for all that the task needs, or run fewer tasks on each GPU."
    message(s"${asked(r)} on $place, but $why.", remedy)
  }

  def cancelled(r: Request, why: String): String =
    message(s"${asked(r)} on $place, but $why.", "The lease itself needs no change.")

  def preemption: String = s"preempted for GPU memory on $place, where every holder was waiting"

  def preemptionForLoan: String =
    s"preempted for GPU memory on $place, where RAPIDS and Python were waiting for each other"

  /** RAPIDS cuts the batches that it sends to Python in one step, which needs two of them. */
  def leftShort(task: Task): String = {
    val mostBytes = split.lendableBytes(_.idleBytes)
    val batchMb = mib(split.jvmPoolBytes - task.leftShortBytes - Split.WorkingBytes) / 2
    val smaller = if (batchMb > 0) s", or set spark.rapids.sql.batchSizeBytes=${batchMb}m" else ""
    val feeding =
      if (task.leftShortBytes <= mostBytes) ""
      else
        " It needs two batches to feed Python, so hold at most " +
          s"mb=${mib(mostBytes - split.contextBytes)} across batches$smaller."
    s"Task ${task.info.id} failed on $place after RAPIDS had run short of memory that it had lent " +
      s"to Python, which was waiting for it.$feeding For a larger step, ask for smaller leases, " +
      "or set spark.gpuArbiter.jvmPool to what the task needs of RAPIDS." +
      forbidden(capacity.groups.filter(_.leasing).flatMap(_.tasks): _*)
  }

  def swallowed: String = s"out of GPU memory on $place, and its code did not try again"

  def moved: String =
    s"short of GPU memory on $place, beside what earlier work had left in its worker"

  def failedBesideOthers: String =
    s"failing on $place, beside others that may have left it too little GPU memory"

  def notRerun(task: Task, why: String): String =
    s"Task ${task.info.id} was $why. The plugin does not run it again, since $Forbidden."

  def failedWaiting(task: Task, wait: String): String =
    s"Task ${task.info.id} failed after a process of its own had waited for GPU memory. $wait"

  def noRoomBeside(r: Request, leftover: Leftover): String = message(
    s"${asked(r)} on $place, but has no room beside ${wholeUp(leftover.bytes)} MiB that " +
      s"${describe(leftover.owner)} left in this worker.",
    s"Free that memory first, or set spark.python.worker.reuse=false.${forbidden(r.task)}"
  )

  def overrun(a: Account, leaseBytes: Long, overBytes: Long): String = {
    val childBytes = a.metered.childBytes
    val children = if (childBytes > 0) s", ${mib(childBytes)} of them in child processes" else ""
    val doubt =
      if (state.pidsHidden) s" ${Obstacle.HiddenPids}, so it may be another process's." else ""
    s"Lease '${a.name}' of ${mib(leaseBytes)} MiB uses ${mib(leaseBytes + overBytes)} MiB " +
      s"on $place$children. The rest is in libraries that cannot be capped, and is charged to it, " +
      s"but can fail other tasks until it shows. Give that lease its real size.$doubt"
  }

  def noLease(ids: List[Int]): String = {
    val where = if (ids.isEmpty) "" else s" in stage ${ids.mkString(" or ")}"
    s"Python workers use the GPU with no lease$where on $place. They are charged for what they " +
      "hold, but nothing caps them or makes them wait. Put their GPU work inside gpu_lease."
  }

  def longWait(r: Request, obstacle: Obstacle): String =
    s"In task ${r.task.info.id}, ${waited(r, obstacle)}. $holders"

  def rapidsWaits: String =
    s"RAPIDS has ${waited(state.rapidsShortMs)} for memory that it has lent. $holders"

  private def asked(r: Request) =
    s"${r.ask.name} asked for ${mib(needs.askedBytes(r))} MiB"

  private def waited(r: Request, obstacle: Obstacle): String =
    s"${asked(r)} and ${waited(state.elapsedMs(r.sinceMs))}: ${obstacle.why}"

  private def waited(ms: Long): String = s"waited ${ms / 100 / 10.0} s on $place"

  private def message(what: String, remedy: String) = s"$what\n  $holders\n  $remedy"

  private def wholeUp(bytes: Long) = mib(bytes + Sizes.MiB - 1)

  private def describe(owner: Option[Owner]) = owner.fold("earlier leases") {
    case Owner(Some(stageId), Some(name), _) => s"lease '$name' of stage $stageId"
    case _ => "code with no lease"
  }

  private def holder(a: Account): String = {
    val taskless =
      if (a.phase == Phase.Gone) "exited"
      else if (a.phase == Phase.Staying) "outlived its task"
      else "idle"
    val task = a.task.fold(taskless)(t => s"task ${t.info.id}, stage ${t.info.stage.id}")
    val earlier = a.holdings.filter(o => a.lease.isDefined && !o.leaseName.contains(a.name))
    val details = Seq(
      a.metered.childBytes -> "in child processes",
      earlier.bytes -> s"left by ${describe(earlier.largestOwner)}",
      a.doubtBytes -> "that may be another process's"
    ).collect { case (bytes, what) if bytes > state.noiseBytes => s"; ${mib(bytes)} MiB $what" }
    s"${a.name} ${mib(a.totalBytes)} MiB (pid ${a.pid}, $task${details.mkString})"
  }

  lazy val holders: String = {
    val (top, rest) = capacity.accounts.filter(_.totalBytes > 0).sortBy(-_.totalBytes).splitAt(3)
    val others = Seq(
      s"${rest.size} more workers" -> rest.map(_.totalBytes).sum,
      "the RAPIDS pool" -> state.unlentBytes,
      "the executor's JVM" -> state.jvmShortfallBytes,
      (if (state.pidsHidden) "unlisted processes"
       else "other processes") -> state.strangerShortfallBytes
    )
    val nextDoor = neighbours.all.filter(_.standing.budgetBytes > 0).sortBy(-_.standing.budgetBytes)
    val all = top.map(holder) ++ nextDoor.take(3).map(_.describe) ++
      others.collect { case (who, bytes) if bytes > 0 => s"$who ${mib(bytes)} MiB" }
    val freeBytes = capacity.lentFreeBytes - capacity.unreadBytes
    s"Free: ${mib(freeBytes.max(0))} of ${mib(split.pythonBytes)} MiB. " +
      s"Holders: ${if (all.isEmpty) "none" else all.mkString(", ")}."
  }
}
