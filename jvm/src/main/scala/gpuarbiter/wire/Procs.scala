package gpuarbiter.wire

import java.io.IOException
import java.nio.charset.StandardCharsets.ISO_8859_1
import java.nio.file.{Files, Paths}

/** Reads Linux's /proc. Where there is none, every process looks gone and idle. */
object Procs {
  private val MsPerClockTick = 10

  /** The fields after the command name, which may hold any character. proc(5) numbers them from 3. */
  private def stat(pid: Int): Option[Int => String] = read(s"/proc/$pid/stat").flatMap { line =>
    val fields = line.substring(line.lastIndexOf(')') + 1).trim.split(' ')
    if (fields.length < 20) None else Some(number => fields(number - 3))
  }

  /**
   * Tells a live process from a later one with its pid. A zombie has given its memory back, unless
   * its other threads are still exiting.
   */
  def startTime(pid: Int): Option[String] =
    stat(pid).filterNot(field => "ZX".contains(field(3)) && field(20).toInt <= 1).map(_(22))

  /** The CPU time of a process and its descendants. */
  def cpuMs(pid: Int, depth: Int = 4): Long = {
    val own = stat(pid).fold(0L)(field => (14 to 17).map(field(_).toLong).sum * MsPerClockTick)
    val children = if (depth == 0) None else read(s"/proc/$pid/task/$pid/children")
    own + children.toList
      .flatMap(_.split(' '))
      .filter(_.nonEmpty)
      .map(c => cpuMs(c.toInt, depth - 1))
      .sum
  }

  private def read(path: String): Option[String] =
    try Some(new String(Files.readAllBytes(Paths.get(path)), ISO_8859_1).trim)
    catch { case _: IOException => None }
}

/** Tells work from the trickle of CPU that idle threads and answering recalls use. */
private[wire] final class CpuMeter(readMs: () => Long) {
  private var markCpuMs = 0L
  private var markMs = Option.empty[Long]

  /** True each time another 50 ms of CPU has been used within 10 s. */
  def worked(nowMs: Long): Boolean = {
    val cpuMs = readMs()
    val expired = markMs.forall(nowMs - _ > 10000)
    val worked = !expired && cpuMs - markCpuMs >= 50
    if (expired || worked || cpuMs < markCpuMs) {
      markCpuMs = cpuMs
      markMs = Some(nowMs)
    }
    worked
  }
}
