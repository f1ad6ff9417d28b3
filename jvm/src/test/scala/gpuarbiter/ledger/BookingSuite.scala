package gpuarbiter.ledger

import gpuarbiter.TimedSuite
import gpuarbiter.budget.Sizes.MiB
import gpuarbiter.ledger.Event._

class BookingSuite extends TimedSuite {
  test("a tick while a request is being booked is no wait, so its lease gets half as much again") {
    val split = new Script().split
    val ledger = new Ledger(split, "a", 1800000, shared = Some(SharedCard("a", split.budgetBytes)))
    val ask = Ask(1, "udf", "", Size.Auto(Library.Capped, 3000 * MiB), 0, None)
    val task = TaskInfo(1, StageId(0, 0), 0, 2, 0, 0)
    val events = List(TaskStarted(task), Asked(1, task.id, ask, Usage(0, 0, 0)), Tick)
    assert(events.flatMap(ledger.handle(_, 0)).isEmpty && ledger.wantsBooking)
    ledger.takeStanding()
    val grants = ledger.handle(Met(Nil), 1).collect { case grant: Decision.Grant => grant.bytes }
    assert(grants == List(4500 * MiB))
  }
}
