package gpuarbiter.ledger.sim

import scala.collection.mutable

import gpuarbiter.ledger.{Event, Fault, StageId, TaskInfo}

final class SimStage(val id: Int, val plan: StagePlan) {
  var attempt = 0
  var abandoned = false
  var endMs = 0L
  val atBarrier = mutable.Set.empty[Int]

  /** Partitions yet to start, and how often each has run. */
  val pending = mutable.SortedSet(plan.tasks.indices: _*)
  val runs = mutable.Map.empty[Int, Int].withDefaultValue(0)

  /** Rows written by all attempts; those without a value that were kept; attempts that counted as failed. */
  var writes, nulls, failures = 0
}

final class SimTask(val id: Long, val stage: SimStage, val partition: Int) {
  var workers = List.empty[SimWorker]
  var killed = false

  /** When it last waited for a lease, or for RAPIDS's memory or semaphore. */
  var waitedMs: Long = Long.MinValue / 2
  private var pipeFull = false

  def send(): Boolean = !pipeFull && { pipeFull = true; true }
  def receive(): Boolean = pipeFull && { pipeFull = false; true }
  def barrier(): Boolean = (stage.atBarrier += partition).size == stage.plan.tasks.size
}

/** An executor's task slots and its pool of reusable workers, as Spark runs them. */
final class SimSpark(
    workload: Workload,
    fork: () => SimWorker,
    exit: SimWorker => Unit,
    ended: SimTask => Unit,
    fail: (SimTask, Fault) => Unit,
    submit: Event => Unit) {
  val stages: List[SimStage] = workload.stages.zipWithIndex.map { case (plan, i) =>
    new SimStage(i, plan)
  }
  var running = List.empty[SimTask]
  private val idle = mutable.Queue.empty[SimWorker]
  private var taskIds = 0L

  def done: Boolean = running.isEmpty && stages.forall(isDone)

  private def isDone(s: SimStage) =
    s.abandoned || s.pending.isEmpty && !running.exists(_.stage == s)

  def launch(nowMs: Long): Unit = {
    val due = stages.filter { s =>
      s.plan.startMs <= nowMs && !s.abandoned && (!s.plan.follows || isDone(stages(s.id - 1)))
    }
    for (stage <- due.sortBy(s => if (workload.fair) running.count(_.stage == s) else 0)) {
      val free = workload.slots - running.size
      val blocked =
        stage.plan.barrier && (stage.pending.size > free || running.exists(_.stage == stage))
      if (!blocked) {
        if (stage.pending.nonEmpty) stage.atBarrier.clear()
        stage.pending.toList.take(if (workload.fair) free.min(1) else free).foreach(start(stage, _))
      }
    }
  }

  /** Ends the tasks that have finished, failed or been killed. */
  def reap(): Unit = running.foreach { task =>
    task.workers.filter(w => w.finished && w.exitMs.isEmpty && !task.killed).foreach { worker =>
      task.stage.writes += worker.rows.size
      task.stage.nulls += worker.rows.count(!_)
      worker.task = None
      task.workers = task.workers.filter(_ != worker)
      idle.enqueue(worker)
    }
    val error = task.workers.flatMap(_.error).headOption
    val failed = task.killed || error.isDefined || task.workers.exists(_.exitMs.isDefined)
    if (failed || task.workers.isEmpty) {
      val fault = Fault(startedCuda = true, task.workers.exists(_.ranOut))
      if (error.isDefined && !task.killed) fail(task, fault)
      task.stage.writes += task.workers.map(_.rows.size).sum
      running = running.filter(_ != task)
      task.workers.flatMap(w => w :: w.children).foreach(exit)
      ended(task)
      submit(Event.TaskEnded(task.id))
      if (failed) retry(task)
    }
  }

  def kill(task: SimTask): Unit = if (running.contains(task) && !task.killed) {
    task.killed = true
    submit(Event.TaskKilled(task.id))
  }

  def abandon(stage: SimStage): Unit = {
    stage.abandoned = true
    running.filter(_.stage == stage).foreach(kill)
  }

  /** As the executor does it: never a child process, nor a worker that has one. */
  def retire(worker: SimWorker): Unit = {
    val task = running.find(_.workers.contains(worker)).map(_.id)
    if (task.isDefined || worker.parent.isDefined || worker.children.exists(_.exitMs.isEmpty))
      submit(Event.NotRetired(worker.pid, task))
    else {
      idle.dequeueFirst(_ == worker).foreach { _ =>
        exit(worker)
        submit(Event.Retired(worker.pid))
      }
    }
  }

  /** Spark's idle timeout, for the workers that the ledger cannot know of. */
  def expireUnknown(): Unit = idle.dequeueAll(!_.hasHadGrant).foreach(exit)

  def stop(): Unit = idle.dequeueAll(_ => true).foreach(exit)

  private def start(stage: SimStage, partition: Int): Unit = {
    taskIds += 1
    val task = new SimTask(taskIds, stage, partition)
    val ranks = if (stage.plan.barrier) stage.plan.tasks.size else 0
    submit(
      Event.TaskStarted(
        TaskInfo(
          task.id,
          StageId(stage.id, stage.attempt),
          stage.runs(partition),
          workload.slots,
          ranks,
          partition)))
    stage.pending -= partition
    stage.runs(partition) += 1
    running :+= task
    task.workers = stage.plan.tasks(partition).map { udf =>
      val worker = idle.dequeueFirst(_.exitMs.isEmpty).getOrElse(fork())
      worker.run(task, udf)
      worker
    }
  }

  private def retry(task: SimTask): Unit = {
    import task.stage
    if (!stage.plan.barrier) stage.pending += task.partition
    else if (stage.pending.isEmpty) {
      stage.attempt += 1
      stage.pending ++= stage.plan.tasks.indices
      running.filter(_.stage == stage).foreach(kill)
    }
  }
}
