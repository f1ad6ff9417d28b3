package gpuarbiter.ledger

import gpuarbiter.ledger.Decision._
import gpuarbiter.ledger.Event._

/**
 * Shares Python's part of one GPU among worker processes. Events go in and decisions come out: it
 * has no I/O, threads or clock, and is not thread-safe.
 *
 * A worker is charged context + max(grant, held) until it exits, and no grant takes the charges
 * above Python's part: of 10000 MiB, with contexts of 600, two workers can lease 4400 each. Every
 * request ends in exactly one `Grant` or `Refuse`, so long as `Tick` keeps coming.
 *
 * @param place where this is, for messages: "executor 3 (Tesla T4)"
 * @param observing keep the books, but grant every request at once
 */
final class Ledger(split: Split, place: String, stallTimeoutMs: Long, observing: Boolean = false) {
  private val books = new Books(split, observing)
  private val requests = new Requests(books, place)
  private val bookkeeper = new Bookkeeper(books, requests)

  def handle(event: Event, nowMs: Long): List[Decision] = {
    require(nowMs >= books.nowMs, "time runs backwards")
    books.nowMs = nowMs
    bookkeeper.record(event)
    event match {
      case _: WorkerUsedCpu | _: TaskUsedCpu | _: Surveyed => // These free nothing.
      case _ => settle(tick = event == Tick)
    }
    requests.takeDecisions()
  }

  def hasWaiters: Boolean = books.waiting.nonEmpty

  def barrierWait: Option[BarrierWait] = new Knots(new View(books)).barrierWait

  /** A line on the oldest request, if it has waited that long. */
  def longWait(atLeastMs: Long): Option[String] = books.waiting.headOption.collect {
    case r if books.elapsedMs(r.sinceMs) >= atLeastMs => requests.wording().longWait(r)
  }

  def snapshot: Snapshot = {
    val view = new View(books)
    val workers = view.workers.map { w =>
      val contextBytes = if (w.warm) w.contextBytes else 0
      Snapshot.Account(
        w.pid,
        w.leaseName,
        w.task.map(_.info),
        contextBytes,
        w.grantBytes,
        w.heldBytes,
        w.chargeBytes)
    }
    val waiters = books.waiting.toList.map { r =>
      val waitedMs = books.elapsedMs(r.sinceMs)
      Snapshot.Waiter(r.worker.pid, r.ask.name, r.task.info, view.leaseBytes(r), waitedMs)
    }
    Snapshot(books.split, books.strangerBytes, workers, waiters, books.counters)
  }

  /** The statistics gathered since the last call. */
  def takeLeaseStats(): Map[String, LeaseStats] =
    try requests.tally.toMap
    finally requests.tally.clear()

  /** Grants what it can, fails what has waited too long, and reclaims memory for the rest. */
  @scala.annotation.tailrec
  private def settle(tick: Boolean): Unit = if (hasWaiters) {
    val view = new View(books)
    val admission = new Admission(view)
    admission.next match {
      case Some(request) =>
        requests.grant(view, request)
        settle(tick)
      case None if books.waiting.exists(expire(view, _)) => settle(tick)
      case None =>
        reclaim(view, admission.starving)
        if (tick) new Knots(view).remedy.foreach(untie(view, _))
    }
  }

  /** Waiting behind a working holder never stalls. Barrier tasks spin, and strangers are unseen. */
  private def expire(view: View, r: Request): Boolean = {
    val waitedMs = books.elapsedMs(r.sinceMs)
    def stalled = books.elapsedMs(books.progressMs) >= stallTimeoutMs || r.task.barrier ||
      books.strangerBytes > 0 && view.excludedByStrangers(r)
    val message =
      if (r.ask.timeoutMs.exists(waitedMs >= _)) Some(requests.wording(view).timedOut(r))
      else if (waitedMs >= stallTimeoutMs && stalled) Some(requests.wording(view).stalled(r))
      else None
    message.foreach(requests.refuse(r, Refusal.Timeout, _))
    message.isDefined
  }

  private def reclaim(view: View, starving: Option[Request]): Unit = {
    Reclaim.recalls(books).foreach { worker =>
      worker.recallUnanswered = true
      worker.recalledMs = books.nowMs
      requests.decide(Recall(worker.pid))
    }
    Reclaim.retiree(view, starving).foreach { worker =>
      worker.retiredMs = books.nowMs
      requests.decide(Retire(worker.pid))
    }
  }

  private def untie(view: View, remedy: Knots.Remedy): Unit = {
    val wording = requests.wording(view)
    def fail(party: Party, refusal: Refusal)(message: Request => String): Unit =
      party.requests.foreach(r => requests.refuse(r, refusal, message(r)))
    remedy match {
      case Knots.FailTooLarge(party) =>
        fail(party, Refusal.TooLarge)(wording.tooLargeTogether(_, view.leastBytes(party)))
      case Knots.FailBarrier(party) => fail(party, Refusal.Deadlock)(wording.barrierKnot)
      case Knots.FailPreempted(party) => fail(party, Refusal.Deadlock)(wording.preemptedTooOften)
      case Knots.Preempt(party, knot) =>
        knot.filter(_ != party).flatMap(_.requests).foreach(_.preemptedFor = true)
        party.tasks.foreach(_.preemptedMs = books.nowMs)
        requests.decide(Preempt(party.info.id, wording.preemption))
      case Knots.Waive(request) => requests.grant(view, request)
    }
  }
}
