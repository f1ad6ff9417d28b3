package gpuarbiter.ledger.policy

import gpuarbiter.ledger.reporting.Obstacle
import gpuarbiter.ledger.state.Request

/** A reason for a request to wait. One that no rule holds is granted. */
private[ledger] sealed abstract class WaitingRule(
    name: String,
    val kind: WaitingRule.Kind,
    job: String,
    sentence: String)
    extends Entry(name, job, sentence) {
  def holds(s: Situation, r: Request): Boolean

  /** What the tab and errors say of a request that it holds. */
  def obstacle(s: Situation, r: Request): Obstacle
}

private[ledger] object WaitingRule {
  sealed trait Kind

  /** Later requests may pass the one that it holds. */
  case object Firm extends Kind

  /** The same, but it is waived at a standstill, and never holds an optional request. */
  case object Waivable extends Kind

  /** The request that it holds is next, so none passes it, and nothing is reclaimed for others meanwhile. */
  case object Brief extends Kind

  lazy val all: List[WaitingRule] = List(
    Room,
    Line,
    RapidsIsShort,
    UnleasedRival,
    EmptyCard,
    RapidsShare,
    Head,
    Contexts,
    Banker,
    Loan,
    FirstContexts,
    Reading,
    Booking)

  object Room
      extends WaitingRule(
        "Room",
        Firm,
        job = "skewed sizes",
        "It does not fit: on the card, or beside what earlier work left in its own worker.") {
    def holds(s: Situation, r: Request): Boolean =
      !s.needs.fits(r) || s.needs.leftoverInTheWay(r).isDefined

    def obstacle(s: Situation, r: Request): Obstacle =
      if (s.needs.leastBytes(r) > s.state.pythonBytes) Obstacle.OwnThread
      else if (s.needs.keptOutByOutsiders(r)) Obstacle.outsiders(s.capacity)
      else if (s.needs.extraBytes(r) <= s.capacity.freeBytes + s.state.neighbourBytes)
        Obstacle.neighbour(s.state, _.returnableBytes)
      else Obstacle.Holders
  }

  object Line
      extends WaitingRule(
        "The line",
        Firm,
        job = "a small application beside a large one",
        "It is not midway, and would take what an executor with an earlier ticket waits for. " +
          "A warm one goes on if this executor's contexts and models alone are in the way, so " +
          "that its task ends and its worker can be retired. Any goes on while the pool cannot lend."
      ) {
    def holds(s: Situation, r: Request): Boolean = s.line.holds(r)

    def obstacle(s: Situation, r: Request): Obstacle = Obstacle.line(s.line.ahead.head)
  }

  object RapidsIsShort
      extends WaitingRule(
        "RAPIDS is short",
        Firm,
        job = "a large step of ETL among small leases",
        "RAPIDS has waited 1 s for the loan to come back, and has not been told to give up, " +
          "and the request is not midway."
      ) {
    def holds(s: Situation, r: Request): Boolean = {
      import s.state.{lasted, loan}
      loan.shortages.exists { case (wait, sinceMs) => lasted(sinceMs) && !loan.dismissed(wait) } &&
      !s.midway(r)
    }

    def obstacle(s: Situation, r: Request): Obstacle = Obstacle.RapidsShort
  }

  object UnleasedRival
      extends WaitingRule(
        "A rival with no lease",
        Firm,
        job = "native code that starts late",
        "Its task is to have the card to itself, but a task of the same code runs with no " +
          "lease, and may take memory at any moment."
      ) {
    def holds(s: Situation, r: Request): Boolean = {
      import s.state
      r.task.alone && state.usesGpuUnasked(r.task) && state.tasks.values.exists { other =>
        other != r.task && other.code == r.task.code && other.automatic.isEmpty && !other.alone &&
        !state.dying(other) && state.accountsOf(other).forall(_.request.isEmpty)
      }
    }

    def obstacle(s: Situation, r: Request): Obstacle = Obstacle.Holders
  }

  object EmptyCard
      extends WaitingRule(
        "An empty card",
        Firm,
        job = "a stranger that leaves unseen",
        "Pids are hidden, strangers seem to be there, and it is a cold re-run. It waits up to " +
          "5 s, since only a reading with no worker on the card can show that they have left."
      ) {
    def holds(s: Situation, r: Request): Boolean = {
      import s.state
      state.pidsHidden && state.shortfallBytes > 0 && r.task.info.attempt > 0 && s.cold(r) &&
      state.elapsedMs(r.sinceMs) < state.timing.preemptMs
    }

    def obstacle(s: Situation, r: Request): Obstacle = Obstacle.Reading
  }

  object RapidsShare
      extends WaitingRule(
        "RAPIDS's share",
        Waivable,
        job = "a scan among small leases",
        "It would leave RAPIDS less than its share. That holds no request that is midway, is " +
          "for `\"all\"` or could never fit beside that share, nor an automatic one whose " +
          "profile has lapsed."
      ) {
    def holds(s: Situation, r: Request): Boolean = {
      import s.{capacity, needs, state}
      val limitBytes = state.capacityBytes - state.rapidsShareBytes
      def exempt = s.midway(r) || r.size.whole || r.automatic && !state.profileApplies(r) ||
        needs.bytes(r) + capacity.stayingBytes > limitBytes
      state.split.lends && capacity.chargeBytes + needs.extraBytes(r) > limitBytes && !exempt
    }

    def obstacle(s: Situation, r: Request): Obstacle = Obstacle.rapidsShare(s.state)
  }

  object Head
      extends WaitingRule(
        "The head",
        Waivable,
        job = "a large lease among small ones",
        "Another request is the head. A request that is midway may pass the head. A warm one " +
          "may pass a head that is not midway, until that has been passed once for each slot: " +
          "that packs the card better. Warm ones also pass while contexts and models alone keep " +
          "the head out, so that their tasks end and their workers can be retired."
      ) {
    def holds(s: Situation, r: Request): Boolean = s.queue.head.exists { head =>
      import s.capacity
      def packs = head.passes < head.task.info.slots && !s.midway(head)
      // What other tasks keep between their leases may go as they end, with no worker retired.
      def keptBytes =
        if (capacity.groupOf(r).committed) 0L
        else capacity.accounts.filter(_ != head.account).map(_.keptBytes).sum
      def mustEnd = s.needs.residentExcessBytes(head) > keptBytes
      head != r && !s.midway(r) && (s.cold(r) || !packs && !mustEnd)
    }

    def obstacle(s: Situation, r: Request): Obstacle = Obstacle.head(s.queue.head.get)
  }

  object Contexts
      extends WaitingRule(
        "Contexts",
        Waivable,
        job = "growing leases beside a model",
        "It is automatic, cold, pressing and not the head, and one more context would let " +
          "fewer leases of its code's mean size run at once. This goes by a profile."
      ) {
    def holds(s: Situation, r: Request): Boolean =
      r.automatic && s.cold(r) && s.needs.pressing(r) && !s.queue.head.contains(r) &&
        s.state.profileApplies(r) && s.capacity.tooManyContexts(r, joining = 1)

    def obstacle(s: Situation, r: Request): Obstacle = Obstacle.Contexts
  }

  object Banker
      extends WaitingRule(
        "The banker",
        Waivable,
        job = "nested leases",
        "Afterwards there would be no order in which all committed tasks could reach " +
          "their claims. If there is none already, requests that are midway go on. This goes by " +
          "a profile."
      ) {
    def holds(s: Situation, r: Request): Boolean = {
      val claims = new Claims(s.needs, r)
      s.state.profileApplies(r) && !claims.safeIfGranted && (claims.safeNow || !s.midway(r))
    }

    def obstacle(s: Situation, r: Request): Obstacle = Obstacle.Banker
  }

  object Loan
      extends WaitingRule(
        "The loan",
        Firm,
        job = "a stream beside an idle RAPIDS",
        "RAPIDS has yet to lend enough. The ledger borrows for the first request that this " +
          "holds.") {
    def holds(s: Situation, r: Request): Boolean = s.needs.awaitsLoan(r)

    def obstacle(s: Situation, r: Request): Obstacle = Obstacle.Loan
  }

  object FirstContexts
      extends WaitingRule(
        "The first contexts",
        Brief,
        job = "large contexts",
        "The first workers' contexts have yet to show their size, which takes up to 5 s, and " +
          "it would leave less than one context free. This holds no request past its `timeout`, " +
          "nor one that goes by the card."
      ) {
    def holds(s: Situation, r: Request): Boolean = {
      import s.{needs, state}
      state.readable && !state.contextsKnown && !needs.goesByCard(r) &&
      needs.surplusBytes(r) + state.unlentBytes < state.split.contextBytes &&
      s.capacity.accounts.exists(a => a != r.account && a.warm) &&
      r.ask.timeoutMs.forall(state.elapsedMs(r.sinceMs) < _)
    }

    def obstacle(s: Situation, r: Request): Obstacle = Obstacle.Reading
  }

  object Reading
      extends WaitingRule(
        "A reading",
        Brief,
        job = "native models in turn",
        "No reading has yet shown that the memory is free, or what another job left in its " +
          "worker. A request that goes by the card needs one that began after it."
      ) {
    def holds(s: Situation, r: Request): Boolean = s.needs.surplusBytes(r) < 0 ||
      (if (s.needs.goesByCard(r)) !s.state.readSince(r) else s.needs.leftoversUnread(r))

    def obstacle(s: Situation, r: Request): Obstacle = Obstacle.Reading
  }

  object Booking
      extends WaitingRule(
        "Booking",
        Brief,
        job = "two applications that start together",
        "The executor has yet to publish a budget that includes it, and then read its " +
          "neighbours' again."
      ) {
    def holds(s: Situation, r: Request): Boolean = s.standings.unbooked(r)

    def obstacle(s: Situation, r: Request): Obstacle = Obstacle.Booking
  }
}
