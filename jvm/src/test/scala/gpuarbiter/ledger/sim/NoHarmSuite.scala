package gpuarbiter.ledger.sim

import scala.util.{Random, Try}

import org.scalatest.time.{Minutes, Span}

import gpuarbiter.TimedSuite

/** Runs each [[UneditedJob]] with and without the plugin. [[SimulationSuite]] says how to replay one. */
class NoHarmSuite extends TimedSuite {
  override def timeLimit: Span = Span(25, Minutes)

  private case class Outcome(
      attempts: Int,
      failures: Int,
      nulls: Int,
      writes: Int,
      workers: Int,
      loads: Int)

  private def run(seed: Long, workload: Workload, plugin: Boolean): Outcome = {
    // Without the plugin RAPIDS would take no pool. A native library's first task has no lease, and
    // so finds the card full of a pool that lends. So can contexts that are larger than `contextSize`.
    // A stranger could not start beside such a pool.
    val lending = plugin && seed % 3 == 2 && workload.stages.head.shape == "capped" &&
      workload.contextMiB <= 600 && workload.strangerMiB(0) == 0
    val simulation =
      new Simulation(seed, lending = lending, timed = Some(workload), plugin = plugin)
    simulation.run()
    outcome(simulation)
  }

  private def outcome(simulation: Simulation): Outcome = {
    def sum(count: SimStage => Int) = simulation.spark.stages.map(count).sum
    Outcome(
      sum(_.runs.values.sum),
      sum(_.failures),
      sum(_.nulls),
      sum(_.writes),
      simulation.pids,
      simulation.efficiency.loads)
  }

  private def forSeeds(count: Long, crowded: Boolean)(check: (Long, Workload) => Unit): Unit = {
    val first = sys.env.getOrElse("GPU_ARBITER_FIRST_SEED", "0").toLong
    val faults = (first until first + count.max(1)).flatMap { seed =>
      val random = new Random(new java.util.SplittableRandom(~seed).nextLong())
      val workload = new UneditedJob(random, crowded).workload
      Try(check(seed, workload)).failed.toOption
        .map(e => s"seed $seed, ${workload.stages.head.shape}: ${e.getMessage}")
    }
    if (faults.nonEmpty) fail(s"${faults.size} of $count seeds:\n${faults.take(12).mkString("\n")}")
  }

  private val seeds = sys.env.getOrElse("GPU_ARBITER_SEEDS", "2000").toLong

  test("a job that cannot run out has the same results, attempts, writes, workers and loads") {
    forSeeds(seeds, crowded = false) { (seed, workload) =>
      val without = run(seed, workload, plugin = false)
      assert(without.failures == 0 && without.nulls == 0, "the job ran out by itself")
      assert(run(seed, workload, plugin = true) == without)
    }
  }

  test("nor does it differ if its slots are spread over two executors") {
    forSeeds(seeds / 4, crowded = false) { (seed, workload) =>
      // Tasks that wait for one another would be in different applications.
      val together =
        workload.stages.flatMap(_.tasks.flatten.flatten).exists(Set[Op](Op.Meet, Op.Barrier))
      if (workload.slots > 1 && !together) {
        val half = workload.copy(slots = workload.slots / 2)
        def both(plugin: Boolean) = {
          val simulation =
            new SharedSimulation(seed, List(half, half.copy(strangerMiB = _ => 0)), plugin = plugin)
          simulation.run()
          simulation.executors.map(outcome)
        }
        assert(both(plugin = true) == both(plugin = false))
      }
    }
  }

  test("a job whose tasks fit only in turn has no failure, and loses no row") {
    var rescued = 0
    forSeeds(seeds / 4, crowded = true) { (seed, workload) =>
      val (without, outcome) =
        (run(seed, workload, plugin = false), run(seed, workload, plugin = true))
      assert(outcome.failures == 0 && outcome.nulls == 0)
      if (without.failures + without.nulls > 0) rescued += 1
    }
    assert(rescued >= seeds / 8)
  }
}
