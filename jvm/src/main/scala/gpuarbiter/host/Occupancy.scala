package gpuarbiter.host

import gpuarbiter.budget.{Bounds, CardMemory}
import gpuarbiter.device.Gpu
import gpuarbiter.ledger.Reading

/**
 * Who is on a GPU at one moment.
 *
 * @param listed bytes by pid, unless NVML would not list processes
 * @param neighbours the other executors' reservations on it
 */
final case class Occupancy(
    card: CardMemory,
    listed: Option[Map[Int, Long]],
    neighbours: Seq[Reservation]) {

  /** What the neighbours use within their budgets. Use above a budget counts as a stranger's. */
  def neighbourUse: Map[String, Bounds] = neighbours.map(n => n.id -> use(n)).toMap

  /**
   * What no neighbour accounts for, before this executor has started. Where the neighbours' use has only
   * bounds, their own estimate stands if it can: or an unused budget would hide a stranger.
   */
  def strangerBytes: Long =
    Bounds
      .sum(neighbours.map(use))
      .restOf(card.usedBytes)
      .nearest(neighbours.map(_.strangerBytes).fold(0L)(_ max _))

  /** Every listed pid names a process here. In a container they may be the host's. */
  def allVisible: Boolean = processes.forall(_._3.nonEmpty)

  /** The figures of the JVM `jvm`, of the `workers` that it knows, and of any others that it has. */
  def of(jvm: Int, workers: Set[Int]): Reading.Listed = {
    val owned = processes.flatMap { case (pid, bytes, lineage) =>
      def unknown = Processes.pythonWorker(lineage.takeWhile(_ != jvm).reverse).getOrElse(jvm)
      val owner = (pid :: lineage).find(workers).orElse(lineage.find(_ == jvm).map(_ => unknown))
      owner.map((_, pid, bytes))
    }
    val trees = owned.groupBy(_._1).map { case (owner, members) =>
      owner -> Reading.Tree(members.map(_._3).sum, members.filter(_._2 != owner).map(_._3).sum)
    }
    Reading.Listed(trees.get(jvm).fold(0L)(_.bytes), trees - jvm)
  }

  private lazy val processes =
    listed.toList.flatten.map { case (pid, bytes) =>
      (pid, bytes, Processes.startTime(pid).toList.flatMap(_ => Processes.lineage(pid)))
    }

  /** A neighbour's processes are its JVM and all that descend from it. */
  private def use(neighbour: Reservation): Bounds = {
    val shown = processes.nonEmpty && allVisible && neighbour.pidNamespace == Processes.namespace
    def listedBytes = processes.filter(_._3.contains(neighbour.pid)).map(_._2).sum
    neighbour.standing.use(if (shown) Some(listedBytes) else None)
  }
}

object Occupancy {

  /**
   * A neighbour publishes before it allocates, and after it frees. So it counts at the larger of its
   * budgets before and after the card was read, and is never a stranger.
   */
  def read(gpu: Gpu, reservations: => Seq[Reservation]): Occupancy = {
    val before = reservations
    def processes() = gpu.nvml.flatMap(_.processes())
    val listedBefore = processes()
    val card = gpu.nvml.fold(gpu.atStart)(_.memory())
    // The calls are not simultaneous. Memory that came or went between them is no stranger's.
    val listed = listedBefore.flatMap(before => processes().map(before.toList ++ _))
    val larger = (before ++ reservations).sortBy(_.standing.budgetBytes).map(r => r.id -> r).toMap
    Occupancy(card, listed.map(_.sortBy(_._2).toMap), larger.values.toList)
  }
}
