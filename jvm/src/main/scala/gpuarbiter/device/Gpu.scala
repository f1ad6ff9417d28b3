package gpuarbiter.device

import gpuarbiter.ledger.CardMemory

/**
 * The GPU that an executor uses.
 *
 * @param ordinal its CUDA ordinal in this process; none in a dry run, where there is no GPU
 * @param atStart its memory when it was found
 * @param nvml none if its size was declared
 */
final case class Gpu(
    name: String,
    uuid: Option[String],
    ordinal: Option[Int],
    atStart: CardMemory,
    nvml: Option[NvmlDevice])

object Gpu {

  /** Finds the GPU at a CUDA ordinal, or says why there is none. */
  def find(ordinal: Int, declaredBytes: Option[Long]): Either[String, Gpu] = {
    def declared(uuid: Option[String], why: String) = declaredBytes.toRight(why).map { bytes =>
      Gpu(
        "declared GPU",
        uuid.map("GPU-" + _),
        uuid.map(_ => ordinal),
        CardMemory(bytes, 0, bytes),
        None)
    }
    attempt(Cuda.visibleUuids().lift(ordinal)) match {
      case Left(why) => declared(None, why)
      case Right(None) => declared(None, s"CUDA sees no device $ordinal")
      case Right(Some(uuid)) =>
        attempt {
          val device = Nvml.device(uuid)
          Gpu(device.name, Some(device.uuid), Some(ordinal), device.memory(), Some(device))
        }.left.flatMap(declared(Some(uuid), _))
    }
  }

  private def attempt[T](call: => T): Either[String, T] =
    try Right(call)
    catch { case e: DeviceException => Left(e.getMessage) }
}
