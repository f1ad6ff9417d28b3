package gpuarbiter.ledger.sim

import scala.collection.mutable
import scala.util.Random

import gpuarbiter.ledger._
import gpuarbiter.ledger.Sizes.MiB

/** A bug planted between the ledger and the world, to show that the checks can fail. */
final case class Bug(
    rewrite: Event => List[Event] = List(_),
    distort: Decision => List[Decision] = List(_))

/**
 * Runs the real ledger against a random workload: faults first, then proof that it recovers.
 * The seed decides everything. A broken promise throws a [[Violation]].
 */
final class Simulation(seed: Long, bug: Bug = Bug()) {
  import Simulation._

  // Java's generator starts alike from neighbouring seeds.
  private val random = new Random(new java.util.SplittableRandom(seed).nextLong())
  private val workload = new Workload(random)
  private val faultsEndMs = if (random.nextInt(4) == 0) 0 else random.nextInt(10000)
  private val split = Split(workload.pythonMiB * MiB, 0, 600 * MiB, JvmUse.Absent, 0)
  private val ledger = new Ledger(split, "the simulator", stallTimeoutMs = LimitMs)
  private val model = new Model(split.pythonBytes)
  private val spark: SimSpark = new SimSpark(workload, () => fork(), exit, e => repeated(submit(e)))

  private val workers = mutable.LinkedHashMap.empty[Int, (SimWorker, Wire[(Event, Int)])]
  private val driver = new Wire[Decision]
  private var nowMs = 0L
  private var pids = 0

  /** Events handled. */
  var steps = 0L

  def run(): Counters = {
    while (!spark.done) step()
    spark.stop()
    while (workers.nonEmpty) step()
    val end = ledger.snapshot
    demand(end.workers.isEmpty && end.waiters.isEmpty, s"the ledger did not empty: $end")
    demand(model.open.isEmpty, s"requests ${model.open} never ended")
    end.counters
  }

  private def faulty = nowMs < faultsEndMs

  private def step(): Unit = {
    demand(nowMs < LimitMs, s"work never finished: ${ledger.snapshot}")
    nowMs += StepMs
    if (faulty) injectFault()
    else if (model.capacityBytes != split.pythonBytes) submit(Event.Resized(split, 0))
    spark.launch(nowMs)
    random.shuffle(workers.values.toList).foreach { case (worker, outbox) =>
      advance(worker, outbox)
    }
    driver.deliver(nowMs) {
      case Decision.Retire(pid) => spark.retire(pid)
      case Decision.Preempt(id, _) => spark.running.find(_.id == id).foreach(spark.kill)
      case _ =>
    }
    spark.reap()
    submit(Event.Tick)
  }

  private def advance(worker: SimWorker, outbox: Wire[(Event, Int)]): Unit =
    if (worker.exitMs.exists(_ <= nowMs)) {
      workers -= worker.pid
      repeated(submit(Event.WorkerGone(worker.pid)))
    } else {
      if (worker.exitMs.isEmpty && worker.stoppedUntilMs <= nowMs) {
        worker.inbox.deliver(nowMs)(worker.receive)
        worker.step(nowMs)
        if (worker.usesCpu && nowMs % 200 == 0) submit(Event.WorkerUsedCpu(worker.pid))
      }
      outbox.deliver(nowMs) { case (event, answersRead) => repeated(submit(event, answersRead)) }
    }

  private def injectFault(): Unit = {
    def any[T](items: Iterable[T]) = random.shuffle(items.toList).headOption
    random.nextInt(100) match {
      case 0 | 1 => any(workers.values).map(_._1).foreach(exit)
      case 2 | 3 => any(spark.running).foreach(spark.kill)
      case 4 if random.nextInt(4) == 0 => any(spark.stages).foreach(spark.abandon)
      case 5 => any(workers.values).foreach(_._1.stoppedUntilMs = nowMs + random.nextInt(5000))
      case 6 | 7 => submit(Event.Resized(split, random.nextInt(9000) * MiB))
      case _ =>
    }
  }

  private def lateMs: Long =
    nowMs + (if (faulty && random.nextInt(5) == 0) random.nextInt(700) else 0)

  private def repeated(action: => Unit): Unit = {
    action
    if (faulty && random.nextInt(20) == 0) action
  }

  private def fork(): SimWorker = {
    pids += 1
    val outbox = new Wire[(Event, Int)]
    val worker =
      new SimWorker(pids, (event, answersRead) => outbox.send(event -> answersRead, lateMs))
    worker.stoppedUntilMs = nowMs + random.nextInt(500)
    workers(pids) = worker -> outbox
    worker
  }

  /** A process keeps its memory for a while after it is told to go. */
  private def exit(worker: SimWorker): Unit =
    worker.exitMs = worker.exitMs.orElse(Some(nowMs + random.nextInt(400)))

  private def submit(event: Event, answersRead: Int = 0): Unit = {
    steps += 1
    model.hear(event, answersRead)
    bug.rewrite(event).flatMap(ledger.handle(_, nowMs)).flatMap(bug.distort).foreach { decision =>
      model.check(decision)
      carryOut(decision)
    }
    workers.valuesIterator.foreach { case (worker, _) =>
      demand(
        worker.usedBytes <= model.chargeBytes(worker.pid),
        s"${worker.pid} uses more than its charge")
    }
    demand(ledger.snapshot.chargeBytes == model.totalBytes, s"the totals differ after $event")
  }

  private def carryOut(decision: Decision): Unit = {
    def tell(pid: Int) = workers.get(pid).foreach(_._1.inbox.send(decision, lateMs))
    decision match {
      case Decision.Grant(pid, _, _) => tell(pid)
      case Decision.Recall(pid) => repeated(tell(pid))
      case refuse: Decision.Refuse =>
        workers.get(refuse.pid).flatMap(_._1.task).foreach(judge(refuse, _))
        tell(refuse.pid)
      case Decision.Preempt(id, _) =>
        demand(
          !spark.running.exists(t => t.id == id && t.stage.plan.barrier),
          "a barrier task was preempted")
        if (!faulty || random.nextInt(4) > 0) driver.send(decision, lateMs)
      case _: Decision.Retire => driver.send(decision, lateMs)
    }
  }

  /** Feasible work may fail only by its own timeout, or as a barrier stage that Spark then reruns. */
  private def judge(refuse: Decision.Refuse, task: SimTask): Unit = {
    val plan = task.stage.plan
    val fair = refuse.refusal match {
      case Refusal.TooLarge => !plan.feasible
      case Refusal.Timeout => plan.shape == "impatient"
      case Refusal.Deadlock => plan.barrier
      case Refusal.Cancelled => true
    }
    demand(fair, s"a task of '${plan.shape}' was refused: ${refuse.message}")
    if (refuse.refusal == Refusal.TooLarge) task.stage.abandoned = true
  }

  private def demand(holds: Boolean, message: => String): Unit =
    if (!holds) throw new Violation(s"$message (at $nowMs ms of ${workload.stages.map(_.shape)})")
}

object Simulation {
  private val StepMs = 100L
  private val LimitMs = 15 * 60000L
}
