package gpuarbiter.device

import java.io.{File, IOException}
import java.nio.ByteBuffer
import java.nio.file.Paths
import java.util.UUID
import java.util.concurrent.TimeUnit

import scala.io.Source

import com.sun.jna.ptr.IntByReference

/** The CUDA driver's view of the GPUs. Nothing here creates a context. */
object Cuda {
  val Visible = "CUDA_VISIBLE_DEVICES"

  private val ChildTimeoutS = 60L
  private val ChildPrefix = "visible "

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

  /** The same from a short-lived JVM, since starting CUDA fixes what a process sees for good. */
  def visibleUuidsOfChild(): IndexedSeq[String] = {
    def failed(why: String) = new DeviceException(s"the JVM that lists CUDA's devices $why")
    val classPath = Seq[Class[_]](getClass, classOf[IntByReference], classOf[Option[_]])
      .map(c => new File(c.getProtectionDomain.getCodeSource.getLocation.toURI))
      .mkString(File.pathSeparator)
    val java = Paths.get(sys.props("java.home"), "bin", "java").toString
    val paths = Seq("java.io.tmpdir", "jna.tmpdir", "jna.library.path")
      .flatMap(key => sys.props.get(key).map(value => s"-D$key=$value"))
    val command =
      Seq(java, "-Xmx32m", "-cp", classPath) ++ paths :+ getClass.getName.stripSuffix("$")
    val child =
      try new ProcessBuilder(command: _*).redirectError(ProcessBuilder.Redirect.INHERIT).start()
      catch { case e: IOException => throw failed(s"did not start: ${e.getMessage}") }
    try {
      if (!child.waitFor(ChildTimeoutS, TimeUnit.SECONDS)) throw failed("did not answer")
      if (child.exitValue != 0) throw failed(s"exited with code ${child.exitValue}")
      val lines = Source.fromInputStream(child.getInputStream, "ISO-8859-1").getLines()
      lines.filter(_.startsWith(ChildPrefix)).map(_.stripPrefix(ChildPrefix)).toVector
    } finally child.destroyForcibly()
  }

  /** That child. */
  def main(arguments: Array[String]): Unit = visibleUuids().foreach(id => println(ChildPrefix + id))
}
