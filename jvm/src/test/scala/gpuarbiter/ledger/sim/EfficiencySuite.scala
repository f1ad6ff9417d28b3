package gpuarbiter.ledger.sim

import scala.util.Random

import gpuarbiter.TimedSuite
import gpuarbiter.budget.Sizes.MiB
import gpuarbiter.ledger.sim.Jobs._
import gpuarbiter.ledger.sim.Op._

/** Ordinary jobs with no faults, in simulated time. Contexts are 600 MiB. */
class EfficiencySuite extends TimedSuite {

  /** Room for one more context is kept until the first have shown their size. */
  private val StartMs = 2000

  private def run(workload: Random => Workload, lending: Boolean = false) = {
    val runs = new Runs(workload, lending)
    info(runs.toString)
    runs
  }

  private def oneLeaseEach(pythonMiB: Int, sizes: Seq[Int], task: (Int, Int) => List[Op] = sized) =
    run(Jobs.oneLeaseEach(pythonMiB, sizes, task))

  private def asleep(udf: List[Op]) = udf.map {
    case work: Work => work.copy(usesCpu = false)
    case other => other
  }

  test("skewed sizes run four times as fast as one worker") {
    val runs = oneLeaseEach(14000, Skewed)
    assert(runs.seconds < 200 / 4 && runs.preemptions == 0 && runs.needlessWaitMs < StartMs)
  }

  test("mixed sizes keep the card nearly full") {
    // Beside eight contexts, a card that was always full would take 59 s.
    val runs = oneLeaseEach(14000, Mixed)
    assert(runs.seconds < 72 && runs.preemptions == 0 && runs.needlessWaitMs < StartMs)
  }

  test("equal sizes run as many at a time as fit") {
    val runs = oneLeaseEach(14000, Seq(2800))
    assert(runs.seconds < 200 / 4 * 1.1 && runs.preemptions == 0 && runs.needlessWaitMs < StartMs)
  }

  for ((shape, sizes) <- Seq(
      "skewed" -> Skewed,
      "mixed" -> Mixed,
      "equal" -> Seq(2800),
      "uniform" -> (300 to 6000 by 300))) {
    test(s"$shape leases that grow in five steps are nearly as fast as exact ones") {
      val exact = oneLeaseEach(14000, sizes)
      val runs = oneLeaseEach(14000, sizes, growing)
      assert(exact.seconds / runs.seconds > 0.88 && runs.preemptions <= 8 && runs.refusals == 0)
    }
  }

  test("so are rare ones that grow too large to fit beside every slot's context") {
    val runs = oneLeaseEach(12000, Skewed, growing)
    assert(oneLeaseEach(12000, Skewed).seconds / runs.seconds > 0.8 && runs.preemptions <= 8)
  }

  test("so are those that sleep, and have their leases recalled while their arrays are alive") {
    def sleeping(mb: Int, ms: Int) = asleep(growing(mb, 2 * ms))
    val exact = oneLeaseEach(14000, Skewed, (mb, ms) => sized(mb, 2 * ms))
    assert(exact.seconds / oneLeaseEach(14000, Skewed, sleeping).seconds > 0.88)
  }

  test(
    "a task that only sleeps between allocations is not taken for idle, nor its worker retired") {
    def sleeping(mb: Int, ms: Int) = asleep(growing(mb, ms * 3 / 2))
    assert(
      run(Jobs.oneLeaseEach(14000, Skewed, sleeping)(_).copy(autoLease = true)).retirements <= 8)
  }

  test("a stream beside an idle RAPIDS runs two at a time, and learns its size once") {
    for (udf <- Seq(growing(4000, 1000), block(mib(4000), work(1000)))) {
      val runs = run(_ => stream(udf), lending = true)
      assert(runs.seconds < 1.25 * 100 / 2 && runs.preemptions <= 3 && runs.retirements <= 1)
    }
  }

  test("a profile that is wrong delays tasks that wait for one another, but does not stop them") {
    val learnt = stage("job", Seq.fill(4)(block(mib(500), sized(8500, 100): _*)))
    val meeting = stage("job", Seq.fill(2)(block(mib(500), Meet))).copy(follows = true)
    val seconds = run(_ => Workload(10000, 2, List(learnt, meeting))).seconds
    assert(30 < seconds && seconds < 40)
  }

  test("nor does it stop unedited tasks that spin as they wait") {
    val learnt = stage("job", Seq(growing(8500, 500)))
    val tasks = Seq.tabulate(3)(n => work(1000 * n) :: unasked(Make("a", 2000 * MiB), Barrier))
    val workload = Workload(10000, 3, List(learnt, after("job", tasks)), autoLease = true)
    assert(new Runs(_ => workload, seeds = 2).seconds < 70)
  }

  test("nor those of a library that is only measured") {
    val learnt = stage("job", Seq(auto(Malloc(8500 * MiB), work(3000))))
    val tasks = Seq.tabulate(3)(n => work(3000 * n) :: auto(Malloc(2000 * MiB), Barrier))
    val workload = Workload(10000, 3, List(learnt, after("job", tasks)), autoLease = true)
    assert(run(_ => workload).seconds < 80)
  }

  test("nor does RAPIDS's share") {
    def task(mb: Int) = unasked(Make("a", mb * MiB), Barrier)
    val tasks = Seq.fill(3)(task(3100)) :+ (work(3000) :: task(500))
    val workload = oneStage(12324, 4, tasks).copy(autoLease = true)
    assert(new Runs(_ => workload, lending = true, seeds = 2).seconds < 40)
  }

  test("large leases that do not fit beside every slot's context cost few preemptions") {
    val skewed = oneLeaseEach(12000, Skewed)
    val mixed = oneLeaseEach(10000, Mixed)
    assert(skewed.seconds < 200 / 3 && skewed.preemptions <= 1)
    assert(mixed.seconds < 200 / 1.9 && mixed.preemptions <= 1)
  }

  test("nor do large batches among small ones") {
    val runs = run { random =>
      oneStage(
        12000,
        8,
        Seq.fill(32)(random.shuffle(Skewed).toList.flatMap(n => block(mib(n), work(200)))))
    }
    assert(runs.seconds < 32 * 20 * 0.2 / 2.5 && runs.preemptions <= 3)
  }

  private def briefLeases(large: Int*) = run { _ =>
    val sizes = Seq.tabulate(64)(n => if (large.contains(n)) 6000 else 200)
    oneStage(6930, 8, sizes.map(mb => block(mib(mb), work(50)) :+ work(1000)))
  }

  test("a large lease delays its stage once, and leaves it no slower") {
    val without = briefLeases()
    for (large <- Seq(Seq(0), Seq(20), Seq(0, 30))) {
      val runs = briefLeases(large: _*)
      assert(runs.seconds < without.seconds + 3 * large.size)
      assert(runs.preemptions == 0 && runs.needlessWaitMs < 1000)
    }
  }

  test("a stage's past requests keep no other job waiting") {
    val large = stage("large", Seq.fill(3)(block(mib(6000), work(50))) :+ List(work(20000)))
    val runs = run { _ =>
      Workload(6930, 8, List(large, stage("small", Seq(block(mib(500), work(50))), startMs = 5000)))
    }
    assert(runs.needlessWaitMs < 1000)
  }

  test("an array that is handed to a larger lease costs no more than nesting them") {
    val nested = run { _ =>
      oneStage(
        10000,
        8,
        Seq.fill(48)(block(mib(2000), work(300) :: block(mib(4000), work(300)): _*)))
    }
    val handed = run(_ => oneStage(10000, 8, Seq.fill(48)(handOver(2000, 6000, work(300)))))
    assert(handed.seconds < 1.05 * nested.seconds && handed.preemptions <= nested.preemptions)
  }

  test("a small array that is kept between batches holds no task back") {
    def keeping(mb: Int) = run { random =>
      def batches =
        random.shuffle(Skewed).toList.flatMap(n => block(mib(n), Keep(mb * MiB), work(200)))
      oneStage(16000, 8, Seq.fill(16)(batches :+ Keep(0)))
    }
    assert(keeping(100).seconds < 1.1 * keeping(0).seconds)
  }

  test("threads take turns") {
    val runs = run(_ => oneStage(10000, 1, Seq(threads(3, mib(4000), 2000))))
    assert(runs.seconds < 5 && runs.refusals == 0)
  }

  test("generators on either side of a sort finish, if the second waits for its first batch") {
    val sorted = List(block(mib(6000), work(3000)) :+ Send, Receive :: block(mib(6000), work(3000)))
    val runs = run(_ => Workload(10000, 1, List(StagePlan("sort", 0, List(sorted)))))
    assert(runs.seconds < 7 && runs.preemptions == 0)
  }

  test("a passing stranger ends no wait behind a holder that works") {
    val udfs = Seq(block(mib(4000), work(20000)), work(1000) :: block(mib(8000), work(50)))
    def strangerMiB(nowMs: Long) = if (nowMs > 12000 && nowMs < 13500) 3000 else 0
    val runs =
      run(_ => oneStage(10000, 2, udfs).copy(strangerMiB = strangerMiB, stallTimeoutMs = 5000))
    assert(runs.refusals == 0)
  }

  test("contended blocks keep their caches, whether or not the waiters have contexts") {
    val blocks = Seq.fill(8)(times(25)(block(mib(2000), work(50))))
    val warmUp = stage("job", Seq.fill(4)(block(mib(100), work(1000))))
    for (before <- Seq(Nil, List(warmUp))) {
      val runs = run(_ => Workload(6930, 4, before :+ stage("job", blocks, 2000L * before.size)))
      assert(runs.refills <= 4 * before.size + 20 && runs.needlessWaitMs < 1000)
    }
  }

  for (modelMiB <- Seq(9000, 5100)) {
    test(
      s"an unedited model of $modelMiB MiB stays loaded, and is nearly as fast as in a lease with a size") {
      def tasks(n: Int, lease: Seq[Op] => List[Op]) =
        unedited(Seq.fill(n)(lease(inference("a", modelMiB))))
      val exact = run(_ => tasks(48, block(mib(modelMiB + 500), _: _*)))
      val runs = run(_ => tasks(48, unasked(_: _*)))
      assert(runs.seconds < exact.seconds + 5 && runs.loads <= exact.loads + runs.preemptions)
      assert(runs.preemptions <= 3)
      // A profile holds only 100 tasks.
      assert(new Runs(_ => tasks(400, unasked(_: _*)), seeds = 1).loads <= runs.loads)
    }
  }

  test("two chained models that do not fit in every slot settle") {
    for (modelMiB <- Seq(1500, 3000)) {
      val runs = new Runs(_ => chainedModels(48, modelMiB), seeds = 2)
      info(runs.toString)
      assert(runs.loads < 30)
    }
  }

  test("two jobs with models of their own seldom load them again") {
    def predict(name: String) =
      stage(name, Seq.fill(40)(times(2)(block(mib(2500), Load(2000 * MiB), work(100)))))
    assert(run(_ => Workload(6930, 4, List(predict("a"), predict("b")), fair = true)).loads <= 6)
  }
}
