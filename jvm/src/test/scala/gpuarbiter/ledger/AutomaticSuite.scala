package gpuarbiter.ledger

import gpuarbiter.TimedSuite
import gpuarbiter.budget.Sizes.{MiB, mib}
import gpuarbiter.ledger.Event._

/** What automatic leases promise. The simulator shows how well they share the card. */
class AutomaticSuite extends TimedSuite {
  private def grow(s: Script, worker: Int, mb: Int) =
    s.askFor(worker, Size.Auto(Library.Capped, mb * MiB))

  private def open(s: Script, worker: Int) = s.askFor(worker, Size.Auto(Library.Measured))

  /** A request has had to wait just now, so no lease gets any to spare. */
  private def busy(s: Script): Script = {
    s.start(99, stage = 9)
    s.start(98, stage = 9)
    s.ask(99, mib(s.split.pythonBytes).toInt - 600)
    s.ask(98, 1)
    s.pass(50)
    for (n <- Seq(98, 99)) { s.end(n); s.exit(n) }
    s
  }

  private def fail(s: Script, task: Int, ranOut: Boolean = true): Unit = {
    s.submit(TaskFailed(task.toLong, Some(Fault(startedCuda = true, ranOut))))
    s.end(task)
    s.exit(task)
  }

  test("no task is preempted for what another only wishes for") {
    val s = busy(new Script)
    for ((mb, n) <- (5900 +: Seq.fill(8)(3000)).zipWithIndex) {
      grow(s, n + 10, mb)
      s.end(n + 10)
      s.exit(n + 10)
    }
    Seq(1, 2).foreach(grow(s, _, 3000))
    Seq(1, 2).foreach(grow(s, _, 64))
    s.pass(1000)
    assert(s.preempted.isEmpty && s.waiting.size < 2)
  }

  test("memory that a library only tries for teaches its stage nothing") {
    def newcomers(optional: Boolean) = {
      val s = busy(new Script(slots = 3))
      grow(s, 1, 1000)
      s.askFor(1, Size.Auto(Library.Capped, 7000 * MiB), optional = optional)
      s.end(1)
      s.exit(1)
      Seq(2, 3).foreach(grow(s, _, 1000))
      s.waiting
    }
    assert(newcomers(optional = true).isEmpty && newcomers(optional = false) == Set(3))
  }

  test("a lease's room leaves out others' sizes, but not what they have only to spare") {
    val s = new Script(slots = 3)
    grow(s, 1, 2000)
    s.ask(2, 1000)
    grow(s, 3, 1)
    assert(mib(s.ledger.room(3).bytes) == 10000 - 3 * 600 - 1000)
  }

  test("a task that fails alone, in a barrier stage or in a lease with a size does not run again") {
    val s = new Script(slots = 3, autoLease = true)
    open(s, 1)
    fail(s, 1)
    grow(s, 9, 100)
    s.start(2, stage = 1, barrierTasks = 1)
    grow(s, 2, 100)
    fail(s, 2)
    s.ask(3, 1000)
    fail(s, 3)
    assert(s.preempted.isEmpty)
  }

  /** Task 1 fails beside a holder that works, and its next attempt, task 2, asks. */
  private def failedBesideHolder(ranOut: Boolean) = {
    val s = new Script(autoLease = true).follow()
    s.start(9, stage = 9)
    s.ask(9, 1000)
    s.working += 9
    s.pass(100)
    open(s, 1)
    fail(s, 1, ranOut)
    s.start(2, attempt = 1, partition = 1)
    open(s, 2)
    s.pass(29000)
    assert(s.preempted == List(1) && s.waiting == Set(2))
    s.pass(2000)
    s
  }

  test("after any error beside others, a task waits only so long to have the card to itself") {
    val s = failedBesideHolder(ranOut = false)
    assert(s.waiting.isEmpty)
    fail(s, 2, ranOut = false)
    assert(s.preempted == List(1))
  }

  test("if the error read as a lack of memory, it waits for as long as the holders work") {
    val s = failedBesideHolder(ranOut = true)
    assert(s.waiting == Set(2))
    s.end(9)
    s.exit(9)
    s.pass(100)
    assert(s.charged == 10000)
    fail(s, 2)
    assert(s.preempted == List(1))
  }

  test("an automatic lease spends the headroom, but not what has been added to it") {
    def granted(headroomMb: Int, mb: Int) = {
      val s = new Script(headroomMb = headroomMb).follow()
      grow(s, 1, mb)
      s.pass(1000)
      s.refusals.isEmpty && s.waiting.isEmpty
    }
    assert(granted(512, 9800) && granted(4608, 9800) && !granted(4608, 11000))
  }

  test("an allocation that can never fit is refused only by a second reading, however late") {
    val s = new Script().follow()
    grow(s, 1, 12000)
    s.read()
    s.reading = false
    s.pass(2000)
    assert(s.waiting == Set(1))
    s.read()
    assert(s.refused == List(1 -> Refusal.TooLarge))
    assert(s.refusals.head.message.contains("more than the GPU"))
  }

  test("room is kept for a measured library whose thread has yet to wake from its wait") {
    val s = new Script(slots = 3).follow()
    open(s, 1)
    s.untrackedMb += 1 -> 6000
    s.pass(100)
    s.end(1)
    s.exit(1)
    s.pass(100)
    s.parked += 2
    Seq(2, 3).foreach(open(s, _))
    s.pass(500)
    assert(s.waiting == Set(3))
  }

  test("a context that has yet to grow takes nothing from a lease with a size, however late") {
    val s = new Script(headroomMb = 512).follow()
    s.contextMb = 110
    s.udf(1, "sized", fills = false)
    s.ask(1, 4000)
    s.udf(2, "greedy", fills = false)
    s.askFor(2, Size.Auto(Library.Capped))
    s.pass(6000)
    grow(s, 2, 10512 - 4600 - 110 - 100)
    s.pass(40000)
    assert(s.waiting == Set(2))
  }

  test("a rank goes by the card once the others have left no room for its equal share") {
    val s = new Script(slots = 3).follow()
    for (n <- 1 to 3) { s.start(n, barrierTasks = 3); s.udf(n, "fit", fills = false) }
    Seq(1, 2).foreach(open(s, _))
    s.untrackedMb += 1 -> 6000
    s.pass(100)
    open(s, 3)
    s.pass(1500)
    assert(s.decisions.contains(Decision.Recall(2, 20, Release.Now)))
    Seq(1, 2).foreach(s.leave(_))
    s.pass(1000)
    assert(s.waiting.isEmpty && s.refusals.isEmpty)
  }

  test("managed memory that fills the card keeps no automatic lease out") {
    val s = new Script().follow()
    grow(s, 1, 100)
    s.managedMb += 1 -> 20000
    s.strangerMb = 9200
    s.pass(100)
    grow(s, 2, 3000)
    s.pass(500)
    assert(s.waiting.isEmpty && s.refusals.isEmpty)
  }

  test("code that uses the GPU unasked has its later tasks lease what it showed") {
    val s = new Script(autoLease = true).follow()
    s.start(1)
    s.submit(Runs(1, 1, "code"))
    s.untrackedMb += 1 -> 3000
    s.pass(100)
    assert(s.ledger.leasesAtStart(1) && s.ledger.takeWarnings().isEmpty)
    s.end(1)
    s.exit(1)
    s.pass(100)
    s.start(2, stage = 1)
    s.submit(Runs(2, 2, "code"))
    open(s, 2)
    assert(s.charged == 600 + 1 + 3000)
  }

  test("what another stage showed of the same code holds a task back only while that may help") {
    val s = new Script(autoLease = true).follow()
    def run(task: Int, stage: Int) = {
      s.start(task, stage)
      s.submit(Runs(task, task.toLong, "code"))
      s.ledger.leasesAtStart(task.toLong)
    }
    run(1, stage = 0)
    s.untrackedMb += 1 -> 8000
    s.pass(100)
    assert(run(2, stage = 1))
    open(s, 2)
    s.pass(100)
    assert(s.waiting == Set(2))
    s.end(1)
    s.pass(1000)
    assert(s.waiting.isEmpty && s.retired.isEmpty)
    s.end(2)
    assert(!run(3, stage = 1))
  }

  test("tasks of other stages take turns, though the last one's memory has yet to show as free") {
    val s = new Script(slots = 4, autoLease = true).follow()
    def run(task: Int) = {
      s.start(task, stage = task)
      s.submit(Runs(task, task.toLong, "code"))
      if (s.ledger.leasesAtStart(task.toLong)) open(s, task)
    }
    run(1)
    s.untrackedMb += 1 -> 6000
    s.pass(100)
    (2 to 4).foreach(run)
    for (task <- 1 to 3) {
      s.pass(100)
      assert(s.waiting == (task + 1 to 4).toSet)
      s.untrackedMb += task -> 0
      s.end(task)
      if (task > 1) s.leave(task)
      s.pass(500)
      s.untrackedMb += (task + 1) -> 6000
    }
    assert(s.waiting.isEmpty && s.retired.isEmpty)
  }

  test(
    "a task with no lease that fails beside others gets one more chance, and only under autoLease") {
    for (autoLease <- Seq(true, false)) {
      val s = new Script(autoLease = autoLease)
      s.start(9, stage = 9)
      s.ask(9, 1000)
      for (n <- 1 to 2) {
        s.start(n, attempt = n - 1, partition = 0)
        s.submit(Runs(n, n.toLong, "code"))
        fail(s, n, ranOut = false)
      }
      assert(s.preempted == List(1).filter(_ => autoLease))
    }
  }

  test("a first task runs alone until it shows a capped library, but leaves other stages be") {
    val s = new Script(slots = 3).follow()
    s.start(3, stage = 1)
    s.ask(3, 1000)
    s.pass(100)
    open(s, 1)
    open(s, 2)
    s.pass(100)
    assert(s.waiting == Set(2) && s.charged == 10000)
    grow(s, 1, 500)
    s.pass(100)
    assert(s.waiting.isEmpty)
  }
}
