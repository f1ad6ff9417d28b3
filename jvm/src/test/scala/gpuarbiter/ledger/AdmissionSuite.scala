package gpuarbiter.ledger

import gpuarbiter.TimedSuite

/** Who is charged what, and who goes next. */
class AdmissionSuite extends TimedSuite {
  test("the account is the process: context and kept memory stay charged until it exits") {
    val s = new Script
    s.use(1, 4000, keptMb = 3000)
    s.end(1)
    assert(s.charged == 4600)
    s.ask(2, 6000)
    s.pass(60000)
    assert(s.charged == 3600 && s.waiting == Set(2))
    s.exit(1)
    assert(s.inside(2) == 6000)
  }

  test("no timer gives away a live holder's memory, even after its task") {
    val s = new Script
    s.ask(1, 8000)
    s.stopped += 1
    s.end(1)
    s.ask(2, 8000)
    s.pass(600000)
    assert(s.waiting == Set(2) && s.charged == 8600)
  }

  test("a report that crossed a grant gives nothing back") {
    val s = new Script
    s.ask(1, 8000)
    s.submit(Event.Reported(1, Some(1), Usage(0, 0, 0), waiting = true, threadsWait = false))
    assert(s.charged == 8600)
  }

  test("a share is a slot's part less its context, at least 2048 and at most all") {
    def share(pythonMiB: Int, slots: Int) = {
      val s = new Script(pythonMiB, slots)
      s.askFor(1, Size.Share)
      s.inside(1)
    }
    assert(Seq(share(10000, 2), share(10000, 8), share(2000, 8)) == Seq(4400, 2048, 1400))
  }

  test("all is what the task could get: beside its own leases, strangers and barrier peers") {
    val s = new Script
    s.strangers(1000)
    s.ask(1, 2000)
    s.askFor(2, Size.All, task = 1)
    assert(s.inside(2) == 10000 - 1000 - 2600 - 600)

    val barrier = new Script
    Seq(1, 2).foreach(barrier.start(_, barrierTasks = 2))
    Seq(1, 2).foreach(barrier.askFor(_, Size.All))
    assert(barrier.inside(1) == 4400 && barrier.inside(2) == 4400)
  }

  test("all takes back a chained UDF's unused grant") {
    val s = new Script
    s.use(1, 6000)
    s.askFor(2, Size.All, task = 1)
    assert(s.inside(2) == 10000 - 600 - 600)
  }

  test("all leaves room for the contexts of other barrier stages that wait") {
    val s = new Script
    Seq(1, 2).foreach(task => s.start(task, stage = task, barrierTasks = 1))
    Seq(1, 2).foreach(s.use(_, 100))
    Seq(1, 2).foreach(s.askFor(_, Size.All))
    assert(s.inside(1) == 10000 - 600 - 600 && s.waiting == Set(2))
  }

  test("the banker's rule: a grant that fits waits if the holders could then not finish") {
    val s = new Script
    s.ask(1, 4000)
    s.ask(1, 4000)
    s.leave(1)
    s.ask(2, 4000)
    s.pass(5000)
    assert(s.charged == 4600 && s.waiting == Set(2))
    s.leave(1)
    s.pass(300)
    assert(s.inside(2) == 4000)
  }

  test("the banker's rule: one large lease raises no one else's claim") {
    val s = new Script
    s.use(1, 8000)
    s.ask(1, 4000)
    s.ask(2, 4000)
    s.pass(300)
    assert(s.inside(1) == 4000 && s.inside(2) == 4000)
  }

  test("the banker's rule: a barrier stage's tasks count as one") {
    val s = new Script(slots = 4)
    Seq(1, 2).foreach(s.start(_, stage = 1, barrierTasks = 2))
    Seq(3, 4).foreach(s.start(_, stage = 2, barrierTasks = 2))
    Seq(1, 3, 2, 4).foreach(s.ask(_, 4000))
    assert(s.waiting == Set(3, 4))
  }

  private def streamPastLargeRequest(stage: Int, keptMb: Int): Script = {
    val s = new Script(slots = 3)
    Seq(1, 2).foreach(s.ask(_, 3000))
    s.start(3, stage)
    s.ask(3, 7000)
    for (_ <- 1 to 20; worker <- Seq(1, 2)) {
      s.pass(1000)
      if (s.inside(worker) > 0) {
        s.leave(worker, keptMb)
        s.ask(worker, 3000)
      }
    }
    s
  }

  test("no starvation: a request that another stage passes for 30 s stops every task") {
    val s = streamPastLargeRequest(stage = 1, keptMb = 0)
    assert(s.inside(3) == 7000 && s.ledger.snapshot.counters.waitMs < 33000)
  }

  test("no starvation: a stage may pass its own cold requests") {
    assert(streamPastLargeRequest(stage = 0, keptMb = 0).waiting == Set(3))
  }

  test("no starvation: warm workers still pass while models alone exclude the request") {
    val s = streamPastLargeRequest(stage = 1, keptMb = 2000)
    assert(s.waiting == Set(3) && s.retired.isEmpty)
    s.leave(1, keptMb = 2000)
    s.end(1)
    assert(s.retired == List(1))
  }

  test("a thread that another thread's lease may be waiting for is only delayed") {
    val s = new Script
    s.use(2, 100)
    s.ask(1, 3000)
    s.ask(2, 7000)
    s.working += 1
    while (s.nowMs < 64000) {
      if (!s.waiting(1)) s.askInAnotherThread(1, 3000)
      s.pass(100)
      if (s.inside(1) == 6000) s.leave(1)
    }
    assert(s.decisions.count(_.isInstanceOf[Decision.Grant]) > 320)
  }

  test("strangers come and go, and evict no lease") {
    val s = new Script
    s.ask(1, 4000)
    s.strangers(8000)
    s.ask(2, 4000)
    s.pass(5000)
    assert(s.inside(1) == 4000 && s.waiting == Set(2) && s.preempted.isEmpty)
    s.strangers(0)
    assert(s.inside(2) == 4000)
  }

  test("an observing ledger grants everything at once") {
    val s = new Script(observing = true)
    Seq(1, 2).foreach(s.ask(_, 20000))
    assert(s.charged == 41200 && s.decisions.size == 2)
  }

  test("it does so for a task that has been killed or has ended, and adds no margins") {
    val s = new Script(observing = true).follow()
    s.start(1)
    s.submit(Event.TaskKilled(1))
    s.askFor(1, Size.Auto(Library.Measured))
    assert(s.charged == 601)
    s.submit(Event.Asked(2, 7, Ask(1, "late", "", Size.Exactly(1 << 20), 0, None), Usage(0, 0, 0)))
    assert(s.decisions.size == 2 && s.refusals.isEmpty)
  }

  test("a request that is withdrawn leaves the queue, and its task is not taken to be stuck") {
    val s = new Script
    Seq(1, 2, 1, 2).foreach(s.ask(_, 4000))
    s.submit(Event.Withdrawn(2))
    s.pass(5000)
    assert(s.waiting == Set(1) && s.refused == List(2 -> Refusal.Cancelled) && s.preempted.isEmpty)
  }

  test("an account refuses a change that its table lacks") {
    val account = new state.Account(1, 0)
    account.phase = state.Phase.Exiting
    assertThrows[AssertionError](account.phase = state.Phase.Idle)
  }
}
