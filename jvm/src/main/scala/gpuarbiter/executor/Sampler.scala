package gpuarbiter.executor

import gpuarbiter.budget.Bounds
import gpuarbiter.device.{DeviceException, Gpu}
import gpuarbiter.faults.Retried
import gpuarbiter.host.{Occupancy, Processes, Reservation}
import gpuarbiter.ledger.{Event, Reading, Timing}
import gpuarbiter.server.Arbiter

/**
 * Reads the card for the ledger: twice a second, and whenever the ledger wants it.
 *
 * @param neighbours reads the other executors' reservations on it
 * @param pool what the RAPIDS pool has on the card, if it lends
 */
final class Sampler(
    gpu: Gpu,
    place: String,
    arbiter: Arbiter,
    warn: String => Unit,
    neighbours: () => Seq[Reservation] = () => Nil,
    pool: () => Option[Bounds] = () => None) {
  import Sampler._

  private val thread = new Thread(() => while (running) pauseAndSample(), "gpu-arbiter-sampler")
  thread.setDaemon(true)
  @volatile private var running = true
  private var pidsShown = false
  private val retried = new Retried(s"read $place")({ e =>
    arbiter.submit(Event.ReadingsEnded)
    warn(s"Workers on $place are taken at their word until NVML works again: $e")
  })

  /** Takes the first reading before it returns. */
  def start(): Unit = {
    retried(sample())
    thread.start()
  }

  def close(): Unit = running = false

  private def pauseAndSample(): Unit = {
    if (retried.failing) Thread.sleep(RetryMs)
    else arbiter.awaitWantsReading(Timing.SampleMs)
    // The ledger compares whole milliseconds, and this reading must begin after what prompted it.
    Thread.sleep(1)
    if (running) retried(sample())
  }

  /** Workers are surveyed on both sides of the reading, to tell their capped memory from the rest. */
  private def sample(): Unit = {
    val beganMs = arbiter.nowMs
    val before = arbiter.survey(SurveyMs)
    val poolBefore = pool()
    val now = Occupancy.read(gpu, neighbours())
    val poolUse = for (first <- poolBefore; second <- pool()) yield first.span(second)
    val after = arbiter.survey(SurveyMs)
    val capped = for ((pid, first) <- before; second <- after.get(pid)) yield {
      val mostBytes = first.heldBytes.max(second.heldBytes).max(second.peakBytes)
      val held = Bounds(first.leastBytes.min(second.leastBytes).min(mostBytes), mostBytes)
      pid -> Reading.Capped(held, second.liveBytes, second.managedBytes)
    }
    val workers = arbiter.liveWorkers()
    val listed = ours(now, workers)
    val parents = workers.filter(listed.isEmpty && Processes.children(_).nonEmpty)
    arbiter.submit(
      Event.CardRead(
        Reading(beganMs, now.card, listed, capped, parents, now.neighbourUse, poolUse)))
    arbiter.read(_.takeWarnings()).foreach(warn)
  }

  /** A container may list no pids, or the host's, so they count once one of ours has been listed. */
  private def ours(now: Occupancy, workers: Set[Int]): Option[Reading.Listed] = {
    if (pidsShown && now.listed.isEmpty) throw new DeviceException("NVML lists no processes")
    val listed = now.of(Processes.own, workers)
    val hasOurs = listed.jvmBytes > 0 || listed.workers.nonEmpty
    pidsShown = hasOurs || pidsShown && now.allVisible
    Some(listed).filter(_ => pidsShown)
  }
}

private object Sampler {
  private val SurveyMs = 50L
  private val RetryMs = 100L
}
