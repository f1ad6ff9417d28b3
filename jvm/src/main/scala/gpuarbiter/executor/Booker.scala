package gpuarbiter.executor

import gpuarbiter.faults.Retried
import gpuarbiter.ledger.{Event, Neighbour, Standing}
import gpuarbiter.server.Arbiter

/**
 * Publishes a ledger's standing and then reads its neighbours': whenever a grant waits for that, every
 * 50 ms while anyone waits, and otherwise four times a second.
 *
 * @param exchange does both, given the standing and the ledger's estimate of the strangers
 * @param lasting is told of a fault that has lasted
 */
final class Booker(
    arbiter: Arbiter,
    exchange: (Standing, Long) => Seq[Neighbour],
    lasting: Throwable => Unit) {
  private val thread = new Thread(() => while (running) pauseAndMeet(), "gpu-arbiter-booker")
  thread.setDaemon(true)
  @volatile private var running = true
  private val retried = new Retried("meet the other executors")(lasting)

  /** Meets them once before it returns, or the first reading would take them for strangers. */
  def start(): Unit = {
    meet()
    thread.start()
  }

  def close(): Unit = running = false

  private def pauseAndMeet(): Unit = {
    arbiter.awaitWantsBooking(if (arbiter.read(_.hasWaiters)) Booker.WaitingMs else Booker.IdleMs)
    if (running) meet()
  }

  /** After two faults in a row it goes on alone, so that no lease waits for a broken folder. */
  private def meet(): Unit = {
    val failedBefore = retried.failing
    val (standing, strangerBytes) = arbiter.takeStanding()
    var neighbours = Seq.empty[Neighbour]
    retried({ neighbours = exchange(standing, strangerBytes) })
    if (!retried.failing || failedBefore) arbiter.submit(Event.Met(neighbours))
    else Thread.sleep(Booker.IdleMs)
  }
}

private object Booker {
  private val WaitingMs = 50L
  private val IdleMs = 250L
}
