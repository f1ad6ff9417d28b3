package gpuarbiter.ledger.policy

import gpuarbiter.ledger.{Decision, Refusal}
import gpuarbiter.ledger.state.{Account, Request, Task}

/**
 * One line of the policy. docs/internals/admission.md shows each with its `sentence`.
 *
 * @param job the simulator's job that fails without it, or takes 15% longer. `PolicySuite` checks.
 */
private[ledger] abstract class Entry(val name: String, val job: String, val sentence: String)

/** The three lists by which a ledger decides. Each is tried from the top. */
final class Policy private (
    private[ledger] val waiting: List[WaitingRule],
    private[ledger] val reclaim: List[ReclaimStep],
    private[ledger] val kills: List[KillReason]) {

  private[ledger] def entries: List[Entry] = waiting ::: reclaim ::: kills

  private[ledger] def filter(keep: Entry => Boolean): Policy =
    new Policy(waiting.filter(keep), reclaim.filter(keep), kills.filter(keep))
}

object Policy {
  val All = new Policy(WaitingRule.all, ReclaimStep.all, KillReason.all)
  val Empty = new Policy(Nil, Nil, Nil)
}

/** What the policy wants done next. */
private[ledger] sealed trait Action

private[ledger] object Action {
  final case class Grant(request: Request) extends Action
  final case class Refuse(request: Request, refusal: Refusal, message: String) extends Action
  final case class Recall(recalls: List[Decision.Recall]) extends Action
  final case class Retire(account: Account) extends Action
  final case class DropMargins(requests: List[Request]) extends Action

  /** From now on the request is sized by what RAPIDS has lent. */
  final case class MakeDoWithLoan(request: Request) extends Action

  /** @param borrower the request for whose loan they make way */
  final case class Kill(tasks: List[Task], reason: KillReason, borrower: Option[Request] = None)
      extends Action
}
