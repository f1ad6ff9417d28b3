package gpuarbiter.ledger

/** Estimates how much of a card is used by processes that are not ours. */
object Strangers {

  /** A process that we answer for. It uses at least `leastBytes` and is charged `chargeBytes`. */
  final case class Known(pid: Int, leastBytes: Long, chargeBytes: Long)

  /**
   * The card's use beyond what `known` accounts for. Use above a charge counts as a stranger's.
   *
   * `listed` holds the driver's figures for each process. A container may show none, or the host's
   * pids, so they are trusted only if they include one of ours. Without them the card's use gives
   * only bounds, and the last estimate stands while it lies between them: otherwise every grant
   * not yet allocated would hide a stranger of its own size.
   */
  def estimate(
      usedBytes: Long,
      known: Seq[Known],
      listed: Map[Int, Long],
      lastBytes: Long): Long = {
    val estimate = if (known.exists(k => listed.contains(k.pid))) {
      usedBytes - known.map(k => listed.getOrElse(k.pid, 0L).min(k.chargeBytes)).sum
    } else {
      lastBytes
        .min(usedBytes - known.map(_.leastBytes).sum)
        .max(usedBytes - known.map(_.chargeBytes).sum)
    }
    estimate.max(0)
  }
}
