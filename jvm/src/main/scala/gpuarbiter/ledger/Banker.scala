package gpuarbiter.ledger

/**
 * The banker's rule: a grant must leave every holder a way to reach its stage's claim.
 *
 * Claims are learned as tasks run, so there may be no such way already. Holders may then go on,
 * since they might finish below their claim, but no other task joins them.
 */
private[ledger] final class Banker(capacity: Capacity) {
  import capacity.state

  def allows(r: Request): Boolean = safe(Some(r)) || capacity.midway(r) && !safe(None)

  /** Can every holder reach its claim in some order, with no context or older model coming back? */
  private def safe(granting: Option[Request]): Boolean = {
    val joining = granting.map(capacity.groupOf)
    val newContextBytes = granting.filterNot(_.worker.warm).fold(0L)(_.worker.contextBytes)
    val debts = (claimants ++ joining).distinct.flatMap { group =>
      if (!joining.contains(group)) debt(group, 0, 0)
      else debt(group, granting.fold(0L)(capacity.extraBytes(_).max(0)), newContextBytes)
    }
    payable(debts, state.capacityBytes - baseBytes - newContextBytes)
  }

  private lazy val baseBytes = capacity.workers.map(_.baseBytes).sum

  private lazy val claimants = capacity.groups.filter { group =>
    group.workers.exists(capacity.holds) && group.needs.claimBytes > group.chargeBytes
  }

  /** Before it asks for its claim, a holder releases what such tasks have never held on to. */
  private def debt(group: TaskGroup, extraBytes: Long, newContextBytes: Long) = {
    val chargeBytes = group.chargeBytes + extraBytes
    val baseBytes = group.workers.map(_.baseBytes).sum + newContextBytes
    val heldBytes = chargeBytes.min(group.needs.heldBytes).max(baseBytes)
    Some(Banker.Debt(group.needs.claimBytes - heldBytes, heldBytes - baseBytes))
      .filter(_ => group.needs.claimBytes > chargeBytes)
  }

  /** A claim above `roomBytes` is taken to mean all of it: its holder runs alone. */
  private def payable(debts: List[Banker.Debt], roomBytes: Long): Boolean = {
    var availableBytes = roomBytes - debts.map(_.returnsBytes).sum
    debts.map(d => d.copy(d.needBytes.min(roomBytes - d.returnsBytes))).sortBy(_.needBytes).forall {
      d =>
        val finishes = d.needBytes <= availableBytes
        availableBytes += d.returnsBytes
        finishes
    }
  }
}

private object Banker {

  /** A holder may want `needBytes` more before it gives back `returnsBytes`. */
  private final case class Debt(needBytes: Long, returnsBytes: Long)
}
