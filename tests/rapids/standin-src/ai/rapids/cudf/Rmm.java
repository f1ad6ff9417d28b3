package ai.rapids.cudf;

import com.sun.jna.Pointer;
import standin.Cuda;

/** A stand-in for cuDF's allocator. Its getters answer as the real ones do. */
public final class Rmm {
  /** What getPoolSize says before start-up, after shutdown and under pool=NONE. */
  public static final long NO_POOL = -1;

  private static boolean initialized;
  private static long poolBytes = NO_POOL;
  private static Pointer pool;

  private Rmm() {}

  public static synchronized boolean isInitialized() {
    return initialized;
  }

  public static synchronized boolean isPoolingEnabled() {
    return poolBytes != NO_POOL;
  }

  public static synchronized long getPoolSize() {
    return poolBytes;
  }

  /** Takes the whole pool from the current device at once, or nothing for NO_POOL. */
  public static synchronized void initialize(long bytes) {
    if (initialized) {
      throw new IllegalStateException("RMM is already initialized");
    }
    if (bytes != NO_POOL) {
      pool = Cuda.malloc(bytes);
    }
    poolBytes = bytes;
    initialized = true;
  }

  public static synchronized void shutdown() {
    Pointer taken = pool;
    pool = null;
    poolBytes = NO_POOL;
    initialized = false;
    if (taken != null) {
      Cuda.free(taken);
    }
  }
}
