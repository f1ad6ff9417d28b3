package gpuarbiter.ledger.sim

import scala.collection.mutable

import gpuarbiter.ledger.Neighbour

/**
 * What the executors on one card have in common: the card, and the folder of reservations.
 *
 * @param faultsEndMs executors may be stopped or killed until then
 */
final class SimHost(val totalBytes: Long, val pidsHidden: Boolean, val faultsEndMs: Long = 0) {
  val cards = mutable.LinkedHashMap.empty[String, SimCard]
  val files = mutable.LinkedHashMap.empty[String, Neighbour]

  def usedBytes: Long = cards.values.map(_.usedBytes).sum
}
