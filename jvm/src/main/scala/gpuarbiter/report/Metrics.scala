package gpuarbiter.report

import com.codahale.metrics.{Gauge, MetricRegistry}

import gpuarbiter.ledger.{Counters, Snapshot}

/** Gauges in the plugin's registry. Spark's own sinks carry them. */
private[gpuarbiter] object Metrics {
  private val levels = Map[String, Snapshot => Long](
    "budgetBytes" -> (_.split.budgetBytes),
    "jvmPoolBytes" -> Use.jvmPoolBytes,
    "lentBytes" -> (_.lentBytes),
    "contextBytes" -> Use.contextBytes,
    "leaseBytes" -> Use.leaseBytes,
    "keptBytes" -> Use.keptBytes,
    "strangerBytes" -> (_.strangerBytes),
    "neighbourBytes" -> (_.neighbourBytes),
    "freeBytes" -> Use.freeBytes,
    "headroomBytes" -> (_.split.headroomBytes),
    "chargeBytes" -> (_.chargeBytes),
    "waiters" -> (_.waiters.size.toLong)
  )

  private val counts = Map[String, Counters => Long](
    "grants" -> (_.grants),
    "refusals" -> (_.refusals),
    "recalls" -> (_.recalls),
    "retirements" -> (_.retirements),
    "preemptions" -> (_.preemptions),
    "overdrafts" -> (_.overdrafts),
    "waitTimeMs" -> (_.waitMs),
    "loans" -> (_.loans),
    "spilledBytes" -> (_.spilledBytes),
    "rapidsWaitTimeMs" -> (_.rapidsWaitMs)
  )

  /** An executor's metrics, summed over its GPUs. */
  def register(registry: MetricRegistry, snapshots: () => Seq[Snapshot]): Unit =
    add(registry, "", snapshots, () => snapshots().map(_.counters))

  /** The driver's sums over all executors. In local mode they share a source with the above. */
  def registerTotals(
      registry: MetricRegistry,
      snapshots: () => Seq[Snapshot],
      counters: () => Counters,
      waitingExecutors: () => Int): Unit = {
    add(registry, "total.", snapshots, () => Seq(counters()))
    registry.register("total.waitingExecutors", (() => waitingExecutors()): Gauge[Int])
  }

  private def add(
      registry: MetricRegistry,
      prefix: String,
      snapshots: () => Seq[Snapshot],
      counters: () => Seq[Counters]): Unit = {
    def gauge(name: String)(value: => Long) =
      registry.register(prefix + name, new Gauge[Long] { def getValue: Long = value })
    levels.foreach { case (name, read) => gauge(name)(snapshots().map(read).sum) }
    counts.foreach { case (name, read) => gauge(name)(counters().map(read).sum) }
  }
}
