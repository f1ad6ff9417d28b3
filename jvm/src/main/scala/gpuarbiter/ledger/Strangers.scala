package gpuarbiter.ledger

/** Estimates how much of a card is used by processes that are not ours. */
object Strangers {

  /** A process that we answer for. It uses at least `leastBytes` and is charged `chargeBytes`. */
  final case class Known(pid: Int, leastBytes: Long, chargeBytes: Long)

  /** The bounds on what an executor and its workers use, within what is set aside for them. */
  final case class Use(leastBytes: Long, mostBytes: Long)

  object Use {
    def exactly(bytes: Long): Use = Use(bytes, bytes)
  }

  /**
   * The card's use beyond what `known` and `peers` account for. Use above a charge, or above a
   * peer's budget, counts as a stranger's.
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
      lastBytes: Long,
      peers: Seq[Use] = Nil): Long = {
    val ours = if (known.exists(k => listed.contains(k.pid))) {
      Use.exactly(known.map(k => listed.getOrElse(k.pid, 0L).min(k.chargeBytes)).sum)
    } else {
      Use(known.map(_.leastBytes).sum, known.map(_.chargeBytes).sum)
    }
    val all = ours +: peers
    lastBytes
      .min(usedBytes - all.map(_.leastBytes).sum)
      .max(usedBytes - all.map(_.mostBytes).sum)
      .max(0)
  }
}
