package gpuarbiter.ledger

import gpuarbiter.TimedSuite
import gpuarbiter.budget.Sizes.MiB

/** How waits end when no holder ends them. */
class ReclaimSuite extends TimedSuite {
  test("recall: a grant is kept until someone waits") {
    val s = new Script
    s.use(1, 8000)
    s.pass(60000)
    assert(s.charged == 8600 && s.decisions.size == 1)
    s.ask(2, 8000)
    assert(s.inside(2) == 8000 && s.charged == 600 + 8600)
  }

  test("retire: not while another idle worker is about to give back enough") {
    val s = new Script(slots = 3)
    s.use(1, 100)
    s.end(1)
    s.ask(2, 6000)
    s.ask(3, 6000)
    s.pass(1000)
    s.leave(2)
    s.end(2)
    s.pass(1000)
    assert(s.inside(3) == 6000 && s.retired.isEmpty)
  }

  test("retire: not when the request waits for a block anyway") {
    val s = new Script
    s.use(1, 500)
    s.end(1)
    Seq(2, 3).foreach(s.ask(_, 5000))
    s.pass(5000)
    assert(s.waiting == Set(3) && s.retired.isEmpty)
  }

  private def nestedDeadlock(attempts: (Int, Int) = (0, 0)): Script = {
    val s = new Script
    s.start(1, attempt = attempts._1)
    s.start(2, attempt = attempts._2)
    Seq(1, 2, 1, 2).foreach(s.ask(_, 4000))
    s
  }

  test("preempt: the youngest, after 1 s, credited only when its process is gone") {
    val s = nestedDeadlock()
    s.pass(950)
    assert(s.preempted.isEmpty)
    s.pass(3000)
    assert(s.preempted == List(2))
    s.submit(Event.TaskKilled(2))
    assert(s.refused == List(2 -> Refusal.Cancelled))
    s.end(2)
    s.pass(3000)
    assert(s.inside(1) == 4000 && s.preempted == List(2))
    s.exit(2)
    assert(s.inside(1) == 8000)
  }

  test("preempt: a task that keeps its finished UDF's worker, whose model it waits for") {
    val s = new Script
    s.use(1, 6000, keptMb = 6000)
    s.finish(1)
    s.ask(2, 6000, task = 1)
    s.pass(1000)
    assert(s.retired == List(1) && s.preempted.isEmpty)
    s.pass(2000)
    assert(s.preempted == List(1))
  }

  test("preempt: the victim's next attempt does not take the memory back") {
    val s = new Script(slots = 3)
    (1 to 3).foreach(s.use(_, 100))
    (1 to 3).foreach(s.ask(_, 9400))
    s.pass(1100)
    assert(s.preempted == List(3, 2))
    s.end(3)
    s.exit(3)
    s.start(4, stage = 1)
    s.ask(4, 100)
    s.end(2)
    s.exit(2)
    assert(s.inside(1) == 9400 && s.waiting == Set(4))
  }

  test("preempt: again if the kill never lands") {
    val s = nestedDeadlock()
    s.pass(7000)
    assert(s.preempted == List(2, 2))
  }

  test("preempt: chained UDFs only once their holders are parked and use no CPU") {
    val s = new Script
    Seq(1, 2).foreach(s.ask(_, 4000))
    Seq(1, 2).foreach(task => s.ask(task + 10, 4000, task))
    s.pass(5000)
    s.parked = Set(1, 2)
    s.working = Set(1)
    s.pass(5000)
    assert(s.preempted.isEmpty)
    s.working = Set.empty
    s.pass(1100)
    assert(s.preempted == List(2))
  }

  test("preempt: a bystander that works does not prolong a deadlock") {
    val s = new Script(pythonMiB = 11000, slots = 3)
    Seq(3 -> 100, 1 -> 4000, 2 -> 4000, 1 -> 4000, 2 -> 4000).foreach { case (w, mb) =>
      s.ask(w, mb)
    }
    s.working = Set(3)
    s.pass(1100)
    assert(s.preempted == List(2))
  }

  test("preempt: not a partition that has run ten times; if all have, the youngest fails") {
    val spared = nestedDeadlock(attempts = (0, 10))
    spared.pass(1100)
    assert(spared.preempted == List(1))
    val failed = nestedDeadlock(attempts = (10, 10))
    failed.pass(1100)
    assert(failed.preempted.isEmpty && failed.refused == List(2 -> Refusal.Deadlock))
  }

  test("fail at once: a request above Python's part, alone or nested") {
    val s = new Script
    s.ask(1, 9401)
    s.ask(2, 5000)
    s.ask(2, 4401)
    assert(s.refused == List(1 -> Refusal.TooLarge, 2 -> Refusal.TooLarge))
  }

  test("a task whose chained leases cannot overlap fails rather than being preempted") {
    val s = new Script
    s.ask(1, 6000)
    s.ask(2, 6000, task = 1)
    s.parked += 1
    s.pass(1100)
    assert(s.refused == List(2 -> Refusal.TooLarge) && s.preempted.isEmpty)
  }

  test("a deadlock that only barrier tasks could break fails the youngest stage") {
    val s = new Script(slots = 4)
    (1 to 4).foreach(task => s.start(task, stage = (task + 1) / 2, barrierTasks = 2))
    (1 to 4).foreach(s.use(_, 100))
    (1 to 4).foreach(s.ask(_, 4000))
    s.working = Set(1)
    s.pass(1100)
    assert(
      s.refused
        .sortBy(_._1) == List(3 -> Refusal.Deadlock, 4 -> Refusal.Deadlock) && s.preempted.isEmpty)
  }

  test("a task that holds nothing is not failed for a barrier stage that waits on another GPU") {
    val s = new Script
    s.start(1, stage = 1, barrierTasks = 1)
    Seq(1, 2).foreach(s.ask(_, 6000))
    s.submit(Event.BlockedElsewhere(Set(1)))
    s.pass(5000)
    assert(s.waiting == Set(2))
  }

  test("barrier stages that block each other across executors: one of them fails") {
    val Seq(a, b) = Seq(1 -> 2, 2 -> 1).map { case (holder, waiter) =>
      val s = new Script
      Seq(holder, waiter).foreach(task => s.start(task, stage = task, barrierTasks = 1))
      Seq(holder, waiter).foreach(s.ask(_, 6000))
      s.pass(1100)
      s
    }: @unchecked
    val waits = Seq(a, b).flatMap(_.ledger.barrierWait)
    assert(waits.map(BarrierWait.mustGiveWay(_, waits)) == Seq(true, false))
    assert(!BarrierWait.mustGiveWay(waits.head, waits.take(1)))
    a.submit(Event.BlockedElsewhere(Set(1)))
    a.pass(50)
    assert(a.refused == List(2 -> Refusal.Deadlock))
  }

  test("when every holder waits, a request that fits is granted against the rules") {
    val s = new Script
    s.start(1, stage = 1, barrierTasks = 2)
    s.start(2, stage = 2, barrierTasks = 2)
    Seq(1, 2).foreach(s.ask(_, 4000))
    s.pass(2000)
    assert(s.waiting == Set(2))
    s.submit(Event.BlockedElsewhere(Set(1)))
    s.pass(50)
    assert(s.inside(2) == 4000)
  }

  test("timeout= ends a wait, even behind a working holder") {
    val s = new Script
    s.ask(1, 8000)
    s.working += 1
    s.ask(2, 8000, timeoutMs = Some(2000))
    s.pass(1950)
    assert(s.refused.isEmpty)
    s.pass(50)
    assert(s.refused == List(2 -> Refusal.Timeout))
  }

  test("a task's leases are too large together only once its worker has answered the recall") {
    val s = new Script
    s.ask(1, 6000)
    s.parked += 1
    s.askInAnotherThread(1, 6000)
    s.stopped += 1
    s.pass(5000)
    assert(s.refused.isEmpty)
    s.stopped -= 1
    s.submit(Event.Reported(1, Some(1L), Usage(6000 * MiB, 6000 * MiB, 6000 * MiB), true, true))
    s.pass(500)
    assert(s.refused == List(1 -> Refusal.TooLarge))
  }

  test("a thread that waits for another thread's lease does not blame strangers") {
    val s = new Script(stallMs = 5000)
    s.strangers(1000)
    s.ask(1, 6000)
    s.askInAnotherThread(1, 6000)
    s.working += 1
    s.pass(10000)
    assert(s.refused.isEmpty)
    s.working -= 1
    s.pass(5100)
    assert(s.refusals.map(_.message.contains("another thread of its worker")) == List(true))
  }

  test("stallTimeout counts from the last work of a holder or its task thread") {
    val s = new Script(stallMs = 10000)
    Seq(1, 2).foreach(s.ask(_, 8000))
    s.working += 1
    s.pass(60000)
    s.working = Set(2)
    s.pass(9000)
    s.submit(Event.TaskUsedCpu(1))
    s.pass(9950)
    assert(s.refused.isEmpty)
    s.pass(50)
    assert(s.refused == List(2 -> Refusal.Timeout))
  }

  test("stallTimeout runs by the clock for barrier tasks, and for those that strangers exclude") {
    val s = new Script(stallMs = 10000)
    s.ask(1, 4000)
    s.working += 1
    s.strangers(3000)
    s.start(2, stage = 1, barrierTasks = 1)
    Seq(2 -> 5000, 3 -> 5000, 4 -> 8000).foreach { case (worker, mb) => s.ask(worker, mb) }
    s.pass(10000)
    assert(s.refused == List(2 -> Refusal.Timeout, 4 -> Refusal.Timeout))
  }
}
