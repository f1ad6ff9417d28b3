package gpuarbiter.bench

import java.util.concurrent.atomic.AtomicLong

import scala.collection.mutable
import scala.io.Source

import gpuarbiter.budget.Sizes.mib
import gpuarbiter.conf.{Setting, Settings}
import gpuarbiter.device.Gpu
import gpuarbiter.executor.{Booker, Reservations, Sampler}
import gpuarbiter.ledger.{Ledger, SharedCard, Snapshot, StageId, TaskInfo}
import gpuarbiter.server.{Arbiter, Protocol, Server}

/**
 * The real lease server and sampler without Spark, for `make gpu-check`, whose server.py is the
 * other end. It splits the card as the plugin does by default. Its argument is `nodeDir`.
 *
 * Each line that it reads is `start TASK`, `end TASK` or `books`, and gets one `answer` line.
 * It prints `retire PID` whenever the ledger wants a worker closed.
 */
object LeaseServer extends Arbiter.Reclaimer {
  private val Slots = 8
  private val readings = new AtomicLong

  def retire(pid: Int): Unit = println(s"retire $pid")

  // No check causes a deadlock, so this only goes into the check's log.
  def preempt(taskId: Long, reason: String): Unit = println(s"task $taskId preempted: $reason")

  def fail(fault: Throwable): Unit = fault.printStackTrace()

  def main(args: Array[String]): Unit = {
    val gpu = Gpu.find("0", None).fold(why => sys.error(why), identity)
    def warn(text: String): Unit = println(s"warning: $text")
    val settings = new Settings(Map(Setting.NodeDir.key -> args(0)))
    val reservations = new Reservations(settings, () => ("gpu-check", "gpu-check"), "0", warn)
    val split = settings.split(gpu.atStart)
    // As on an executor with no budget set, what others use at the start may be taken later.
    val ledger = new Ledger(
      split,
      gpu.name,
      stallTimeoutMs = 60000,
      strangerBytes = gpu.atStart.usableBytes - gpu.atStart.freeBytes,
      shared = Some(SharedCard(reservations.id(gpu), gpu.atStart.usableBytes))
    )
    val arbiter = new Arbiter(ledger, this)
    val server = new Server(arbiter)
    server.start()
    new Booker(arbiter, reservations.exchange(gpu), fail).start()
    // Each reading asks for the neighbours' reservations twice.
    val neighbours = () => { readings.incrementAndGet(); reservations.neighbours(gpu) }
    new Sampler(gpu, gpu.name, arbiter, warn, neighbours).start()

    val tokens = mutable.HashMap.empty[String, String]
    def answer(words: List[String]): String = words match {
      case List("start", id) =>
        val task = TaskInfo(id.toLong, StageId(0, 0), 0, Slots, 0)
        tokens(id) = arbiter.startTask(task, () => false)
        val visible = sys.env.get("CUDA_VISIBLE_DEVICES")
        Protocol.ticket(
          Right(Protocol.Address(server.port, gpu.uuid, gpu.ordinal)),
          tokens(id),
          visible,
          observing = false,
          auto = false)
      case List("end", id) =>
        tokens.remove(id).foreach(arbiter.endTask)
        "ended"
      case List("books") => books(arbiter.read(_.snapshot))
      case _ => sys.error(s"unknown request: $words")
    }
    Source.stdin.getLines().foreach(line => println(s"answer ${answer(line.split(' ').toList)}"))
  }

  private def books(snapshot: Snapshot): String = {
    def json(fields: Seq[(Any, Any)]) =
      fields.map { case (name, value) => s""""$name": $value""" }.mkString("{", ", ", "}")
    json(
      Seq(
        "python_mb" -> mib(snapshot.split.pythonBytes),
        "context_mb" -> mib(snapshot.split.contextBytes),
        "stranger_mb" -> mib(snapshot.strangerBytes),
        "charges_mb" -> json(snapshot.workers.map(w => w.pid -> mib(w.chargeBytes))),
        "readings" -> readings.get / 2,
        "recalls" -> snapshot.counters.recalls,
        "waiters" -> snapshot.waiters.size
      ))
  }
}
