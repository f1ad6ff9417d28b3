package gpuarbiter.rapids

import scala.util.Try
import scala.util.control.NonFatal

import org.apache.commons.lang3.exception.ExceptionUtils

import gpuarbiter.budget.Sizes.{MiB, mib, wholeMiB}
import gpuarbiter.budget.Split
import gpuarbiter.device.{AsyncPool, NvmlDevice}

/**
 * A whole loan and its return, on a pool of our own, before RAPIDS starts. Neither RAPIDS nor the
 * driver promises that this works, and a pool of the whole card that cannot lend leaves Python
 * nothing.
 */
object Rehearsal {

  /** Why this executor cannot lend, if it cannot. */
  def obstacle(loader: ClassLoader, ordinal: Int, card: NvmlDevice, split: Split): Option[String] =
    try {
      val rapids = new Internals(loader)
      rapids.useDevice(ordinal)
      rapids.withOwnPool(split.jvmPoolBytes) {
        val pool = new Pool(rapids, ordinal, split.jvmPoolBytes)
        // A driver may trim only an empty pool.
        val fault = rapids.withBlock(wholeMiB(split.jvmFloorBytes / 2).min(128 * MiB).max(512)) {
          _ =>
            // What others do on the card at the same time can spoil a round.
            def attempt() = round(rapids, pool, card, split.lendableBytes)
            attempt().flatMap(_ => attempt()).flatMap(_ => attempt())
        }
        // A pool that is destroyed keeps its memory until its frees have finished, and RAPIDS's is next.
        pool.empty()
        fault.orElse {
          Some(pool.reservedBytes)
            .filter(_ > AsyncPool.ChunkBytes)
            .map(bytes => s"the driver kept ${mib(bytes)} MiB of an empty pool")
        }
      }
    } catch {
      case e @ (_: NoSuchMethodException | _: NoSuchFieldException | _: ClassNotFoundException) =>
        Some(s"this release of RAPIDS lacks ${e.getMessage}")
      case e @ (NonFatal(_) | _: LinkageError) =>
        Some(s"a trial loan failed with ${ExceptionUtils.getRootCauseMessage(e)}")
    }

  private def round(rapids: Internals, pool: Pool, card: NvmlDevice, bytes: Long) = {
    def fits(bytes: Long) = Try(rapids.withBlock(bytes)(identity)).isSuccess
    def limitHolds = {
      val roomBytes = pool.limitBytes - rapids.allocatedBytes
      fits(roomBytes) && !fits(roomBytes + MiB)
    }
    val freeBytes = card.memory().freeBytes
    val duringLoan =
      try {
        pool.lend(bytes, spill = _ => 0)
        val freedBytes = card.memory().freeBytes - freeBytes
        if (pool.lentBytes < bytes)
          Some(s"the driver would not trim the pool below ${mib(pool.reservedBytes)} MiB")
        else if (freedBytes < bytes - 2 * AsyncPool.ChunkBytes)
          Some(s"trimming ${mib(bytes)} MiB off the pool freed ${mib(freedBytes)} on the card")
        else if (!limitHolds) Some("the pool's limit did not fall")
        else None
      } finally pool.lend(0, spill = _ => 0)
    // This also fills the pool for the next round.
    if (limitHolds) duringLoan else Some("the pool's limit did not come back")
  }
}
