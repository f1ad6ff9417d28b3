package gpuarbiter.ledger

import gpuarbiter.budget.Split

/**
 * A ledger at one moment.
 *
 * @param strangerBytes what strangers have taken out of the budget
 * @param jvmExtraBytes what the JVM has taken out of it, beyond its own part
 * @param lentBytes what the RAPIDS pool has lent
 * @param neighbourBytes what other executors hold of a budget that follows use
 */
final case class Snapshot(
    split: Split,
    strangerBytes: Long,
    workers: Seq[Snapshot.Account],
    waiters: Seq[Snapshot.Waiter],
    counters: Counters,
    jvmExtraBytes: Long = 0,
    lentBytes: Long = 0,
    neighbourBytes: Long = 0) {

  def chargeBytes: Long = workers.map(_.chargeBytes).sum
}

object Snapshot {

  /** Stands for the lease's name where a worker has taken none. */
  val NoLease = "(no lease)"

  def idle(split: Split): Snapshot = Snapshot(split, 0, Nil, Nil, Counters())

  /** @param usedBytes what it has on the card beside its context, caches included */
  final case class Account(
      pid: Int,
      leaseName: String,
      task: Option[TaskInfo],
      contextBytes: Long,
      grantBytes: Long,
      usedBytes: Long,
      chargeBytes: Long)

  final case class Waiter(
      pid: Int,
      leaseName: String,
      task: TaskInfo,
      bytes: Long,
      waitedMs: Long,
      why: String)
}

/**
 * What a worker's automatic lease could have at once.
 *
 * @param unlentBytes what RAPIDS could still lend, and the card may therefore show as in use
 * @param promisedBytes what the card shows as free, but is not the worker's to take. None if the
 *   card cannot be read.
 */
final case class Room(bytes: Long, unlentBytes: Long, promisedBytes: Option[Long])
