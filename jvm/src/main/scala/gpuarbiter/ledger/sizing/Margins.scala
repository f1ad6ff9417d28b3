package gpuarbiter.ledger.sizing

import gpuarbiter.ledger.state.{Mark, Request}

/**
 * When an automatic request goes by the [[Card]] rather than by the ledger's sums.
 *
 * The sums hold *margins*: the headroom, a full `contextSize` for each worker, and learned sizes.
 * They leave room for handles and kernels, which load where no cap can make them wait. A request
 * that fits with them is granted with no reading. One that does not waits for them while that costs
 * only time, and then *spends* them. It always waits while a neighbour's pool can lend them.
 */
private[sizing] final class Margins(needs: Needs) {
  import needs.capacity
  import capacity.state

  def spends(r: Request, card: Card): Boolean = card.judges(r) && {
    val lackingBytes = needs.paddedBytes(r) - r.account.chargeBytes - capacity.freeBytes
    if (r.droppedMargins) true
    else if (lackingBytes <= 0) r.cardRefusals > 0 // The sums have just been shown to be wrong.
    else if (state.neighbourLends && !r.ask.optional) false
    else !worthWaiting(r, card, lackingBytes)
  }

  /** A request that the card judges is pressing only if it would run out without the plugin. */
  def pressing(r: Request, card: Card): Boolean = !card.judges(r) || !r.ask.optional &&
    (state.foundCardFull(r) || card.refuses(r, needs.demand(r)) || state.noProgress(r))

  private def worthWaiting(r: Request, card: Card, lackingBytes: Long): Boolean = {
    val profile = state.profile(r.task)
    val outOfReach = needs.paddedBytes(r) > state.capacityBytes - capacity.stayingBytes
    // A task that has spent the margins would otherwise wait again at each allocation.
    val hasSpent = r.account.grantedInTask && r.account.lease.exists(_.overdraft) &&
      !profile.has(Mark.NeedsMargins)
    // A measured library may load another model in another stage.
    val like = if (r.measured) profile.peers(r.task.info, otherStages = false) else profile.samples
    // A measured library cannot wait later, and its code has shown more than the card has free.
    val outgrowsCard = r.measured && profile.sized && lackingBytes > card.marginBytes &&
      r.account.untrackedBytes <= state.noiseBytes

    if (r.ask.optional || outOfReach) false
    else if (r.task.alone) true
    else if (state.foundCardFull(r)) !hasSpent && state.profileApplies(r)
    else if (like.exists(_.finished)) false
    else if (outgrowsCard)
      state.profileApplies(r) && lackingBytes - card.marginBytes <= capacity.runningBytes(r)
    else {
      !hasSpent && lackingBytes <= capacity.returningBytes(r) &&
      state.elapsedMs(r.sinceMs) < state.timing.starvationMs
    }
  }
}
