package gpuarbiter.ledger.sim

import scala.util.Random

import gpuarbiter.budget.Sizes.MiB
import gpuarbiter.ledger.Size
import gpuarbiter.ledger.policy.Policy
import gpuarbiter.ledger.sim.Op._

/**
 * An ordinary job, which an entry of the policy can name.
 *
 * @param watched the shape of the stage whose time counts, if not the whole job's
 * @param mostKills it has failed if more tasks than this run again
 * @param neighbours the workloads of other executors on the card
 */
final case class Job(
    workload: Random => Workload,
    lending: Boolean = false,
    watched: Option[String] = None,
    mostKills: Int = Int.MaxValue,
    neighbours: List[Workload] = Nil) {
  def run(policy: Policy): Runs = new Runs(workload, lending, policy, seeds = 2, neighbours)
}

object Jobs {
  val Skewed: Seq[Int] = 9000 +: Seq.fill(19)(1200)
  val Mixed: Seq[Int] = Seq(1000, 1000, 1000, 2000, 2000, 4000, 8000)

  def work(ms: Int): Op = Work(ms, usesCpu = true)

  def stage(shape: String, udfs: Seq[List[Op]], startMs: Long = 0): StagePlan =
    StagePlan(shape, startMs, udfs.map(List(_)).toList)

  def after(shape: String, udfs: Seq[List[Op]]): StagePlan = stage(shape, udfs).copy(follows = true)

  def oneStage(pythonMiB: Int, slots: Int, udfs: Seq[List[Op]]): Workload =
    Workload(pythonMiB, slots, List(stage("job", udfs)))

  def sized(mb: Int, ms: Int): List[Op] = block(mib(mb), work(ms))

  def growing(mb: Int, ms: Int): List[Op] = unasked(ramp(mb, ms): _*)

  /** 200 tasks of a second each, on average, on 8 slots. */
  def oneLeaseEach(pythonMiB: Int, sizes: Seq[Int], task: (Int, Int) => List[Op] = sized)(
      random: Random): Workload = {
    val all = random.shuffle(Seq.tabulate(200)(n => sizes(n % sizes.size)))
    oneStage(pythonMiB, 8, all.map(task(_, 500 + random.nextInt(1000))))
  }

  /** 25 batches of four tasks. */
  def stream(udf: List[Op]): Workload = {
    val batches = List.tabulate(25)(n => stage("job", Seq.fill(4)(udf)).copy(follows = n > 0))
    Workload(12324, 4, batches, autoLease = true)
  }

  /** Tasks with no line of ours, on a T4 with four slots. */
  def unedited(udfs: Seq[List[Op]]): Workload =
    oneStage(14460, 4, udfs).copy(autoLease = true, headroomMiB = 512)

  def chained(tasks: Int, first: List[Op], second: List[Op]): Workload =
    unedited(Nil).copy(stages = List(StagePlan("job", 0, List.fill(tasks)(List(first, second)))))

  /** Each task passes four batches through two models, in two workers. */
  def chainedModels(tasks: Int, modelMiB: Int): Workload = chained(
    tasks,
    unasked(times(4)(inference("a", modelMiB) :+ Send): _*),
    unasked(times(4)(Receive :: inference("b", modelMiB)): _*))

  /** An application on a T4 whose tasks each predict once with a model, unedited. */
  def application(
      name: String,
      slots: Int,
      tasks: Int,
      modelMiB: Int,
      startMs: Long = 0): Workload = {
    val udfs = Seq.fill(tasks)(unasked(inference(name, modelMiB): _*))
    unedited(Nil).copy(slots = slots, stages = List(stage(name, udfs, startMs)))
  }

  private def fixed(workload: Workload) = Job(_ => workload)
  private def withRapids(slots: Int, stages: StagePlan*) =
    Job(_ => Workload(12324, slots, stages.toList, fair = true), lending = true)
  private def hold(mb: Int) = Rapids(_.hold(_, mb * MiB))
  private def does(step: (SimPool, SimTask) => Unit) = Rapids { (pool, task) =>
    step(pool, task); true
  }
  private def model(leaseMb: Int, modelMb: Int) =
    block(mib(leaseMb), Keep(modelMb * MiB), work(200))

  val byName: Map[String, Job] = Map(
    "skewed sizes" -> Job(oneLeaseEach(14000, Skewed)),
    "growing leases beside a model" -> Job(
      oneLeaseEach(
        14000,
        300 to 6000 by 300,
        (mb, ms) => unasked(Once("a", List(work(3000))) :: ramp(mb, ms): _*))),
    "equal sizes after small ones" -> fixed(
      Workload(
        14000,
        8,
        List(
          stage("small", Seq.fill(8)(sized(100, 1000))),
          after("job", Seq.fill(200)(sized(2800, 500)))))),
    "nested leases" -> fixed(
      oneStage(10000, 8, Seq.fill(48)(block(mib(4000), work(300) :: sized(4000, 300): _*)))),
    "a large lease among small ones" -> fixed(
      Workload(
        10000,
        4,
        List(
          stage("small", Seq.tabulate(3)(n => work(300 * n) :: times(120)(sized(2000, 1000)))),
          stage("large", Seq(sized(7000, 1000)), startMs = 2000)))).copy(watched = Some("large")),
    "a large lease beside a stream of models" -> fixed(
      Workload(
        10000,
        3,
        List(
          stage("models", Seq.fill(800)(model(3000, 2500))),
          stage("large", Seq(sized(7000, 1000)), startMs = 2000)),
        fair = true)).copy(watched = Some("large")),
    "a model that fits once" -> fixed(unedited(Seq.fill(48)(unasked(inference("a", 9000): _*)))),
    "a model beside an idle notebook's" -> fixed(application("notebook", 1, 1, 9000))
      .copy(neighbours = List(application("job", 1, 4, 9000, startMs = 15000))),
    "a small application beside a large one" -> fixed(
      oneStage(10000, 16, Seq.tabulate(400)(n => sized(2000, 1000 + n % 7 * 100))))
      .copy(
        neighbours =
          List(Workload(10000, 1, List(stage("small", Seq.fill(10)(sized(3500, 500)), 3000)))),
        watched = Some("small")),
    "two applications that start together" -> {
      val stages = List(stage("a", Seq(sized(100, 100))), stage("b", Seq(sized(8000, 1000)), 5000))
      fixed(Workload(10000, 1, stages)).copy(neighbours = List(Workload(10000, 1, stages)))
    },
    "large contexts" -> fixed(
      oneStage(6930, 4, Seq.fill(8)(sized(1130, 1500))).copy(contextMiB = 900)),
    "native models in turn" -> fixed(
      oneStage(10000, 8, Seq.fill(8)(block(mib(6000), Native(5500 * MiB), work(200))))),
    "a large lease after another job's models" -> fixed(
      Workload(
        14000,
        4,
        List(
          stage("model", Seq.fill(4)(model(2500, 2000) :+ work(1000))),
          after("job", Seq(sized(13000, 200)))))),
    "two jobs with one lease name" -> fixed(
      Workload(
        10000,
        1,
        List(
          stage("job", Seq(model(2500, 2000))),
          after("job", Seq(block(mib(2500), Need(2000 * MiB), work(200))))))),
    "a stranger that leaves unseen" -> fixed(
      // It leaves just as the first contexts take its place.
      Workload(
        10000,
        2,
        List(stage("job", Seq.fill(4)(sized(1200, 1000) ::: sized(9000, 200)), 1000)),
        strangerMiB = nowMs => if (nowMs < 1200) 1200 else 0,
        pidsHidden = true)),
    "native code" -> fixed(unedited(Seq.fill(8)(List(Malloc(4000 * MiB), work(1500))))),
    "native code that starts late" -> fixed(
      unedited(Seq(0, 0, 3000, 6000).map(ms => List(work(ms), Malloc(8000 * MiB), work(1500))))),
    "chained UDFs that need the headroom" -> fixed(
      chained(
        3,
        unasked(Make("a", 6800 * MiB), work(2000), Send, Send, Send, Post),
        unasked(Receive, Make("b", 6800 * MiB), Receive, Receive, Post))),
    "halving batches beside what cannot spill" -> withRapids(
      2,
      stage(
        "job",
        Seq.fill(2)(
          hold(5000) :: work(500) :: Catch(Catching.Halving) :: unasked(
            Make("a", 6000 * MiB),
            work(500),
            Post)))).copy(mostKills = 0),
    "tasks that turn the error into a null" -> fixed(
      unedited(
        Seq.fill(2)(
          Catch(Catching.NamedError) :: unasked(
            Make("a", 6000 * MiB),
            work(1000),
            Make("b", 4000 * MiB),
            work(1000),
            Post)))),
    "a stream beside an idle RAPIDS" -> Job(_ => stream(sized(4000, 1000)), lending = true),
    "a scan among small leases" -> withRapids(
      8,
      stage("ETL", Seq(times(40)(List(Rapids(_.scan(_, 5000 * MiB)), work(500))))),
      stage("small", Seq.fill(400)(sized(1200, 1000)), startMs = 1000)).copy(watched = Some("ETL")),
    "a large step of ETL among small leases" -> withRapids(
      4,
      stage("small", Seq.tabulate(3)(n => work(300 * n) :: times(60)(sized(1200, 1000)))),
      stage("ETL", Seq(List(hold(11000), work(1000))), startMs = 3000)).copy(watched = Some("ETL")),
    "a model, then ETL" -> withRapids(
      2,
      stage("model", Seq(List(work(100)), work(1000) :: model(5000, 4000))),
      after("ETL", Seq(List(hold(12000), work(1000))))),
    "a fit beside what cannot spill" -> withRapids(
      1,
      stage("fit", Seq(hold(5000) :: block(Size.Fit, work(1000))))),
    "leases beside what cannot spill" -> withRapids(
      4,
      stage("job", Seq.fill(4)(hold(3000) :: work(500) :: sized(5000, 1000)))),
    "ETL inside leases" -> withRapids(
      2,
      stage(
        "job",
        Seq.fill(2)(
          block(
            mib(4000),
            work(500),
            Rapids(_.acquire(_)),
            hold(6000),
            work(500),
            hold(0),
            does(_.release(_))))))
  )
}
