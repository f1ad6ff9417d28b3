package gpuarbiter.device

import java.lang.management.ManagementFactory
import java.nio.charset.StandardCharsets.ISO_8859_1
import java.nio.file.{Files, Paths}

import scala.util.Try

/** Tells whose process a pid is. */
object Pids {
  private val MaxDepth = 32

  lazy val own: Int = ManagementFactory.getRuntimeMXBean.getName.takeWhile(_ != '@').toInt

  /** Pids mean the same to two processes only if they have this in common. Empty if unknown. */
  lazy val namespace: String =
    Try(Files.readSymbolicLink(Paths.get("/proc/self/ns/pid")).toString).getOrElse("")

  /** A process and its ancestors. Empty if /proc does not show it. */
  def lineage(pid: Int): Set[Int] = {
    def walk(pid: Int, depth: Int): Set[Int] =
      parent(pid).filter(_ => depth > 0).fold(Set.empty[Int])(walk(_, depth - 1) + pid)
    walk(pid, MaxDepth)
  }

  private def parent(pid: Int): Option[Int] = Try {
    val stat = new String(Files.readAllBytes(Paths.get(s"/proc/$pid/stat")), ISO_8859_1)
    stat.substring(stat.lastIndexOf(')') + 2).split(' ')(1).toInt
  }.toOption
}
