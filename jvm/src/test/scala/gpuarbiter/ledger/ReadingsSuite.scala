package gpuarbiter.ledger

import gpuarbiter.TimedSuite
import gpuarbiter.budget.{CardMemory, JvmUse, Split}
import gpuarbiter.budget.Sizes.{MiB, mib}

/** A report can raise a charge. Only a reading of the card can lower it. */
class ReadingsSuite extends TimedSuite {
  private def either(name: String)(body: Boolean => Any): Unit =
    for (hidden <- Seq(false, true))
      test(s"$name, with pids ${if (hidden) "hidden" else "shown"}")(body(hidden))

  /** A worker whose lease takes native memory, which outlives the block. */
  private def keepNative(s: Script, worker: Int, leaseMb: Int, nativeMb: Int): Unit = {
    s.udf(worker, "model", fills = false)
    s.ask(worker, leaseMb)
    s.untrackedMb += worker -> nativeMb
    s.pass(100)
    s.leave(worker)
  }

  either("released memory is regranted only after a later reading") { hidden =>
    val s = new Script().follow(hidden)
    Seq(2 -> 100, 1 -> 8000).foreach { case (worker, mb) => s.use(worker, mb) }
    s.pass(5000)
    s.ask(2, 8000)
    assert(s.waiting == Set(2) && s.charged == 9300 && s.ledger.wantsReading)
    s.read()
    assert(s.inside(2) == 8000)
  }

  either("what another job's lease has left is read before the next lease, and charged beside it") {
    hidden =>
      val s = new Script().follow(hidden)
      s.udf(1, "model", fills = false)
      s.use(1, 4000)
      s.untrackedMb += 1 -> 3000
      s.end(1)
      s.start(2, stage = 1)
      s.udf(1, "other")
      s.ask(1, 2000, task = 2)
      s.read()
      assert(s.inside(1) == 2000 && s.charged >= 600 + 3000 + 2000)
  }

  test("memory that a worker reports after a reading began is not taken to be in that reading") {
    val s = new Script().follow()
    s.use(1, 100)
    s.askFor(2, Size.Auto(Library.Capped, 4000 * MiB))
    s.pass(5000)
    s.stopped += 2
    s.askFor(1, Size.Auto(Library.Capped, 6000 * MiB))
    s.nowMs += 2
    s.submit(Event.Reported(2, Some(2L), Usage(0, 4001 * MiB, 4001 * MiB), false, false))
    val trees = Seq(1, 2).map(_ -> Reading.Tree(600 * MiB)).toMap
    val card = CardMemory(10000 * MiB, 0, 8800 * MiB)
    s.submit(Event.CardRead(Reading(s.nowMs - 1, card, Some(Reading.Listed(0, trees)))))
    assert(s.waiting == Set(1))
  }

  test("a timeout of 0 outlasts the reading that it needs, but not by more than a second") {
    def asked() = {
      val s = new Script().follow()
      s.use(1, 8000)
      s.pass(3000)
      s.exit(1)
      s.ask(2, 8000, timeoutMs = Some(0))
      s
    }
    val read = asked()
    read.read()
    assert(read.inside(2) == 8000)
    val unread = asked()
    unread.reading = false
    unread.pass(1000)
    assert(unread.refused == List(2 -> Refusal.Timeout))
  }

  test("once readings have ended, workers are taken at their word") {
    val s = new Script().follow()
    s.use(1, 8000)
    s.exit(1)
    s.ask(2, 8000)
    assert(s.waiting == Set(2))
    s.submit(Event.ReadingsEnded)
    assert(s.inside(2) == 8000)
  }

  test("but a worker that never asked stays charged") {
    val s = new Script().follow()
    s.untrackedMb += 9 -> 6000
    s.read()
    s.submit(Event.ReadingsEnded)
    s.ask(1, 8000)
    assert(s.waiting == Set(1))
  }

  either("untracked memory stays charged, and counts once towards its own next lease") { hidden =>
    val s = new Script(6930).follow(hidden)
    keepNative(s, 1, 5000, 4000)
    s.ask(2, 5000)
    s.pass(5000)
    assert(s.charged == 4600 && s.waiting == Set(2))
    s.ask(1, 5000)
    assert(s.inside(1) == 5000 && s.charged == 5600)
  }

  either("a dead worker's memory is named while it lingers, and then is a stranger's") { hidden =>
    val s = new Script().follow(hidden)
    s.use(1, 8000)
    s.exit(1)
    s.strangerMb = 8600
    s.ask(2, 8000)
    s.pass(4900)
    assert(s.ledger.shortage(0, 0).contains("Holders: udf1 8600 MiB (pid 1, exited)."))
    s.pass(200)
    assert(mib(s.ledger.snapshot.strangerBytes) == 8600 && s.waiting == Set(2))
    s.strangers(0)
    assert(s.inside(2) == 8000)
  }

  either("with a set budget, a dead worker's memory is not taken for a dead neighbour's") {
    hidden =>
      val s = new Script().follow(hidden)
      s.use(1, 8000)
      s.pass(3000)
      s.submit(Event.Met(Seq(Neighbour("b", "b", Standing.firm(10000 * MiB, 0), 0))))
      s.submit(Event.Met(Nil))
      s.exit(1)
      s.strangerMb = 8600
      s.ask(2, 8000)
      s.pass(500)
      assert(s.waiting == Set(2))
      s.strangerMb = 0
      s.pass(100)
      assert(s.inside(2) == 8000)
  }

  test("a worker that is still listed after its exit does not hide a stranger") {
    val s = new Script().follow()
    s.use(1, 4000, keptMb = 4000)
    s.submit(Event.WorkerGone(1))
    s.strangers(3500)
    s.ask(2, 4000)
    s.pass(1000)
    assert(mib(s.ledger.snapshot.strangerBytes) == 3500 && s.waiting == Set(2))
  }

  either("a large context is charged to every worker of that name") { hidden =>
    val s = new Script(6930, slots = 4).follow(hidden)
    s.contextMb = 900
    (1 to 4).foreach(s.udf(_, "score"))
    (1 to 4).foreach(s.ask(_, 1130))
    s.pass(5000)
    assert(s.waiting == Set(4) && s.charged == 3 * 2030)
  }

  test("what another stage left is charged beside a lease, and its own stage's inside") {
    val s = new Script().follow()
    s.use(1, 2000, keptMb = 1500)
    s.udf(1, "same stage")
    s.use(1, 2000, keptMb = 1500)
    assert(s.lastGrant.besideBytes == 0)
    s.end(1)
    s.pass(100)
    s.start(2, stage = 1)
    s.udf(1, "score")
    s.ask(1, 896, task = 2)
    assert(s.lastGrant.besideBytes == 1500 * MiB && s.charged == 600 + 896 + 1500)
  }

  private def mb(n: Int) = Size.Exactly(n * MiB)

  /** Stage 0 has left models in two workers, and a task of stage 1 asks in the first. */
  private def besideModel(name: String, size: Size, barrierTasks: Int = 0) = {
    val s = new Script(12400).follow()
    Seq(1 -> 5000, 2 -> 1000).foreach { case (worker, mb) => s.use(worker, mb, keptMb = mb) }
    Seq(1, 2).foreach(s.end)
    s.pass(3000)
    s.start(3, stage = 1, barrierTasks)
    s.udf(1, name)
    s.askFor(1, size, task = 3)
    s.pass(200)
    s
  }

  test("a task with no room beside another job's model moves, and idle workers like its own go") {
    for ((name, size) <- Seq("score" -> mb(7000), "score" -> Size.All, "udf1" -> mb(4000))) {
      val s = besideModel(name, size)
      assert((s.inside(1), s.preempted, s.retired) == ((0, List(3), List(2))))
    }
    assert(besideModel("score", mb(4000)).inside(1) == 4000)
  }

  test("one that cannot move is refused, or its 'all' is what is left") {
    val refusal = besideModel("score", mb(7000), barrierTasks = 1).refusals.head
    assert(refusal.message.contains("no room beside 5000 MiB that lease 'udf1' of stage 0 left"))
    val all = besideModel("score", Size.All, barrierTasks = 1)
    all.exit(2)
    all.read()
    assert(all.inside(1) == 12400 - 600 - 5000)
  }

  test("a lease that counts an earlier stage's model runs again only if it runs out") {
    def killed(name: String, ranOut: Boolean) = {
      val s = besideModel(name, mb(5000))
      assert(s.inside(1) == 5000)
      s.submit(Event.TaskFailed(3, Some(Fault(startedCuda = true, ranOut, atLimit = ranOut))))
      s.preempted.nonEmpty
    }
    assert(killed("udf1", ranOut = true))
    assert(!killed("udf1", ranOut = false) && !killed("another name", ranOut = true))
  }

  test("all leaves room for the worker's large context, but is never less than it counts") {
    def all(nativeMb: Int) = {
      val s = new Script().follow()
      keepNative(s, 1, 6000, nativeMb)
      s.askFor(1, Size.All)
      s.read()
      (s.inside(1), s.charged)
    }
    assert(Seq(all(300), all(6000)) == Seq((9100, 10000), (6000, 10000)))
  }

  test("with pids hidden, a lease waits for room beside memory that may be a stranger's") {
    val s = new Script().follow(pidsHidden = true)
    s.use(1, 6000)
    s.end(1)
    s.pass(4000)
    s.strangers(5000)
    s.ask(1, 6000, task = 2)
    s.pass(1100)
    assert(s.inside(1) == 0 && s.preempted == List(2))
  }

  test("with pids hidden, a stranger that may have left is put to the test after 30 s") {
    val s = new Script().follow(pidsHidden = true)
    s.strangers(3000)
    keepNative(s, 1, 4000, 4000)
    s.strangers(0)
    s.ask(1, 9000)
    s.pass(29000)
    assert(s.preempted.isEmpty)
    s.pass(1100)
    assert(s.preempted == List(1))
    s.end(1)
    s.exit(1)
    s.ask(2, 9000)
    s.pass(5000)
    assert(s.inside(2) == 9000)
  }

  test("the JVM, workers with no lease and strangers are told apart") {
    val s = new Script(stallMs = 1000).follow()
    s.start(1, stage = 7)
    s.jvmMb = 3000
    s.untrackedMb += 9 -> 1400
    s.strangers(1000)
    s.ask(1, 9000)
    s.pass(1000)
    assert(
      s.refusals.last.message.contains(
        "the executor's JVM fills the GPU.\n  Free: 4000 of 10000 MiB. Holders: (no lease) 2000 " +
          "MiB (pid 9, idle), the executor's JVM 3000 MiB, other processes 1000 MiB."))
    assert(
      s.ledger.takeWarnings().map(_.take(52)) ==
        List("Python workers use the GPU with no lease in stage 7 "))
  }

  test("with no budget set, the limit is the card less firm neighbours and the first strangers") {
    val split = Split(9000 * MiB, 0, 600 * MiB, JvmUse.Absent, 0)
    val ledger = new Ledger(split, "here", 1000, 1000 * MiB, Some(SharedCard("a", 10000 * MiB)))
    ledger.handle(Event.Met(Seq(Neighbour("b", "b", Standing.firm(2000 * MiB, 0), 0))), 0)
    assert(ledger.snapshot.split.budgetBytes == 7000 * MiB)
    ledger.handle(Event.CardRead(Reading(0, CardMemory(10000 * MiB, 0, 10000 * MiB), None)), 0)
    assert(ledger.snapshot.split.budgetBytes == 8000 * MiB)
  }

  test("memory that a neighbour has found to be taken is not granted before a reading") {
    def granted(capacityMb: Int) = {
      val split = Split(10000 * MiB, 0, 600 * MiB, JvmUse.Absent, 0)
      val ledger = new Ledger(split, "here", 1000, 0, Some(SharedCard("a", 10000 * MiB)))
      def meet(mb: Int, nowMs: Long) = {
        ledger.takeStanding()
        val standing = Standing(3600 * MiB, 0, capacityBytes = mb * MiB)
        ledger.handle(Event.Met(Seq(Neighbour("b", "b", standing, nowMs))), nowMs)
      }
      meet(10000, 0)
      ledger.handle(Event.CardRead(Reading(1, CardMemory(10000 * MiB, 0, 6400 * MiB), None)), 1)
      ledger.handle(Event.TaskStarted(TaskInfo(1, StageId(0, 0), 0, 2, 0, 0)), 2)
      val ask = Ask(1, "udf", "", Size.Exactly(5000 * MiB), 0, None)
      ledger.handle(Event.Asked(1, 1, ask, Usage(0, 0, 0)), 2)
      meet(capacityMb, 3).exists(_.isInstanceOf[Decision.Grant])
    }
    assert(granted(10000) && !granted(7000))
  }
}
