package gpuarbiter.ledger.state

import scala.collection.mutable

import gpuarbiter.budget.{Bounds, Floors, Sizes, Split}
import gpuarbiter.ledger.{Neighbour, Reading, SharedCard, Standing, Timing}
import gpuarbiter.ledger.Timing._

/**
 * All that the ledger knows. Only `changes/` writes to it.
 *
 * @param strangerBytes all that strangers have on the card, inside the budget or not
 * @param shared if the budget follows its use. `split` then has the most that it may come to.
 * @param autoLease tasks take automatic leases unasked
 */
private[ledger] final class LedgerState(
    var split: Split,
    val timing: Timing,
    val stallTimeoutMs: Long,
    var strangerBytes: Long,
    val shared: Option[SharedCard],
    val autoLease: Boolean) {
  var nowMs = 0L

  /** When memory last changed hands, or a holder last worked. */
  var progressMs: Long = LongAgo

  /** When a request was last seen waiting, for more than to be booked. */
  var waitedMs: Long = LongAgo

  /** Tasks that cannot go on until the ledger of another GPU grants a request. */
  var blockedElsewhere = Set.empty[Long]

  val tasks = mutable.LinkedHashMap.empty[Long, Task]
  val accounts = mutable.LinkedHashMap.empty[Int, Account]

  /** By the code that they describe, the least recently used first. */
  val profiles = mutable.LinkedHashMap.empty[String, Profile]
  val loan = new Loan
  val tenancy = new Tenancy(Standing(split.jvmBytes, firmBytes))

  /** What is left of the strangers that were on the card before the executor. */
  var firstStrangerBytes: Long = strangerBytes

  /** The latest reading, and whether more are coming. */
  var reading = Option.empty[Reading]
  var readable = false

  /** The tasks that have ended since then. */
  var justEnded = List.empty[Task]

  /** What the JVM has beyond its part of the split. */
  var jvmOverBytes = 0L
  var shownContexts: ShownContexts = ShownContexts()

  /** The first workers' contexts have shown their size, or had the time to. */
  var contextsKnown = false

  /** When a reading last left no doubt that the strangers are really there. */
  var strangersSeenMs: Long = LongAgo

  /** When a reading last showed that they had grown. */
  var strangersGrewMs: Long = LongAgo

  def elapsedMs(sinceMs: Long): Long = nowMs - sinceMs

  /** It has gone on for 1 s, and so is more than a passing state. */
  def lasted(sinceMs: Long): Boolean = elapsedMs(sinceMs) >= timing.quietMs

  /** Oldest first. */
  def waiting: List[Request] = accounts.valuesIterator.flatMap(_.request).toList.sortBy(_.sinceMs)

  def accountsOf(task: Task): List[Account] = accounts.values.filter(_.task.contains(task)).toList

  /** Killed or about to be: it gets nothing more, and what it has is on its way back. */
  def dying(task: Task): Boolean = task.killed || elapsedMs(task.preemptedMs) < timing.preemptMs

  // Profiles

  def profile(task: Task): Profile = task.code.flatMap(profiles.get).getOrElse(Profile())

  /** It has waited through 30 s without progress. */
  def noProgress(r: Request): Boolean =
    elapsedMs(anyProgressMs.max(r.sinceMs)) >= timing.starvationMs

  def foundCardFull(r: Request): Boolean = profile(r.task).has(Mark.FoundCardFull)

  /**
   * A profile can be wrong, so after such a wait it holds back no task that was running. Tasks that
   * spin as they wait pass for progress, so it holds code that has always had room for only 30 s.
   */
  def profileApplies(r: Request): Boolean = {
    val hadRoom = r.automatic && readable && !foundCardFull(r)
    !r.task.profilesLapsed && !noProgress(r) &&
    !(hadRoom && elapsedMs(r.sinceMs) >= timing.starvationMs)
  }

  /** Whether the task's code uses the GPU in a way that its worker cannot see coming. */
  def usesGpuUnasked(task: Task): Boolean = profile(task).peers(task.info).exists(_.unasked)

  /**
   * Whether its code is ready for an out-of-memory error. A child process never is: it could hand
   * its parent a lost row before we knew of it.
   */
  def adapts(r: Request): Boolean =
    r.ask.adapts && r.ask.ancestors.isEmpty && !profile(r.task).has(Mark.Swallows)

  // Readings

  def readMs: Long = reading.fold(LongAgo)(_.beganMs)

  /** The latest reading shows whatever the worker had freed, and RAPIDS has lent, for the request. */
  def readSince(r: Request): Boolean = readMs > r.sinceMs.max(loan.grewMs)

  /** One reading can catch memory that is being freed, so only a later one may refuse the request. */
  def readAgain(r: Request): Boolean = readSince(r) && readMs >= r.sinceMs + GraceMs

  def pidsHidden: Boolean = reading.exists(_.listed.isEmpty)

  /** The driver uses a few MiB for each process that it lists under none. */
  def noiseBytes: Long = (split.headroomBytes / 4).max(64 * Sizes.MiB)

  // Sizes

  /** The most that the executor may ever hold. */
  def limitBytes: Long = shared.fold(split.budgetBytes)(_.usableBytes)

  /** What strangers, the JVM and neighbours that give nothing back have taken out of the budget. */
  def shortfallBytes: Long = {
    import tenancy.neighbours
    val keptBytes =
      if (shared.isDefined) neighbours.firmBytes + neighbours.stayingBytes
      else countedNeighbours.map(_.standing.mostBytes).sum
    val usableBytes = shared.map(_.usableBytes).orElse(reading.map(_.card.usableBytes))
    val roomBytes = usableBytes.map(_ - keptBytes - strangerBytes - jvmOverBytes)
    roomBytes.map(split.budgetBytes - _).filter(_ > noiseBytes).getOrElse(0)
  }

  def jvmShortfallBytes: Long = shortfallBytes.min(jvmOverBytes)

  def neighbourShortfallBytes: Long =
    (shortfallBytes - jvmShortfallBytes).min(tenancy.neighbours.stayingBytes)

  def strangerShortfallBytes: Long = shortfallBytes - jvmShortfallBytes - neighbourShortfallBytes

  /** Python's part: the most that workers could ever have. */
  def pythonBytes: Long = split.pythonBytes

  /** What they can have beside today's strangers and the JVM. */
  def capacityBytes: Long = (pythonBytes - shortfallBytes).max(0)

  // Neighbours

  /** The part of the executor's budget that never goes to a neighbour. */
  def firmBytes: Long = split.jvmContextBytes + split.jvmFloorBytes + split.setAsideBytes

  /** The part of `capacityBytes` that neighbours hold now, and give back. */
  def neighbourBytes: Long = if (shared.isDefined) tenancy.neighbours.returnableBytes else 0

  def neighbourWants: Boolean = shared.isDefined && tenancy.neighbours.wanting.nonEmpty

  def neighbourLends: Boolean = shared.isDefined && tenancy.neighbours.lendableBytes > 0

  def neighboursMayFree: Boolean = shared.isDefined && tenancy.neighbours.mayFree

  /** An equal part for each executor that is busy. */
  def shareBytes: Long = capacityBytes / (1 + tenancy.neighbours.all.count(_.standing.busy))

  /** What the rules that look ahead count on: its share, or what neighbours leave if that is more. */
  def planBytes: Long =
    if (neighbourBytes == 0) capacityBytes else shareBytes.max(capacityBytes - neighbourBytes)

  /** In the last 30 s it has had to wait in the line for its only worker, which had no model yet. */
  def inTurn: Boolean = elapsedMs(tenancy.turnMs) < timing.starvationMs

  /** The latest progress, here or in a neighbour that holds memory which could come here. */
  def anyProgressMs: Long =
    if (neighbourBytes > 0) progressMs.max(tenancy.progressMs) else progressMs

  /**
   * Those whose budgets are counted, and so may explain memory on the card. A set budget does not
   * yield to one that has ended, whose successor may already have its place: what is left of that
   * one is a stranger's.
   */
  def countedNeighbours: List[Neighbour] =
    if (shared.isDefined) tenancy.neighbours.all else tenancy.neighbours.living

  /** What each had on the card. One that has ended may still have had all of its budget. */
  def neighbourUse(reading: Reading): Map[String, Bounds] =
    countedNeighbours.map(n => n.id -> Bounds(0, n.standing.budgetBytes)).toMap ++
      reading.neighbours

  /** The same in all, with each taken at its word as far as the reading allows. */
  def neighbourUsedBytes(reading: Reading): Long = neighbourUse(reading).toList.map {
    case (id, use) =>
      use.nearest(tenancy.neighbours.all.find(_.id == id).fold(0L)(_.standing.usedBytes))
  }.sum

  /** What the latest reading may show of neighbours, beyond what they hold by their latest word. */
  def unreadNextDoorBytes: Long = reading.toList
    .flatMap(_.neighbours)
    .map { case (id, use) =>
      (use.mostBytes - tenancy.neighbours.all.find(_.id == id).fold(0L)(_.standing.budgetBytes))
        .max(0)
    }
    .sum

  /**
   * What a neighbour has found to be taken, since the latest reading. That may have been in its budget
   * until then: the memory of a child process that has ended passes for a stranger's until it returns.
   */
  def unreadStrangerBytes: Long =
    if (shared.isEmpty || !readable || readMs > tenancy.shrankMs) 0
    else (capacityBytes - tenancy.neighbours.capacityBytes).max(0)

  // RAPIDS

  /** The part of `capacityBytes` that is still RAPIDS's. */
  def unlentBytes: Long = split.lendableBytes - loan.lentBytes

  /** The part of `capacityBytes` that RAPIDS keeps if its pool is to stay at `floor`. */
  def rapidsKeepsBytes(floor: Floors => Long): Long =
    split.lendableBytes - split.lendableBytes(floor)

  /** The same for its share: the most that it has lately used, up to half of the pool. */
  def rapidsShareBytes: Long = rapidsKeepsBytes { floors =>
    val usedBytes = loan.uses.find(use => elapsedMs(use._1) < RapidsUseMs).fold(0L)(_._2)
    usedBytes.max(floors.idleBytes).min(floors.usualBytes)
  }

  /** The loan has left RAPIDS short, or made it spill in the last second. */
  def rapidsWantsMemory: Boolean =
    loan.order.bytes > 0 && (loan.shortages.nonEmpty || !lasted(loan.spilledMs))

  /** The longest of RAPIDS's present waits. */
  def rapidsShortMs: Long = loan.shortages.values.map(elapsedMs).foldLeft(0L)(_ max _)

  def assertInvariants(): Unit = {
    accounts.valuesIterator.foreach { a =>
      assert(a.task.forall(t => t.ended || tasks.contains(t.info.id)), "a task has ended")
      assert(a.contextMs.isDefined || a.grantBytes + a.heldBytes == 0, "memory with no context")
      assert(readable || a.unreadBytes == 0, "a charge awaits a reading that will not come")
    }
    assert(0 <= loan.lentBytes && loan.lentBytes <= loan.order.bytes)
    assert(strangerBytes >= 0 && split.budgetBytes >= 0)
  }
}
