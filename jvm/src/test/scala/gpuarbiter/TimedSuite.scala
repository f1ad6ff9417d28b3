package gpuarbiter

import org.scalatest.concurrent.{Signaler, ThreadSignaler, TimeLimitedTests}
import org.scalatest.funsuite.AnyFunSuite
import org.scalatest.time.{Minutes, Span}

/** A suite whose tests are interrupted when they run too long. */
abstract class TimedSuite extends AnyFunSuite with TimeLimitedTests {
  def timeLimit: Span = Span(2, Minutes)
  override val defaultTestSignaler: Signaler = ThreadSignaler
}
