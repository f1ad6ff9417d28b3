package gpuarbiter.ledger

import gpuarbiter.budget.{Bounds, CardMemory, Split}

/**
 * One look at the card.
 *
 * @param beganMs none of its figures is older than this
 * @param listed the driver's figures for our processes; none where it hides their pids
 * @param capped by pid, for the workers that answered a survey before and after the card was read
 * @param parents the workers that have child processes
 * @param neighbours what each of the other executors on the card uses, by its id
 * @param pool what a pool that lends had on the card
 */
final case class Reading(
    beganMs: Long,
    card: CardMemory,
    listed: Option[Reading.Listed],
    capped: Map[Int, Reading.Capped] = Map.empty,
    parents: Set[Int] = Set.empty,
    neighbours: Map[String, Bounds] = Map.empty,
    pool: Option[Bounds] = None) {

  /** What the JVM's pool had on the card. One that does not lend always has its whole size. */
  def poolUse(split: Split): Bounds =
    pool.getOrElse(Bounds(if (split.pooled) split.jvmPoolBytes else 0, split.jvmPoolBytes))
}

object Reading {

  /**
   * @param jvmBytes the executor's JVM, and its descendants that are not Python workers
   * @param workers by pid, whether or not they have asked for a lease
   */
  final case class Listed(jvmBytes: Long, workers: Map[Int, Tree])

  /** A worker and its descendants. `childBytes` is the descendants' part of `bytes`. */
  final case class Tree(bytes: Long, childBytes: Long = 0)

  /**
   * What a worker's capped libraries held, and the part of that which was not cache.
   *
   * @param managedBytes what they had beside that in managed memory, which need not be on the card
   */
  final case class Capped(held: Bounds, liveBytes: Long, managedBytes: Long = 0)
}
