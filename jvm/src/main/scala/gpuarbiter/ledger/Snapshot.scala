package gpuarbiter.ledger

/** A ledger at one moment. */
final case class Snapshot(
    split: Split,
    strangerBytes: Long,
    workers: Seq[Snapshot.Account],
    waiters: Seq[Snapshot.Waiter]) {

  def chargeBytes: Long = workers.map(_.chargeBytes).sum
}

object Snapshot {
  final case class Account(
      pid: Int,
      leaseName: String,
      task: Option[TaskInfo],
      grantBytes: Long,
      heldBytes: Long,
      chargeBytes: Long)

  final case class Waiter(pid: Int, leaseName: String, task: TaskInfo, bytes: Long, waitedMs: Long)
}
