package gpuarbiter.spark

import gpuarbiter.device.Gpu
import gpuarbiter.ledger.Split

/**
 * An executor's part of one GPU, as it was at start.
 *
 * @param strangerBytes what strangers used on the card
 * @param peerBytes what other executors had reserved on it
 */
private[spark] final case class Share(gpu: Gpu, split: Split, strangerBytes: Long, peerBytes: Long)
