package gpuarbiter.ledger.sim

import scala.util.Random

import gpuarbiter.budget.Sizes.MiB
import gpuarbiter.ledger.sim.Op._

/**
 * A random job with no line of ours, under `autoLease`.
 *
 * @param crowded each task fits alone, but not all at once. Otherwise all workers fit at their peaks
 *   together, in up to 99% of the card, so the job cannot run out without the plugin.
 */
final class UneditedJob(random: Random, crowded: Boolean) {
  private val cardMiB = pick(8000, 14972, 24000)
  private val slots = if (crowded) pick(2, 3, 4, 8) else pick(1, 2, 3, 4, 4, 8)
  private val contextMiB = pick(150, 300, 560, 560, 600, 800)
  private val strangerMiB = if (crowded) 0 else pick(0, 0, 0, cardMiB / 10)
  private val percent = pick(60, 90, 95, 97, 98, 99, 99)

  /** What one worker may have beside its context. */
  private val workerMiB =
    if (crowded) cardMiB * pick(35, 50, 70, 85) / 100
    else ((cardMiB - strangerMiB) * percent / 100 / slots - contextMiB).max(16)

  private val handleMiB = pick(0, 0, 60).min(workerMiB / 8)
  private val cappedMiB = workerMiB - handleMiB
  private val library = pick("capped", "capped", "capped", "native", "both", "in turn")
  private val modelMiB = if (library == "capped") cappedMiB * pick(0, 30, 70, 95) / 100 else 0
  private val modelSteps = if (modelMiB == 0) 0 else pick(1, 10)

  val workload: Workload = Workload(
    cardMiB - 512,
    slots,
    List.tabulate(pick(1, 2, 3))(n => stage.copy(follows = n > 0)),
    strangerMiB = _ => strangerMiB,
    autoLease = true,
    headroomMiB = 512,
    contextMiB = contextMiB,
    stepMs = 50
  )

  private def pick[T](choices: T*): T = choices(random.nextInt(choices.size))
  private def work = Work(pick(0, 100, 300, 1200), random.nextBoolean())

  private def stage: StagePlan = {
    val together = !crowded && random.nextInt(3) == 0
    val barrier = together && library == "capped" && random.nextBoolean()
    val tasks = if (together) slots else slots + random.nextInt(2 * slots)
    val catching = pick(Catching.Nothing, Catching.AnyError, Catching.NamedError, Catching.Halving)
    val peak = List(if (barrier) Barrier else Meet).filter(_ => together)
    StagePlan(library, 0, List.fill(tasks)(List(Catch(catching) :: udf(peak))), barrier)
  }

  /** Tasks that wait for one another do so at their peaks. */
  private def udf(peak: List[Op]): List[Op] = {
    def native(mib: Int) = List(Malloc(mib * MiB), work)
    val emptied = if (library == "in turn") EmptyCache else Join
    def capped(mib: Int) = unasked(
      load ::: times(pick(1, 3))(row(mib, peak)) ::: List(Join, emptied): _*)
    library match {
      case "capped" => capped(cappedMiB - modelMiB)
      case "native" => native(workerMiB) ::: peak ::: List(Post)
      case "both" => native(cappedMiB / 2) ::: capped(cappedMiB / 2)
      case _ => native(cappedMiB) ::: FreeMalloc :: capped(cappedMiB)
    }
  }

  private def load: List[Op] =
    List(
      Once("model", List.tabulate(modelSteps)(n => Make(s"model $n", modelMiB * MiB / modelSteps))))

  /** The first array may be another thread's, which frees it while this one goes on. */
  private def row(mostMiB: Int, peak: List[Op]): List[Op] = {
    val (steps, bytes) = (pick(1, 2, 5), mostMiB * MiB * pick(30, 100, 100, 100) / 100)
    val arrays = List.tabulate(steps)(n => Make(s"array $n", bytes / steps))
    val freeing = pick[List[Op]](Nil, Nil, List(Free("array 0", afterMs = 400)))
    val emptying = pick[List[Op]](Nil, List(EmptyCache))
    Join :: arrays.head :: freeing ::: arrays.tail ::: Handle(handleMiB * MiB) :: peak :::
      work :: Post :: emptying
  }
}
