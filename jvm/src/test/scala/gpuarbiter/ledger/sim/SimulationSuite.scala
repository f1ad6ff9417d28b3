package gpuarbiter.ledger.sim

import scala.util.Try

import org.scalatest.time.{Minutes, Span}

import gpuarbiter.TimedSuite
import gpuarbiter.ledger.{Decision, Event, Reading, Size, Usage}

/**
 * GPU_ARBITER_SEEDS sets how many seeds run, and GPU_ARBITER_FIRST_SEED replays a failure. A quarter
 * as many run with lending, since they take longer.
 */
class SimulationSuite extends TimedSuite {
  override def timeLimit: Span = Span(25, Minutes)

  private def violation(seed: Long, bug: Bug, lending: Boolean, roomy: Boolean): Option[String] =
    Try(new Simulation(seed, bug, lending, roomy = roomy).run()).failed.toOption.collect {
      case v: Violation =>
        v.getMessage
    }

  test("random workloads and faults break no promise")(runSeeds(lending = false))

  test("nor do they beside a RAPIDS pool that lends")(runSeeds(lending = true))

  test("with memory to spare, nothing is preempted, retired or recalled") {
    Seq(false, true).foreach(runSeeds(_, roomy = true))
  }

  private def runSeeds(lending: Boolean, roomy: Boolean = false): Unit = {
    val first = sys.env.getOrElse("GPU_ARBITER_FIRST_SEED", "0").toLong
    val count =
      sys.env.getOrElse("GPU_ARBITER_SEEDS", "500").toLong / (if (lending || roomy) 4 else 1)
    val runs = (first until first + count.max(1)).map { seed =>
      val simulation = new Simulation(seed, lending = lending, roomy = roomy)
      Try(simulation.run()).map(simulation.steps -> _).toEither.left.map { e =>
        s"seed $seed: ${e.getMessage}"
      }
    }
    val faults = runs.flatMap(_.left.toOption)
    if (faults.nonEmpty) fail(s"${faults.size} of $count seeds:\n${faults.take(12).mkString("\n")}")
    val (steps, counters) = runs.flatMap(_.toOption).unzip
    info(
      s"$count seeds, ${steps.sum} steps: ${counters.map(_.grants).sum} grants, " +
        s"${counters.map(_.refusals).sum} refusals, ${counters.map(_.retirements).sum} " +
        s"retirements, ${counters.map(_.preemptions).sum} preemptions")
  }

  test("a seed always gives the same run") {
    def run(seed: Long) = new Simulation(seed, lending = seed % 2 == 0).run()
    (0L until 40).foreach(seed => assert(run(seed) == run(seed)))
  }

  private def rewriting(change: PartialFunction[Event, List[Event]]) =
    Bug(rewrite = change.applyOrElse(_, List(_: Event)))

  private def distorting(change: PartialFunction[Decision, List[Decision]]) =
    Bug(distort = change.applyOrElse(_, List(_: Decision)))

  private def planted(
      name: String,
      symptom: String,
      lending: Boolean = false,
      roomy: Boolean = false)(bug: => Bug): Unit =
    test(s"catches a ledger that $name") {
      val found = (0L until 1000).iterator.flatMap(violation(_, bug, lending, roomy).iterator)
      assert(found.exists(symptom.r.findFirstIn(_).isDefined))
    }

  private val WrongCharges = "totals differ|passes the budget|card refused"
  private val Hangs = "never finished|no holder worked"

  planted("credits a worker when its task ends", WrongCharges) {
    var pids = Map.empty[Long, Int]
    rewriting {
      case asked: Event.Asked =>
        pids += asked.taskId -> asked.pid
        List(asked)
      case ended: Event.TaskEnded => ended :: pids.get(ended.taskId).map(Event.WorkerGone).toList
    }
  }

  planted("believes a report that crossed a grant", WrongCharges) {
    rewriting { case report: Event.Reported => List(report, report.copy(waiting = false)) }
  }

  planted("forgets kept models", WrongCharges) {
    rewriting { case r: Event.Reported => List(r.copy(usage = Usage(r.usage.leasedBytes, 0, 0))) }
  }

  private def misreading(change: Reading => Reading) =
    rewriting { case Event.CardRead(reading) => List(Event.CardRead(change(reading))) }

  planted("ignores strangers", "card refused")(misreading { reading =>
    val oursBytes = reading.listed.fold(reading.card.usedBytes)(_.workers.values.map(_.bytes).sum)
    reading.copy(card = reading.card.copy(freeBytes = reading.card.totalBytes - oursBytes))
  })

  planted("takes workers at their word", "card refused") {
    rewriting { case read: Event.CardRead => List(read, Event.ReadingsEnded) }
  }

  planted("lowers a charge by a reading that began before the report", "card refused") {
    var earlier = Option.empty[Reading]
    misreading { reading =>
      try
        earlier
          .filter(_.beganMs < reading.beganMs)
          .getOrElse(reading)
          .copy(beganMs = reading.beganMs)
      finally earlier = Some(reading)
    }
  }

  planted("regrants a dead worker's memory at once", "card refused") {
    rewriting { case gone: Event.WorkerGone => List(Event.ReadingsEnded, gone) }
  }

  /** A reading with no more than contexts and capped memory in it. */
  private def blind(reading: Reading) = {
    val trees = reading.capped.map { case (pid, c) => pid -> Reading.Tree(c.held.mostBytes + 1) }
    val freeBytes = reading.card.totalBytes - trees.values.map(_.bytes).sum
    val listed = reading.listed.map(_.copy(workers = trees))
    reading.copy(card = reading.card.copy(freeBytes = freeBytes), listed = listed)
  }

  planted("sees no native memory where pids are shown", "card refused.*hidden: false") {
    misreading(reading => if (reading.listed.isDefined) blind(reading) else reading)
  }

  planted("sees no native memory where pids are hidden", "card refused.*hidden: true") {
    misreading(reading => if (reading.listed.isEmpty) blind(reading) else reading)
  }

  planted("counts others' arrays both inside the cap and beside it", WrongCharges) {
    distorting { case g: Decision.Grant => List(g.copy(besideBytes = 2 * g.besideBytes)) }
  }

  planted("misses a worker's death", s"totals differ|did not empty|$Hangs") {
    rewriting { case _: Event.WorkerGone => Nil }
  }

  planted("answers twice", "ended twice")(distorting { case r: Decision.Refuse => List(r, r) })

  planted("never recalls", Hangs)(distorting { case _: Decision.Recall => Nil })

  planted("never retires", s"$Hangs|restarted 10 times|waits no longer") {
    distorting { case _: Decision.Retire => Nil }
  }

  planted("never preempts", Hangs)(distorting { case _: Decision.Preempt => Nil })

  planted("takes a slow read for a wait", "killed at work") {
    rewriting {
      case report: Event.Reported if report.threadsWait =>
        List(report, Event.BlockedElsewhere(report.taskId.toSet))
    }
  }

  planted("does not hear that a worker cannot be retired", Hangs) {
    rewriting { case _: Event.NotRetired => Nil }
  }

  planted("recalls with memory to spare", "no conflict", roomy = true) {
    rewriting { case a: Event.Asked => List(a.copy(ask = a.ask.copy(size = Size.All))) }
  }

  private val TwoOwners = "more than RAPIDS has lent|card refused"
  private val Stalls = s"$Hangs|not spilled"

  planted("grants all that it asked to borrow", TwoOwners, lending = true) {
    rewriting { case lent: Event.Lent => List(lent.copy(bytes = Long.MaxValue)) }
  }

  planted("returns memory that is still granted", "card refused", lending = true) {
    distorting { case b: Decision.Borrow if b.number % 5 == 0 => List(b, b.copy(-1, 0)) }
  }

  planted("takes a pool that lends for a full one", "card refused.*hidden: true", lending = true) {
    misreading(_.copy(pool = None))
  }

  planted("never returns the last of a loan", "never came back", lending = true) {
    distorting { case Decision.Borrow(_, 0) => Nil }
  }

  planted("does not hear who waits for the semaphore", Stalls, lending = true) {
    rewriting { case _: Event.Semaphore => Nil }
  }

  planted("does not hear that RAPIDS is short", Stalls, lending = true) {
    rewriting { case _: Event.RapidsShort => Nil }
  }

  planted("lets RAPIDS wait for ever", Stalls, lending = true) {
    distorting { case _: Decision.AwaitLoan => Nil }
  }

  planted("lets a task that waits for a lease look busy to RAPIDS", Stalls, lending = true) {
    distorting { case a: Decision.AwaitLoan => List(Decision.AwaitLoan(a.worthIt)) }
  }

  planted("never lets RAPIDS wait", "had to split", lending = true) {
    distorting {
      case b: Decision.Borrow => List(Decision.AwaitLoan(false), b)
      case a: Decision.AwaitLoan => List(a.copy(worthIt = false))
    }
  }
}
