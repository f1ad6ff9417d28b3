package gpuarbiter.executor

import java.nio.file.{Files, Path}

import scala.collection.mutable

import org.apache.spark.network.util.JavaUtils

import gpuarbiter.TimedSuite
import gpuarbiter.budget.Sizes.{MiB, mib}
import gpuarbiter.conf.{Setting, Settings}
import gpuarbiter.device.Gpu
import gpuarbiter.executor.Tenant.{card, cards}
import gpuarbiter.host.{NodeDir, TempFolder}
import gpuarbiter.ledger.Standing

class ReservationsSuite extends TimedSuite {
  private val user = sys.props("user.name")
  private val one = cards.take(1)

  private def tenant(dir: Path, budget: String = "", id: String = "1") =
    Tenant(dir, id, fail(_), Seq("budget" -> budget).filter(_._2.nonEmpty): _*)

  private def take(reservations: Reservations, gpus: Seq[Gpu] = one): GpuBudget =
    reservations.reserve(gpus, justOne = true).fold(wait => fail(wait.why), _.head)

  private def refusal(reservations: Reservations, gpus: Seq[Gpu] = one): String =
    reservations.reserve(gpus, justOne = false).fold(_.why, shares => fail(s"It got $shares"))

  private def budgetsMb(dir: Path) =
    new NodeDir(dir, fail(_)).others().map(r => mib(r.standing.budgetBytes)).filter(_ > 0).sorted

  test("executors spread by room") {
    TempFolder { dir =>
      val taken = Seq("75%", "25%", "50%", "25%", "50%").map(b => take(tenant(dir, b), cards))
      assert(taken.flatMap(_.gpu.uuid).map(_.last).mkString == "abcbb")
    }
  }

  test("a refusal names the holders") {
    TempFolder { dir =>
      val busy = Seq(card("GPU-a", usedMb = 1000))
      take(tenant(dir, "4000", id = "7"), busy)
      take(tenant(dir, "8000", id = "8"), busy)
      assert(
        refusal(tenant(dir, "50%"), busy).endsWith(
          s"Held by app-8 (job, user $user) executor 8 with 8000 MiB; " +
            s"app-7 (job, user $user) executor 7 with 4000 MiB; " +
            "other processes with 1000 MiB."))
    }
  }

  test("with no budget set, an executor reserves nothing, and is never refused") {
    TempFolder { dir =>
      take(tenant(dir, "25%"))
      assert(take(tenant(dir)).split.budgetBytes == 12000 * MiB)
      take(tenant(dir, "75%"))
      assert(take(tenant(dir)).split.budgetBytes == 0)
      assert(dir.toFile.list().length == 2)
    }
  }

  test("executors with no budget spread over the cards all the same") {
    TempFolder { dir =>
      assert(
        Seq.fill(4)(take(tenant(dir), cards)).flatMap(_.gpu.uuid).map(_.last).mkString == "abca")
    }
  }

  test("executors that wait for room start in the order in which they came") {
    TempFolder { dir =>
      val holder = tenant(dir)
      holder.publish(one.head, Standing(15000 * MiB, 0), 0)
      val waiters = Seq.fill(4)(tenant(dir, "30%"))
      waiters.foreach(refusal(_))
      for (n <- 0 to 2) {
        holder.publish(one.head, Standing((2 - n) * 4800 * MiB, 0), 0)
        assert(
          waiters
            .drop(n)
            .reverse
            .map(_.reserve(one, justOne = true).isRight)
            .indexOf(true) == 3 - n)
      }
    }
  }

  test("four quarters fit on a card that is not quite idle, and five do not") {
    TempFolder { dir =>
      val real = Seq(card("GPU-a", usedMb = 3))
      (1 to 4).foreach(_ => take(tenant(dir, "25%"), real))
      assert(refusal(tenant(dir, "1"), real).contains("only 0 of 16000 MiB are free"))
    }
  }

  test("several GPUs are reserved together or not at all") {
    TempFolder { dir =>
      val holder = tenant(dir, "75%")
      take(holder, cards.drop(2))
      assert(refusal(tenant(dir, "50%"), cards).startsWith("T GPU-c: "))
      assert(budgetsMb(dir) == Seq(12000))
      holder.close()
      assert(tenant(dir, "50%").reserve(cards, justOne = false).isRight)
      assert(budgetsMb(dir) == Seq(8000, 8000, 8000))
    }
  }

  test("a budget that no idle card could hold is not waited for") {
    TempFolder { dir =>
      val error = intercept[IllegalArgumentException](tenant(dir, "20g").reserve(cards, true))
      assert(error.getMessage.contains("budget is 20480 MiB for each executor, but only 16000"))
    }
  }

  test("a reservation that a cleaner deleted comes back, but not one that was closed") {
    TempFolder { dir =>
      val reservations = tenant(dir, "4000")
      take(reservations)
      JavaUtils.deleteRecursively(dir.toFile)
      reservations.publish(one.head, Standing.firm(4000 * MiB, 1), 0)
      assert(budgetsMb(dir) == Seq(4000))
      reservations.close()
      reservations.publish(one.head, Standing.firm(4000 * MiB, 2), 0)
      assert(budgetsMb(dir).isEmpty)
    }
  }

  test("a lock that is never given up delays start-up, and peers still count") {
    TempFolder { dir =>
      take(tenant(dir, "25%"))
      val lock = new NodeDir(dir, fail(_)).lock(0).get
      val warnings = mutable.Buffer.empty[String]
      val share =
        take(Tenant(dir, "2", warnings += _, "stallTimeout" -> "100ms", "budget" -> "75%"))
      lock.close()
      assert(share.split.budgetBytes == 12000 * MiB)
      assert(warnings.size == 1 && warnings.head.contains("reserves without the lock"))
    }
  }

  test("a folder that cannot be used gives one warning, and the executor goes on alone") {
    TempFolder { dir =>
      Files.createFile(dir)
      val warnings = mutable.Buffer.empty[String]
      val alone = Tenant(dir, "1", warnings += _)
      assert(take(alone).split.budgetBytes == 16000 * MiB)
      alone.publish(one.head, Standing(4000 * MiB, 0), 0)
      assert(warnings.size == 1 && warnings.head.contains(s"$dir is not a folder"))
    }
  }

  test("nodeDir must be absolute") {
    assert(
      new Settings(Map(Setting.NodeDir.key -> "shm")).problems ==
        Seq("spark.gpuArbiter.nodeDir=shm is not the absolute path of a folder."))
  }
}
