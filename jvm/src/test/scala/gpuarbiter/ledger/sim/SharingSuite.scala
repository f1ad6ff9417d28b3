package gpuarbiter.ledger.sim

import scala.util.Try

import org.scalatest.time.{Minutes, Span}

import gpuarbiter.TimedSuite
import gpuarbiter.budget.Sizes.MiB
import gpuarbiter.ledger.{Event, Neighbour}
import gpuarbiter.ledger.sim.Jobs._
import gpuarbiter.ledger.sim.Op._

/** Several executors on one card. [[SimulationSuite]] says how to replay a seed. */
class SharingSuite extends TimedSuite {
  override def timeLimit: Span = Span(25, Minutes)

  private def runSeeds(count: Long, lending: Boolean): Unit = {
    val first = sys.env.getOrElse("GPU_ARBITER_FIRST_SEED", "0").toLong
    val faults = (first until first + count.max(1)).flatMap { seed =>
      Try(new SharedSimulation(seed, lending = lending).run()).failed.toOption
        .map(e => s"seed $seed: ${e.getMessage}")
    }
    if (faults.nonEmpty) fail(s"${faults.size} of $count seeds:\n${faults.take(12).mkString("\n")}")
  }

  private val seeds = sys.env.getOrElse("GPU_ARBITER_SEEDS", "500").toLong

  test("random workloads, with executors stopped and killed, break no promise") {
    runSeeds(seeds / 10, lending = false)
  }

  test("nor do they beside a RAPIDS pool that lends")(runSeeds(seeds / 25, lending = true))

  private def run(own: Workload, neighbours: Workload*) = {
    val runs = new Runs(_ => own, seeds = 2, neighbours = neighbours.toList)
    info(runs.toString)
    assert(runs.failures == 0 && runs.refusals == 0)
    runs
  }

  test("applications that fit together load each model once for each slot") {
    val runs = run(application("a", 2, 60, 1500), application("b", 2, 60, 1500))
    assert((runs.loads, runs.preemptions, runs.retirements) == ((4, 0, 0)))
  }

  test("two equal, crowded applications take little longer than on fixed halves") {
    val half =
      new Runs(_ => application("a", 8, 400, 2000).copy(pythonMiB = 14972 / 2 - 512), seeds = 2)
    info(half.toString)
    assert(
      run(
        application("a", 8, 400, 2000),
        application("b", 8, 400, 2000)).seconds < 1.15 * half.seconds)
  }

  test("models that fit only one at a time take turns of 30 s") {
    val runs = run(application("a", 2, 200, 9000), application("b", 2, 200, 9000))
    assert(runs.loads <= 30 && runs.secondsOf("a") > 150 && runs.secondsOf("b") > 150)
  }

  test("so do models whose workers start CUDA first, and whose tasks allocate nothing") {
    def app(name: String, tasks: Int, startMs: Long) = {
      val load = unasked(work(200), Make("model", 9000 * MiB), work(2000))
      val udfs = Seq.fill(tasks)(List(Once(name, load), work(500)))
      unedited(Nil).copy(slots = 2, stages = List(stage(name, udfs, startMs)))
    }
    assert(run(app("a", 400, 0), app("b", 1, 4000)).secondsOf("b") < 15)
    assert(run(app("a", 200, 0), app("b", 200, 4000)).loads <= 20)
  }

  test("an application of one slot gets its share beside one of 16") {
    val runs =
      run(application("large", 16, 400, 2000), application("small", 1, 20, 2000, startMs = 30000))
    assert(runs.secondsOf("small") < 30 + 10 + 20 * 0.5 + 5)
  }

  test("a deadlock across applications runs one task again") {
    val udf = unasked(Make("a", 6000 * MiB), work(2000), Make("b", 4000 * MiB), work(500), Post)
    val runs = run(unedited(Seq(udf)), unedited(Seq(udf)))
    assert(runs.preemptions == 1 && runs.seconds < 10)
  }

  private def planted(name: String, symptom: String)(change: Seq[Neighbour] => Seq[Neighbour]) =
    test(s"catches a ledger that $name") {
      val bug = Bug(rewrite = {
        case Event.Met(neighbours) => List(Event.Met(change(neighbours)))
        case other => List(other)
      })
      val found = (0L until 300).iterator.flatMap { seed =>
        Try(new SharedSimulation(seed, bug = bug).run()).failed.toOption
      }
      assert(found.exists(e => symptom.r.findFirstIn(e.getMessage).isDefined))
    }

  planted("does not read its neighbours", "card refused")(_ => Nil)

  planted("sees no deadlock across executors", "never finished|no holder worked") {
    _.map(n => n.copy(standing = n.standing.copy(stuck = None)))
  }
}
