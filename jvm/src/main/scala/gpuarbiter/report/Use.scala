package gpuarbiter.report

import com.fasterxml.jackson.annotation.{JsonFormat, JsonPropertyOrder}

import gpuarbiter.budget.Sizes.mib
import gpuarbiter.ledger.Snapshot

/**
 * Where a budget is at one moment, in MiB. With what neighbours hold, the parts add up to the budget,
 * or to more if it is overdrawn: by strangers, or under `mode=observe`. It is stored as an array, in this order.
 */
@JsonFormat(shape = JsonFormat.Shape.ARRAY)
@JsonPropertyOrder(Array("jvmPool", "contexts", "leases", "kept", "strangers", "free", "headroom"))
final case class Use(
    jvmPool: Long,
    contexts: Long,
    leases: Long,
    kept: Long,
    strangers: Long,
    free: Long,
    headroom: Long) {

  def parts: Seq[Long] = Seq(jvmPool, contexts, leases, kept, strangers, free, headroom)

  /** The one with more in use outside the pool, which shrinks as it lends; then in it; then leased. */
  def busier(other: Use): Use = Seq(this, other).maxBy { use =>
    (use.contexts + use.leases + use.kept + use.strangers, use.jvmPool, use.leases)
  }
}

object Use {
  def of(snapshot: Snapshot): Use = Use(
    mib(jvmPoolBytes(snapshot)),
    mib(contextBytes(snapshot)),
    mib(leaseBytes(snapshot)),
    mib(keptBytes(snapshot)),
    mib(snapshot.strangerBytes),
    mib(freeBytes(snapshot)),
    mib(snapshot.split.headroomBytes)
  )

  /** Less what it has lent, and with whatever else the JVM has taken. */
  def jvmPoolBytes(s: Snapshot): Long = s.split.jvmPoolBytes - s.lentBytes + s.jvmExtraBytes

  def contextBytes(s: Snapshot): Long = s.split.jvmContextBytes + s.workers.map(_.contextBytes).sum

  /** The grants of running tasks. */
  def leaseBytes(s: Snapshot): Long = s.workers.filter(_.task.isDefined).map(_.grantBytes).sum

  /** Models and caches beyond those grants, and the grants of idle workers. */
  def keptBytes(s: Snapshot): Long =
    s.workers.map(w => w.chargeBytes - w.contextBytes).sum - leaseBytes(s)

  def freeBytes(s: Snapshot): Long =
    (s.split.divisibleBytes - jvmPoolBytes(s) - s.strangerBytes - s.neighbourBytes - s.chargeBytes)
      .max(0)
}
