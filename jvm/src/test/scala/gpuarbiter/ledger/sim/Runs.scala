package gpuarbiter.ledger.sim

import scala.util.Random

import gpuarbiter.ledger.policy.Policy

/** A job with no faults, in simulated time: the mean time of a few seeds, and the worst of the rest. */
final class Runs(
    workload: Random => Workload,
    lending: Boolean = false,
    policy: Policy = Policy.All,
    seeds: Long = 4,
    neighbours: List[Workload] = Nil) {
  private val runs = (0L until seeds).map { seed =>
    val own = workload(new Random(seed))
    if (neighbours.isEmpty) {
      val simulation = new Simulation(seed, lending = lending, timed = Some(own), policy = policy)
      simulation.run() -> List(simulation)
    } else {
      val simulation = new SharedSimulation(seed, own :: neighbours, lending, policy = policy)
      simulation.run() -> simulation.executors
    }
  }
  private def worst(count: SimStage => Int) =
    runs.map(_._2.flatMap(_.spark.stages).map(count).sum).max
  private def meanSeconds(ms: Simulation => Long) =
    runs.map(_._2.map(ms).max).sum / 1000.0 / runs.size

  val seconds: Double = meanSeconds(_.efficiency.endMs)
  val needlessWaitMs: Long = runs.map(_._2.map(_.efficiency.needlessWaitMs).max).max
  val refills: Int = runs.map(_._2.map(_.efficiency.refills).sum).max
  val loads: Int = runs.map(_._2.map(_.efficiency.loads).sum).max
  val preemptions: Long = runs.map(_._1.preemptions).max
  val retirements: Long = runs.map(_._1.retirements).max
  val refusals: Long = runs.map(_._1.refusals).max

  /** Task attempts that Spark counted as failed, rows that were lost, and splits in RAPIDS. */
  val failures: Int =
    worst(stage => stage.failures + stage.nulls) + runs.map(_._2.map(_.splits).sum).max

  /** When the stage of that shape ended. */
  def secondsOf(shape: String): Double =
    meanSeconds(_.spark.stages.filter(_.plan.shape == shape).map(_.endMs).foldLeft(0L)(_ max _))

  override def toString: String =
    f"$seconds%.1f s, $needlessWaitMs ms beside free memory, $preemptions preemptions, " +
      s"$retirements retirements, $refills refills, $loads loads"
}
