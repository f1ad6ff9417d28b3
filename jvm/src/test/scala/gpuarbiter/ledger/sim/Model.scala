package gpuarbiter.ledger.sim

import scala.collection.mutable

import gpuarbiter.budget.Sizes.MiB
import gpuarbiter.ledger.{Decision, Event, Size, Usage}

final class Violation(message: String) extends Exception(message)

/**
 * The least that the ledger may charge, worked out from the messages alone. It shares no code with
 * them. What readings add is checked against the [[SimCard]].
 */
final class Model(capacityBytes: Long, readable: Boolean) {
  private class Account {
    var contextBytes, grantBytes, heldBytes, besideBytes = 0L
    var automatic = false
    def chargeBytes: Long =
      contextBytes + heldBytes.max(if (grantBytes > 0) grantBytes + besideBytes else 0)
  }

  private val accounts = mutable.Map.empty[Int, Account]
  private val answers = mutable.Map.empty[Int, Int].withDefaultValue(0)
  private val asked = mutable.Set.empty[(Int, Long)]
  val open = mutable.Set.empty[(Int, Long)]

  /** The card's own figure may let its lease pass the sums. The [[SimCard]] checks what that does. */
  def goesByCard(pid: Int): Boolean = readable && accounts.get(pid).exists(_.automatic)

  /** The latest grant added to the charges, which one that replaces a worker's cache need not. */
  var raised = false

  def totalBytes: Long = accounts.valuesIterator.map(_.chargeBytes).sum

  /** `answersRead` is how many answers the sender had read: its word is stale if one was unread. */
  def hear(event: Event, answersRead: Int): Unit = event match {
    case Event.Asked(pid, _, ask, usage) if asked.add(pid -> ask.id) =>
      open += pid -> ask.id
      believe(accounts.getOrElseUpdate(pid, new Account), usage)
      accounts(pid).automatic = ask.size.isInstanceOf[Size.Auto]
    case report: Event.Reported if answersRead == answers(report.pid) =>
      accounts.get(report.pid).foreach(believe(_, report.usage))
    case Event.WorkerGone(pid) => accounts -= pid
    case Event.CardRead(reading) =>
      for ((pid, capped) <- reading.capped; account <- accounts.get(pid))
        account.heldBytes = account.heldBytes.min(capped.held.mostBytes)
    case _ =>
  }

  def check(decision: Decision): Unit = decision match {
    case Decision.Grant(pid, id, bytes, besideBytes, _) =>
      answer(pid, id)
      val earlierBytes = totalBytes // An automatic lease may have passed the capacity.
      accounts(pid).contextBytes = 600 * MiB
      accounts(pid).grantBytes += bytes
      accounts(pid).besideBytes = besideBytes
      raised = totalBytes > earlierBytes
      if (raised && totalBytes > capacityBytes && !goesByCard(pid))
        throw new Violation(s"$decision passes the budget")
    case Decision.Refuse(pid, id, _, _) => answer(pid, id)
    case _ =>
  }

  private def believe(account: Account, usage: Usage): Unit = {
    account.grantBytes = usage.leasedBytes
    account.heldBytes = usage.heldBytes
  }

  private def answer(pid: Int, id: Long): Unit = {
    if (!open.remove(pid -> id)) throw new Violation(s"request $id of $pid ended twice")
    answers(pid) += 1
  }
}
