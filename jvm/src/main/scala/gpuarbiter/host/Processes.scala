package gpuarbiter.host

import java.io.IOException
import java.lang.management.ManagementFactory
import java.nio.charset.StandardCharsets.ISO_8859_1
import java.nio.file.{Files, Paths}

import scala.util.Try

/** Reads Linux's /proc. Where there is none, every process looks gone and idle. */
object Processes {
  private val MaxDepth = 32
  private val MsPerClockTick = 10

  lazy val own: Int = ManagementFactory.getRuntimeMXBean.getName.takeWhile(_ != '@').toInt

  /** Processes mean the same to two processes only if they have this in common. Empty if unknown. */
  lazy val namespace: String =
    Try(Files.readSymbolicLink(Paths.get("/proc/self/ns/pid")).toString).getOrElse("")

  /** A process, its parent, and so on. Empty if /proc does not show it. */
  def lineage(pid: Int, depth: Int = MaxDepth): List[Int] =
    stat(pid)
      .filter(_ => depth > 0)
      .toList
      .flatMap(field => pid :: lineage(field(4).toInt, depth - 1))

  /** Those that its main thread started. */
  def children(pid: Int): List[Int] =
    read(pid, s"task/$pid/children").toList.flatMap(_.split(' ')).filter(_.nonEmpty).map(_.toInt)

  /**
   * Spark's Python worker among a JVM's descendants, which are given from its child down. The first
   * that Spark started is a worker, unless it is the daemon that forked the next.
   */
  def pythonWorker(descendants: List[Int]): Option[Int] = {
    val sparks =
      descendants.filter(read(_, "environ").exists(_.contains("PYTHON_WORKER_FACTORY_SECRET=")))
    val forked = sparks.zip(sparks.drop(1)).collectFirst {
      case (parent, child) if read(parent, "cmdline") == read(child, "cmdline") => child
    }
    forked.orElse(sparks.headOption)
  }

  /** A process's parent, and so on up to this JVM's Python worker. Empty if none started it. */
  def ancestorsUpToWorker(pid: Int): List[Int] = {
    val descendants = lineage(pid).takeWhile(_ != own).reverse
    val worker = pythonWorker(descendants).filter(_ => lineage(pid).contains(own))
    descendants.dropWhile(!worker.contains(_)).dropRight(1).reverse
  }

  /**
   * Tells a live process from a later one with its pid. A zombie is not alive, unless its other
   * threads are still exiting.
   */
  def startTime(pid: Int): Option[String] =
    stat(pid).filterNot(field => "ZX".contains(field(3)) && field(20).toInt <= 1).map(_(22))

  /** The CPU time of a process and its descendants. */
  def cpuMs(pid: Int, depth: Int = 4): Long = {
    val own = stat(pid).fold(0L)(field => (14 to 17).map(field(_).toLong).sum * MsPerClockTick)
    own + (if (depth == 0) 0 else children(pid).map(cpuMs(_, depth - 1)).sum)
  }

  /** The fields after the command name, which may hold any character. proc(5) numbers them from 3. */
  private def stat(pid: Int): Option[Int => String] = read(pid, "stat").flatMap { line =>
    val fields = line.substring(line.lastIndexOf(')') + 1).trim.split(' ')
    if (fields.length < 20) None else Some(number => fields(number - 3))
  }

  private def read(pid: Int, file: String): Option[String] =
    try Some(new String(Files.readAllBytes(Paths.get(s"/proc/$pid/$file")), ISO_8859_1).trim)
    catch { case _: IOException => None }
}
