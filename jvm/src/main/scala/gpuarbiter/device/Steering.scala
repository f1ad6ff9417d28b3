package gpuarbiter.device

/**
 * Hides all GPUs but one from this JVM's CUDA, and so from RAPIDS, which takes the first it sees.
 * `System.getenv` and Python workers keep the environment that the JVM started with.
 */
object Steering {
  private var steered = false

  /** Starts CUDA. False if it had started already, on another GPU. */
  def steer(uuid: String): Boolean = synchronized {
    steered = true
    Libc.call("setenv", Cuda.Visible, uuid, 1)
    val arrived =
      try Cuda.visibleUuids().headOption.exists(uuid.endsWith)
      catch { case _: DeviceException => false }
    if (!arrived) undo()
    arrived
  }

  def undo(): Unit = synchronized {
    if (steered) sys.env.get(Cuda.Visible) match {
      case Some(list) => Libc.call("setenv", Cuda.Visible, list, 1)
      case None => Libc.call("unsetenv", Cuda.Visible)
    }
    steered = false
  }
}
