package gpuarbiter.executor

import java.io.File
import java.nio.charset.StandardCharsets.UTF_8
import java.nio.file.{Files, Path, Paths}
import java.util.zip.ZipFile

import scala.collection.JavaConverters._

import org.apache.commons.io.FileUtils
import org.apache.spark.{SparkEnv, SparkFiles, TaskContext}

import gpuarbiter.faults.OptionalPart
import gpuarbiter.host.Processes
import gpuarbiter.server.{Protocol, TicketServer}

/**
 * What the executor gives to every Python process below it: the package, a way to its task's
 * ticket, and under `autoLease` the start-up hook. All are in one folder on PYTHONPATH, which only
 * the executor's user can read. See docs/internals/protocol.md.
 */
private[executor] final class PythonSide(
    autoLease: Boolean,
    name: String,
    open: String => Either[String, Protocol.Address],
    driver: DriverLink) {
  private val environment = new ChildEnvironment
  private var folder = Option.empty[Path]
  private var tickets = Option.empty[TicketServer]
  @volatile private var hook = Option.empty[HookCheck]

  private val hookOff = s"Automatic leases are off on $name"
  private val childrenOff = s"Child processes of tasks on $name cannot take leases"
  private val checking =
    new OptionalPart(s"Automatic leases on $name will not be checked", driver.warn)
  private val finding = new OptionalPart(childrenOff, driver.warn)

  def start(): Unit = new OptionalPart(if (autoLease) hookOff else childrenOff, driver.warn)({
    val root = Paths.get(SparkFiles.getRootDirectory()).toAbsolutePath.normalize
    val made = Files.createTempDirectory(root, "gpu-arbiter-")
    folder = Some(made)
    unpack("gpu_arbiter/", made.resolve("gpu_arbiter"))
    if (autoLease) unpack("startup/", made)

    val server = new TicketServer(ticketOf, open, e => driver.warn(s"$childrenOff: $e"))
    tickets = Some(server)
    Files.write(made.resolve("executor.json"), server.address.getBytes(UTF_8))

    environment.set("GPU_ARBITER_FOLDER", made.toString)
    environment.prepend("PYTHONPATH", made.toString, File.pathSeparator)
    if (autoLease) {
      // A `sitecustomize` on spark.executorEnv.PYTHONPATH shadows ours. This imports the hook too.
      environment.prepend("PYTHONWARNINGS", "ignore::gpu_arbiter_hook.Never", ",")
      hook = Some(new HookCheck(made, name, driver.warn))
    }
  })

  /** On the task's thread, as it starts. */
  def watch(task: TaskContext): Unit = hook.foreach { check =>
    check.taskStarted(task.taskAttemptId())
    var failed = false // Spark 3.4 has no `isFailed`.
    task.addTaskFailureListener((_: TaskContext, _: Throwable) => failed = true)
    task.addTaskCompletionListener[Unit] { _ =>
      def started = SparkInternals.hasStartedPython(SparkEnv.get)
      checking(check.taskEnded(task.taskAttemptId(), !task.isInterrupted() && !failed, started))
    }
  }

  def close(): Unit = {
    environment.restore()
    tickets.foreach(_.close())
    folder.foreach(path => FileUtils.deleteQuietly(path.toFile))
  }

  private def ticketOf(pid: Int): Option[String] =
    finding(SparkInternals.tasksOfWorkers(SparkEnv.get)).flatMap { tasks =>
      val task = Processes.lineage(pid).drop(1).find(tasks.contains).map(tasks)
      task.flatMap(context => Option(context.getLocalProperty(Protocol.TicketProperty)))
    }

  private def unpack(prefix: String, target: Path): Unit = {
    val jar = new ZipFile(new File(getClass.getProtectionDomain.getCodeSource.getLocation.toURI))
    try
      jar.entries.asScala.filter(e => e.getName.startsWith(prefix) && !e.isDirectory).foreach {
        entry =>
          val file = target.resolve(entry.getName.stripPrefix(prefix)).toFile
          FileUtils.copyInputStreamToFile(jar.getInputStream(entry), file)
      }
    finally jar.close()
  }
}
