package gpuarbiter.executor

import java.io.{Closeable, IOException}
import java.util.concurrent.TimeUnit

import scala.collection.mutable

import gpuarbiter.conf.{Mode, Setting, Settings}
import gpuarbiter.device.Gpu
import gpuarbiter.host.{NodeDir, Occupancy, Processes, Reservation}
import gpuarbiter.ledger.{Neighbour, Neighbours, Standing}

/**
 * One executor's reservations, beside those of its neighbours. If `nodeDir` cannot be used as it
 * starts, the executor is alone, and the others are strangers to it. Later faults throw.
 *
 * @param application its id and name. In local mode the id is known only after start-up.
 */
final class Reservations(
    settings: Settings,
    application: () => (String, String),
    executorId: String,
    warn: String => Unit) {
  import Reservations._

  private val dir = new NodeDir(settings.nodeDir, warn)
  @volatile private var alone = settings.mode != Mode.Enforce
  @volatile private var listsAtStart = false
  private var closed = false

  /** While it waits to start: its place in the line, and what it has seen on each GPU. */
  private var ticket = 0L
  private val heard =
    mutable.Map.empty[Option[String], Neighbours].withDefaultValue(Neighbours.Empty)

  /** @param quick as in `NodeDir.others` */
  def neighbours(gpu: Gpu, quick: Boolean = false): Seq[Reservation] =
    if (alone || gpu.uuid.isEmpty) Nil else dir.others(quick).filter(r => gpu.uuid.contains(r.gpu))

  /** What neighbours know it by. */
  def id(gpu: Gpu): String = dir.id(gpu.uuid.mkString)

  /** How many executors of its application are on the GPU, if all of them write a file as they start. */
  def ownApplication(gpu: Gpu): Option[Int] =
    if (!listsAtStart) None
    else Some(1 + neighbours(gpu).count(_.application == application()._1))

  /**
   * Takes what the executor needs to start: on all of `gpus` or on none; with `justOne`, on the one
   * where its share is largest. If it cannot, it joins the line, and is to try again within a second.
   *
   * @throws IllegalArgumentException if that would not fit on idle cards either
   */
  def reserve(gpus: Seq[Gpu], justOne: Boolean): Either[NoRoom, Seq[GpuBudget]] = {
    // Look without the lock first, so that it is not held while classes load or for a refusal.
    val first = choose(gpus, justOne)
    // An empty reservation tells the next executor that has a choice to take another card.
    listsAtStart = first.exists(_.standing.forall(_.budgetBytes > 0)) || justOne && gpus.size > 1
    val shares = listsAtStart && gpus.forall(_.uuid.isDefined)
    val chosen = if (shares && first.forall(_.budget.isRight)) take(gpus, justOne) else first
    if (chosen.forall(_.budget.isRight)) Right(chosen.flatMap(_.budget.toOption))
    else {
      val why = chosen.flatMap(_.budget.left.toOption).mkString("\n  ")
      if (chosen.exists(_.hopeless)) throw new IllegalArgumentException(why)
      if (ticket == 0) ticket = chosen.map(_.neighbours.nextTicket).max
      val passing = chosen.forall(_.standing.isDefined)
      publishOnly(chosen) { c =>
        Standing(0, 0, waitingBytes = c.wantBytes, capacityBytes = c.capacityBytes, ticket = ticket)
          .copy(wantBytes = if (passing) c.wantBytes else 0)
      }
      Left(NoRoom(why, passing))
    }
  }

  /** Brings its reservation up to date. It writes none until it first holds or wants memory. */
  def publish(gpu: Gpu, standing: Standing, strangerBytes: Long): Unit = synchronized {
    val needed = standing.budgetBytes + standing.wantBytes + standing.ticket > 0 || listsAtStart
    for (uuid <- gpu.uuid if !alone && !closed && (needed || dir.holds(uuid))) {
      val (id, name) = application()
      val (pid, user) = (Processes.own, sys.props.getOrElse("user.name", ""))
      dir.publish(
        Reservation(
          uuid,
          id,
          name,
          executorId,
          pid,
          Processes.namespace,
          standing,
          strangerBytes,
          user))
    }
  }

  /** Publishes first, so that of two executors that grow at once, at least one sees the other. */
  def exchange(gpu: Gpu)(standing: Standing, strangerBytes: Long): Seq[Neighbour] = {
    publish(gpu, standing, strangerBytes)
    neighbours(gpu).map(_.neighbour)
  }

  def release(): Unit = dir.release(_ => true)

  /** Releases for good: a booking that is under way cannot reserve again. */
  def close(): Unit = synchronized {
    closed = true
    release()
  }

  /**
   * Running executors take no lock, so it publishes and then looks again, as they do. Until then
   * nothing is firm, or a neighbour could refuse a lease as too large for memory that is never taken.
   * The lock keeps executors that start together from choosing the same card.
   */
  private def take(gpus: Seq[Gpu], justOne: Boolean): Seq[Candidate] = {
    val lock = lockOrWarn()
    try {
      val chosen = choose(gpus, justOne)
      if (chosen.exists(_.budget.isLeft)) chosen
      else {
        publishOnly(chosen)(c => Standing(c.wantBytes, 0, ticket = ticket))
        val again = chosen.map(c => look(c.gpu))
        if (again.exists(_.budget.isLeft)) again
        else {
          publishOnly(chosen)(_.standing.get)
          chosen
        }
      }
    } finally lock.foreach(_.close())
  }

  private def publishOnly(chosen: Seq[Candidate])(standing: Candidate => Standing): Unit = shared {
    dir.release(uuid => !chosen.exists(_.gpu.uuid.contains(uuid)))
    chosen.foreach(c => publish(c.gpu, standing(c), c.strangerBytes))
  }

  private def choose(gpus: Seq[Gpu], justOne: Boolean): Seq[Candidate] = {
    val all = gpus.map(look)
    if (!justOne) all
    else Seq(all.maxBy(c => (c.budget.isRight, c.standing.isDefined, !c.hopeless, c.shareBytes)))
  }

  private def look(gpu: Gpu): Candidate = {
    val occupancy = Occupancy.read(gpu, shared(neighbours(gpu)).getOrElse(Nil))
    val nowMs = TimeUnit.NANOSECONDS.toMillis(System.nanoTime())
    val seen = heard(gpu.uuid).updated(occupancy.neighbours.map(_.neighbour), nowMs)
    heard(gpu.uuid) = seen
    new Candidate(gpu, occupancy, seen, seen.ahead(ticket, id(gpu)), settings)
  }

  private def lockOrWarn(): Option[Closeable] = {
    val waitMs = settings.stallTimeoutMs.min(MaxLockWaitMs)
    val lock = shared(dir.lock(waitMs))
    if (lock.contains(None)) {
      warn(
        s"Other processes have kept ${settings.nodeDir} locked for $waitMs ms, so executor " +
          s"$executorId reserves without the lock. Look for a stopped or frozen executor.")
    }
    lock.flatten
  }

  /** For the executor's start. A `LinkageError` means that JNA cannot load. */
  private def shared[T](body: => T): Option[T] =
    try { if (alone) None else Some(body) }
    catch {
      case e @ (_: IOException | _: LinkageError) =>
        alone = true
        warn(
          s"Executor $executorId carries on alone, and may overbook a GPU that it shares. " +
            s"It cannot use ${Setting.NodeDir.key}=${settings.nodeDir}: $e")
        None
    }
}

private[executor] object Reservations {
  private val MaxLockWaitMs = 60000L

  /** @param passing neighbours are giving back what it needs */
  final case class NoRoom(why: String, passing: Boolean)
}
