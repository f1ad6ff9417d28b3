package gpuarbiter.ledger.reporting

import gpuarbiter.ledger.{Counters, Snapshot}
import gpuarbiter.ledger.sizing.Needs
import gpuarbiter.ledger.state.{Account, Phase, Request}

private[ledger] object Snapshots {
  def of(needs: Needs, counters: Counters, obstacle: Request => Obstacle): Snapshot = {
    import needs.capacity
    import capacity.state
    val waiters = capacity.waiting.map { r =>
      val (bytes, waitedMs) = (needs.askedBytes(r), state.elapsedMs(r.sinceMs))
      Snapshot.Waiter(r.account.pid, r.ask.name, r.task.info, bytes, waitedMs, obstacle(r).why)
    }
    Snapshot(
      state.split,
      strangerBytes = state.strangerShortfallBytes,
      workers = capacity.accounts.filter(a => a.phase != Phase.Gone || a.totalBytes > 0).map(row),
      waiters = waiters,
      counters = counters,
      jvmExtraBytes = state.jvmShortfallBytes,
      lentBytes = state.loan.lentBytes,
      neighbourBytes = state.neighbourBytes + state.neighbourShortfallBytes
    )
  }

  private def row(a: Account): Snapshot.Account = {
    val name = if (a.phase == Phase.Gone) s"${a.name} (exited)" else a.name
    val contextBytes = a.contextBytes.min(a.totalBytes)
    val usedBytes = (a.heldBytes + a.untrackedBytes).min(a.totalBytes - contextBytes)
    Snapshot.Account(
      a.pid,
      name,
      a.task.map(_.info),
      contextBytes,
      a.grantBytes,
      usedBytes,
      a.totalBytes)
  }
}
