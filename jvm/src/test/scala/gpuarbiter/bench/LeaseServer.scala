package gpuarbiter.bench

import scala.io.Source

import gpuarbiter.device.Gpu
import gpuarbiter.ledger._
import gpuarbiter.ledger.Sizes.{MiB, mib}
import gpuarbiter.wire.{Arbiter, Protocol, Server}

/**
 * The real lease server without Spark, for `make gpu-check`. It takes the context size in MiB, and
 * prints the GPU's UUID and Python's part. Then it starts a task for each line that it reads, and
 * prints its ticket.
 */
object LeaseServer extends Arbiter.Reclaimer {
  // The check's workers exit by themselves.
  def retire(pid: Int): Unit = ()
  def preempt(taskId: Long, reason: String): Unit = ()

  def main(args: Array[String]): Unit = {
    val gpu = Gpu.find("0", None).fold(why => sys.error(why), identity)
    val split = Split(gpu.atStart.freeBytes, 512 * MiB, args(0).toLong * MiB, JvmUse.Absent, 0)
    val arbiter = new Arbiter(new Ledger(split, gpu.name, stallTimeoutMs = 60000), this)
    val server = new Server(arbiter)
    server.start()
    println(s"${gpu.uuid.mkString} ${mib(split.pythonBytes)}")
    Source.stdin.getLines().zipWithIndex.foreach { case (_, id) =>
      val token =
        arbiter.startTask(TaskInfo(id.toLong, StageId(0, 0), 0, 4, 0), () => false, () => 0L)
      val visible = sys.env.get("CUDA_VISIBLE_DEVICES")
      println(
        Protocol.ticket(server.port, token, gpu.uuid, gpu.ordinal, visible, observing = false))
    }
  }
}
