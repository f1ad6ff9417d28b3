package gpuarbiter.host

import gpuarbiter.TimedSuite
import gpuarbiter.budget.CardMemory
import gpuarbiter.ledger.Standing

class OccupancySuite extends TimedSuite {
  private val parent = Processes.lineage(Processes.own)(1)
  private val hostPid = 5000001

  /** This JVM stands for a worker of the peer. */
  private val peer =
    Reservation("GPU-a", "app", "", "1", parent, Processes.namespace, Standing.firm(5000, 1000), 0)

  private def strangers(peer: Reservation, used: Long, listed: Map[Int, Long], last: Long = 0) =
    Occupancy(
      CardMemory(16000, 0, 16000 - used),
      Some(listed),
      Seq(peer.copy(strangerBytes = last))).strangerBytes

  test("a peer's descendants are the peer's, up to its budget") {
    assert(strangers(peer, 3000, Map(Processes.own -> 3000L)) == 0)
    assert(strangers(peer, 5200, Map(Processes.own -> 5200L)) == 200)
  }

  test("a budget that is not allocated hides no stranger that can be traced") {
    assert(strangers(peer.copy(pid = hostPid), 3000, Map(Processes.own -> 3000L)) == 3000)
  }

  test("a peer in another container is not also a stranger") {
    val contained = peer.copy(pid = hostPid, pidNamespace = "pid:[1]")
    assert(strangers(contained, 3000, Map(Processes.own -> 3000L)) == 0)
  }

  test("without usable pids, the last estimate stands between the bounds") {
    for (listed <- Seq(Map.empty[Int, Long], Map(hostPid -> 3000L))) {
      assert(strangers(peer, 3000, listed) == 0)
      assert(strangers(peer, 3000, listed, last = 1500) == 1500)
      assert(strangers(peer, 3000, listed, last = 2500) == 2000)
      assert(strangers(peer, 7000, listed) == 2000)
    }
  }
}
