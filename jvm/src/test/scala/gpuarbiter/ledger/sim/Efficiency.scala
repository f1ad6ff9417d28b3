package gpuarbiter.ledger.sim

import scala.collection.mutable

/** How well a run used the card, judged from the workers alone. */
final class Efficiency(capacityBytes: Long) {
  private val seen = mutable.Set.empty[SimWorker]
  private var needlessSinceMs = Map.empty[Int, Long]

  /** When the last task ended. */
  var endMs = 0L

  /**
   * The longest that a request has waited beside enough free memory for it and for all before it:
   * those of workers that have a context, and then the older ones.
   */
  var needlessWaitMs = 0L

  def refills: Int = seen.toList.map(_.refills).sum
  def loads: Int = seen.toList.map(_.loads).sum

  def watch(nowMs: Long, workers: Iterable[SimWorker]): Unit = {
    seen ++= workers
    endMs = nowMs
    var freeBytes = capacityBytes - workers.map(_.neededBytes).sum
    val waiters = workers.filter(_.waiting.isDefined).toList
    val served = waiters.sortBy(w => (w.neededBytes == 0, w.waiting.get._1)).takeWhile { w =>
      freeBytes -= w.waiting.get._2
      freeBytes >= 0
    }
    needlessSinceMs = served.map(w => w.pid -> needlessSinceMs.getOrElse(w.pid, nowMs)).toMap
    needlessSinceMs.values.foreach(sinceMs => needlessWaitMs = needlessWaitMs.max(nowMs - sinceMs))
  }
}
