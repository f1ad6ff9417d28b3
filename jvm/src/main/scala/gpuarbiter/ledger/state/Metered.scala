package gpuarbiter.ledger.state

/**
 * What the latest reading said of one account.
 *
 * @param childBytes the part of `untrackedBytes` that its descendants hold
 * @param listed the driver lists the worker or a child of it
 * @param outsideBytes the part of `untrackedBytes` that must be charged on top of an open lease
 */
private[ledger] final case class Metered(
    untrackedBytes: Long,
    childBytes: Long = 0,
    listed: Boolean = false,
    outsideBytes: Long = 0,
    guess: Guess = Guess())

/**
 * What is presumed of a worker's untracked memory where the driver hides pids.
 *
 * @param mostBytes the most that its leases can have left on the card
 * @param earlierBytes the part of that which leases of other stages and names can have left
 * @param overBytes what it is charged beyond that, for want of another suspect
 * @param doubtBytes the part of its untracked memory that may be another process's
 * @param cappedBytes the part that may be capped memory, which came or went during the reading
 */
private[ledger] final case class Guess(
    mostBytes: Long = 0,
    earlierBytes: Long = 0,
    overBytes: Long = 0,
    doubtBytes: Long = 0,
    cappedBytes: Long = 0) {

  private def earlier(newOwner: Boolean) = if (newOwner) mostBytes else earlierBytes

  /** What a lease must not count as its own. It has a `newOwner` if it is unlike the last one. */
  def othersBytes(newOwner: Boolean): Long =
    if (earlier(newOwner) > 0) earlier(newOwner) + overBytes else 0

  /** After a grant that allows `bytes` in all. */
  def granted(bytes: Long, newOwner: Boolean): Guess =
    copy(mostBytes = mostBytes.max(earlier(newOwner) + bytes), earlierBytes = earlier(newOwner))
}

private[ledger] object Guess {

  /** What an automatic lease has been given for untracked memory. */
  def untrackedBytes(lease: Lease): Long =
    if (lease.request.automatic) lease.demand.reserveBytes else 0
}

/** Where pids are hidden: how much of our contexts has shown on the card, and the JVM's part of that. */
private[ledger] final case class ShownContexts(bytes: Long = 0, jvmBytes: Long = 0) {
  def less(contextBytes: Long): ShownContexts = copy(bytes = (bytes - contextBytes).max(jvmBytes))
}
