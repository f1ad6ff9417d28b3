package gpuarbiter.ledger

import gpuarbiter.{Pages, TimedSuite}
import gpuarbiter.ledger.policy.{Entry, Policy}

class PolicyPageSuite extends TimedSuite {
  private val Page = "internals/admission.md"

  private def row(entry: Entry) = Seq(entry.name, entry.sentence)

  test("the tables of the policy are current") {
    Pages.assertTable(Page, "Rule", "Kind", "A request waits if")(Policy.All.waiting.map(rule =>
      row(rule).patch(1, Seq(rule.kind.toString), 0)))
    Pages.assertTable(Page, "Step", "What is done")(Policy.All.reclaim.map(row))
    Pages.assertTable(Page, "Reason", "A task is killed if")(Policy.All.kills.map(row))
  }
}
