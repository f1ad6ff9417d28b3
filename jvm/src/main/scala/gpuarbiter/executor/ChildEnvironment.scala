package gpuarbiter.executor

import java.util

/**
 * Changes the environment of the processes that this JVM starts. They get a copy of the map behind
 * `System.getenv`, so libc's `setenv` would not reach them. Spark's launcher opens `java.util`.
 */
private[executor] final class ChildEnvironment {
  private var before = Map.empty[String, Option[String]]

  private lazy val variables = {
    val view = System.getenv()
    val field = view.getClass.getDeclaredField("m")
    field.setAccessible(true)
    field.get(view).asInstanceOf[util.Map[String, String]]
  }

  def set(name: String, value: String): Unit = before += name -> Option(variables.put(name, value))

  def prepend(name: String, value: String, separator: String): Unit =
    set(name, (value :: sys.env.get(name).filter(_.nonEmpty).toList).mkString(separator))

  def restore(): Unit = before.foreach { case (name, value) =>
    value.fold(variables.remove(name))(variables.put(name, _))
  }
}
