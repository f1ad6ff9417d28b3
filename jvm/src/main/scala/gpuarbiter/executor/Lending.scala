package gpuarbiter.executor

import gpuarbiter.conf.Checks
import gpuarbiter.faults.OptionalPart
import gpuarbiter.rapids.{Lender, Rehearsal}

/**
 * Decides whether an executor's RAPIDS pool lends: once before RAPIDS starts, and once after.
 *
 * @param fellBack is told why the split is fixed after all
 */
private[executor] final class Lending(
    loader: ClassLoader,
    warn: String => Unit,
    fellBack: String => Unit) {

  /** The budget with a pool that takes all of it, if a trial loan works. */
  def rehearse(budget: GpuBudget, place: String): GpuBudget = {
    val split = budget.split.lending
    val obstacle = budget.gpu.nvml match {
      case Some(card) => Rehearsal.obstacle(loader, ordinal(budget), card, split)
      case None => Some("NVML cannot read the GPU's memory, as on an integrated GPU")
    }
    obstacle.foreach(why => fellBack(Checks.noLending(s" on $place", why)))
    if (obstacle.isEmpty) budget.copy(split = split) else budget
  }

  /** By now RAPIDS has the whole budget, so if it cannot lend after all, Python has nothing. */
  def attach(budget: GpuBudget, place: String): GpuBudget =
    if (!budget.split.lends) budget
    else {
      val consequence = s"No lease can be had on $place until spark.gpuArbiter.lending is set to " +
        "false, since the pool that RAPIDS took cannot lend"
      new OptionalPart(consequence, warn)(
        new Lender(loader, ordinal(budget), budget.split.jvmPoolBytes)) match {
        case None => budget.copy(split = budget.split.copy(floors = None, lends = false))
        case lender => budget.copy(lender = lender)
      }
    }

  /** An executor that chose its GPU sees no other. */
  private def ordinal(budget: GpuBudget) = budget.gpu.ordinal.getOrElse(0)
}
