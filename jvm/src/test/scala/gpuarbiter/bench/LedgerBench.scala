package gpuarbiter.bench

import java.lang.management.ManagementFactory

import gpuarbiter.budget.{JvmUse, Split}
import gpuarbiter.budget.Sizes.MiB
import gpuarbiter.ledger._
import gpuarbiter.server.{Arbiter, Peer, Server}

/** The JVM's rows of `make bench`. Each line of output is a name and its samples. */
object LedgerBench {
  def main(args: Array[String]): Unit = {
    val rounds = List.fill(12)((decisionMicros(26), decisionMicros(256))).drop(3)
    println(s"few ${rounds.map(_._1).mkString(" ")}")
    println(s"many ${rounds.map(_._2).mkString(" ")}")
    heapMiBAfter(1) // Loads Jackson and the logger, which an executor already has.
    println(s"heap ${heapMiBAfter(1000000)}")
  }

  private val split = Split(14000 * MiB, 0, 600 * MiB, JvmUse.Absent, 0)

  private def task(id: Long) = TaskInfo(id, StageId((id / 100).toInt, 0), 0, 8, 0)

  /** A warm worker asks again and is granted, while `waiters` others that do not fit are weighed. */
  private def decisionMicros(waiters: Int): Double = {
    val ledger = new Ledger(split, "the benchmark", Long.MaxValue)
    def ask(pid: Int, id: Long, mb: Long) = {
      val request = Ask(id, "udf", "", Size.Exactly(mb * MiB), 0, None)
      ledger.handle(Event.Asked(pid, pid.toLong, request, Usage(0, 0, 0)), 0)
    }
    (0 to waiters).foreach { pid =>
      ledger.handle(Event.TaskStarted(task(pid.toLong)), 0)
      ask(pid, 0, 8000)
    }
    val count = 3000
    val startNanos = System.nanoTime()
    (1 to count).foreach(id => require(ask(0, id.toLong, 8000).head.isInstanceOf[Decision.Grant]))
    (System.nanoTime() - startNanos) / 1000.0 / count
  }

  /** What the real server keeps after so many leases, each in a new task and under a new name. */
  private def heapMiBAfter(leases: Int): Double = {
    def usedBytes = {
      System.gc()
      ManagementFactory.getMemoryMXBean.getHeapMemoryUsage.getUsed
    }
    val beforeBytes = usedBytes
    val reclaimer = new Arbiter.Reclaimer {
      def retire(pid: Int): Unit = ()
      def preempt(taskId: Long, reason: String): Unit = ()
      def fail(fault: Throwable): Unit = fault.printStackTrace()
    }
    val arbiter = new Arbiter(new Ledger(split, "the benchmark", Long.MaxValue), reclaimer)
    val server = new Server(arbiter)
    server.start()
    val worker = new Peer(server.port)
    (1 to leases).foreach { id =>
      val token = arbiter.startTask(task(id.toLong), () => false)
      require(worker.send(Peer.ask(token, Int.MaxValue, 1000, id)).next().contains("grant"))
      arbiter.submit(Event.Surveyed(Map(s"udf$id" -> LeaseStats(1, MiB, MiB, 0))))
      arbiter.endTask(token)
    }
    val keptBytes = usedBytes - beforeBytes
    server.close()
    keptBytes.toDouble / MiB
  }
}
