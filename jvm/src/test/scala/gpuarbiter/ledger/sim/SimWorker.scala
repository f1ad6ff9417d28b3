package gpuarbiter.ledger.sim

import scala.collection.mutable

import gpuarbiter.ledger._
import gpuarbiter.ledger.Sizes.MiB

/** A socket's one direction: messages arrive in order, but late. */
final class Wire[T] {
  private val queue = mutable.Queue.empty[(Long, T)]

  def send(message: T, dueMs: Long): Unit = queue.enqueue(dueMs -> message)

  def deliver(nowMs: Long)(receive: T => Unit): Unit =
    while (queue.headOption.exists(_._1 <= nowMs)) receive(queue.dequeue()._2)
}

/** A Python worker: the client's side of the protocol, and UDFs that fill every lease. */
final class SimWorker(val pid: Int, send: (Event, Int) => Unit) {
  val inbox = new Wire[Decision]
  var task: Option[SimTask] = None
  var refusal: Option[Decision.Refuse] = None
  var stoppedUntilMs = 0L
  var exitMs: Option[Long] = None

  private var ops = List.empty[Op]
  private var workEndMs = Option.empty[Long]
  private var leases = List.empty[Long]
  private var grantBytes, keptBytes, heldBytes = 0L
  private var hasContext, asking, askedInTask, recalled, parked = false
  private var asks, answersRead = 0

  def usedBytes: Long = (if (hasContext) 600 * MiB else 0) + heldBytes

  def finished: Boolean = ops.isEmpty

  def usesCpu: Boolean = ops.headOption.exists {
    case Op.Work(_, usesCpu) => usesCpu
    case op => op == Op.Barrier // NCCL spins.
  }

  def run(newTask: SimTask, udf: List[Op]): Unit = {
    task = Some(newTask)
    ops = udf
    askedInTask = false
  }

  def receive(decision: Decision): Unit = decision match {
    case Decision.Grant(_, _, bytes) =>
      answersRead += 1
      asking = false
      grantBytes += bytes
      open(bytes)
      ops = ops.tail
    case refuse: Decision.Refuse =>
      answersRead += 1
      asking = false
      ops.head match {
        case Op.Enter(_, Some(_)) if refuse.refusal == Refusal.Timeout => ops = Nil
        case _ => refusal = Some(refuse)
      }
    case _ => report()
  }

  def step(nowMs: Long): Unit = task.foreach { task =>
    while (!asking && refusal.isEmpty && ops.nonEmpty && perform(ops.head, task, nowMs))
      ops = ops.tail
  }

  private def perform(op: Op, task: SimTask, nowMs: Long): Boolean = {
    def onSpark(done: Boolean) = { parked = !done; done }
    op match {
      case Op.Enter(Size.Exactly(bytes), _) if askedInTask && leases.sum + bytes <= grantBytes =>
        open(bytes)
        true
      case Op.Enter(size, timeoutMs) =>
        asking = true
        askedInTask = true
        asks += 1
        send(
          Event.Asked(pid, task.id, Ask(asks.toLong, "udf", size, leases.sum, timeoutMs), usage()),
          answersRead)
        false
      case Op.Exit =>
        leases = leases.tail
        if (recalled) report()
        true
      case Op.Work(ms, _) =>
        workEndMs = workEndMs.orElse(Some(nowMs + ms)).filter(_ > nowMs)
        workEndMs.isEmpty
      case Op.Keep(bytes) =>
        keptBytes = bytes
        true
      case Op.Send => onSpark(task.send())
      case Op.Receive => onSpark(task.receive())
      case Op.Barrier => onSpark(task.barrier())
    }
  }

  private def open(bytes: Long): Unit = {
    leases ::= bytes
    hasContext = true
    if (keptBytes > leases.sum) keptBytes = 0
    heldBytes = leases.sum
  }

  private def report(): Unit = {
    recalled = leases.nonEmpty
    heldBytes = leases.sum.max(keptBytes)
    send(Event.Reported(pid, task.map(_.id), usage(), asking, parked), answersRead)
  }

  private def usage(): Usage = {
    grantBytes = leases.sum
    Usage(leases.sum, heldBytes, leases.sum.max(keptBytes))
  }
}
