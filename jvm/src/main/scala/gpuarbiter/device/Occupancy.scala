package gpuarbiter.device

import gpuarbiter.ledger.{CardMemory, Strangers}

/**
 * Who is on a GPU at one moment.
 *
 * @param listed bytes by pid, as far as NVML tells
 * @param peers the other executors' reservations on it
 */
final case class Occupancy(card: CardMemory, listed: Map[Int, Long], peers: Seq[Reservation]) {

  def peerBytes: Long = peers.map(_.budgetBytes).sum

  /** What is in use by neither `ours` nor a peer within its budget. See [[Strangers.estimate]]. */
  def strangerBytes(ours: Seq[Strangers.Known], lastBytes: Long): Long =
    Strangers.estimate(card.usedBytes, ours, listed, lastBytes, peers.map(use))

  private lazy val lineages = listed.toList.map { case (pid, bytes) => Pids.lineage(pid) -> bytes }

  /** In a container NVML lists no pids, or the host's. */
  private lazy val traceable = lineages.nonEmpty && lineages.forall(_._1.nonEmpty)

  /** A peer's processes are its JVM and all that descend from it. */
  private def use(peer: Reservation): Strangers.Use =
    if (traceable && peer.pidNamespace == Pids.namespace) {
      val usedBytes = lineages.collect { case (pids, bytes) if pids(peer.pid) => bytes }.sum
      Strangers.Use.exactly(usedBytes.min(peer.budgetBytes))
    } else {
      Strangers.Use(peer.leastBytes, peer.budgetBytes)
    }
}

object Occupancy {

  /** `reservations` are read last: a peer reserves before it allocates, so it is never a stranger. */
  def read(gpu: Gpu, reservations: => Seq[Reservation]): Occupancy = {
    def processes() = gpu.nvml.fold(Map.empty[Int, Long])(_.processes())
    val listedBefore = processes()
    val card = gpu.nvml.fold(gpu.atStart)(_.memory())
    // The readings are not simultaneous. Memory that came or went between them is no stranger's.
    val listed = (listedBefore.toList ++ processes()).sortBy(_._2).toMap
    Occupancy(card, listed, reservations.filter(r => gpu.uuid.contains(r.gpu)))
  }
}
