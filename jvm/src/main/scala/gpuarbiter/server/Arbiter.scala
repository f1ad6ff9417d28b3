package gpuarbiter.server

import java.nio.charset.StandardCharsets.UTF_8
import java.security.{MessageDigest, SecureRandom}
import java.util.Base64

import scala.collection.mutable
import scala.util.control.NonFatal

import gpuarbiter.ledger.{Decision, Event, Fault, Ledger, Refusal, Standing, TaskInfo, Timing}
import gpuarbiter.ledger.Event._
import gpuarbiter.server.Protocol._

/**
 * Runs one [[Ledger]] against real time, sockets and processes. Thread-safe. Nothing blocks under
 * its monitor, so /proc and Spark's threads are looked at outside it.
 *
 * @param secret every token starts with it, so that one is known for ours after its task has ended
 */
final class Arbiter(
    ledger: Ledger,
    reclaimer: Arbiter.Reclaimer,
    secret: String = Arbiter.newSecret())
    extends Server.Handler {
  import Arbiter._

  private val originNanos = System.nanoTime()
  private val tasks = mutable.HashMap.empty[String, RunningTask]
  private val workers = mutable.HashMap.empty[Int, WorkerProcess]
  private var ticks = 0L
  private var failedMs = -1L

  def nowMs: Long = (System.nanoTime() - originNanos) / 1000000

  /** Returns the token with which the task's workers ask. */
  def startTask(info: TaskInfo, killed: () => Boolean): String = synchronized {
    val token = Arbiter.token(secret, info.id)
    tasks(token) = RunningTask(info.id, killed)
    submit(TaskStarted(info))
    token
  }

  /** Returns whether the task is being killed, so that its result is dropped and it runs again. */
  def endTask(token: String): Boolean = synchronized {
    tasks.remove(token).exists(task => preempts(task, TaskEnded(task.id)))
  }

  /**
   * Returns the same, for a task that has failed. Spark then counts no failure. If it may have
   * collided with others on the card, this waits briefly for a reading that shows them.
   */
  def failTask(token: String, failure: Failure): Boolean = synchronized {
    tasks.get(token).exists { task =>
      val fault = failure match {
        case Failure.Raised => Some(Fault(task.startedCuda, task.ranOut, task.atLimit))
        case Failure.Died => Some(Fault(startedCuda = true, ranOut = false))
        case _ => None
      }
      if (fault.exists(f => f.startedCuda && !f.atLimit) && !task.killed()) {
        val sinceMs = nowMs
        failedMs = sinceMs
        notifyAll()
        await(Timing.SampleMs)(!ledger.awaitsReading(sinceMs))
      }
      if (task.killed()) submit(TaskKilled(task.id))
      preempts(task, TaskFailed(task.id, fault))
    }
  }

  private def preempts(task: RunningTask, event: Event): Boolean = carryOut(event).exists {
    case Decision.Preempt(id, _) => id == task.id
    case _ => false
  }

  /** Returns when the card should be read, or after so long. */
  def awaitWantsReading(timeoutMs: Long): Unit = synchronized {
    await(timeoutMs)(
      ledger.wantsReading || ledger.awaitsReading(failedMs) || workers.values.exists(
        _.shortage.isDefined))
  }

  /** Returns when the executor should publish and read its neighbours, or after so long. */
  def awaitWantsBooking(timeoutMs: Long): Unit = synchronized(await(timeoutMs)(ledger.wantsBooking))

  /** What to publish, and the estimate of the strangers that goes with it. */
  def takeStanding(): (Standing, Long) =
    synchronized(guarded(ledger.takeStanding() -> ledger.strangerEstimateBytes))

  /** What each worker holds now. One that is slow to answer, or still owes an answer, is left out. */
  def survey(timeoutMs: Long): Map[Int, SurveyedMessage] = synchronized {
    val asked = workers.toList.filter { case (_, w) => w.connection.isOpen && !w.surveyUnanswered }
    asked.foreach(_._2.survey())
    await(timeoutMs)(asked.forall { case (_, w) => !w.surveyUnanswered || !w.connection.isOpen })
    asked.flatMap { case (pid, worker) => worker.surveyed.map(pid -> _) }.toMap
  }

  /** Tells the ledger of any that have exited, so that their memory is not taken for a stranger's. */
  def liveWorkers(): Set[Int] = {
    synchronized(workers.values.toList).filter(_.gone).foreach(bury)
    synchronized(workers.keySet.toSet)
  }

  def read[T](reader: Ledger => T): T = synchronized(reader(ledger))

  /** Fetches the peaks of the tasks that have ended, waiting at most so long for their workers. */
  def finishSurveys(timeoutMs: Long): Unit = synchronized {
    val deadlineMs = nowMs + timeoutMs
    def pending = workers.values.exists { w =>
      w.connection.isOpen && (w.surveyUnanswered || w.token.exists(!tasks.contains(_)))
    }
    while (pending && nowMs < deadlineMs) {
      workers.values.foreach(surveyIfDue)
      wait(10)
    }
  }

  def submit(event: Event): Unit = synchronized(carryOut(event))

  private def guarded[T](change: => T): T =
    try change
    catch {
      case NonFatal(e) =>
        reclaimer.fail(e)
        throw e
    }

  private def carryOut(event: Event): List[Decision] = {
    val decisions = guarded(ledger.handle(event, nowMs))
    decisions.foreach {
      case grant: Decision.Grant => send(grant.pid, Protocol.grant(grant))
      case Decision.Refuse(pid, askId, refusal, message) =>
        send(pid, Protocol.refusal(askId, refusal.name, message))
      case recall: Decision.Recall => send(recall.pid, Protocol.recall(recall))
      case Decision.Retire(pid) => reclaimer.retire(pid)
      case Decision.Preempt(taskId, reason) => reclaimer.preempt(taskId, reason)
      case forRapids: Decision.ForRapids => reclaimer.tellRapids(forRapids)
    }
    event match {
      case CardRead(reading) =>
        explainShortages(beforeMs = reading.beganMs)
        notifyAll()
      case _ => if (ledger.wantsReading || ledger.wantsBooking) notifyAll()
    }
    decisions
  }

  def receive(connection: Connection, frame: Array[Byte]): Unit = {
    val message = Protocol.decode(frame)
    message match {
      case ask: AskMessage if connection.pid.isEmpty && taskId(ask.token).isDefined =>
        enroll(new WorkerProcess(ask.pid, connection))
      case _ =>
    }
    synchronized {
      (message, connection.pid) match {
        case (RunsMessage(token, pid, code), _) =>
          val id = taskId(token).getOrElse(throw new ProtocolException(WrongToken))
          submit(Runs(pid, id, code))
          connection.send(Protocol.runs(ledger.leasesAtStart(id)))
        case (RanOutMessage(token, atLimit), _) =>
          note(connection, token)(_.copy(startedCuda = true, ranOut = true, atLimit = atLimit))
        case (RaisedMessage(token, ranOut), _) =>
          note(connection, token)(_.copy(startedCuda = true, ranOut = ranOut))
        case (WithdrawMessage, pid) => pid.map(Withdrawn).foreach(submit)
        case (_, None) | (_: WhoseMessage | _: OpenMessage, _) =>
          throw new ProtocolException(WrongToken)
        case (AskMessage(token, _, ask, usage), Some(pid)) =>
          (taskId(token), workers.get(pid)) match {
            case (Some(id), Some(worker)) =>
              worker.token = Some(token)
              val outlives = ask.outlives && worker.ancestors.forall(_.nonEmpty)
              val known =
                ask.copy(ancestors = worker.ancestors.toList.flatten.toSet, outlives = outlives)
              submit(Asked(pid, id, known, usage))
            case _ =>
              val message = s"${ask.name} got no lease: $WrongToken."
              connection.send(Protocol.refusal(ask.id, Refusal.Cancelled.name, message))
          }
        case (ReportMessage(token, usage, waiting, threadsWait), Some(pid)) =>
          submit(Reported(pid, token.flatMap(tasks.get).map(_.id), usage, waiting, threadsWait))
        case (PeakMessage(name, stats), Some(pid)) => submit(Surveyed(Map(name -> stats), pid))
        case (answer: SurveyedMessage, Some(pid)) =>
          workers.get(pid).foreach(_.hear(answer))
          notifyAll()
        case (UsedMessage(bytes), Some(pid)) => submit(Used(pid, bytes))
        case (AdaptedMessage, Some(pid)) => submit(Adapted(pid))
        case (RoomMessage, Some(pid)) => connection.send(Protocol.room(ledger.room(pid)))
        case (ShortageMessage(moreBytes), Some(pid)) =>
          workers.get(pid).foreach(_.shortage = Some(nowMs -> moreBytes))
          notifyAll()
      }
    }
  }

  def tick(): Unit = {
    val (poll, all) = synchronized(
      (ticks % TicksPerPoll == 0 && ledger.hasWaiters, workers.values.toList))
    // A closed socket is only a hint: the process may be slow to die, or a child may keep it open.
    all.filter(worker => (poll || !worker.connection.isOpen) && worker.gone).foreach(bury)
    if (poll) all.filter(_.worked(nowMs)).foreach(worker => submit(WorkerUsedCpu(worker.pid)))
    synchronized {
      ticks += 1
      if (ledger.hasWaiters)
        tasks.values.filter(_.killed()).foreach(task => submit(TaskKilled(task.id)))
      workers.values.foreach(surveyIfDue)
      explainShortages(beforeMs = nowMs - ShortageMs)
      submit(Tick)
    }
  }

  def fail(fault: Throwable): Unit = reclaimer.fail(fault)

  private def note(connection: Connection, token: String)(change: RunningTask => RunningTask) = {
    if (taskId(token).isEmpty) throw new ProtocolException(WrongToken)
    for (task <- tasks.get(token)) tasks(token) = change(task)
    connection.send(Protocol.noted)
  }

  private def taskId(token: String): Option[Long] = token.split('.') match {
    case Array(shown, id) if isSecret(shown, secret) && id.matches("[0-9]{1,18}") => Some(id.toLong)
    case _ => None
  }

  /** A worker that ran out is answered after the next reading, which may show who took the memory. */
  private def explainShortages(beforeMs: Long): Unit =
    for ((pid, worker) <- workers; (sinceMs, moreBytes) <- worker.shortage if sinceMs < beforeMs) {
      worker.shortage = None
      worker.connection.send(Protocol.shortage(ledger.shortage(pid, moreBytes)))
    }

  /** The caller holds the lock, and others can take it meanwhile. */
  private def await(timeoutMs: Long)(done: => Boolean): Unit = {
    val deadlineMs = nowMs + timeoutMs
    while (!done && nowMs < deadlineMs) wait((deadlineMs - nowMs).max(1))
  }

  /** Leaving a block makes no call, so peaks are fetched: now and then, and after each task. */
  private def surveyIfDue(worker: WorkerProcess): Unit = worker.token.foreach { token =>
    val ended = !tasks.contains(token)
    if (!worker.surveyUnanswered && (ended || ticks % TicksPerSurvey == 0)) {
      worker.survey()
      if (ended) worker.token = None
    }
  }

  private def enroll(worker: WorkerProcess): Unit = {
    synchronized(workers.get(worker.pid)).foreach { earlier =>
      if (earlier.gone) bury(earlier)
      else if (earlier.connection.isOpen)
        throw new ProtocolException(s"pid ${worker.pid} is already connected")
    }
    synchronized(workers(worker.pid) = worker)
    worker.connection.pid = Some(worker.pid)
  }

  private def bury(worker: WorkerProcess): Unit = synchronized {
    if (workers.get(worker.pid).contains(worker)) {
      workers -= worker.pid
      worker.connection.channel.close()
      submit(WorkerGone(worker.pid))
    }
  }

  private def send(pid: Int, body: Array[Byte]): Unit =
    workers.get(pid).foreach(_.connection.send(body))
}

object Arbiter {
  private val TicksPerPoll = 4
  private val TicksPerSurvey = 40
  private val ShortageMs = 1000L
  private val WrongToken = "the token is wrong"

  private val random = new SecureRandom

  def newSecret(): String = {
    val secret = new Array[Byte](18)
    random.nextBytes(secret)
    Base64.getUrlEncoder.encodeToString(secret)
  }

  /** It is the same for each of the executor's GPUs. */
  def token(secret: String, taskId: Long): String = s"$secret.$taskId"

  private[server] def isSecret(shown: String, secret: String): Boolean =
    MessageDigest.isEqual(shown.getBytes(UTF_8), secret.getBytes(UTF_8))

  /** What needs Spark or RAPIDS. These are called under a lock, so must not block. */
  trait Reclaimer {

    /** The outcome is to be submitted, as `Retired` or `NotRetired`. */
    def retire(pid: Int): Unit
    def preempt(taskId: Long, reason: String): Unit

    /** Called only where the pool lends. */
    def tellRapids(decision: Decision.ForRapids): Unit = ()

    /** The ledger or its server has thrown, so the books can no longer be trusted. */
    def fail(fault: Throwable): Unit
  }

  /** @param atLimit the last time that it ran out of memory, no larger lease could have been had */
  private final case class RunningTask(
      id: Long,
      killed: () => Boolean,
      startedCuda: Boolean = false,
      ranOut: Boolean = false,
      atLimit: Boolean = false)
}
