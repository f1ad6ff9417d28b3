package org.apache.spark.gpuarbiter

import org.apache.spark.util.Utils

/** Spark's own way to split a command line, which is private to its package. */
object Shell {
  def split(command: String): Seq[String] = Utils.splitCommandString(command)
}
