package gpuarbiter.ledger

import gpuarbiter.TimedSuite
import gpuarbiter.budget.Sizes.MiB

/** Whole situations, whose outcome a reader should be able to work out from admission.md. */
class SituationsSuite extends TimedSuite {
  test("a warm head is passed once for each slot, and the queue's order decides who follows it") {
    val s = new Script(slots = 4)
    Seq(2, 3).foreach(s.use(_, 100))
    s.ask(1, 3000)
    s.working += 1
    s.ask(2, 6500)
    s.start(4, stage = 1)
    s.ask(4, 500)
    for (_ <- 1 to 4) {
      s.ask(3, 1000)
      assert(s.waiting == Set(2, 4))
      s.leave(3)
      s.pass(300)
    }
    s.ask(3, 1000)
    s.pass(1000)
    assert(s.waiting == Set(2, 3, 4))
    s.leave(1)
    s.pass(100)
    assert(s.waiting == Set(4) && s.preempted.isEmpty)
  }

  test("of three that nest, the youngest that can run again is killed, and the oldest goes on") {
    val s = new Script(slots = 3)
    s.start(3, attempt = 10)
    (1 to 3).foreach(s.ask(_, 2500))
    (1 to 3).foreach(s.ask(_, 2500))
    s.pass(1500)
    assert(s.preempted == List(2))
    s.end(2)
    s.exit(2)
    assert(s.inside(1) == 5000 && s.waiting == Set(3))
  }

  test("a model's worker is kept against its own stage, but not against another") {
    def retired(stage: Int) = {
      val s = new Script
      s.ask(1, 8500)
      s.start(2, stage)
      s.ask(2, 8500)
      for (task <- 10 to 49) {
        s.pass(1000)
        s.leave(1, keptMb = 8000)
        s.end(if (task == 10) 1 else task - 1)
        s.ask(1, 8500, task)
      }
      s.retired
    }
    assert(retired(stage = 0).isEmpty && retired(stage = 1) == List(1))
  }

  test("while RAPIDS is short, only a task that has a lease open is granted more") {
    val s = new LendingScript(slots = 4)
    s.use(2, 100)
    s.ask(1, 2000)
    s.working += 1
    s.short(3)
    s.pass(2000)
    Seq(2, 1).foreach(s.ask(_, 500))
    s.pass(500)
    assert(s.inside(1) == 2500 && s.waiting == Set(2) && s.preempted.isEmpty)
  }

  test("code that adapts gets the error in place of a kill, and is killed if it drops it") {
    val s = new Script().follow()
    def grow(worker: Int, mb: Int) =
      s.askFor(worker, Size.Auto(Library.Capped, mb * MiB), adapts = worker == 1)
    Seq(1, 2).foreach(s.askFor(_, Size.Auto(Library.Capped, 4000 * MiB), optional = true))
    s.pass(500)
    Seq(2, 1).foreach(grow(_, 3000))
    s.pass(2000)
    assert(s.refused == List(1 -> Refusal.Full) && s.preempted.isEmpty)
    s.end(1)
    assert(s.preempted == List(1))
  }

  test("code that adapts but cannot run again gets no error while another task can be killed") {
    val s = new Script().follow()
    s.start(1, barrierTasks = 1)
    s.start(2, stage = 1)
    Seq(1, 2).foreach(s.askFor(_, Size.Auto(Library.Capped, 4000 * MiB), optional = true))
    s.pass(500)
    Seq(2, 1).foreach(n => s.askFor(n, Size.Auto(Library.Capped, 3000 * MiB), adapts = n == 1))
    s.pass(2000)
    assert(s.refusals.isEmpty && s.preempted == List(2))
  }
}
