package gpuarbiter.ledger.reporting

import scala.collection.mutable

import gpuarbiter.ledger.{Counters, Decision, LeaseStats, Mishap, StageId, Tally}

/** Collects what the ledger has to tell the outside: decisions, warnings and statistics. */
private[ledger] final class Outbox {
  private val MaxWarnings = 20

  private val decisions = mutable.ListBuffer.empty[Decision]
  private val warnings = mutable.ListBuffer.empty[String]
  private val subjects = mutable.Set.empty[String]
  private val tally = new Tally(maxNames = 200)
  private var stages = Map.empty[StageId, LeaseStats]
  private var counted = Counters()

  def counters: Counters = counted

  def decide(decision: Decision): Unit = {
    counted = counted.after(decision)
    decisions += decision
  }

  /** Only the first warning on a subject is kept. */
  def warn(subject: String)(text: => String): Unit =
    if (subjects.size < MaxWarnings && subjects.add(subject)) warnings += text

  def countBlocks(name: String, stats: LeaseStats): Unit = tally.add(name, stats)

  def countMishap(name: String, stats: LeaseStats, stage: StageId, text: String): Unit =
    count(name, stage, stats.copy(latest = Some(Mishap(Some(stage), text))))

  def countWait(name: String, stage: StageId, waitedMs: Long): Unit = {
    counted = counted.copy(waitMs = counted.waitMs + waitedMs)
    count(name, stage, LeaseStats(waitMs = waitedMs))
  }

  private def count(name: String, stage: StageId, stats: LeaseStats): Unit = {
    if (stats != LeaseStats()) tally.add(name, stats)
    countInStage(stage, stats.copy(latest = None))
  }

  private def countInStage(stage: StageId, stats: LeaseStats): Unit =
    stages += stage -> (stages.getOrElse(stage, LeaseStats()) + stats)

  /** @param stage that of the worker's latest lease, whose models are now lost */
  def countRetirement(stage: Option[StageId]): Unit = {
    count(Counters(retirements = 1))
    stage.foreach(countInStage(_, LeaseStats(retirements = 1)))
  }

  def count(more: Counters): Unit = counted += more

  def takeDecisions(): List[Decision] =
    try decisions.toList
    finally decisions.clear()

  def takeWarnings(): List[String] =
    try warnings.toList
    finally warnings.clear()

  def takeLeaseStats(): Map[String, LeaseStats] =
    try tally.toMap
    finally tally.clear()

  def takeStageStats(): Map[StageId, LeaseStats] =
    try stages
    finally stages = Map.empty
}
