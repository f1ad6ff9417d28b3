package gpuarbiter.device

import com.sun.jna.NativeLibrary

/** A GPU library is missing, or one of its calls failed. */
final class DeviceException(message: String) extends Exception(message)

/** Calls into a C library whose functions return 0 on success. */
private[device] final class NativeCalls(libraryName: String) {
  private val library =
    try NativeLibrary.getInstance(libraryName)
    catch {
      case _: LinkageError =>
        throw new DeviceException(NativeCalls.jnaFault.getOrElse(s"$libraryName cannot be loaded"))
    }

  /** The function's status, or `None` if the driver is too old to have it. */
  def status(function: String, arguments: Any*): Option[Int] =
    try Some(library.getFunction(function).invokeInt(arguments.map(_.asInstanceOf[AnyRef]).toArray))
    catch { case _: UnsatisfiedLinkError => None }

  def succeeds(function: String, arguments: Any*): Boolean =
    status(function, arguments: _*).contains(0)

  def call(function: String, arguments: Any*): Unit = status(function, arguments: _*) match {
    case Some(0) =>
    case Some(code) => throw new DeviceException(s"$function failed with error $code")
    case None => throw new DeviceException(s"$libraryName has no $function")
  }
}

private object NativeCalls {

  /** JNA first unpacks a library of its own, and with that no other can be loaded either. */
  private def jnaFault: Option[String] =
    try {
      NativeLibrary.getProcess
      None
    } catch {
      case _: LinkageError =>
        Some(
          "JNA cannot load its own library. It unpacks that under XDG_CACHE_HOME or ~/.cache, " +
            "which may be mounted noexec. Add -Djna.tmpdir=<a folder that allows programs> to " +
            "spark.executor.extraJavaOptions, or in local mode to the driver's")
    }
}
