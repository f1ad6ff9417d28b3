package gpuarbiter.spark

import java.lang.management.ManagementFactory

import gpuarbiter.device.NvmlDevice
import gpuarbiter.ledger.{CardMemory, Event, Snapshot, Strangers}
import gpuarbiter.ledger.Sizes.wholeMiB
import gpuarbiter.wire.Arbiter

/** Tells the ledger what NVML sees: strangers, and the real size of contexts. */
private[spark] final class Sampler(
    device: NvmlDevice,
    atStart: CardMemory,
    arbiter: Arbiter,
    budgetGrows: Boolean) {
  private val jvmPid = ManagementFactory.getRuntimeMXBean.getName.takeWhile(_ != '@').toInt
  private var strangerBytes = atStart.usedBytes

  def sample(): Unit = {
    val sinceMs = arbiter.nowMs
    val before = arbiter.read(_.snapshot)
    val listedBefore = device.processes()
    val card = device.memory()
    val listedAfter = device.processes()
    val after = arbiter.read(_.snapshot)

    // The readings are not simultaneous. Memory that came or went between them is no stranger's.
    val listed = (listedBefore.toList ++ listedAfter).sortBy(_._2).toMap
    val ours = (known(before) ++ known(after)).groupBy(_.pid).map { case (pid, both) =>
      Strangers.Known(pid, both.map(_.leastBytes).min, both.map(_.chargeBytes).max)
    }
    strangerBytes = Strangers.estimate(card.usedBytes, ours.toList, listed, strangerBytes)

    val roomBytes = card.usableBytes - strangerBytes
    val budgetBytes = after.split.budgetBytes.max(if (budgetGrows) wholeMiB(roomBytes) else 0)
    arbiter.submit(Event.Resized(after.split.copy(budgetBytes), (budgetBytes - roomBytes).max(0)))
    for (worker <- after.workers; usedBytes <- listedAfter.get(worker.pid)) {
      arbiter.submit(Event.Measured(worker.pid, usedBytes, sinceMs))
    }
  }

  private def known(snapshot: Snapshot): Seq[Strangers.Known] =
    Strangers.Known(
      jvmPid,
      snapshot.split.jvmLeastBytes,
      snapshot.split.jvmBytes) +: snapshot.workers.map { w =>
      Strangers.Known(w.pid, if (w.grantBytes == 0) w.chargeBytes else 0, w.chargeBytes)
    }
}
