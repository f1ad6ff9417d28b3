package gpuarbiter.ledger.sim

import scala.util.Random

import gpuarbiter.budget.Sizes.MiB
import gpuarbiter.ledger.{Library, Size}

/**
 * Random mixes of the workloads that break simpler admission rules.
 *
 * @param tidy all memory is in capped libraries, so the ledger needs no reading
 * @param lending half of the stages use RAPIDS, whose pool lends Python its part
 */
final class RandomWorkload(
    random: Random,
    tidy: Boolean,
    lending: Boolean,
    shared: Boolean = false) {
  import Op._

  private val pythonMiB =
    if (shared) SharedSimulation.PythonMiB else pick(10000, 10000, 12000, 14000)
  private val slots = pick(1, 2, 2, 3, 4, 4, 8)
  private val autoLease = random.nextBoolean()
  private val stages =
    List.fill(1 + random.nextInt(4))(random.nextInt(4000).toLong).flatMap { startMs =>
      val plan =
        if (lending && random.nextBoolean()) rapidsStage(startMs)
        else if (random.nextInt(3) == 0) automaticStage(startMs)
        else stage(startMs)
      // The same code in many short stages.
      val batch = plan.copy(tasks = plan.tasks.take(slots))
      if (random.nextInt(8) > 0) List(plan) else batch :: List.fill(3)(batch.copy(follows = true))
    }

  val workload: Workload = Workload(
    pythonMiB,
    slots,
    stages,
    autoLease = autoLease,
    observing = !lending && !shared && random.nextInt(20) == 0,
    spareMiB = if (tidy || lending || shared) 0 else pick(0, 0, 0, 2000))

  /** On a card with room for everything, and so without the leases that take all there is. */
  def roomy: Workload = {
    def takesAll(op: Op): Boolean = op match {
      case Enter(Size.Exactly(_) | Size.Auto(Library.Capped, _), _) => false
      case Spawn(ops) => ops.exists(takesAll)
      case _: Malloc => lending // With no lease, it finds the card full of RAPIDS's pool.
      case _ => op.isInstanceOf[Enter]
    }
    val modest = stages.filterNot(s => s.barrier || s.tasks.flatten.flatten.exists(takesAll))
    workload.copy(pythonMiB = 1000000, stages = modest)
  }

  private def pick[T](choices: T*): T = choices(random.nextInt(choices.size))
  private def work = Work(pick(0, 100, 200, 400, 1500), random.nextBoolean())

  /** Half of the UDFs take no lease, and so use a worker that may hold a model without being seen. */
  private def model = pick(block(mib(4000), Keep(3000 * MiB), work), Nil)

  private def hold(n: Int) = Rapids(_.hold(_, n * MiB))
  private def does(step: (SimPool, SimTask) => Unit) = Rapids { (pool, task) =>
    step(pool, task); true
  }

  private def rapidsStage(startMs: Long): StagePlan = {
    val count = 1 + random.nextInt(2 * slots)
    def plain(shape: String)(udf: => List[Op]) =
      StagePlan(shape, startMs, List.fill(count)(List(udf)))
    def etl(n: Int) = List(hold(1000), hold(n), work, hold(pick(0, 1000)), does(_.cache(_)))
    def locked(ops: List[Op]) = Rapids(_.acquire(_)) :: ops ::: List(does(_.release(_)))
    val large = mib(pythonMiB - 600)

    random.nextInt(9) match {
      case 0 | 1 => plain("ETL")(times(3)(etl(pick(1200, 2700, 6000, pythonMiB + 1400))))
      case 2 => plain("ETL, then a fit")(etl(pick(3500, pythonMiB)) ::: block(Size.Fit, work))
      case 3 =>
        plain("ETL around each lease")(times(2)(etl(3500) ::: block(large, work)) ::: etl(3500))
      case 4 =>
        val size = pick(Size.All, mib(2000), large)
        plain("ETL inside a lease")(block(size, work :: times(2)(locked(etl(3500))): _*))
      case 5 => plain("ETL under the semaphore")(times(2)(locked(etl(pick(1200, 6000)))))
      case 6 =>
        plain("a lease beside what cannot spill")(
          hold(3000) :: block(pick(Size.All, mib(5000)), work))
      case 7 =>
        plain("a model, then ETL")(model ::: Return :: etl(pick(3500, pythonMiB + 1400)))
      case _ =>
        plain("too large beside what cannot spill")(hold(5000) :: block(large, work))
          .copy(feasible = false)
    }
  }

  private def automaticStage(startMs: Long): StagePlan = {
    val count = 1 + random.nextInt(2 * slots)
    def plain(shape: String)(udf: => List[Op]) =
      StagePlan(shape, startMs, List.fill(count)(List(udf)))
    def peak = pick(500, 1200, 1200, 3000, 4000, 7000, pythonMiB - 600)
    def growing(ops: List[Op]) = if (autoLease) unasked(ops: _*) else auto(ops: _*)
    def ramping(peakMiB: Int) = growing(ramp(peakMiB, pick(0, 500, 2000)))
    def use(n: Int) = List(Use(n * MiB), work, Use(0))

    random.nextInt(if (tidy) 9 else 11) match {
      case 0 | 1 | 2 | 3 => plain("growing")(times(pick(1, 2))(ramping(peak)))
      case 4 =>
        val each = pick(1000, 6000)
        val udfs =
          List(growing(times(3)(use(each) :+ Send)), growing(times(3)(Receive :: use(each))))
        StagePlan("chained and growing", startMs, List.fill(count)(udfs))
      case 5 =>
        plain("growing too large")(ramping(pythonMiB + 2500))
          .copy(feasible = false)
      case 6 =>
        val ranks = List.fill(slots.min(2))(List(growing(Barrier :: use(2000))))
        StagePlan("barrier", startMs, ranks, barrier = true)
      case 7 =>
        val child = growing(use(pick(1000, 3000)))
        plain("a parent and its child")(growing(List(Use(2000 * MiB), Spawn(child), AwaitChild)))
      case 8 =>
        val requests =
          times(3)(List(Work(1500, usesCpu = false), Use(3500 * MiB), work, Use(2000 * MiB)))
        StagePlan(
          "server",
          startMs,
          List(List(List(Spawn(growing(Use(2000 * MiB) :: requests)), work))))
      case 9 if autoLease => plain("native, unasked")(List(Malloc(3000 * MiB), Work(1500, true)))
      case _ => plain("automatic, with a child")(times(2)(auto(Child(3000 * MiB), work)))
    }
  }

  private def stage(startMs: Long): StagePlan = {
    val count = 1 + random.nextInt(2 * slots)
    def plain(shape: String)(udf: => List[Op]) =
      StagePlan(shape, startMs, List.fill(count)(List(udf)))
    def chained(shape: String)(first: => List[Op], second: => List[Op]) =
      StagePlan(shape, startMs, List.fill(count)(List(first, second)))
    val size = pick(500, 1200, 3000, 4000, 7000, pythonMiB - 600)
    val half = pick(1000, 3000, 4000, 4400)

    random.nextInt(if (tidy) 18 else 23) match {
      case 0 => plain("per batch")(times(3)(block(mib(size), work)))
      case 1 => plain("nested")(block(mib(half), work :: block(mib(half), work): _*))
      case 2 =>
        val depths = List(1000, 2000, 5000)
        plain("nested thrice")(
          depths.flatMap(n => List(Enter(mib(n)), work)) ++ depths.map(_ => Exit))
      case 3 | 4 =>
        val each = pick(half, half, 6000, 7000)
        def streaming(op: Op) = block(mib(each), times(3)(List(work, op)): _*)
        chained("chained generators")(
          streaming(Send),
          Receive :: streaming(Receive).patch(2, Nil, 1))
          .copy(feasible = 2 * (each + 600) <= pythonMiB)
      case 5 if random.nextInt(3) == 0 =>
        chained("chained after a model")(
          model ::: List(Send, Return, Send, Send),
          Receive :: block(mib(4000), work) ::: List(Receive, Receive))
      case 5 =>
        val each = pick(mib(3000), mib(6000), Size.All, Size.Share)
        chained("chained per batch")(
          times(3)(block(each, work) :+ Send),
          times(3)(Receive :: block(each, work)))
      case 6 => plain("kept model")(times(3)(block(mib(4000), Keep(3000 * MiB), work)))
      case 7 => plain("skewed")(times(4)(block(mib(pick(9000, 1200, 1200, 1200, 1200)), work)))
      case 8 => plain("CPU after its block")(block(mib(8000), work) :+ Work(2000, usesCpu = true))
      case 9 => plain("all or share")(times(2)(block(pick(Size.All, Size.Share), work)))
      case 10 => plain("impatient")(List(Enter(mib(size), Some(pick(0L, 300L, 2000L))), work, Exit))
      case 11 =>
        if (random.nextBoolean()) plain("no lease")(List(work))
        else plain("too large")(block(mib(pythonMiB), work)).copy(feasible = false)
      case 14 => plain("handed over")(handOver(pick(500, 2000), pick(3000, 6000), work))
      case 15 => plain("threads")(threads(3, mib(pick(1000, 4000, 7000)), pick(200, 2000)))
      case 16 =>
        plain("slow input")(block(mib(pick(4000, 8000)), work, Read(pick(2000, 8000)), work))
      case 17 => plain("two GPUs")(block(mib(4000), work, Elsewhere(3000)))
      case 21 | 22 =>
        plain("native model")(times(3)(block(mib(4000), Native(3000 * MiB), work)))
      case 18 => plain("child")(times(2)(block(mib(4000), Child(3600 * MiB), work)))
      case 19 => plain("overrun")(times(2)(block(mib(1000), Child(3000 * MiB), work)))
      case 20 => plain("GPU with no lease")(List(Native(1000 * MiB), work))
      case _ =>
        val ranks = pick(1, 2, 2, 3).min(slots)
        val each = pick(Some(2500), Some(4000), Some(6000), None)
        def late = Work(pick(0, 0, 0, 0, 500, 500, 3000, 40000), usesCpu = false)
        val tasks =
          List.fill(ranks)(List(late :: block(each.fold[Size](Size.All)(mib), Barrier, work)))
        StagePlan(
          "barrier",
          startMs,
          tasks,
          barrier = true,
          each.forall(n => ranks * (n + 600) <= pythonMiB))
    }
  }
}
