package gpuarbiter.ledger.state

import gpuarbiter.ledger.{Decision, Event, Shortage}
import gpuarbiter.ledger.Timing.LongAgo

/** What Python has borrowed from the RAPIDS pool, and how RAPIDS fares meanwhile. */
private[ledger] final class Loan {

  /** The latest `Borrow`, when the pool last answered it, and with how much. */
  var order: Decision.Borrow = Decision.Borrow(0, 0)
  var answeredMs: Long = LongAgo
  var lentBytes = 0L
  var grewMs: Long = LongAgo

  /** When the order last changed, or a task ended and may have freed some of the pool. */
  var movedMs: Long = LongAgo

  /** Until then nothing is borrowed for a request, since RAPIDS needed the last attempt back. */
  var restsUntilMs: Long = LongAgo
  var ended = false
  var spilledMs: Long = LongAgo

  /** When RAPIDS used how much. Each is later and smaller than the one before. */
  var uses = List.empty[(Long, Long)]

  /** RAPIDS's waits, and when each began. */
  var shortages = Map.empty[Shortage, Long]

  /** Those that have ever been told not to wait for the loan. */
  var dismissed = Set.empty[Shortage]
  var semaphore: Event.Semaphore = Event.Semaphore(Set.empty, Set.empty)
  var advice: Decision.AwaitLoan = Decision.AwaitLoan(worthIt = true)

  def owed: Boolean = lentBytes < order.bytes

  /** The pool has tried, and could not lend all. */
  def refused: Boolean = owed && answeredMs != LongAgo

  def rests(nowMs: Long): Boolean = nowMs < restsUntilMs

  /** It is worth asking the pool for more. */
  def mayGrow(nowMs: Long): Boolean = !refused && !ended && !rests(nowMs)
}
