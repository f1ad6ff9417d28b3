package standin;

import com.sun.jna.Library;
import com.sun.jna.Native;
import com.sun.jna.Pointer;
import com.sun.jna.ptr.IntByReference;
import com.sun.jna.ptr.LongByReference;
import com.sun.jna.ptr.PointerByReference;

/** The CUDA runtime calls that taking a pool needs. Any failure is an IllegalStateException. */
public final class Cuda {
  interface Cudart extends Library {
    int cudaGetDeviceCount(IntByReference count);

    int cudaSetDevice(int ordinal);

    int cudaMemGetInfo(LongByReference freeBytes, LongByReference totalBytes);

    int cudaMalloc(PointerByReference pointer, long bytes);

    int cudaFree(Pointer pointer);

    String cudaGetErrorString(int status);
  }

  static final class Memory {
    final long freeBytes;
    final long totalBytes;

    Memory(long freeBytes, long totalBytes) {
      this.freeBytes = freeBytes;
      this.totalBytes = totalBytes;
    }
  }

  private static final Cudart CUDART = Native.load("libcudart.so.13", Cudart.class);

  private Cuda() {}

  static int deviceCount() {
    IntByReference count = new IntByReference();
    check("cudaGetDeviceCount", CUDART.cudaGetDeviceCount(count));
    return count.getValue();
  }

  /** Makes the device current and creates this process's context on it. */
  static void open(int ordinal) {
    check("cudaSetDevice(" + ordinal + ")", CUDART.cudaSetDevice(ordinal));
    free(Pointer.NULL);
  }

  static Memory memory() {
    LongByReference free = new LongByReference();
    LongByReference total = new LongByReference();
    check("cudaMemGetInfo", CUDART.cudaMemGetInfo(free, total));
    return new Memory(free.getValue(), total.getValue());
  }

  public static Pointer malloc(long bytes) {
    PointerByReference pointer = new PointerByReference();
    check("cudaMalloc(" + bytes + ")", CUDART.cudaMalloc(pointer, bytes));
    return pointer.getValue();
  }

  public static void free(Pointer pointer) {
    check("cudaFree", CUDART.cudaFree(pointer));
  }

  private static void check(String call, int status) {
    if (status != 0) {
      throw new IllegalStateException(call + " failed: " + CUDART.cudaGetErrorString(status));
    }
  }
}
