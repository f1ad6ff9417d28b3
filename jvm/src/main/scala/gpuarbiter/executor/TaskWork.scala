package gpuarbiter.executor

import java.lang.management.ManagementFactory

import scala.collection.concurrent.TrieMap

import org.apache.spark.TaskContext

import gpuarbiter.faults.OptionalPart
import gpuarbiter.server.CpuMeter

/** Tells which tasks are at work in the JVM. Their work keeps a wait from counting as a stall. */
private[executor] final class TaskWork(place: String, warn: String => Unit) {
  private val tasks = TrieMap.empty[Long, (Thread, CpuMeter)]
  private val finding =
    new OptionalPart(s"On $place, work on a task's other threads will not count as progress", warn)

  def watch(context: TaskContext, thread: Thread): Unit = {
    tasks(context.taskAttemptId()) = thread -> new CpuMeter
    context.addTaskCompletionListener[Unit](_ => tasks -= context.taskAttemptId())
  }

  def worked(nowMs: Long): List[Long] = {
    val threads = finding(SparkInternals.threadsOfTasks()).getOrElse(Map.empty)
    def cpuMs(thread: Thread) =
      ManagementFactory.getThreadMXBean.getThreadCpuTime(thread.getId) / 1000000
    tasks.toList.collect {
      case (id, (own, meter))
          if meter.worked(threads.getOrElse(id, List(own)).map(cpuMs).sum, nowMs) =>
        id
    }
  }
}
