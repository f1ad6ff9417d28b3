package gpuarbiter.host

import java.nio.charset.StandardCharsets.UTF_8

import scala.collection.JavaConverters._
import scala.util.Try

import com.fasterxml.jackson.databind.ObjectMapper

import gpuarbiter.TimedSuite
import gpuarbiter.budget.CardMemory
import gpuarbiter.ledger.Standing

/** `gpu-arbiter status` reads reservations without Java, and its tests use these vectors too. */
class VectorsSuite extends TimedSuite {
  private val vectors =
    new ObjectMapper().readTree(getClass.getResource("/reservation-vectors.json"))

  vectors.get("files").asScala.foreach { file =>
    test(s"reads ${file.get("name").asText}") {
      val read = Try(Reservation.decode(file.get("text").asText.getBytes(UTF_8))).toEither
      val expected =
        if (file.has("error")) Left(file.get("error").asText)
        else Right(file.get("budgetBytes").asLong -> file.get("applicationName").asText)
      assert(
        read
          .map(r => r.standing.budgetBytes -> r.applicationName)
          .left
          .map(_.getMessage) == expected)
    }
  }

  vectors.get("strangers").asScala.foreach { host =>
    test(s"finds the strangers beside ${host.get("name").asText}") {
      val peers = host.get("peers").asScala.toList.map { peer =>
        def mb(name: String) = peer.get(name).asLong
        Reservation(
          "GPU-a",
          "",
          "",
          "",
          1,
          "",
          Standing.firm(mb("budgetMb"), mb("leastMb")),
          mb("strangerMb"))
      }
      val card = CardMemory(16000, 0, 16000 - host.get("usedMb").asLong)
      assert(Occupancy(card, None, peers).strangerBytes == host.get("strangerMb").asLong)
    }
  }
}
