package gpuarbiter.ledger

import scala.collection.mutable

import gpuarbiter.budget.{Bounds, CardMemory, JvmUse, Split}
import gpuarbiter.budget.Sizes.{MiB, mib}
import gpuarbiter.ledger.Event._

/**
 * Drives a ledger by hand. Sizes are MiB and contexts are 600. Task `n` runs in worker `n` unless
 * told otherwise, and workers answer recalls at once. Each stage runs code of its own. The card
 * is read only after `follow`.
 */
class Script(
    pythonMiB: Int = 10000,
    slots: Int = 2,
    stallMs: Long = 1800000,
    observing: Boolean = false,
    autoLease: Boolean = false,
    headroomMb: Int = 0) {
  def split: Split =
    Split((pythonMiB + headroomMb) * MiB, headroomMb * MiB, 600 * MiB, JvmUse.Absent, 0)

  /** What else happens in answer to a decision. */
  protected def react(decision: Decision): Unit = ()
  val ledger: Ledger =
    if (observing) new Observer(split, "executor 3 (Tesla T4)")
    else new Ledger(split, "executor 3 (Tesla T4)", stallMs, autoLease = autoLease)
  val decisions = mutable.ListBuffer.empty[Decision]
  var nowMs = 0L

  /** Workers that use CPU, that are blocked on Spark, and that answer nothing. */
  var working, parked, stopped = Set.empty[Int]

  /** On the card beside workers' capped memory: by pid, and in no process of ours. */
  var untrackedMb = Map.empty[Int, Int].withDefaultValue(0)
  var strangerMb, jvmMb = 0
  var managedMb = Map.empty[Int, Int].withDefaultValue(0)
  var contextMb = 600
  var pidsHidden, reading = false

  private class Client {
    var task = Option.empty[Long]
    var leases = List.empty[Long]
    var keptBytes = 0L
    var asking, recalled, warm = false
    var fills = true
    var name = ""
    var lingerMs, leftBytes, leftMs = 0L
    def lingers: Boolean = nowMs - leftMs < lingerMs
    def heldBytes: Long = (if (fills) leases.sum else 0).max(keptBytes)
    def usage: Usage = Usage(leases.sum + leftBytes, heldBytes, heldBytes)
  }
  private val clients = mutable.Map.empty[Int, Client]
  private val stages = mutable.Map.empty[Int, Int]
  private var keptBy = Map.empty[Int, Long]
  private var asks = 0L

  def start(
      task: Int,
      stage: Int = 0,
      barrierTasks: Int = 0,
      attempt: Int = 0,
      partition: Int = -1): Unit = {
    val index = if (partition < 0) task else partition
    stages.getOrElseUpdate(task, stage)
    submit(
      TaskStarted(TaskInfo(task.toLong, StageId(stage, 0), attempt, slots, barrierTasks, index)))
  }

  /** Starts the task too, in stage 0, unless it is running. */
  def ask(worker: Int, mb: Int, task: Int = 0, timeoutMs: Option[Long] = None): Unit =
    askFor(worker, Size.Exactly(mb * MiB), task, timeoutMs)

  /** The thread that asks has none of the worker's leases open. */
  def askInAnotherThread(worker: Int, mb: Int): Unit =
    askFor(worker, Size.Exactly(mb * MiB), nested = false)

  def askFor(
      worker: Int,
      size: Size,
      task: Int = 0,
      timeoutMs: Option[Long] = None,
      nested: Boolean = true,
      optional: Boolean = false,
      adapts: Boolean = false): Unit = {
    val taskId = if (task == 0) worker else task
    val client = clients.getOrElseUpdate(worker, new Client)
    start(taskId)
    client.task = Some(taskId.toLong)
    client.asking = true
    client.leftBytes = 0
    if (client.name.isEmpty) client.name = s"udf$worker"
    submit(Runs(worker, taskId.toLong, s"stage ${stages(taskId)}"))
    asks += 1
    val nestedBytes = if (nested) client.leases.sum else 0
    submit(
      Asked(
        worker,
        taskId.toLong,
        Ask(
          asks,
          client.name,
          "",
          size,
          nestedBytes,
          timeoutMs,
          optional = optional,
          adapts = adapts),
        client.usage))
  }

  /** Names the worker's next leases, and says whether its capped libraries fill them. */
  def udf(worker: Int, name: String, fills: Boolean = true): Unit = {
    val client = clients.getOrElseUpdate(worker, new Client)
    client.name = name
    client.fills = fills
  }

  def leave(worker: Int, keptMb: Int = 0): Unit = {
    val client = clients(worker)
    client.leftBytes = client.leases.head
    client.leftMs = nowMs
    client.leases = client.leases.tail
    client.keptBytes = keptMb * MiB
    if (client.recalled) report(worker)
  }

  /** A whole block, which leaves the worker warm. */
  def use(worker: Int, mb: Int, keptMb: Int = 0): Unit = {
    ask(worker, mb)
    require(inside(worker) == mb, s"worker $worker had to wait")
    leave(worker, keptMb)
  }

  /** Its UDF has returned, but Spark keeps it until the task has read its output. */
  def finish(worker: Int): Unit = {
    keptBy ++= clients(worker).task.map(worker -> _)
    clients(worker).task = None
    parked += worker
  }

  def end(task: Int): Unit = {
    clients.values.filter(_.task.contains(task.toLong)).foreach(_.task = None)
    submit(TaskEnded(task.toLong))
  }

  /** Its memory leaves the card too. */
  def exit(worker: Int): Unit = {
    clients.get(worker).foreach(_.warm = false)
    untrackedMb -= worker
    submit(WorkerGone(worker))
  }

  /** From now on the card is read every 50 ms. */
  def follow(pidsHidden: Boolean = false): this.type = {
    this.pidsHidden = pidsHidden
    reading = true
    read()
    this
  }

  def read(): Unit = {
    nowMs += 1
    val warm = clients.toMap.filter(_._2.warm)
    val trees = (warm.keySet ++ untrackedMb.keySet).map { pid =>
      pid -> Reading.Tree(
        (contextMb + untrackedMb(pid)) * MiB + warm.get(pid).fold(0L)(_.heldBytes))
    }.toMap
    val usedBytes = trees.values.map(_.bytes).sum + (strangerMb + jvmMb) * MiB
    val card = CardMemory(split.budgetBytes, 0, split.budgetBytes - usedBytes)
    val capped = warm.collect {
      case (pid, c) if !stopped(pid) =>
        pid -> Reading.Capped(Bounds.exactly(c.heldBytes), c.heldBytes, managedMb(pid) * MiB)
    }
    val listed = if (pidsHidden) None else Some(Reading.Listed(jvmMb * MiB, trees))
    submit(CardRead(Reading(nowMs, card, listed, capped)))
  }

  /** One reading, which shows them. */
  def strangers(mb: Int): Unit = {
    strangerMb = mb
    read()
    if (!reading) submit(ReadingsEnded)
  }

  def pass(ms: Long): Unit = (1L to ms / 50).foreach { _ =>
    nowMs += (if (reading) 49 else 50)
    if (reading) read()
    for ((pid, c) <- clients if c.recalled && c.leftBytes > 0 && !c.lingers) report(pid)
    working.foreach(pid => submit(WorkerUsedCpu(pid)))
    submit(Tick)
  }

  def inside(worker: Int): Long = mib(clients(worker).leases.sum)
  def lastGrant: Decision.Grant = decisions.collect { case g: Decision.Grant => g }.last
  def waiting: Set[Int] = ledger.snapshot.waiters.map(_.pid).toSet
  def charged: Long = mib(ledger.snapshot.chargeBytes)
  def refusals: List[Decision.Refuse] = decisions.toList.collect { case r: Decision.Refuse => r }
  def refused: List[(Int, Refusal)] = refusals.map(r => r.pid -> r.refusal)
  def retired: List[Int] = decisions.toList.collect { case Decision.Retire(pid) => pid }.distinct
  def preempted: List[Long] = decisions.toList.collect { case Decision.Preempt(id, _) => id }

  def submit(event: Event): Unit = {
    val decided = ledger.handle(event, nowMs)
    decisions ++= decided
    decided.foreach {
      case Decision.Grant(pid, _, bytes, _, _) if clients.contains(pid) =>
        clients(pid).warm = true
        clients(pid).asking = false
        clients(pid).leases ::= bytes
      case refuse: Decision.Refuse => clients(refuse.pid).asking = false
      case _ =>
    }
    decided.collect { case recall: Decision.Recall if !stopped(recall.pid) => recall }.foreach {
      recall =>
        clients(recall.pid).lingerMs = recall.lingerMs
        report(recall.pid)
    }
    decided.collect { case Decision.Retire(pid) if keptBy.contains(pid) => pid }.foreach { pid =>
      submit(NotRetired(pid, keptBy.get(pid)))
    }
    decided.foreach(react)
  }

  private def report(pid: Int): Unit = {
    val client = clients(pid)
    if (!client.lingers) client.leftBytes = 0
    client.recalled = client.usage.leasedBytes > 0
    submit(Reported(pid, client.task, client.usage, client.asking, parked(pid)))
  }
}
