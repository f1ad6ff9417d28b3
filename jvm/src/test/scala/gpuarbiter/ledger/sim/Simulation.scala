package gpuarbiter.ledger.sim

import scala.collection.mutable
import scala.util.Random

import gpuarbiter.budget.{Floors, JvmUse, Split}
import gpuarbiter.budget.Sizes.MiB
import gpuarbiter.ledger.{
  Counters,
  Decision,
  Event,
  Fault,
  Ledger,
  Neighbour,
  Observer,
  Reading,
  Refusal,
  SharedCard
}
import gpuarbiter.ledger.policy.Policy
import gpuarbiter.ledger.state.Task

/** A bug planted between the ledger and the world, to show that the checks can fail. */
final case class Bug(
    rewrite: Event => List[Event] = List(_),
    distort: Decision => List[Decision] = List(_))

/**
 * Runs the real ledger against a random workload: faults first, then proof that it recovers.
 * The seed decides everything. A broken promise throws a [[Violation]].
 *
 * @param lending Python's part is inside a RAPIDS pool
 * @param timed a workload to run instead, with no faults
 * @param roomy the card has room for all at once, and there are no faults
 * @param plugin if false there is no ledger, and only the card refuses memory
 * @param neighbourhood if it shares its card with other executors
 */
final class Simulation(
    seed: Long,
    bug: Bug = Bug(),
    lending: Boolean = false,
    timed: Option[Workload] = None,
    roomy: Boolean = false,
    plugin: Boolean = true,
    policy: Policy = Policy.All,
    neighbourhood: Option[SimHost] = None)
    extends World {
  import Simulation._

  // Java's generator starts alike from neighbouring seeds.
  private val random = new Random(new java.util.SplittableRandom(seed).nextLong())

  /** A declared card cannot be read. */
  private val readable =
    random.nextInt(5) > 0 || lending || timed.isDefined || neighbourhood.isDefined
  private val workload = timed.getOrElse {
    val chosen = new RandomWorkload(random, !readable, lending, neighbourhood.isDefined)
    if (roomy) chosen.roomy else chosen.workload
  }
  val stepMs: Long = timed.fold(100L)(_.stepMs)
  private val faultsEndMs = neighbourhood
    .map(_.faultsEndMs)
    .getOrElse(
      if (timed.isDefined || roomy || random.nextInt(4) == 0) 0L else random.nextInt(10000).toLong)
  private val split = {
    val headroomBytes = workload.headroomMiB * MiB
    val alone =
      Split(workload.pythonMiB * MiB + headroomBytes, headroomBytes, 600 * MiB, JvmUse.Absent, 0)
    val floors = Floors(1536 * MiB, 4096 * MiB, 2560 * MiB, (workload.pythonMiB + 1536) / 2 * MiB)
    val budgetBytes = alone.budgetBytes + RapidsFirmBytes
    if (!lending) alone
    else alone.copy(budgetBytes, jvm = JvmUse.Pooled, floors = Some(floors)).lending
  }
  private val fromPool = new Wire[Event]
  val pool: Option[SimPool] = Option(split).filter(_.lends).map { split =>
    new SimPool(split.jvmPoolBytes, fromPool.send(_, lateMs), () => checkPool(), () => checkSplit())
  }
  private val spareBytes = workload.spareMiB * MiB
  private val host = {
    val pidsHidden = random.nextBoolean() || workload.pidsHidden
    neighbourhood.getOrElse(new SimHost(split.budgetBytes + spareBytes, pidsHidden))
  }
  private val name = s"executor ${host.cards.size}"
  private val shared =
    Some(SharedCard(name, host.totalBytes)).filter(_ => neighbourhood.isDefined || spareBytes > 0)
  private val ledger = {
    import workload.{autoLease, stallTimeoutMs}
    if (workload.observing) new Observer(split, "the simulator", spareBytes, shared, autoLease)
    else
      new Ledger(
        split,
        "the simulator",
        stallTimeoutMs,
        spareBytes,
        shared,
        autoLease = autoLease,
        policy = policy)
  }
  private var failed = false
  private val model =
    new Model(
      if (workload.observing) Long.MaxValue
      else host.totalBytes - (split.budgetBytes - split.pythonBytes),
      readable)
  val spark: SimSpark =
    new SimSpark(workload, () => fork(), exit, ended, fail, e => repeated(submit(e)))

  private val workers = mutable.LinkedHashMap.empty[Int, (SimWorker, Wire[(Event, Int)])]
  private val card = new SimCard(host, name, () => workers.values.map(_._1), pool)
  private val contextBytes =
    (if (timed.isDefined || random.nextBoolean()) workload.contextMiB
     else 150 + random.nextInt(450)) * MiB
  private val sampler = new Wire[Reading]
  private val workLooksBusy = lending && random.nextBoolean()
  private var sampling = false
  private var readMs, publishedMs = 0L
  private var skippedMs = Long.MinValue / 2

  /** It has published, and has yet to read its neighbours. */
  private var looking = false

  /** For each worker that has had a grant: when the reading began that the latest rested on. */
  private val grantedOnMs = mutable.Map.empty[Int, Long]
  private val driver = new Wire[Decision]
  private var nowMs = 0L

  /** Workers started. */
  var pids = 0
  private var elsewhere = Set.empty[Long]

  /** How often RAPIDS had to split for want of what it had lent. */
  var splits = 0

  /** Events handled. */
  var steps = 0L

  val efficiency = new Efficiency(split.pythonBytes)

  def run(): Counters = {
    def step() = { firstHalfStep(); secondHalfStep() }
    start()
    while (!spark.done) step()
    spark.stop()
    while (!drained) step()
    (0L until 2000 by stepMs).foreach(_ => step())
    finish()
  }

  def start(): Unit = {
    card.setStrangers(spareBytes, 0)
    if (shared.isDefined) (1 to 2).foreach(_ => meet(due = true))
    if (readable) submit(Event.CardRead(card.read(0, _ => true)))
  }

  def drained: Boolean = !faulty && workers.isEmpty && card.usedBytes <= card.jvmBytes

  /** Its file goes at once, and its workers' memory a little later. */
  def kill(): Unit = {
    workers.values.foreach(w => card.linger(w._1, nowMs + random.nextInt(3000)))
    workers.clear()
    card.kill()
    host.files -= name
  }

  def finish(): Counters = {
    val end = ledger.snapshot
    demand(end.workers.isEmpty && end.waiters.isEmpty, s"the ledger did not empty: $end")
    demand(end.strangerBytes == 0, s"a stranger is still counted: $end")
    demand(model.open.isEmpty, s"requests ${model.open} never ended")
    demand(pool.forall(p => p.broken || p.takenBytes == 0), s"the loan never came back: $end")
    val c = end.counters
    val acts = c.preemptions + c.retirements + c.recalls
    // A pool that lends fills even a roomy card, for work that takes no lease.
    demand(
      acts == 0 || !roomy && !workload.observing || lending && failed,
      s"it acted with no conflict: $c")
    c
  }

  private def faulty = nowMs < faultsEndMs

  /** Time passes for a process that is stopped or dead. */
  def skipHalfStep(): Unit = {
    nowMs += stepMs / 2
    card.advance(nowMs)
    skippedMs = nowMs
  }

  def firstHalfStep(): Unit = {
    demand(nowMs < LimitMs, s"work never finished: ${ledger.snapshot} ${host.files.values}")
    nowMs += stepMs / 2
    card.advance(nowMs)
    if (readable) sample()
    meet()
  }

  def secondHalfStep(): Unit = {
    val working = !spark.done
    nowMs += stepMs / 2
    meet()
    if (faulty) injectFault()
    else card.setStrangers(if (spark.done) 0 else workload.strangerMiB(nowMs) * MiB, nowMs)
    pool.foreach(advance)
    if (nowMs % 60000 == 0) spark.expireUnknown()
    if (nowMs % LaunchMs == 0) spark.launch(nowMs)
    random.shuffle(workers.values.toList).foreach { case (worker, outbox) =>
      advance(worker, outbox)
    }
    watchWaits()
    driver.deliver(nowMs) {
      case Decision.Retire(pid) => workers.get(pid).map(_._1).foreach(spark.retire)
      case Decision.Preempt(id, _) => spark.running.find(_.id == id).foreach(spark.kill)
      case _ =>
    }
    spark.reap()
    submit(Event.Tick)
    if (working) efficiency.watch(nowMs, workers.values.map(_._1))
    spark.running.foreach(_.stage.endMs = nowMs)
  }

  /** Publishes in one half-step, and reads the others in a later one. */
  private def meet(due: Boolean = false): Unit =
    if (shared.isEmpty || !plugin || !due && (unlucky || random.nextInt(8) == 0)) ()
    else if (looking) {
      looking = false
      submit(Event.Met(host.files.values.filter(_.id != name).toList))
    } else if (due || ledger.wantsBooking || nowMs - publishedMs >= (if (ledger.hasWaiters) 50
                                                                     else 250)) {
      looking = true
      publishedMs = nowMs
      card.publishedMs = readMs
      host.files(name) = Neighbour(name, name, ledger.takeStanding(), beat = nowMs)
    }

  /** Notes which tasks wait, and tells the ledger of those that wait on another GPU. */
  private def watchWaits(): Unit = {
    val all = workers.values.map(_._1)
    for (w <- all if w.waiting.isDefined || w.waitsElsewhere; task <- w.task) task.waitedMs = nowMs
    spark.running.filter(task => pool.exists(_.holdsUp(task))).foreach(_.waitedMs = nowMs)
    val now = all.filter(_.waitsElsewhere).flatMap(_.task).map(_.id).toSet
    if (now != elsewhere) submit(Event.BlockedElsewhere(now))
    elsewhere = now
  }

  /** While there are faults, readings fail, come late, and lack some workers' answers. */
  private def sample(): Unit = {
    if (!sampling && (ledger.wantsReading || nowMs - readMs >= 500) && !unlucky) {
      sampling = true
      sampler.send(card.read(nowMs, _.stoppedUntilMs <= nowMs && !unlucky), lateMs)
    }
    sampler.deliver(nowMs) { reading =>
      sampling = false
      readMs = reading.beganMs
      submit(Event.CardRead(reading))
    }
  }

  private def unlucky = faulty && random.nextInt(5) == 0

  def freeBytes: Long = host.totalBytes - host.usedBytes

  def observing: Boolean = workload.observing

  def leasesAtStart(worker: SimWorker, task: SimTask): Boolean =
    workload.autoLease && worker.parent.isEmpty && {
      submit(Event.Runs(worker.pid, task.id, task.stage.plan.shape))
      ledger.leasesAtStart(task.id)
    }

  def allocated(worker: SimWorker): Unit = if (!workload.observing) {
    val granted = workers.values.map(_._1).filter(w => w.grantBytes > 0)
    val overdrawnBytes = card.overdrawnBytes(granted.map(w => grantedOnMs(w.pid)).min)
    demand(
      overdrawnBytes <= 0,
      s"the card refused ${worker.pid} ${overdrawnBytes / MiB} MiB inside its grant")
  }

  private def advance(pool: SimPool): Unit = {
    if (!faulty) pool.pinnedBytes = 0
    else {
      random.nextInt(1000) match {
        case 0 =>
          pool.broken = true
          fromPool.send(Event.LendingEnded, lateMs)
        case n if n < 20 => pool.pinnedBytes = random.nextInt(9000) * MiB
        case _ =>
      }
    }
    // A task that waits for its worker can look blocked, as one that feeds it does on Spark 3.5.
    def busy(worker: SimWorker) = worker.busy && (workLooksBusy || worker.workingSinceMs.isEmpty)
    pool.step(nowMs, spark.running, _.workers.exists(busy))
    fromPool.deliver(nowMs)(event => repeated(submit(event)))
  }

  private def checkPool(): Unit = {
    val overdrawnBytes = card.overdrawnBytes(grantedOnMs.values.fold(0L)(_ min _))
    demand(
      overdrawnBytes <= 0,
      s"the card refused RAPIDS ${overdrawnBytes / MiB} MiB inside its limit")
  }

  private def checkSplit(): Unit = {
    splits += 1
    val working = workers.values.map(_._1).filter { w =>
      w.exitMs.isEmpty && w.task.exists(spark.running.contains) && w.workingSinceMs.exists(
        _.max(faultsEndMs + 5000L) < nowMs - 1000)
    }
    demand(working.isEmpty, "RAPIDS had to split, though a holder was about to finish")
  }

  private def advance(worker: SimWorker, outbox: Wire[(Event, Int)]): Unit =
    if (worker.exitMs.exists(_ <= nowMs)) {
      workers -= worker.pid
      if (readable) card.linger(worker, nowMs + random.nextInt(if (faulty) 3000 else 300))
      repeated(submit(Event.WorkerGone(worker.pid)))
    } else {
      if (worker.exitMs.isEmpty && worker.stoppedUntilMs <= nowMs) {
        worker.step(nowMs)
        if (worker.parent.isDefined && (worker.finished || worker.error.isDefined)) exit(worker)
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
      case 6 | 7 if readable && host.cards.keys.head == name =>
        card.setStrangers(random.nextInt(9000) * MiB, nowMs)
      case _ =>
    }
  }

  private def lateMs: Long = nowMs + (if (unlucky) random.nextInt(700) else 0)

  private def repeated(action: => Unit): Unit = {
    action
    if (faulty && random.nextInt(20) == 0) action
  }

  /** As on the executor, a reading comes first. Spark counts no failure if the task is then killed. */
  private def fail(task: SimTask, fault: Fault): Unit = {
    failed = true
    if (readable && !faulty) submit(Event.CardRead(card.read(nowMs, _ => true)))
    val preemptions = ledger.snapshot.counters.preemptions
    submit(Event.TaskFailed(task.id, Some(fault)))
    if (ledger.snapshot.counters.preemptions == preemptions) task.stage.failures += 1
    if (!plugin || host.cards.values.exists(_.poolIsBroken)) task.stage.abandoned = true
  }

  private def ended(task: SimTask): Unit = pool.foreach(_.end(task))

  def fork(): SimWorker = {
    pids += 1
    val outbox = new Wire[(Event, Int)]
    def send(event: Event, answersRead: Int) = outbox.send(event -> answersRead, lateMs)
    val worker = new SimWorker(pids, contextBytes, send, this)
    worker.stoppedUntilMs = nowMs + random.nextInt(500)
    workers(pids) = worker -> outbox
    worker
  }

  /** A process keeps its memory for a while after it is told to go. */
  private def exit(worker: SimWorker): Unit =
    worker.exitMs = worker.exitMs.orElse(Some(nowMs + random.nextInt(400)))

  private def submit(event: Event, answersRead: Int = 0): Unit =
    if (plugin) hear(event, answersRead)
    else Some(event).collect { case a: Event.Asked => answer(a) }

  /** With no plugin there is no cap, and the card's refusal is the library's error. */
  private def answer(asked: Event.Asked): Unit = {
    import asked.{ask, pid}
    val decision =
      if (ask.refused) Decision.Refuse(pid, ask.id, Refusal.TooLarge, "out of memory")
      else Decision.Grant(pid, ask.id, 2 * split.budgetBytes)
    grantedOnMs(pid) = nowMs
    workers(pid)._1.inbox.send(decision, nowMs)
  }

  private def hear(event: Event, answersRead: Int): Unit = {
    steps += 1
    model.hear(event, answersRead)
    bug.rewrite(event).flatMap(ledger.handle(_, nowMs)).flatMap(bug.distort).foreach { decision =>
      model.check(decision)
      carryOut(decision)
    }
    val chargeBytes = ledger.totalBytes
    demand(
      if (readable) chargeBytes >= model.totalBytes
      else chargeBytes == model.totalBytes,
      s"the totals differ after $event")
  }

  private def carryOut(decision: Decision): Unit = {
    def tell(pid: Int) = workers.get(pid).foreach(_._1.inbox.send(decision, lateMs))
    decision match {
      case grant: Decision.Grant =>
        if (workers.get(grant.pid).forall(_._1.grantBytes == 0)) grantedOnMs(grant.pid) = readMs
        pool.filter(_ => model.raised && !model.goesByCard(grant.pid)).foreach { pool =>
          val overBytes = model.totalBytes - pool.lentBytes
          demand(overBytes <= 0, s"$grant is ${overBytes / MiB} MiB more than RAPIDS has lent")
        }
        tell(grant.pid)
      case Decision.Recall(pid, _, _) => repeated(tell(pid))
      case refuse: Decision.Refuse =>
        workers.get(refuse.pid).flatMap(_._1.task).foreach(judge(refuse, _))
        tell(refuse.pid)
      case Decision.Preempt(id, _) =>
        spark.running.find(_.id == id).foreach(judgeKill)
        if (!faulty || random.nextInt(4) > 0) driver.send(decision, lateMs)
      case _: Decision.Retire => driver.send(decision, lateMs)
      case forRapids: Decision.ForRapids => pool.foreach(_.inbox.send(forRapids, lateMs))
    }
  }

  /** The ledger may hear late that a wait has ended. */
  private def judgeKill(task: SimTask): Unit = {
    demand(!task.stage.plan.barrier, "a barrier task was preempted")
    val waited = nowMs - task.waitedMs <= (if (nowMs < faultsEndMs + 1000) 1000 else 2 * stepMs)
    val stopped = task.workers.exists(w => w.waiting.isDefined || w.error.isDefined) ||
      nowMs - skippedMs <= 2 * stepMs
    demand(waited || stopped, s"task ${task.id} was killed at work")
  }

  /**
   * Feasible work may fail only by its own timeout, or as a barrier stage, which cannot be killed
   * when it is in a deadlock, beside leftovers, or its worker passes for a stranger.
   * Nor can a child that has outlived its task.
   * Under lending it may also fail if the pool is at fault, or is held by a task that has been
   * preempted too often, or has used up its re-runs beside a neighbour's pool that a hopeless task
   * holds. With pids hidden, a stranger that fills the card can pass for its own memory,
   * and what no cap sees in a neighbour's worker can pass for a stranger's.
   */
  private def judge(refuse: Decision.Refuse, task: SimTask): Unit = {
    val plan = task.stage.plan
    val besideLeftovers = refuse.message.contains("has no room beside")
    val mistaken =
      card.pidsHidden && model.goesByCard(refuse.pid) && card.hadStrangers(nowMs - 1000)
    // What a worker took with no lease can pass for this task's, which is then to run again.
    val again = task.stage.runs(task.partition) == 1 && model.goesByCard(refuse.pid) &&
      task.workers.exists(_.loadedWithNoLease)
    val fair = refuse.refusal match {
      case Refusal.TooLarge | Refusal.Timeout if host.cards.values.exists(_.poolAtFault) =>
        true
      case Refusal.TooLarge if refuse.message.contains("can lend only") && plan.feasible =>
        spark.running.exists(t => t.stage.runs(t.partition) > Task.MaxAttempts)
      case Refusal.TooLarge =>
        !plan.feasible || again || mistaken || plan.barrier && besideLeftovers
      case Refusal.Timeout =>
        plan.shape == "impatient" || plan.barrier && card.pidsHidden ||
        !plan.feasible && card.unretirableNextDoor
      case Refusal.Deadlock =>
        plan.barrier || !spark.running.contains(task) || card.uncappedNextDoor ||
        card.poolBrokenNextDoor ||
        card.heldInVainNextDoor && task.stage.runs(task.partition) > Task.MaxAttempts
      case Refusal.Cancelled | Refusal.Full => true
    }
    demand(
      fair,
      s"a task of '${plan.shape}' was refused: ${refuse.message} ${ledger.snapshot.waiters}")
    val fatal =
      refuse.refusal == Refusal.TooLarge || plan.barrier && refuse.refusal == Refusal.Timeout
    if (fatal && !again || pool.exists(_.broken)) task.stage.abandoned = true
  }

  private def demand(holds: Boolean, message: => String): Unit =
    if (!holds)
      throw new Violation(
        s"$message ($name, at $nowMs ms of ${workload.stages.map(_.shape)}, pids hidden: ${card.pidsHidden})")
}

object Simulation {

  /** The JVM's context, and the floor of its pool. */
  val RapidsFirmBytes: Long = (600 + 1536) * MiB

  /** Spark takes a moment to fill a free slot, in which an idle worker can be retired. */
  private val LaunchMs = 50L
  private val LimitMs = 20 * 60000L
}
