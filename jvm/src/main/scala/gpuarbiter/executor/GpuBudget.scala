package gpuarbiter.executor

import gpuarbiter.budget.Split
import gpuarbiter.device.Gpu
import gpuarbiter.rapids.Lender

/**
 * An executor's part of one GPU, as it was at start.
 *
 * @param strangerBytes what strangers used on the card
 * @param lender present from the first task on, if the split lends
 */
private[executor] final case class GpuBudget(
    gpu: Gpu,
    split: Split,
    strangerBytes: Long,
    lender: Option[Lender] = None)
