package gpuarbiter.wire

import java.security.SecureRandom
import java.util.Base64

import scala.collection.mutable

import gpuarbiter.ledger._
import gpuarbiter.ledger.Event._
import gpuarbiter.wire.Protocol.{AskMessage, PeakMessage, ReportMessage, SurveyedMessage}

/** Runs one [[Ledger]] against real time, sockets and processes. Thread-safe. */
final class Arbiter(ledger: Ledger, reclaimer: Arbiter.Reclaimer) extends Server.Handler {
  import Arbiter._

  private val originNanos = System.nanoTime()
  private val tasks = mutable.HashMap.empty[String, RunningTask]
  private val workers = mutable.HashMap.empty[Int, WorkerProcess]
  private var ticks = 0L

  def nowMs: Long = (System.nanoTime() - originNanos) / 1000000

  /** Lets the task's workers ask, with the token that it returns, until `endTask`. */
  def startTask(
      info: TaskInfo,
      killed: () => Boolean,
      cpuMs: () => Long,
      token: String = newToken()): String =
    synchronized {
      tasks(token) = new RunningTask(info.id, killed, new CpuMeter(cpuMs))
      submit(TaskStarted(info))
      token
    }

  def endTask(token: String): Unit = synchronized {
    tasks.remove(token).foreach(task => submit(TaskEnded(task.id)))
  }

  def read[T](reader: Ledger => T): T = synchronized(reader(ledger))

  /** Fetches the peaks of the tasks that have ended, waiting at most so long for their workers. */
  def finishSurveys(timeoutMs: Long): Unit = synchronized {
    val deadlineMs = nowMs + timeoutMs
    def pending = workers.values.exists { w =>
      w.connection.isOpen && (w.surveyUnanswered || w.token.exists(!tasks.contains(_)))
    }
    while (pending && nowMs < deadlineMs) {
      workers.values.foreach(survey)
      wait(10)
    }
  }

  def submit(event: Event): Unit = synchronized {
    ledger.handle(event, nowMs).foreach {
      case Decision.Grant(pid, askId, bytes) => send(pid, Protocol.grant(askId, bytes))
      case Decision.Refuse(pid, askId, refusal, message) =>
        send(pid, Protocol.refusal(askId, refusal.name, message))
      case Decision.Recall(pid) => send(pid, Protocol.recall)
      case Decision.Retire(pid) => reclaimer.retire(pid)
      case Decision.Preempt(taskId, reason) => reclaimer.preempt(taskId, reason)
    }
  }

  def receive(connection: Connection, frame: Array[Byte]): Unit = {
    val message = Protocol.decode(frame)
    synchronized {
      (message, connection.pid) match {
        case (AskMessage(token, pid, ask, usage), known) if tasks.contains(token) =>
          if (known.isEmpty) enroll(connection, pid)
          connection.pid.foreach { pid =>
            workers.get(pid).foreach(_.token = Some(token))
            submit(Asked(pid, tasks(token).id, ask, usage))
          }
        case (_, None) => throw new ProtocolException(UnknownToken)
        case (AskMessage(_, _, ask, _), _) =>
          val message = s"${ask.name} got no lease: $UnknownToken."
          connection.send(Protocol.refusal(ask.id, Refusal.Cancelled.name, message))
        case (ReportMessage(token, usage, waiting, parked), Some(pid)) =>
          submit(Reported(pid, token.flatMap(tasks.get).map(_.id), usage, waiting, parked))
        case (PeakMessage(name, stats), _) => submit(Surveyed(Map(name -> stats)))
        case (SurveyedMessage, Some(pid)) => workers.get(pid).foreach(_.surveyUnanswered = false)
      }
    }
  }

  def tick(): Unit = synchronized {
    ticks += 1
    val poll = ticks % TicksPerPoll == 0 && ledger.hasWaiters
    // A closed socket is only a hint: the process may be slow to die, or a child may keep it open.
    workers.toList.foreach { case (pid, worker) =>
      if ((poll || !worker.connection.isOpen) && worker.gone) bury(pid)
      else if (poll && worker.cpu.worked(nowMs)) submit(WorkerUsedCpu(pid))
    }
    if (ledger.hasWaiters) tasks.values.foreach { task =>
      if (task.killed()) submit(TaskKilled(task.id))
      else if (poll && task.cpu.worked(nowMs)) submit(TaskUsedCpu(task.id))
    }
    workers.values.foreach(survey)
    submit(Tick)
  }

  /** Leaving a block makes no call, so peaks are fetched: now and then, and after each task. */
  private def survey(worker: WorkerProcess): Unit = worker.token.foreach { token =>
    val ended = !tasks.contains(token)
    if (!worker.surveyUnanswered && (ended || ticks % TicksPerSurvey == 0)) {
      worker.surveyUnanswered = true
      worker.connection.send(Protocol.survey)
      if (ended) worker.token = None
    }
  }

  private def enroll(connection: Connection, pid: Int): Unit = {
    workers.get(pid).foreach { earlier =>
      if (earlier.gone) bury(pid)
      else if (earlier.connection.isOpen)
        throw new ProtocolException(s"pid $pid is already connected")
    }
    workers(pid) = new WorkerProcess(pid, connection)
    connection.pid = Some(pid)
  }

  private def bury(pid: Int): Unit = {
    workers.remove(pid).foreach(_.connection.channel.close())
    submit(WorkerGone(pid))
  }

  private def send(pid: Int, body: Array[Byte]): Unit =
    workers.get(pid).foreach(_.connection.send(body))
}

object Arbiter {
  private val TicksPerPoll = 4
  private val TicksPerSurvey = 40
  private val UnknownToken = "the token is wrong, or its task has ended"

  private val random = new SecureRandom

  def newToken(): String = {
    val secret = new Array[Byte](18)
    random.nextBytes(secret)
    Base64.getUrlEncoder.encodeToString(secret)
  }

  /** The steps of reclaim that need Spark. They are called under a lock, so must not block. */
  trait Reclaimer {
    def retire(pid: Int): Unit
    def preempt(taskId: Long, reason: String): Unit
  }

  private final class RunningTask(val id: Long, val killed: () => Boolean, val cpu: CpuMeter)

  private final class WorkerProcess(pid: Int, val connection: Connection) {
    private val startTime = Procs.startTime(pid)
    val cpu = new CpuMeter(() => Procs.cpuMs(pid))
    var surveyUnanswered = false

    /** That of its latest request, until it has been surveyed after that task. */
    var token = Option.empty[String]

    /** A process that /proc never showed is taken to live as long as its socket. */
    def gone: Boolean =
      if (startTime.isEmpty) !connection.isOpen else Procs.startTime(pid) != startTime
  }
}
