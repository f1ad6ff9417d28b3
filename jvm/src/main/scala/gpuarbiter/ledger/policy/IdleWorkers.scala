package gpuarbiter.ledger.policy

import gpuarbiter.ledger.Timing.{GraceMs, IdleMs}
import gpuarbiter.ledger.state.{Account, Phase}

/** The holders that run no UDF, for the steps that retire them. */
private[policy] final class IdleWorkers(s: Situation) {
  import s.{capacity, needs, state}

  private val all =
    capacity.accounts.filter(a => a.warm && (a.retirable || a.phase == Phase.Exiting))

  private def justTried(a: Account) = state.elapsedMs(a.retiredMs) < GraceMs

  /** Those that Spark has closed, or has just been asked to. */
  val leaving: List[Account] =
    all.filter(a => a.phase == Phase.Exiting || a.phase == Phase.Idle && justTried(a))

  def leavingBytes: Long = leaving.map(_.residentBytes).sum

  private def idleFor(ms: Long) = all.filter(a => state.elapsedMs(idleSinceMs(a)) >= ms)

  /**
   * Of chained UDFs the first ends early, but the next task needs both workers again. So a worker
   * counts as idle only from when the other holders that served its task have stopped too.
   */
  private def idleSinceMs(a: Account): Long = {
    def servedTask(w: Account) = w.lease.map(_.request.task)
    val partners = capacity.accounts.filter(w =>
      w != a && w.warm && servedTask(w).exists(servedTask(a).contains))
    def stoppedMs(w: Account) =
      if (w.phase.isInstanceOf[Phase.Running] && w.grantedInTask) w.activeMs else w.phaseMs
    partners.map(stoppedMs).foldLeft(a.phaseMs)(_ max _)
  }

  /** Retires the largest that has been idle for so long. Any that could not be retired come last. */
  def retire(idleMs: Long)(wanted: => Boolean): Option[Action] = idleFor(idleMs)
    .filter(a => a.retirable && !justTried(a))
    .sortBy(a => (a.retiredMs, -a.chargeBytes))
    .headOption
    .filter(_ => wanted)
    .map(Action.Retire)

  /**
   * Retiring one more helps a request that contexts and models keep out, even without those that are
   * leaving. If none is leaving, it also helps one that has waited 1 s, and would fit without the
   * workers that have been idle for 500 ms. Some request must be pressing.
   */
  def helpsRequest: Boolean = {
    val requests = s.queue.requests.filter(needs.leftoverInTheWay(_).isEmpty)
    val idleBytes = idleFor(IdleMs).map(_.chargeBytes).sum
    requests.exists(needs.pressing) && requests.exists { r =>
      val reachable = needs.leastBytes(r) <= needs.reachBytes(r) + capacity.stayingBytes
      def fitsWithoutIdle = needs.extraBytes(r) <= capacity.freeBytes + idleBytes
      needs.residentExcessBytes(r) > leavingBytes && reachable ||
      leaving.isEmpty && state.lasted(r.sinceMs) && fitsWithoutIdle
    }
  }
}
