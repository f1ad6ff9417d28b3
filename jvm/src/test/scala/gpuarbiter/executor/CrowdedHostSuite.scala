package gpuarbiter.executor

import java.io.{BufferedReader, InputStreamReader, PrintStream}
import java.nio.file.{Path, Paths}
import java.util.concurrent.{Callable, ExecutorCompletionService, Executors, TimeUnit}
import java.util.concurrent.atomic.{AtomicInteger, AtomicLong}

import scala.util.Random

import org.scalatest.DoNotDiscover
import org.scalatest.time.{Minutes, Span}

import gpuarbiter.TimedSuite
import gpuarbiter.host.TempFolder

/**
 * Real processes race for three cards. The test keeps books of its own, from what they say. It is
 * too slow for `make test`, so `make test-rest` runs it.
 */
@DoNotDiscover
class CrowdedHostSuite extends TimedSuite {
  override def timeLimit: Span = Span(10, Minutes)

  private val Processes = 32
  private val Rounds = 10000

  /** A new JVM costs as much as hundreds of rounds. */
  private val RoundsPerKill = 400

  private final class Child(dir: Path) {
    private val process = new ProcessBuilder(
      Paths.get(sys.props("java.home"), "bin", "java").toString,
      "-Xmx32m",
      "-XX:TieredStopAtLevel=1",
      "-XX:+UseSerialGC",
      "-XX:-UsePerfData",
      "-cp",
      sys.props("java.class.path"),
      Tenant.getClass.getName.stripSuffix("$"),
      dir.toString
    ).redirectError(ProcessBuilder.Redirect.INHERIT).start()
    private val answers = new BufferedReader(new InputStreamReader(process.getInputStream))
    private val orders = new PrintStream(process.getOutputStream, true)

    // A JVM's first round is slow. It is played alone, so that the race is one of warm processes.
    Seq("2000", "release").foreach(ask)

    def tell(order: String): Unit = orders.println(order)

    def ask(order: String): String = {
      tell(order)
      answers.readLine()
    }

    def kill(): Unit = process.destroyForcibly().waitFor()
  }

  test("32 processes that reserve, release and get killed never overbook a card") {
    TempFolder { dir =>
      val bookedMb = Tenant.cards.flatMap(_.uuid).map(_ -> new AtomicLong).toMap
      val rounds, grants, kills = new AtomicInteger

      def play(first: Child, random: Random): Unit = {
        var child = first
        try
          Iterator.continually(rounds.incrementAndGet()).takeWhile(_ <= Rounds).foreach { round =>
            def budget = (2000 + random.nextInt(10000)).toString
            child.ask(budget).split(' ') match {
              case Array("took", gpu, mb) =>
                grants.incrementAndGet()
                assert(bookedMb(gpu).addAndGet(mb.toLong) <= Tenant.CardMb, s"in round $round")
                Thread.sleep(random.nextInt(40).toLong)
                bookedMb(gpu).addAndGet(-mb.toLong)
              case answer => assert(answer.mkString(" ") == "refused")
            }
            if (random.nextInt(RoundsPerKill) > 0) assert(child.ask("release") == "released")
            else {
              // It dies as it is, or somewhere in a release and the next reservation.
              if (random.nextBoolean()) Seq("release", budget).foreach(child.tell)
              Thread.sleep(random.nextInt(20).toLong)
              child.kill()
              kills.incrementAndGet()
              child = new Child(dir)
            }
          }
        finally child.kill()
      }

      val threads = Executors.newFixedThreadPool(Processes)
      val players = new ExecutorCompletionService[Unit](threads)
      try {
        Seq.fill(Processes)(new Child(dir)).zipWithIndex.foreach { case (child, seed) =>
          players.submit(new Callable[Unit] { def call(): Unit = play(child, new Random(seed)) })
        }
        (1 to Processes).foreach(_ => players.take().get())
      } finally {
        rounds.set(Rounds)
        threads.shutdown()
        threads.awaitTermination(2, TimeUnit.MINUTES)
      }

      info(s"$Rounds rounds: $grants reservations, $kills kills")
      assert(grants.get > Rounds / 20 && grants.get < Rounds && kills.get > 0)
      val heir = Tenant(dir, "heir", fail(_), "budget" -> "100%")
      assert(heir.reserve(Tenant.cards, justOne = false).isRight)
      heir.close()
      assert(dir.toFile.listFiles().forall(_.length == 0))
    }
  }
}
