package gpuarbiter.spark

import java.nio.charset.StandardCharsets.UTF_8

import gpuarbiter.TimedSuite
import gpuarbiter.wire.Protocol

class TicketSuite extends TimedSuite {
  private def shownTo(index: Int, frame: String) =
    new String(Protocol.withOwnToken(frame.getBytes(UTF_8), index), UTF_8)

  test("each GPU of an executor is shown its own token") {
    val frame = s"""{"token":"${Protocol.joinTokens(Seq("a", "b"))}","id":1}"""
    assert(
      (0 to 2).map(shownTo(_, frame)) == Seq("a", "b", "").map(t => s"""{"token":"$t","id":1}"""))
  }

  test("a frame with no token is left as it is") {
    Seq("""{"token":null}""", """{"token":7}""", "[]", "{", "").foreach { frame =>
      assert(shownTo(0, frame) == frame)
    }
  }
}
