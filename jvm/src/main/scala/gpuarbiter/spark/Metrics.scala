package gpuarbiter.spark

import com.codahale.metrics.{Gauge, MetricRegistry}

import gpuarbiter.ledger.Snapshot

/** An executor's metrics, summed over its GPUs. Spark's own sinks carry them. */
private[spark] object Metrics {
  private val gauges = Map[String, Snapshot => Long](
    "budgetBytes" -> (_.split.budgetBytes),
    "jvmPoolBytes" -> (_.split.jvmPoolBytes),
    "chargeBytes" -> (_.chargeBytes),
    "waiters" -> (_.waiters.size.toLong))

  def register(registry: MetricRegistry, snapshots: () => Seq[Snapshot]): Unit =
    gauges.foreach { case (name, read) =>
      registry.register(name, new Gauge[Long] { def getValue: Long = snapshots().map(read).sum })
    }
}
