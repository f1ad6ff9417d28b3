package gpuarbiter.device

import com.sun.jna.{Memory, Native, Pointer}
import com.sun.jna.ptr.{IntByReference, PointerByReference}

import gpuarbiter.ledger.CardMemory

/** One GPU or MIG slice, as NVML sees it. Reading it creates no CUDA context. */
final class NvmlDevice private[device] (nvml: NativeCalls, handle: Pointer, val uuid: String) {

  def name: String = {
    val text = new Array[Byte](96)
    nvml.call("nvmlDeviceGetName", handle, text, text.length)
    Native.toString(text)
  }

  /** Old drivers have only v1, which counts their reserve as used. */
  def memory(): CardMemory = {
    val info = new Memory(40)
    info.setInt(0, 40 | 2 << 24) // The struct's size and version.
    if (nvml.succeeds("nvmlDeviceGetMemoryInfo_v2", handle, info)) {
      CardMemory(info.getLong(8), info.getLong(16), info.getLong(24))
    } else {
      nvml.call("nvmlDeviceGetMemoryInfo", handle, info)
      CardMemory(info.getLong(0), 0, info.getLong(8))
    }
  }

  /** Bytes in use by pid, where the driver tells. */
  def processes(): Map[Int, Long] = {
    val most = 1024
    val records = new Memory(most * 24L)
    val readings = Iterator("_v3" -> 24L, "_v2" -> 24L, "" -> 16L).flatMap { case (version, size) =>
      val count = new IntByReference(most)
      if (!nvml.succeeds(s"nvmlDeviceGetComputeRunningProcesses$version", handle, count, records))
        None
      else
        Some((0 until count.getValue).map(i =>
          records.getInt(i * size) -> records.getLong(i * size + 8)))
    }
    // "Not available" reads as -1.
    if (readings.hasNext) readings.next().filter(_._2 > 0).toMap else Map.empty
  }
}

object Nvml {

  /** Finds a GPU by the UUID that CUDA gives it. */
  def device(cudaUuid: String): NvmlDevice = {
    val nvml = new NativeCalls("libnvidia-ml.so.1")
    val handle = new PointerByReference
    nvml.call("nvmlInit_v2")
    Seq(s"GPU-$cudaUuid", s"MIG-$cudaUuid")
      .find(nvml.succeeds("nvmlDeviceGetHandleByUUID", _, handle))
      .map(new NvmlDevice(nvml, handle.getValue, _))
      .getOrElse(throw new DeviceException(s"NVML does not know GPU-$cudaUuid"))
  }
}
