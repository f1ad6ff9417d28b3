package gpuarbiter.ledger.sim

import scala.collection.mutable
import scala.util.Random

import gpuarbiter.budget.Sizes.MiB
import gpuarbiter.ledger.Counters
import gpuarbiter.ledger.policy.Policy

/**
 * Several executors with no `budget` on one card, each a [[Simulation]] with a ledger of its own.
 * They take their half-steps in any order, so one can act between another's publishing and reading.
 *
 * @param timed their workloads, with no faults. Otherwise two or three run random ones, and are
 *   stopped and killed at random.
 * @param lending the first has a RAPIDS pool, which starts with all of the card
 */
final class SharedSimulation(
    seed: Long,
    timed: List[Workload] = Nil,
    lending: Boolean = false,
    bug: Bug = Bug(),
    plugin: Boolean = true,
    policy: Policy = Policy.All) {
  private val random = new Random(new java.util.SplittableRandom(seed).nextLong())

  private val host = {
    val pythonMiB =
      timed.headOption.fold(SharedSimulation.PythonMiB + 128)(w => w.pythonMiB + w.headroomMiB)
    new SimHost(
      pythonMiB * MiB + (if (lending) Simulation.RapidsFirmBytes else 0),
      pidsHidden = timed.headOption.fold(random.nextBoolean())(_.pidsHidden),
      faultsEndMs =
        if (timed.nonEmpty || random.nextInt(4) == 0) 0 else random.nextInt(10000).toLong
    )
  }

  val executors: List[Simulation] = {
    val workloads =
      if (timed.isEmpty) List.fill(2 + random.nextInt(2))(None) else timed.map(Some(_))
    workloads.zipWithIndex.map { case (workload, n) =>
      new Simulation(
        random.nextLong(),
        bug,
        lending && n == 0,
        workload,
        false,
        plugin,
        policy,
        Some(host))
    }
  }

  private var living = executors
  private val stoppedUntilMs = mutable.Map.empty[Simulation, Long].withDefaultValue(0)
  private var nowMs = 0L

  def run(): Counters = {
    executors.foreach(_.start())
    while (!living.forall(_.spark.done)) step()
    living.foreach(_.spark.stop())
    while (!living.forall(_.drained) || stoppedUntilMs.values.exists(_ > nowMs)) step()
    val endMs = nowMs + (if (lending) 38000 else 8000)
    while (nowMs < endMs) step()
    living.map(_.finish()).foldLeft(Counters())(_ + _)
  }

  private def step(): Unit = for (second <- Seq(false, true)) {
    nowMs += executors.head.stepMs / 2
    if (nowMs < host.faultsEndMs) injectFault()
    random.shuffle(executors).foreach { e =>
      if (!living.contains(e) || stoppedUntilMs(e) > nowMs) e.skipHalfStep()
      else if (second) e.secondHalfStep()
      else e.firstHalfStep()
    }
  }

  private def injectFault(): Unit = {
    val victim = living(random.nextInt(living.size))
    random.nextInt(400) match {
      case 0 if living.size > 1 =>
        victim.kill()
        living = living.filter(_ != victim)
      case 1 | 2 | 3 => stoppedUntilMs(victim) = nowMs + random.nextInt(12000)
      case _ =>
    }
  }
}

object SharedSimulation {
  val PythonMiB = 12000
}
