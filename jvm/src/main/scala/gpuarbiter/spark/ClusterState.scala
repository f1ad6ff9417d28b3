package gpuarbiter.spark

import scala.collection.mutable

import com.fasterxml.jackson.databind.ObjectMapper

import gpuarbiter.ledger.{BarrierWait, JvmUse}
import gpuarbiter.ledger.Sizes.mib
import gpuarbiter.spark.Messages.{State, Verdict}

/** The driver's picture of every executor's GPUs: the last state that each sent. */
private[spark] final class ClusterState {
  private val states = mutable.LinkedHashMap.empty[(String, Option[String]), State]
  private val barrierWaits = mutable.HashMap.empty[(String, Option[String]), (BarrierWait, Long)]

  /** An executor with waiters reports twice a second, so an older wait may be over. */
  private val FreshMs = 2000L

  /** Records a state, and tells the sender if it must give way to break a knot of barrier stages. */
  def update(state: State, nowMs: Long): Verdict = synchronized {
    val key = (state.executorId, state.gpuUuid)
    states(key) = state
    barrierWaits -= key
    val givingWay = state.barrierWait.filter { own =>
      barrierWaits(key) = (own, nowMs)
      val fresh = barrierWaits.values.collect {
        case (wait, atMs) if nowMs - atMs < FreshMs => wait
      }
      BarrierWait.mustGiveWay(own, fresh.toList)
    }
    Verdict(givingWay.toSet[BarrierWait].flatMap(_.holding))
  }

  def remove(executorId: String): Unit = synchronized {
    val keys = states.keys.filter(_._1 == executorId).toList
    states --= keys
    barrierWaits --= keys
  }

  def json: String = {
    val root = new ObjectMapper().createArrayNode()
    synchronized(states.values.toList).foreach { state =>
      import state.snapshot
      import snapshot.split
      val gpu = root
        .addObject()
        .put("executor_id", state.executorId)
        .put("host", state.host)
        .put("name", state.gpuName)
        .put("uuid", state.gpuUuid.orNull)
        .put("budget_mb", mib(split.budgetBytes))
        .put("headroom_mb", mib(split.headroomBytes))
        .put("jvm_context_mb", mib(split.jvmContextBytes))
        .put("jvm_pool_mb", mib(split.jvmPoolBytes))
        .put("jvm_uncapped", split.jvm == JvmUse.Uncapped)
        .put("python_mb", mib(split.pythonBytes))
        .put("largest_lease_mb", mib(split.largestLeaseBytes))
        .put("stranger_mb", mib(snapshot.strangerBytes))
      val holders = gpu.putArray("holders")
      snapshot.workers.filter(_.chargeBytes > 0).foreach { worker =>
        holders
          .addObject()
          .put("pid", worker.pid)
          .put("name", worker.leaseName)
          .put("task_id", worker.task.map(t => Long.box(t.id)).orNull)
          .put("stage_id", worker.task.map(t => Int.box(t.stage.id)).orNull)
          .put("grant_mb", mib(worker.grantBytes))
          .put("held_mb", mib(worker.heldBytes))
          .put("charge_mb", mib(worker.chargeBytes))
      }
      val waiters = gpu.putArray("waiters")
      snapshot.waiters.foreach { waiter =>
        waiters
          .addObject()
          .put("pid", waiter.pid)
          .put("name", waiter.leaseName)
          .put("task_id", waiter.task.id)
          .put("stage_id", waiter.task.stage.id)
          .put("asked_mb", mib(waiter.bytes))
          .put("wait_s", waiter.waitedMs / 1000.0)
      }
    }
    root.toString
  }
}
