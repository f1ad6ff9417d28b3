package gpuarbiter.executor

import scala.util.Try

import gpuarbiter.budget.JvmUse
import gpuarbiter.budget.Sizes.mib
import gpuarbiter.conf.Settings
import gpuarbiter.device.Gpu
import gpuarbiter.host.Occupancy
import gpuarbiter.ledger.{Neighbour, Neighbours, Standing}

/**
 * One GPU, as an executor that is starting finds it.
 *
 * @param ahead the neighbours that are before it in the line
 */
private[executor] final class Candidate(
    val gpu: Gpu,
    occupancy: Occupancy,
    val neighbours: Neighbours,
    ahead: List[Neighbour],
    settings: Settings) {
  import occupancy.card

  val strangerBytes: Long = occupancy.strangerBytes

  // No real card is ever quite idle, and yet four budgets of 25% must fit. What is overlooked
  // here is taken off Python's part at the first sample.
  private val overlookedBytes =
    if (neighbours.all.isEmpty || !settings.hasBudget) 0L
    else strangerBytes.min(settings.headroomBytes)

  /** What it could have once its neighbours had given back all that they can. */
  private val limitBytes =
    (card.usableBytes - neighbours.firmBytes - strangerBytes + overlookedBytes).max(0)

  /** Its part of that, beside those that have no firm size either. */
  def shareBytes: Long = limitBytes /
    (1 + neighbours.all.map(_.standing).count(n => n.firmBytes == 0 || n.returnableBytes > 0))

  def hopeless: Boolean = Try(settings.split(card.copy(freeBytes = card.usableBytes))).isFailure

  /** Its budget, or why what is firm and the strangers rule that out. */
  private val plan: Either[String, GpuBudget] =
    try {
      val budget =
        GpuBudget(gpu.copy(atStart = card), settings.split(card, limitBytes), strangerBytes)
      settings.tooFull(card, strangerBytes + neighbours.firmBytes).toLeft(budget)
    } catch { case e: IllegalArgumentException => Left(e.getMessage) }

  /** What it takes as it starts. A pool that is to lend starts with all of the budget. */
  val standing: Option[Standing] = plan.toOption.map { budget =>
    val lends = settings.lends && gpu.nvml.isDefined
    settings.standingAtStart(if (lends) budget.split.lending else budget.split)
  }

  def wantBytes: Long = standing.fold(0L)(_.budgetBytes)

  def capacityBytes: Long = (limitBytes - neighbours.stayingBytes).max(0)

  /**
   * RAPIDS sizes the user's own pool by what the card has free, and so spends the margins. Any other
   * size would be too small for life if an ended neighbour's workers passed for strangers.
   */
  private def hasRoom(budget: GpuBudget): Boolean = {
    val spends = budget.split.jvm.isInstanceOf[JvmUse.UserSized] && !settings.hasBudget
    val marginBytes = if (spends) neighbours.all.map(_.standing.marginBytes).sum else 0
    val takenBytes = neighbours.returnableBytes + ahead.map(_.standing.wantBytes).sum - marginBytes
    wantBytes == 0 || wantBytes + takenBytes <= capacityBytes && neighbours.living == neighbours.all
  }

  /** The budget, or who is in the way. */
  val budget: Either[String, GpuBudget] = plan
    .filterOrElse(hasRoom, s"It needs ${mib(wantBytes)} MiB, and is in the line for that.")
    .left
    .map { why =>
      val strangers =
        Some(mib(strangerBytes)).filter(_ > 0).map(m => s"other processes with $m MiB")
      val holding = neighbours.all.filter(_.standing.budgetBytes > 0)
      val holders = holding.sortBy(-_.standing.budgetBytes).map(_.describe) ++ strangers
      s"${(gpu.name +: gpu.uuid.toList).mkString(" ")}: $why" +
        (if (holders.isEmpty) "" else s" Held by ${holders.mkString("; ")}.")
    }
}
