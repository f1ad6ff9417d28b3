package gpuarbiter.ledger.sim

import scala.collection.mutable

import gpuarbiter.budget.Sizes.MiB
import gpuarbiter.ledger.{Ask, Decision, Event, Library, Refusal, Release, Size, Usage}

/** A socket's one direction: messages arrive in order, but late. */
final class Wire[T] {
  private val queue = mutable.Queue.empty[(Long, T)]

  def send(message: T, dueMs: Long): Unit = queue.enqueue(dueMs -> message)

  def deliver(nowMs: Long)(receive: T => Unit): Unit =
    while (queue.headOption.exists(_._1 <= nowMs)) receive(queue.dequeue()._2)
}

/** What a [[SimWorker]] needs of all around it. */
trait World {
  def pool: Option[SimPool]
  def freeBytes: Long
  def observing: Boolean
  def fork(): SimWorker

  /** The worker has taken memory inside its grant. */
  def allocated(worker: SimWorker): Unit

  /** The start-up hook's question. */
  def leasesAtStart(worker: SimWorker, task: SimTask): Boolean
}

/**
 * A Python worker or its child: the client's side of the protocol, and UDFs that fill every lease
 * once they start to work. Leases take the name of their stage's shape.
 */
final class SimWorker(
    val pid: Int,
    fullContextBytes: Long,
    send: (Event, Int) => Unit,
    world: World) {
  var parent = Option.empty[SimWorker]
  var children = List.empty[SimWorker]
  var ranOut = false

  /** The rows that its task has posted, and whether each had a value. */
  var rows = List.empty[Boolean]
  val inbox = new Wire[Decision]
  var task: Option[SimTask] = None
  var error: Option[String] = None
  var stoppedUntilMs = 0L
  var exitMs: Option[Long] = None
  var grantBytes, heldBytes, childBytes = 0L

  /** What it took beyond any lease, and when. */
  var rogueBytes = 0L
  var rogueMs = 0L

  /** When its context grew, if that was long after its first grant. */
  var grewMs = -1L
  private var firstGrantMs = Option.empty[Long]

  /** How often it has had to take memory from the card for a lease, and for a model. */
  var refills, loads = 0

  /** Its unanswered request: when it was made, and what it would add to `neededBytes`. */
  var waiting = Option.empty[(Long, Long)]

  private var nowMs = 0L
  private var ops = List.empty[Op]
  private var workEndMs = Option.empty[Long]
  private var leases = List.empty[Long]

  /** Other threads' leases, and when each ends. */
  private var detached = List.empty[(Long, Long)]
  private var models = Set.empty[String]
  private var loadedFor = Option.empty[SimStage]
  private var contextBytes, keptBytes, besideBytes, filledBytes, mallocBytes = 0L
  private var native = Map.empty[String, Long]
  private var askedInTask, recalled, parked, returned = false
  private var lingerMs, leftBytes, leftMs = 0L
  private var asks, answersRead = 0

  /** Its one lease is automatic: what it uses of that, and the spare part. */
  private var automatic = false
  private var inUseBytes, peakBytes, spareBytes, handleBytes = 0L
  private var arrays = Map.empty[String, Long]
  private var freeAtMs = Map.empty[String, Long]
  private var catching: Catching = Catching.Nothing
  private var rowLost, swallowed = false

  def untrackedBytes: Long = native.values.sum + childBytes + mallocBytes + handleBytes

  def usedBytes: Long = contextBytes + heldBytes + untrackedBytes

  def liveBytes: Long = filledBytes.max(keptBytes) + arrays.values.sum

  /** What it could not do without, were it to give up its caches and unused grant. */
  def neededBytes: Long = contextBytes + insideBytes.max(keptBytes + arrays.values.sum)

  def hasAsked: Boolean = asks > 0

  def hasHadGrant: Boolean = firstGrantMs.isDefined

  def loadedWithNoLease: Boolean = native.contains(SimWorker.NoLease)

  def finished: Boolean = ops.isEmpty

  /** It is at work, or waiting for a lease, so its task is reading from a socket. */
  def busy: Boolean = !parked

  /** Since when it has been at work inside a lease. */
  def workingSinceMs: Option[Long] = ops.headOption.collect {
    case Op.Work(ms, _) if leases.nonEmpty && workEndMs.isDefined => workEndMs.get - ms
  }

  def waitsElsewhere: Boolean = workEndMs.isDefined && ops.head.isInstanceOf[Op.Elsewhere]

  def usesCpu: Boolean = ops.headOption.exists {
    case Op.Work(_, usesCpu) => usesCpu
    case op => op == Op.Barrier // NCCL spins.
  }

  def run(newTask: SimTask, udf: List[Op]): Unit = {
    task = Some(newTask)
    val hooks = Set[Op](Op.Enter(Size.Auto(Library.Capped)), Op.Exit)
    val unedited = udf.filterNot(hooks)
    val edited = unedited.exists(_.isInstanceOf[Op.Enter])
    ops = if (world.leasesAtStart(this, newTask) && !edited) Op.auto(unedited: _*) else udf
    rows = Nil
    catching = Catching.Nothing
    askedInTask = false
    returned = false
  }

  private def receive(decision: Decision): Unit = decision match {
    case grant: Decision.Grant =>
      answersRead += 1
      waiting = None
      grantBytes += grant.bytes
      besideBytes = if (automatic && arrays.isEmpty) grant.besideBytes.max(0) else grant.besideBytes
      spareBytes = grant.spareBytes
      val noContext = automatic && contextBytes == 0 && world.freeBytes < 110 * MiB
      if (!noContext) contextBytes = contextBytes.max(110 * MiB)
      if (!ops.head.isInstanceOf[Op.Enter]) leases = List(leases.head + grant.bytes)
      else {
        leases ::= grant.bytes
        ops = ops.tail
      }
      if (noContext) error = Some("no room for a context")
    case refuse: Decision.Refuse =>
      answersRead += 1
      waiting = None
      ops.head match {
        case Op.Enter(_, Some(_)) if refuse.refusal == Refusal.Timeout => ops = Nil
        case _ if parent.isDefined && refuse.message.contains("has ended") => // It asks again.
        case Op.Make(name, bytes)
            if catching == Catching.Halving && bytes > 20 * MiB && refuse.refusal != Refusal.Cancelled =>
          send(Event.Adapted(pid), answersRead)
          ops = Op.Make(name, bytes / 2) :: ops.tail
        case _: Op.Make if catching != Catching.Nothing && refuse.refusal != Refusal.Cancelled =>
          rowLost = true
          swallowed = refuse.refusal == Refusal.Full
          ops = ops.dropWhile(_ != Op.Post)
        case _ =>
          ranOut = automatic && refuse.refusal == Refusal.TooLarge
          error = Some(refuse.message)
      }
    case Decision.Recall(_, ms, release) =>
      lingerMs = ms
      if (automatic && leases.nonEmpty && !asking) shrink(release)
      report()
    case _ =>
  }

  def step(nowMs: Long): Unit = {
    this.nowMs = nowMs
    inbox.deliver(nowMs)(receive)
    if (leases.nonEmpty) firstGrantMs = firstGrantMs.orElse(Some(nowMs))
    detached.find(_._2 <= nowMs).foreach { ended =>
      detached = detached.diff(List(ended))
      leave(ended._1)
    }
    freeAtMs.filter(_._2 <= nowMs).keys.foreach(free)
    while (!asking && error.isEmpty && ops.nonEmpty && task.exists(perform(ops.head, _)))
      ops = ops.tail
    if (ops.isEmpty && mallocBytes > 0) {
      mallocBytes = 0
      rogueBytes = native.getOrElse(SimWorker.NoLease, if (hasHadGrant) 0 else contextBytes)
    }
    if (recalled && leftBytes > 0 && lingeringBytes == 0) report()
  }

  private def lingeringBytes = if (nowMs - leftMs < lingerMs) leftBytes else 0

  private def asking = waiting.isDefined

  private def insideBytes = leases.sum + detached.map(_._1).sum

  private def name = task.fold("")(_.stage.plan.shape)

  private def perform(op: Op, task: SimTask): Boolean = {
    def onSpark(done: Boolean) = { parked = !done; done }
    op match {
      case Op.Enter(Size.Exactly(bytes), _) if askedInTask && insideBytes + bytes <= grantBytes =>
        leases ::= bytes
        leftBytes = 0
        true
      case Op.Enter(size, timeoutMs) =>
        automatic = size.isInstanceOf[Size.Auto]
        inUseBytes = 0
        peakBytes = 0
        ask(task, size, timeoutMs)
      case Op.Use(bytes) =>
        val fits = makeRoom(task, bytes + besideBytes - liveBytes)
        if (fits) {
          inUseBytes = bytes
          peakBytes = peakBytes.max(bytes)
          take(nowMs, fill = true)
        }
        fits
      case Op.Make(name, bytes) =>
        val fits = arrays.contains(name) || !automatic || makeRoom(task, bytes)
        if (fits && !arrays.contains(name)) {
          arrays += name -> bytes
          contextBytes = fullContextBytes
          heldBytes = heldBytes.max(liveBytes)
          peakBytes = peakBytes.max(liveBytes - besideBytes)
          world.allocated(this)
        }
        fits
      case Op.Free(name, afterMs) =>
        if (afterMs == 0) free(name) else freeAtMs += name -> (nowMs + afterMs)
        true
      case Op.EmptyCache =>
        heldBytes = liveBytes
        true
      case Op.Catch(way) =>
        catching = way
        true
      case Op.Post if swallowed =>
        ask(task, Size.Auto(Library.Capped), None)
        swallowed = false
        false
      case Op.Post =>
        rows :+= !rowLost
        rowLost = false
        arrays.keys.filterNot(n => n.startsWith("model") || freeAtMs.contains(n)).foreach(free)
        true
      case Op.Handle(bytes) =>
        if (bytes - handleBytes > world.freeBytes) error = Some("the library could not start")
        else handleBytes = bytes
        error.isEmpty
      case Op.FreeMalloc =>
        mallocBytes = 0
        true
      case Op.Exit =>
        if (automatic)
          send(Event.Used(pid, peakBytes), answersRead)
        automatic = false
        val bytes = leases.head
        leases = leases.tail
        leave(bytes)
        true
      case Op.Detach(ms) =>
        take(nowMs, fill = true)
        detached ::= leases.head -> (nowMs + ms)
        leases = leases.tail
        true
      case Op.Join => detached.isEmpty && freeAtMs.isEmpty
      case Op.Load(bytes) =>
        if (!loadedFor.contains(task.stage)) loads += 1
        loadedFor = Some(task.stage)
        perform(Op.Keep(bytes), task)
      case Op.Once(model, steps) =>
        if (!models(model)) {
          loads += 1
          ops = op :: steps ::: ops.tail
        }
        models += model
        true
      case Op.Need(bytes) =>
        ranOut = keptBytes + bytes > insideBytes + besideBytes
        if (ranOut) error = Some("out of memory")
        !ranOut
      case Op.Work(ms, _) =>
        val done = pause(ms)
        // Half fill their leases as late as they can.
        if (leases.nonEmpty && !automatic && arrays.isEmpty && (done || pid % 2 == 0))
          take(nowMs, fill = true)
        done
      case Op.Read(ms) => onSpark(pause(ms))
      case Op.Elsewhere(ms) => onSpark(pause(ms))
      case Op.Spawn(childOps) =>
        children ::= world.fork()
        children.head.parent = Some(this)
        children.head.run(task, childOps)
        true
      case Op.AwaitChild =>
        error = children.head.error
        children.head.exitMs.isDefined && error.isEmpty
      case Op.Malloc(bytes) =>
        val moreBytes = bytes + fullContextBytes - contextBytes
        ranOut = moreBytes > world.freeBytes
        if (ranOut) error = Some("out of memory")
        else {
          contextBytes = fullContextBytes
          mallocBytes = bytes
          rogueBytes += moreBytes
          rogueMs = nowMs
        }
        !ranOut
      case Op.Keep(bytes) =>
        keptBytes = bytes
        take(nowMs, fill = true)
        true
      case Op.Native(bytes) =>
        if (leases.isEmpty && !native.contains(name)) {
          rogueBytes += bytes + (if (contextBytes > 0) 0 else fullContextBytes)
          rogueMs = nowMs
        }
        native += name -> bytes
        take(nowMs, fill = false)
        true
      case _: Op.Child if automatic && fullContextBytes - contextBytes > world.freeBytes =>
        ranOut = true
        error = Some("no room for a context")
        false
      case Op.Child(bytes) =>
        childBytes = bytes
        take(nowMs, fill = false)
        true
      case Op.Return =>
        returned = true
        true
      case Op.Send => onSpark(task.send())
      case Op.Receive => onSpark(task.receive())
      case Op.Rapids(step) => onSpark(step(world.pool.get, task))
      case Op.Meet => task.barrier()
      case Op.Barrier => onSpark(task.barrier())
    }
  }

  private def pause(ms: Int): Boolean = {
    workEndMs = workEndMs.orElse(Some(nowMs + ms)).filter(_ > nowMs)
    workEndMs.isEmpty
  }

  private def free(name: String): Unit = {
    arrays -= name
    freeAtMs -= name
  }

  /** Whether both the cap and the card have room for so much more. If not, it asks. */
  private def makeRoom(task: SimTask, bytes: Long): Boolean = {
    val capped = insideBytes == 0 || liveBytes + bytes > (insideBytes + besideBytes).max(heldBytes)
    val newBytes = (liveBytes + bytes - heldBytes).max(0) + fullContextBytes - contextBytes
    val refused = !capped && !world.observing && newBytes > world.freeBytes.max(0)
    if (capped || refused) {
      heldBytes = liveBytes
      val unusedBytes = (insideBytes + besideBytes - heldBytes).max(0) / MiB * MiB
      leases = List((leases.head - unusedBytes).max(leases.head.min(MiB)))
      ask(task, Size.Auto(Library.Capped, bytes.max(MiB)), None, refused)
    }
    !capped && !refused
  }

  private def ask(
      task: SimTask,
      size: Size,
      timeoutMs: Option[Long],
      refused: Boolean = false): Boolean = {
    val bytes = size match {
      case Size.Exactly(bytes) => insideBytes + bytes
      case Size.Auto(_, moreBytes) => liveBytes + moreBytes
      case _ => insideBytes
    }
    waiting = Some(nowMs -> (fullContextBytes + bytes - neededBytes))
    askedInTask = true
    leftBytes = 0
    asks += 1
    val ask = Ask(asks.toLong, name, "", size, leases.sum, timeoutMs, 0, usedBytes > 0)
    val family = ask.copy(
      ancestors = parent.map(_.pid).toSet,
      outlives = parent.isDefined,
      refused = refused,
      adapts = catching.names && ops.head.isInstanceOf[Op.Make],
      swallowed = swallowed)
    send(Event.Asked(pid, task.id, family, usage()), answersRead)
    false
  }

  private def shrink(release: Release): Unit = {
    val releases = release == Release.Now || release == Release.AtRest && parked
    val usedBytes = inUseBytes + arrays.values.sum
    leases = List(if (releases) 0 else (leases.head - spareBytes).max(usedBytes.min(leases.head)))
    spareBytes = 0
  }

  private def leave(bytes: Long): Unit = {
    filledBytes = if (insideBytes == 0) 0 else filledBytes.min(insideBytes + besideBytes)
    if (childBytes > 0) rogueBytes = native.getOrElse(SimWorker.NoLease, 0)
    childBytes = 0
    leftBytes = bytes
    leftMs = nowMs
    if (recalled && lingerMs == 0) report()
  }

  /** The capped libraries get what the lease's own unseen memory leaves of it. */
  private def take(nowMs: Long, fill: Boolean): Unit = {
    val beforeBytes = usedBytes
    val roomBytes = insideBytes - native.getOrElse(name, 0L) - childBytes
    if (contextBytes < fullContextBytes && firstGrantMs.exists(nowMs - _ > 2000)) grewMs = nowMs
    contextBytes = fullContextBytes
    if (leases.nonEmpty) {
      if (!fill && roomBytes < 0) {
        rogueBytes -= roomBytes
        rogueMs = nowMs
      }
      if (fill)
        filledBytes = (if (automatic) inUseBytes else roomBytes.max(0)) + besideBytes
      if (liveBytes > heldBytes) refills += 1
      if (!automatic || liveBytes > heldBytes || heldBytes > insideBytes + besideBytes)
        heldBytes = liveBytes
      if (!fill || usedBytes > beforeBytes) world.allocated(this)
    }
  }

  private def report(): Unit = {
    leftBytes = lingeringBytes
    recalled = insideBytes + leftBytes > 0
    if (loadedFor.exists(stage => task.exists(_.stage != stage))) {
      loadedFor = None
      keptBytes = 0
    }
    if (!recalled || heldBytes > insideBytes + leftBytes + besideBytes) heldBytes = liveBytes
    val stuck = (parked || returned || asking) && detached.isEmpty
    val taskId = task.filterNot(_ => returned).map(_.id)
    send(Event.Reported(pid, taskId, usage(), asking, stuck), answersRead)
  }

  private def usage(): Usage = {
    grantBytes = insideBytes + leftBytes
    Usage(grantBytes, heldBytes, liveBytes)
  }
}

object SimWorker {
  private val NoLease = "GPU with no lease"
}
