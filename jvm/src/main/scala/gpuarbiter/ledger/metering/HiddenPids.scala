package gpuarbiter.ledger.metering

import gpuarbiter.budget.{Bounds, JvmUse}
import gpuarbiter.ledger.{Ask, Reading, Size, Usage}
import gpuarbiter.ledger.state._

/**
 * Attributes a reading that has only the card's total, as in many containers.
 *
 * Use that contexts, capped libraries and known strangers do not explain is charged where it costs
 * most, so that a wrong guess delays a lease and never overbooks the card. Memory that may be
 * another's is never counted towards a worker's next lease with a size. If that leaves the lease
 * stuck, its task is killed, and the worker's exit shows whose it was.
 */
private[ledger] final class HiddenPids(state: LedgerState, reading: Reading) {
  import state.split
  import reading.card.usedBytes

  private val (gone, living) = state.accounts.values.toList.partition(_.phase == Phase.Gone)
  private val (workers, cold) = living.partition(_.warm)
  private val capped = workers.map(w => w -> Attribution.cappedBounds(w, reading)).toMap
  private val allCapped = Bounds.sum(workers.map(capped))

  /** An open lease's capped memory can go and come back between the surveys, unless it waits. */
  private val movingBytes =
    workers.filter(w => w.leasing && !w.blocked).map(capped(_).leastBytes).sum
  private val pool = reading.poolUse(split)
  private val neighbours = Bounds.sum(state.neighbourUse(reading).values)
  private val contextBytes = workers.map(_.contextBytes).sum

  private val overdue = gone.filter(Attribution.overdue(_, reading))

  private val strangerBytes = {
    // A context may be far smaller than its charge, so only what has shown is sure to be in use.
    val stillBytes = allCapped.leastBytes - movingBytes
    val sureBytes =
      state.neighbourUsedBytes(reading) + pool.leastBytes + state.shownContexts.bytes + stillBytes
    // What an exited worker was only suspected of is still there, so it was a stranger's.
    val returnedBytes = overdue.map(w => w.unreadBytes.min(w.metered.guess.overBytes)).sum
    (state.strangerBytes + returnedBytes).min(usedBytes - sureBytes).max(0)
  }

  private val oursBytes = usedBytes - strangerBytes - neighbours.mostBytes

  private val unexplained = {
    val contexts = Bounds(workers.filterNot(contextPending).map(_.contextBytes).sum, contextBytes)
    (allCapped + contexts).restOf(oursBytes - pool.mostBytes - split.jvmBesidePoolBytes)
  }

  private def significant(bytes: Long) = if (bytes > state.noiseBytes) bytes else 0

  private val untrackedBytes = significant(unexplained.mostBytes)

  def attribution: Attribution = {
    // A dead worker's memory must not pass for the unused part of a neighbour's budget.
    val unusedBytes = neighbours.mostBytes - state.neighbourUsedBytes(reading)
    val (left, _) =
      Attribution.toGone(gone, reading, significant(unexplained.mostBytes + unusedBytes))
    val (_, goneBytes) = Attribution.toGone(gone, reading, untrackedBytes)
    val (parts, strayBytes) =
      distribute(untrackedBytes - goneBytes, unexplained.leastBytes - goneBytes)

    // A dead worker's context could pass for part of the others'.
    val deadBytes = (gone.size - overdue.size) * split.contextBytes
    val poolBytes = if (split.pooled) pool.mostBytes else 0
    val seenBytes = oursBytes - strayBytes - goneBytes - deadBytes - poolBytes - allCapped.mostBytes
    val shownBytes =
      state.shownContexts.bytes.max(seenBytes.min(split.jvmContextBytes + contextBytes))
    val jvmBytes = if (workers.isEmpty && gone.isEmpty) shownBytes else state.shownContexts.jvmBytes
    val shown = ShownContexts(shownBytes, jvmBytes)
    Attribution(parts ++ cold.map(w => w -> w.metered), left, 0, strangerBytes + strayBytes, shown)
  }

  /**
   * Divides `bytes` among the workers, and also returns what none of them can be charged for. Only
   * `sureBytes` of it is certainly not the capped memory of a worker that was slow to answer.
   */
  private def distribute(bytes: Long, sureBytes: Long): (Map[Account, Metered], Long) = {
    var leftBytes = bytes
    def give(roomBytes: Account => Long): Map[Account, Long] = {
      val rooms = workers.map(w => w -> roomBytes(w).max(0))
      val fraction = (leftBytes.toDouble / rooms.map(_._2).sum.max(1)).min(1)
      rooms.map { case (w, room) =>
        val taken = (room * fraction).ceil.toLong.min(leftBytes)
        leftBytes -= taken
        w -> taken
      }.toMap
    }
    def outsideBytes(w: Account) = (w.metered.guess.mostBytes - coveredBytes(w)).max(0)

    // First where it adds to the charges, and only then inside open leases, where it does not.
    val stillOver = give(_.metered.guess.overBytes)
    val outside = give(outsideBytes)
    val unused = give(w => coveredBytes(w) - w.besideBytes - w.peakBytes)
    val inside = give(w => coveredBytes(w) - capped(w).leastBytes - unused(w))

    // The rest is more than any lease allows. A JVM with no pool is a likelier cause than a worker.
    leftBytes -= bytes - sureBytes
    if (leftBytes <= state.noiseBytes) leftBytes = 0
    val suspected = split.jvm != JvmUse.Uncapped
    val overrun = give(w => if (suspected && w.leasing) leftBytes else 0)
    val late = give { w =>
      if (suspected)
        w.lease.fold(0L)(_.bytes) - w.metered.guess.mostBytes - w.metered.guess.overBytes
      else 0
    }

    val spareBytes = workers.map(w => outsideBytes(w) - outside(w)).sum
    val parts = workers.map { w =>
      val overBytes = stillOver(w) + overrun(w) + late(w)
      val leasedBytes = outside(w) + unused(w) + inside(w)
      val othersSpareBytes = spareBytes - (outsideBytes(w) - outside(w))
      val doubtBytes = overBytes + leasedBytes.min(othersSpareBytes)
      val cappedBytes = allCapped.mostBytes - allCapped.leastBytes
      val guess = narrowed(w)
        .copy(overBytes = overBytes, doubtBytes = doubtBytes, cappedBytes = cappedBytes)
      w -> Metered(overBytes + leasedBytes, outsideBytes = outside(w) + overBytes, guess = guess)
    }
    (parts.toMap, leftBytes)
  }

  /** It may have no context yet, so the charge for one explains nothing. */
  private def contextPending(w: Account): Boolean = w.contextMs.exists(_ > reading.beganMs)

  /** What the worker is charged for whatever the reading shows. */
  private def coveredBytes(w: Account): Long = if (w.leasing) w.capBytes else 0

  /**
   * No worker has more untracked memory than there is, but a child process may have yet to allocate.
   */
  private def narrowed(w: Account): Guess =
    if (w.changedMs >= reading.beganMs || reading.parents(w.pid)) w.metered.guess
    else {
      val allBytes = untrackedBytes + movingBytes
      val expectedBytes = w.lease.filter(_ => w.leasing).fold(0L)(Guess.untrackedBytes)
      w.metered.guess.copy(
        mostBytes = w.metered.guess.mostBytes.min(allBytes + coveredBytes(w) + expectedBytes),
        earlierBytes = w.metered.guess.earlierBytes.min(allBytes))
    }
}

private[ledger] object HiddenPids {

  /** How much of the strangers' memory a worker is taken to have loaded before its first lease. */
  def loadedEarlier(state: LedgerState, task: Task, ask: Ask, usage: Usage): Long = {
    val sizeBytes = ask.size match {
      case Size.Exactly(bytes) => bytes.max(usage.heldBytes)
      case _ => state.split.pythonBytes
    }
    val newBytes = state.strangerBytes - task.strangerBytes - state.split.contextBytes
    (state.split.contextBytes + newBytes.min(sizeBytes).max(usage.heldBytes))
      .min(state.strangerBytes)
  }
}
