package gpuarbiter.ledger

import gpuarbiter.TimedSuite
import gpuarbiter.budget.{Floors, JvmUse, Split}
import gpuarbiter.budget.Sizes.{MiB, mib}
import gpuarbiter.ledger.Event._

/** A T4 whose RAPIDS pool of 13860 MiB lends at once, all but what it cannot spill. */
class LendingScript(slots: Int = 2) extends Script(slots = slots, stallMs = 60000) {
  override def split: Split = LendingScript.Fixed.lending

  var unspillableMb = 0
  var answering = true
  private var order = Decision.Borrow(0, 0)

  override protected def react(decision: Decision): Unit = decision match {
    case borrow: Decision.Borrow =>
      order = borrow
      if (answering) answer()
    case _ =>
  }

  def answer(): Unit = submit(Lent(order.number, order.bytes.min((13860 - unspillableMb) * MiB)))

  override def pass(ms: Long): Unit = (1L to ms / 50).foreach { _ =>
    super.pass(50)
    if (answering && lent < asked) answer()
  }

  /** These tasks are the ones that find no room in RAPIDS. */
  def short(tasks: Int*): Unit = {
    tasks.foreach(start(_, stage = 9))
    submit(RapidsShort(tasks.map(id => Shortage(id.toLong, Some(id.toLong))).toSet))
  }

  def asked: Long = mib(order.bytes)
  def lent: Long = mib(ledger.snapshot.lentBytes)

  def rapidsWaits: Boolean =
    decisions.collect { case Decision.AwaitLoan(worthIt, _) => worthIt }.lastOption.forall(identity)
}

object LendingScript {
  private val floors = Floors(1536 * MiB, 4096 * MiB, 2560 * MiB, 6930 * MiB)
  val Fixed: Split =
    Split(14972 * MiB, 512 * MiB, 600 * MiB, JvmUse.Pooled, 6930 * MiB, Some(floors))
}

class LendingSuite extends TimedSuite {
  test("a lease is granted only once the pool has lent it, rounded up to 256 MiB") {
    val s = new LendingScript
    s.answering = false
    s.ask(1, 2000)
    assert((s.asked, s.waiting) == ((2816, Set(1))))
    s.answer()
    assert((s.inside(1), s.lent) == ((2000, 2816)))
  }

  test("a lease spends the headroom only once the pool has lent all that it can") {
    def lentAtGrant(pinnedMb: Int) = {
      var lentMb = Option.empty[Long]
      val s = new LendingScript {
        override def read(): Unit = {
          jvmMb = 600 + 13860 - lent.toInt
          super.read()
        }
        override protected def react(decision: Decision): Unit =
          if (decision.isInstanceOf[Decision.Grant]) lentMb = Some(lent) else super.react(decision)
      }
      s.unspillableMb = pinnedMb
      s.follow().askFor(1, Size.Auto(Library.Capped, 11900 * MiB))
      s.pass(500)
      lentMb
    }
    assert(lentAtGrant(pinnedMb = 0).contains(12324L))
    assert(lentAtGrant(pinnedMb = 1700).contains(12160L))
  }

  test("an answer to an earlier request for a loan grants nothing") {
    val s = new LendingScript
    s.answering = false
    s.ask(1, 2000)
    s.end(1)
    s.ask(2, 2000)
    s.submit(Lent(1, 2816 * MiB))
    assert(s.waiting == Set(2))
  }

  test("a fit leaves RAPIDS its floor, 'all' four batches, and a slot's share its half") {
    def lease(size: Size) = {
      val s = new LendingScript
      s.askFor(1, size)
      s.inside(1) -> (13860 - s.lent)
    }
    assert(lease(Size.Fit) == ((11724, 1536)))
    assert(lease(Size.All) == ((9164, 4096)))
    assert(lease(Size.Share)._1 == 6930 / 2 - 600)
  }

  test("RAPIDS keeps what it has used in the last minute, from two batches and 512 MiB to half") {
    def running(usedMb: Int, agoMs: Long) = {
      val s = new LendingScript(slots = 8)
      s.submit(RapidsUsed(usedMb * MiB))
      s.pass(agoMs)
      (1 to 8).foreach(s.ask(_, 1400))
      8 - s.waiting.size
    }
    assert(Seq(0, 5000, 13000).map(running(_, 59000)) == Seq(5, 4, 3))
    assert(running(13000, 61000) == 5)
  }

  test("a holder that waits for the semaphore is preempted only if RAPIDS has less than half") {
    def outcome(mb: Int, semaphore: Semaphore) = {
      val s = new LendingScript
      s.ask(1, mb)
      s.parked = Set(1)
      s.short(2)
      s.submit(semaphore)
      s.pass(1100)
      s.preempted -> s.rapidsWaits
    }
    assert(outcome(9000, Semaphore(Set(1), Set(2))) == ((List(1), true)))
    assert(outcome(2000, Semaphore(Set(1), Set(2))) == ((Nil, false)))
    assert(outcome(9000, Semaphore(Set(1), Set(2, 3))) == ((Nil, true)))
  }

  test("a lease goes past the half rather than have another task preempted for its context") {
    val s = new LendingScript
    Seq(1, 2).foreach(s.use(_, 100))
    s.ask(1, 6300)
    s.pass(100)
    assert((s.inside(1), s.preempted) == ((6300, Nil)))
  }

  test("only what RAPIDS can free is granted, and a smaller request may pass") {
    val s = new LendingScript
    s.unspillableMb = 8192
    s.start(3)
    s.ask(1, 11000)
    s.ask(2, 2000)
    assert((s.waiting, s.inside(2)) == ((Set(1), 2000)))
    s.leave(2)
    s.unspillableMb = 0
    s.pass(500)
    assert(s.inside(1) == 11000)
  }

  test("RAPIDS waits for a holder that works, and no task enters a block meanwhile") {
    val s = new LendingScript
    s.ask(1, 2000)
    s.working = Set(1)
    s.short(3)
    s.pass(1000)
    s.ask(2, 1000)
    s.pass(120000)
    assert(s.rapidsWaits && s.waiting == Set(2))
    assert(s.ledger.snapshot.counters.rapidsWaitMs == 121000)
  }

  test("RAPIDS waits no longer than stallTimeout for a holder that does nothing") {
    val s = new LendingScript
    s.ask(1, 2000)
    s.short(3)
    s.pass(59000)
    assert(s.rapidsWaits)
    s.pass(1100)
    assert(!s.rapidsWaits)
  }

  test("RAPIDS does not wait for its own task's lease, and a failure then names jvmPool") {
    val s = new LendingScript
    s.ask(1, 11000)
    s.parked = Set(1)
    s.short(1)
    s.pass(1100)
    assert(!s.rapidsWaits && s.preempted.isEmpty)
    s.submit(TaskFailed(1))
    assert(s.ledger.takeWarnings().exists(_.contains("set spark.gpuArbiter.jvmPool")))
  }

  test("nor for a worker that has finished, while its task keeps it from being retired") {
    val s = new LendingScript
    s.use(1, 5000, keptMb = 4000)
    s.finish(1)
    s.short(1)
    s.pass(1000)
    assert(s.rapidsWaits && s.retired == List(1))
    s.pass(3000)
    assert(!s.rapidsWaits && s.preempted.isEmpty)
  }

  test("an idle worker is not retired for RAPIDS before it has had time to answer its recall") {
    val s = new LendingScript
    s.use(1, 11000)
    s.end(1)
    s.pass(5000)
    s.stopped += 1
    s.short(2)
    s.pass(200)
    assert(s.retired.isEmpty)
    s.pass(100)
    assert(s.retired == List(1))
  }

  test("RAPIDS waits 5 s for a new stranger, which may be another executor's dying worker") {
    def waitsAfter(strangerAgeMs: Long, shortMs: Long, growing: Boolean = false) = {
      val s = new LendingScript().follow()
      s.strangers(600)
      s.pass(strangerAgeMs)
      s.short(1)
      for (_ <- 1L to shortMs / 500) {
        if (growing) s.strangerMb += 200
        s.pass(500)
      }
      s.rapidsWaits
    }
    assert(waitsAfter(0, 4500))
    assert(!waitsAfter(5000, 1500))
    assert(!waitsAfter(0, 5500, growing = true))
  }

  test("a task that was killed while RAPIDS waited in it gets no warning") {
    val s = new LendingScript
    s.ask(1, 11000)
    s.parked = Set(1)
    s.short(1)
    s.pass(1100)
    Seq(TaskKilled(1), TaskFailed(1)).foreach(s.submit)
    assert(s.ledger.takeWarnings().isEmpty)
  }

  test("a long wait of RAPIDS is logged, with the holders") {
    val s = new LendingScript
    s.ask(1, 2000)
    s.short(3)
    s.pass(5000)
    assert(s.ledger.longWait(6000).isEmpty)
    assert(s.ledger.longWait(5000).exists(_.matches("RAPIDS has waited 5.0 s .*udf1 2600 MiB.*")))
  }

  test("a loan stays while its request waits for a reading") {
    val s = new LendingScript().follow()
    s.ask(1, 3000)
    s.pass(100)
    s.exit(1)
    s.ask(2, 5000)
    s.ask(3, 6000)
    assert((s.waiting, s.lent) == ((Set(2, 3), 6656)))
    s.read()
    assert((s.inside(2), s.ledger.snapshot.counters.loans) == ((5000, 3)))
  }

  test("a timeout names the pool as a holder of what it has not lent") {
    val s = new LendingScript
    s.unspillableMb = 8192
    s.start(2)
    s.ask(1, 11000, timeoutMs = Some(500))
    s.pass(1600)
    assert(s.refusals.head.message.contains("RAPIDS has not spilled enough to lend it"))
    assert(
      s.refusals.head.message.contains("Free: 5668 of 12324 MiB. Holders: the RAPIDS pool 6656"))
  }

  test("beside what its own task holds in RAPIDS, 'all' shrinks and an exact size is refused") {
    def run(size: Size) = {
      val s = new LendingScript
      s.unspillableMb = 5000
      s.askFor(1, size)
      s.pass(5100)
      s
    }
    assert(run(Size.Fit).inside(1) == 13860 - 5000 - 600)
    val refusal = run(Size.Exactly(11000 * MiB)).refusals.head
    assert(refusal.refusal == Refusal.TooLarge)
    assert(refusal.message.contains("RAPIDS can lend only 8860 MiB"))
  }

  test("'all' waits, at its full size, for a RAPIDS task that works") {
    val s = new LendingScript
    s.unspillableMb = 5000
    s.start(2)
    s.askFor(1, Size.Fit)
    (1 to 100).foreach { _ =>
      s.submit(TaskUsedCpu(2))
      s.pass(1000)
    }
    s.end(2)
    s.unspillableMb = 0
    s.pass(50)
    assert(s.inside(1) == 11724)
  }

  test("what the pool reserves above its limit is not granted") {
    val s = new LendingScript
    s.ask(1, 1000)
    s.answering = false
    s.submit(Lent(1, 300 * MiB))
    s.ask(1, 100)
    assert(s.waiting == Set(1))
    s.answer()
    assert(s.inside(1) == 1100)
  }

  test("after a lasting fault the split is fixed, and Python keeps at most half") {
    val s = new LendingScript
    s.ask(1, 11000)
    s.submit(LendingEnded)
    assert(s.lent == 11600)
    s.exit(1)
    assert(s.lent == 6930)
    s.ask(2, 7000)
    assert(s.refusals.head.message.contains("a fault stopped RAPIDS from lending"))
    s.use(2, 6330)
  }

  test("a lease that only lending would make room for says so") {
    def refusal(mb: Int) = {
      val s = new Script { override def split: Split = LendingScript.Fixed }
      s.ask(1, mb)
      s.refusals.head.message
    }
    assert(refusal(11724).contains("It would also fit with spark.gpuArbiter.lending=true"))
    assert(!refusal(11725).contains("lending"))
  }
}
