package gpuarbiter.device

import java.nio.ByteBuffer
import java.util.UUID

import com.sun.jna.ptr.IntByReference

/** The CUDA driver's view of the GPUs. Nothing here creates a context. */
object Cuda {

  /** The UUIDs that this process sees, by ordinal, without NVML's "GPU-" or "MIG-". */
  def visibleUuids(): IndexedSeq[String] = {
    val cuda = new NativeCalls("libcuda.so.1")
    val count = new IntByReference
    cuda.call("cuInit", 0)
    cuda.call("cuDeviceGetCount", count)
    (0 until count.getValue).map { ordinal =>
      val device = new IntByReference
      val uuid = new Array[Byte](16)
      cuda.call("cuDeviceGet", device, ordinal)
      // Only v2 names a MIG slice rather than its card.
      if (!cuda.succeeds("cuDeviceGetUuid_v2", uuid, device.getValue)) {
        cuda.call("cuDeviceGetUuid", uuid, device.getValue)
      }
      val bytes = ByteBuffer.wrap(uuid)
      new UUID(bytes.getLong, bytes.getLong).toString
    }
  }
}
