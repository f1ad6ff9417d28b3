package gpuarbiter.rapids

import java.lang.reflect.InvocationTargetException

import gpuarbiter.device.AsyncPool

/**
 * RAPIDS's pool, with a limit that can be moved. Only a thread that is not registered with
 * RAPIDS may create it or call `lend`, or RAPIDS would count the loan as that task's memory.
 */
private[rapids] final class Pool(rapids: Internals, ordinal: Int, val sizeBytes: Long) {
  private val chain = rapids.chain
  require(
    chain.count(
      _ == "RmmLimitingResourceAdaptor") == 1 && chain.last == "RmmCudaAsyncMemoryResource",
    s"it is not one limiter over an async pool, but ${chain.mkString(" over ")}"
  )

  private val async = rapids.withBlock(Pool.AlignmentBytes)(new AsyncPool(ordinal, _))

  @volatile private var takenBytes = 0L

  def limitBytes: Long = sizeBytes - takenBytes

  def reservedBytes: Long = async.reservedBytes

  /** What RAPIDS neither has nor can take. The headroom absorbs the last chunk. */
  def lentBytes: Long = takenBytes - excessBytes

  private def excessBytes: Long =
    Some(reservedBytes - limitBytes).filter(_ > AsyncPool.ChunkBytes).getOrElse(0)

  /**
   * Moves the loan towards `bytes`. It may stop short, and can be called again.
   *
   * @param spill frees up to so many bytes of the pool, and returns how many
   */
  def lend(bytes: Long, spill: Long => Long): Unit = {
    val beforeBytes = takenBytes
    if (bytes < beforeBytes) {
      // If a call fails, it is taken to have gone RAPIDS's way, so the bytes never have two owners.
      takenBytes = bytes
      rapids.raiseLimit(beforeBytes - bytes)
    }
    while (takeRoom(bytes) && spill(bytes - takenBytes) > 0) {}
    if (takenBytes != beforeBytes) async.keep(limitBytes)
    // A pool can also reserve far more than its limit allows it to use.
    if (excessBytes > 0) async.trimTo(limitBytes)
    if (bytes > 0 && excessBytes > 0 && spill(excessBytes) > 0) async.trimTo(limitBytes)
  }

  /** Gives the card all that is not in use. */
  def empty(): Unit = async.trimTo(0)

  /** Lowers the limit as far as RAPIDS's use allows, and returns whether a spill would help. */
  private def takeRoom(wantedBytes: Long): Boolean = {
    val roomBytes = (limitBytes - rapids.allocatedBytes) / Pool.AlignmentBytes * Pool.AlignmentBytes
    val bytes = roomBytes.min(wantedBytes - takenBytes)
    (bytes <= 0 || lowerLimit(bytes)) && takenBytes < wantedBytes
  }

  /**
   * An allocation that is on its way from the limiter to the pool is not yet in `allocatedBytes`.
   * Only the limiter knows of it, so the last few bytes are taken by way of an allocation.
   */
  private def lowerLimit(bytes: Long): Boolean = {
    var lowered = false
    rapids.raiseLimit(Pool.AlignmentBytes - bytes)
    try
      rapids.withBlock(Pool.AlignmentBytes) { _ =>
        rapids.raiseLimit(-Pool.AlignmentBytes)
        lowered = true
      }
    catch { case e: InvocationTargetException if e.getCause.isInstanceOf[OutOfMemoryError] => }
    finally if (lowered) takenBytes += bytes else rapids.raiseLimit(bytes - Pool.AlignmentBytes)
    lowered
  }
}

private object Pool {
  private val AlignmentBytes = 512L
}
