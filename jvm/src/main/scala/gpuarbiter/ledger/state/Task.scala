package gpuarbiter.ledger.state

import gpuarbiter.ledger.{TaskInfo, Timing}

/**
 * @param strangerBytes what strangers had as it started
 * @param ended it only stands in for the task that a child process has outlived
 */
private[ledger] final class Task(val info: TaskInfo, val strangerBytes: Long, val ended: Boolean) {
  var killed = false

  /** When the ledger last asked Spark to kill it. */
  var preemptedMs: Long = Timing.LongAgo

  /** The code that it runs, which names its [[Profile]], and the hooked workers that say so. */
  var code: Option[String] = None
  var pids = Set.empty[Int]
  var sample: Sample = Sample(info)

  /** Whether its latest lease was automatic. None if it has had no lease. */
  var automatic = Option.empty[Boolean]

  /** It has had a lease for a library that is not capped. */
  var measured = false

  /** A lease of its own has counted memory that may be another job's. */
  var countsOldMemory = false

  /** The loan, if RAPIDS was short of memory in this task and could not wait for it. */
  var leftShortBytes = 0L

  /** Its last attempt failed beside other holders, so this one is to have the card to itself. */
  var alone = false

  /** But that was likely a plain bug, for which other executors are not to give way. */
  var sparesNeighbours = false

  /** While it ran, profiles kept a request waiting through 30 s without progress. */
  var profilesLapsed = false

  /** The headroom has been spent while it ran. */
  var besideOverdraft = false

  /** It was given an out-of-memory error rather than killed, and has yet to try again. */
  var mustRetry = false

  /** A line on its latest long wait that ended with no answer, in case that is why it fails. */
  var abandonedWait = Option.empty[String]

  def barrier: Boolean = info.barrierTasks > 0

  def canRunAgain: Boolean = info.reruns && !barrier && !ended && info.attempt < Task.MaxAttempts
}

private[ledger] object Task {

  /** A partition that has been restarted this often is not killed again. */
  val MaxAttempts = 10
}
