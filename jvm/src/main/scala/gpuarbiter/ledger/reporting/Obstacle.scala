package gpuarbiter.ledger.reporting

import gpuarbiter.budget.Sizes.mib
import gpuarbiter.ledger.{Neighbour, Standing}
import gpuarbiter.ledger.sizing.Capacity
import gpuarbiter.ledger.state.{LedgerState, Phase, Request}

/** Why a request waits, and what to do if that lasts. */
private[ledger] final case class Obstacle(
    why: String,
    remedy: String = "Find out why the holders are stuck")

private[ledger] object Obstacle {
  private val StuckInRapids = "Find out which RAPIDS tasks are stuck"
  val HiddenPids = "NVML has listed none of this executor's processes"

  val Holders = Obstacle("other workers hold the memory")
  val OwnThread = Obstacle("another thread of its worker keeps its lease", "End that lease first")
  val Banker = Obstacle("the free memory is kept for tasks that are likely to need more")
  val Contexts = Obstacle("one more worker's context would leave room for fewer leases")
  val RapidsShort = Obstacle("RAPIDS is short of memory, and goes first", StuckInRapids)
  val Loan = Obstacle("RAPIDS has not spilled enough to lend it", StuckInRapids)
  val Reading = Obstacle("NVML has yet to show that the memory is free", "Check nvidia-smi")
  val Booking = Obstacle("its budget has yet to be published", "Check spark.gpuArbiter.nodeDir")

  def line(ahead: Neighbour) =
    Obstacle(s"${ahead.name} has waited longer", "Find out what that executor waits for")

  /** Names the one that has most of `bytes`. */
  def neighbour(state: LedgerState, bytes: Standing => Long): Obstacle =
    state.tenancy.neighbours.all.sortBy(n => bytes(n.standing)).lastOption.fold(Holders) { n =>
      Obstacle(s"the memory is held by ${n.describe}", "Find out why that executor keeps it")
    }

  def head(r: Request) = Obstacle(
    s"the free memory is kept for ${r.ask.name} in task ${r.task.info.id}")

  def rapidsShare(state: LedgerState) = {
    val keptMiB = mib(state.split.jvmFloorBytes + state.rapidsShareBytes)
    Obstacle(s"RAPIDS keeps $keptMiB MiB, and other workers hold the rest")
  }

  def outsiders(capacity: Capacity): Obstacle = {
    import capacity.state
    if (capacity.stayingBytes > state.shortfallBytes) {
      val pid = capacity.accounts.filter(_.phase == Phase.Staying).maxBy(_.chargeBytes).pid
      Obstacle(s"process $pid has outlived its task, and cannot be retired", "End that process")
    } else if (2 * state.neighbourShortfallBytes > state.shortfallBytes)
      neighbour(state, _.stayingBytes)
    else if (state.pidsHidden) {
      val why = s"memory outside any lease fills the GPU. $HiddenPids, so it may be the " +
        "executor's JVM, a worker with no lease or another process"
      Obstacle(why, "Find it with nvidia-smi on the host")
    } else if (2 * state.jvmShortfallBytes > state.shortfallBytes)
      Obstacle("the executor's JVM fills the GPU", "Limit the JVM's GPU libraries")
    else Obstacle("other processes fill the GPU", "Stop those processes")
  }
}
