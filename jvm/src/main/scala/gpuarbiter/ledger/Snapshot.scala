package gpuarbiter.ledger

/** A ledger at one moment. */
final case class Snapshot(
    split: Split,
    strangerBytes: Long,
    workers: Seq[Snapshot.Account],
    waiters: Seq[Snapshot.Waiter],
    counters: Counters) {

  def chargeBytes: Long = workers.map(_.chargeBytes).sum
}

object Snapshot {
  def idle(split: Split): Snapshot = Snapshot(split, 0, Nil, Nil, Counters())

  final case class Account(
      pid: Int,
      leaseName: String,
      task: Option[TaskInfo],
      contextBytes: Long,
      grantBytes: Long,
      heldBytes: Long,
      chargeBytes: Long)

  final case class Waiter(pid: Int, leaseName: String, task: TaskInfo, bytes: Long, waitedMs: Long)
}
