package gpuarbiter.ledger

import gpuarbiter.{Pages, TimedSuite}
import gpuarbiter.ledger.policy.{Entry, Policy}
import gpuarbiter.ledger.state.Phase

class PolicyPageSuite extends TimedSuite {
  private val Page = "internals/admission.md"
  private val Job = "The job that needs it"

  private def row(entry: Entry) = Seq(entry.name, entry.sentence, entry.job)

  test("the tables of the policy are current") {
    Pages.assertTable(Page, "Rule", "Kind", "A request waits if", Job)(
      Policy.All.waiting.map(rule => row(rule).patch(1, Seq(rule.kind.toString), 0)))
    Pages.assertTable(Page, "Step", "What is done", Job)(Policy.All.reclaim.map(row))
    Pages.assertTable(Page, "Reason", "A task is killed if", Job)(Policy.All.kills.map(row))
  }

  test("so is that of an account's states") {
    Pages.assertTable("internals/architecture.md", "State", "Meaning", "Next")(
      Phase.Kind.changes.map { case (kind, next) =>
        Seq[Any](kind, kind.meaning, next.mkString(", "))
      })
  }
}
