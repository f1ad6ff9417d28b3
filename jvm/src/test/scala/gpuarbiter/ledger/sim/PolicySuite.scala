package gpuarbiter.ledger.sim

import scala.util.control.Exception.catching

import gpuarbiter.TimedSuite
import gpuarbiter.ledger.policy.Policy

/** Every entry of the policy earns its place: the job that it names fails without it, or is slower. */
class PolicySuite extends TimedSuite {
  private val Slower = 1.15

  /** The job's seconds, or how it failed. */
  private def outcome(job: Job, policy: Policy): Either[String, Double] =
    catching(classOf[Violation]).either(job.run(policy)).left.map(_.getMessage.take(100)).flatMap {
      runs =>
        if (runs.failures > 0) Left(s"${runs.failures} failures, lost rows or splits")
        else if (runs.preemptions > job.mostKills) Left(s"${runs.preemptions} tasks ran again")
        else Right(job.watched.fold(runs.seconds)(runs.secondsOf))
    }

  for (entry <- Policy.All.entries) {
    test(s"'${entry.job}' needs '${entry.name}'") {
      val job = Jobs.byName(entry.job)
      val seconds =
        outcome(job, Policy.All).fold(why => fail(s"with the whole policy: $why"), identity)
      val without = outcome(job, Policy.All.filter(_ != entry))
      info(f"$seconds%.1f s; without it: ${without.fold(identity, s => f"$s%.1f s")}")
      assert(without.forall(_ >= Slower * seconds))
    }
  }

  test("every job is named by some entry") {
    assert(Jobs.byName.keySet == Policy.All.entries.map(_.job).toSet)
  }
}
