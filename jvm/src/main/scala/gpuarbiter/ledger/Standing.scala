package gpuarbiter.ledger

import gpuarbiter.budget.Bounds
import gpuarbiter.budget.Sizes.mib

/**
 * What an executor tells its *neighbours*: the other executors on its card.
 *
 * @param budgetBytes what it holds now
 * @param firmBytes the part that it keeps for life: a `budget` that is set, or the JVM's own
 * @param leastBytes the part that it is sure to be using
 * @param stayingBytes a further part that it cannot give back: processes that it cannot retire
 * @param marginBytes the part that is only an estimate, and that an automatic lease may spend
 * @param promisedBytes the part that has to be there even though the card may show it as free
 * @param lendableBytes the part that its RAPIDS pool would lend at once
 * @param usedBytes what it had on the card at its latest reading
 * @param idleBytes what its workers hold that run no task
 * @param waitingBytes what it has waited for, for 1 s or more. Only `gpu-arbiter status` reads this.
 * @param capacityBytes what all that is returnable on the card may add up to, as it sees that
 * @param wantBytes how much more it waits for
 * @param ticket its place in the line, lowest first. A want with 0 is for caches and unused grants.
 * @param midway the want is for a task that has a lease open, and so goes before any ticket
 * @param busy it has leased in the last 30 s, and so has a share
 * @param progress changes whenever one of its own holders works or releases memory
 */
final case class Standing(
    budgetBytes: Long,
    firmBytes: Long,
    leastBytes: Long = 0,
    stayingBytes: Long = 0,
    marginBytes: Long = 0,
    promisedBytes: Long = 0,
    lendableBytes: Long = 0,
    usedBytes: Long = 0,
    idleBytes: Long = 0,
    waitingBytes: Long = 0,
    capacityBytes: Long = 0,
    wantBytes: Long = 0,
    ticket: Long = 0,
    midway: Boolean = false,
    busy: Boolean = false,
    progress: Long = 0,
    stuck: Option[Standing.Stuck] = None) {

  /** The part that comes back if a neighbour wants it. */
  def returnableBytes: Long = budgetBytes - firmBytes - stayingBytes

  /** The most that it can have on the card without publishing more. */
  def mostBytes: Long = budgetBytes - marginBytes

  /** What it may have on the card, if the driver lists `listedBytes`. A dying worker is not listed. */
  def use(listedBytes: Option[Long]): Bounds = listedBytes.fold(Bounds(leastBytes, budgetBytes)) {
    bytes =>
      Bounds(bytes.min(budgetBytes), (bytes + marginBytes).min(budgetBytes))
  }

  def inLine: Boolean = ticket > 0 && wantBytes > 0
}

object Standing {

  /** Of an executor whose `budget` is set. */
  def firm(budgetBytes: Long, leastBytes: Long): Standing =
    Standing(budgetBytes, budgetBytes, leastBytes, promisedBytes = budgetBytes)

  /**
   * An executor's tasks that release nothing until one of them gets more.
   *
   * @param needBytes the least that would let one go on
   * @param victimBytes what the one that it would kill holds, if any can run again
   * @param victimAttempt how often that one has been restarted
   */
  final case class Stuck(
      bytes: Long,
      needBytes: Long,
      victimBytes: Option[Long],
      victimAttempt: Long = 0)
}

/**
 * @param id unique on the host
 * @param name for messages
 * @param beat changes at least once a second, unless its process is stopped
 */
final case class Neighbour(id: String, name: String, standing: Standing, beat: Long) {
  def describe: String = {
    val used = if (standing.usedBytes > 0) s", ${mib(standing.usedBytes)} in use" else ""
    s"$name with ${mib(standing.budgetBytes)} MiB$used"
  }
}

/** Given to a ledger whose budget follows its use. `id` is what its neighbours know it by. */
final case class SharedCard(id: String, usableBytes: Long)
