package gpuarbiter.spark

import gpuarbiter.device.{Occupancy, Pids}
import gpuarbiter.ledger.{Event, Snapshot, Strangers}
import gpuarbiter.ledger.Sizes.wholeMiB
import gpuarbiter.wire.Arbiter

/** Tells the ledger what NVML sees: strangers, and the real size of contexts. */
private[spark] final class Sampler(
    atStart: Share,
    arbiter: Arbiter,
    reservations: Reservations,
    budgetGrows: Boolean) {
  private var strangerBytes = atStart.strangerBytes

  def sample(): Unit = {
    val sinceMs = arbiter.nowMs
    val before = arbiter.read(_.snapshot)
    val now = Occupancy.read(atStart.gpu, reservations.peers())
    val after = arbiter.read(_.snapshot)

    val ours = (known(before) ++ known(after)).groupBy(_.pid).map { case (pid, both) =>
      Strangers.Known(pid, both.map(_.leastBytes).min, both.map(_.chargeBytes).max)
    }
    strangerBytes = now.strangerBytes(ours.toList, strangerBytes)
    val roomBytes = now.card.usableBytes - now.peerBytes - strangerBytes

    // It grows only by what strangers give up. A peer's room is left for the peer's successor.
    val mostBytes = wholeMiB(roomBytes.min(now.card.usableBytes - atStart.peerBytes))
    val grown = after.split.copy(after.split.budgetBytes.max(if (budgetGrows) mostBytes else 0))
    val reserved = reservations.update(Share(atStart.gpu, grown, strangerBytes, now.peerBytes))
    val split = if (reserved) grown else after.split

    arbiter.submit(Event.Resized(split, (split.budgetBytes - roomBytes).max(0)))
    for (worker <- after.workers; usedBytes <- now.listed.get(worker.pid)) {
      arbiter.submit(Event.Measured(worker.pid, usedBytes, sinceMs))
    }
  }

  private def known(snapshot: Snapshot): Seq[Strangers.Known] = {
    val jvm = Strangers.Known(Pids.own, snapshot.split.jvmLeastBytes, snapshot.split.jvmMostBytes)
    jvm +: snapshot.workers.map { w =>
      Strangers.Known(w.pid, if (w.grantBytes == 0) w.chargeBytes else 0, w.chargeBytes)
    }
  }
}
