package gpuarbiter.ledger.sim

import scala.util.Random

import gpuarbiter.ledger.policy.Policy

/** A job with no faults, in simulated time: the mean time of a few seeds, and the worst of the rest. */
final class Runs(
    workload: Random => Workload,
    lending: Boolean = false,
    policy: Policy = Policy.All,
    seeds: Long = 4) {
  private val runs = (0L until seeds).map { seed =>
    val timed = Some(workload(new Random(seed)))
    val simulation = new Simulation(seed, lending = lending, timed = timed, policy = policy)
    simulation.run() -> simulation
  }
  private def worst(count: SimStage => Int) = runs.map(_._2.spark.stages.map(count).sum).max
  private def meanSeconds(ms: Simulation => Long) = runs.map(r => ms(r._2)).sum / 1000.0 / runs.size

  val seconds: Double = meanSeconds(_.efficiency.endMs)
  val needlessWaitMs: Long = runs.map(_._2.efficiency.needlessWaitMs).max
  val refills: Int = runs.map(_._2.efficiency.refills).max
  val loads: Int = runs.map(_._2.efficiency.loads).max
  val preemptions: Long = runs.map(_._1.preemptions).max
  val retirements: Long = runs.map(_._1.retirements).max
  val refusals: Long = runs.map(_._1.refusals).max

  /** Task attempts that Spark counted as failed, rows that were lost, and splits in RAPIDS. */
  val failures: Int = worst(stage => stage.failures + stage.nulls) + runs.map(_._2.splits).max

  /** When the stage of that shape ended. */
  def secondsOf(shape: String): Double =
    meanSeconds(_.spark.stages.filter(_.plan.shape == shape).map(_.endMs).max)

  override def toString: String =
    f"$seconds%.1f s, $needlessWaitMs ms beside free memory, $preemptions preemptions, " +
      s"$retirements retirements, $refills refills, $loads loads"
}
