package gpuarbiter.ledger

import gpuarbiter.TimedSuite
import gpuarbiter.budget.Sizes.MiB
import gpuarbiter.ledger.Event._

/** Two executors on a T4, each with a RAPIDS pool that lends, and no Python. */
class TwoPoolsSuite extends TimedSuite {

  /**
   * Runs tasks one after another. Each needs 9000 MiB that cannot spill.
   *
   * @param keptMb what cannot spill even while a task waits
   */
  private final class Executor(id: String, taskMs: Long, keptMb: Long) {
    private val split = LendingScript.Fixed.lending
    private val ledger =
      new Ledger(split, id, 1800000, shared = Some(SharedCard(id, split.budgetBytes)))
    private var order = Decision.Borrow(0, 0)
    private var (lentBytes, nowMs) = (0L, 0L)
    private var endsMs = Option.empty[Long]
    private var waits = true
    var published: Neighbour = Neighbour(id, id, ledger.takeStanding(), 0)
    var tasks = 0
    var gaveUp = false

    private def submit(event: Event): Unit = ledger.handle(event, nowMs).foreach {
      case borrow: Decision.Borrow => order = borrow
      case advice: Decision.AwaitLoan => waits = advice.worthIt
      case _ =>
    }

    def meet(other: Executor): Unit = {
      published = Neighbour(id, id, ledger.takeStanding(), nowMs)
      submit(Met(Seq(other.published)))
    }

    def wantsBooking: Boolean = ledger.wantsBooking

    def step(): Unit = {
      nowMs += 50
      submit(Tick)
      if (endsMs.exists(_ <= nowMs)) {
        endsMs = None
        tasks -= 1
      }
      val usedBytes = (if (endsMs.isDefined) 9000 else if (tasks > 0) keptMb else 0) * MiB
      lentBytes = order.bytes.min(split.jvmPoolBytes - usedBytes)
      submit(Lent(order.number, lentBytes))
      if (tasks > 0 && endsMs.isEmpty && split.jvmPoolBytes - lentBytes >= 9000 * MiB)
        endsMs = Some(nowMs + taskMs)
      val short = tasks > 0 && endsMs.isEmpty
      gaveUp ||= short && !waits
      submit(RapidsShort(if (short) Set(Shortage(tasks.toLong, None)) else Set.empty))
    }
  }

  /** Each meets the other once in so many ticks, and whenever it has something to book. */
  private def run(taskMs: Long, keptMb: Long, ticks: Int): List[Executor] = {
    val (a, b) = (new Executor("a", taskMs, keptMb), new Executor("b", taskMs, keptMb))
    val both = List(a, b)
    for (tick <- 0 until 2000) {
      if (tick == 200) both.foreach(_.tasks = 4)
      both.foreach(_.step())
      if (tick % ticks == 0) a.meet(b)
      if (tick % ticks == ticks / 2) b.meet(a)
      if (a.wantsBooking) a.meet(b)
      if (b.wantsBooking) b.meet(a)
    }
    both
  }

  test("pools whose tasks fit only one at a time take turns, and neither gives up") {
    for (taskMs <- Seq(300L, 2000L, 7000L); ticks <- Seq(1, 2, 10))
      withClue(s"tasks of $taskMs ms, meeting every $ticks ticks: ") {
        assert(
          run(taskMs, keptMb = 0, ticks).map(e => e.tasks -> e.gaveUp).toSet == Set(0 -> false))
      }
  }

  test("one gives up if each keeps what the other needs") {
    assert(run(taskMs = 300, keptMb = 6000, ticks = 2).exists(_.gaveUp))
  }
}
