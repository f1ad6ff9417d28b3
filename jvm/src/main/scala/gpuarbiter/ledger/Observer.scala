package gpuarbiter.ledger

import gpuarbiter.budget.Split
import gpuarbiter.ledger.policy.Policy

/**
 * `mode=observe`. It wraps the events of a ledger that has no policy, and so keeps the usual accounts
 * but grants every request at once.
 */
final class Observer(
    split: Split,
    place: String,
    strangerBytes: Long = 0,
    shared: Option[SharedCard] = None,
    autoLease: Boolean = false)
    extends Ledger(
      split,
      place,
      Long.MaxValue,
      strangerBytes,
      shared,
      Timing(),
      autoLease,
      Policy.Empty) {

  override def handle(event: Event, nowMs: Long): List[Decision] = event match {
    case asked: Event.Asked => super.handle(asked.copy(ask = unenforced(asked.ask)), nowMs)
    case _: Event.TaskKilled => Nil // Its requests are granted all the same.
    case _ => super.handle(event, nowMs)
  }

  override def shortage(pid: Int, moreBytes: Long): String =
    split.whyNothingIsMeasured.getOrElse(super.shortage(pid, moreBytes))

  /** It is charged no margins, is not measured alone, and is served even if its task has ended. */
  private def unenforced(ask: Ask): Ask = {
    val size = if (ask.size == Size.Auto(Library.Measured)) Size.Auto(Library.Capped) else ask.size
    ask.copy(size = size, optional = true, outlives = true, enforced = false)
  }
}
