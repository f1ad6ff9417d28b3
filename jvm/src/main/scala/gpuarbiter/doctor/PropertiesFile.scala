package gpuarbiter.doctor

import java.io.StringReader
import java.util.{Locale, Properties}

import scala.collection.JavaConverters._
import scala.collection.mutable
import scala.util.Try

/** Reads a properties file as its author meant it, and says where Spark would read it otherwise. */
private[doctor] object PropertiesFile {

  /** Something that people write and Spark takes literally. */
  private final case class Slip(cause: String, pattern: String, replacement: String = "") {
    def mend(line: String): String = line.replaceAll(pattern, replacement)
  }

  // The patterns never backtrack, so that a long line takes no more than its share of time.
  private val Key = """^(\s*+[^\s=:]++\s*+[=:]?+\s*+)"""

  private val Invisible = Seq(
    Slip("it starts with a byte-order mark. Save the file as UTF-8 without one", "^\\x{FEFF}"),
    Slip("it has an invisible character. Type it again", "[\\x{FEFF}\\x{200B}]"),
    Slip("it has a no-break space. Type it again", "[\\xA0\\x{202F}]", " "),
    Slip("a space follows its backslash. Remove the space", """\\[ \t]++$""", """\\""")
  )

  private val Visible = Seq(
    Slip(
      "it does not start with the key. Remove what precedes that",
      """^\s*+(--conf|export)\s+"""),
    Slip(
      "a comment follows the value. Give the comment its own line",
      """(?s)(?<=[^\s=:])\s++[#;]\s.*"""),
    Slip(
      "Spark keeps quotes as part of the value. Remove them",
      Key + """(?:"([^"]*+)"|'([^']*+)')\s*+$""",
      "$1$2$3")
  )

  private final case class Line(number: Int, text: String, slips: Seq[Slip]) {
    def mended(candidates: Seq[Slip]): Line = candidates.foldLeft(this) { (line, slip) =>
      val text = slip.mend(line.text)
      if (text == line.text) line else Line(number, text, line.slips :+ slip)
    }

    def startsWith(marks: String): Boolean = text.trim.headOption.exists(marks.contains(_))

    def continues: Boolean = text.reverse.takeWhile(_ == '\\').length % 2 == 1
  }

  def parse(text: String): Either[String, SettingsFile] = {
    var ignored = 0
    val problems = mutable.ListBuffer.empty[String]
    val notes = mutable.ListBuffer.empty[String]
    val found = mutable.LinkedHashMap.empty[String, (Line, String)]
    for (line <- logicalLines(text).filterNot(_.startsWith("#!;")).map(_.mended(Visible))) {
      val at = s"Line ${line.number}"
      load(line.text).map(_.headOption) match {
        case None =>
          problems += s"$at stops Spark: a backslash and a u start an escape. Double the backslash."
        case Some(Some((key, value))) if key.startsWith("spark.") =>
          for ((earlier, old) <- found.get(key) if old != value) {
            notes += s"$at sets $key again, so line ${earlier.number} has no effect."
          }
          found(key) = (line, value)
        case Some(Some(_)) =>
          ignored += 1
          val meantAsSetting = line.text.toLowerCase(Locale.ROOT).contains("spark.")
          (if (meantAsSetting) problems else notes) +=
            s"$at is ignored by Spark, since it does not start with 'spark.'."
        case Some(None) =>
      }
    }
    for (read <- load(text); (key, (line, value)) <- found if !read.get(key).contains(value)) {
      val cause = line.slips.headOption.fold(
        "another line runs into it or overrides it. Check the backslashes at the ends of lines")(
        _.cause)
      val effect = if (read.contains(key)) "misreads" else "does not see"
      problems += s"Line ${line.number}: Spark $effect $key, because $cause."
    }
    val settings = found.map { case (key, (_, value)) => key -> value }.toMap
    if (ignored > settings.size) Left("most lines of the file are not Spark settings")
    else Right(SettingsFile(settings, problems.toList, notes.toList))
  }

  private def logicalLines(text: String): Seq[Line] = {
    val rest = text.split("\r\n|\r|\n").iterator.zipWithIndex.map { case (raw, i) =>
      Line(i + 1, raw, Nil).mended(Invisible)
    }
    val lines = mutable.ListBuffer.empty[Line]
    while (rest.hasNext) {
      val parts = mutable.ListBuffer(rest.next())
      val comment = parts.head.startsWith("#!;")
      while (!comment && parts.last.continues && rest.hasNext) parts += rest.next()
      val texts = parts.head.text +: parts.tail.map(_.text.dropWhile(_ <= ' '))
      val joined = texts.init.map(_.init).mkString + texts.last
      lines += Line(parts.head.number, joined, parts.flatMap(_.slips).toList.distinct)
    }
    lines.toList
  }

  /** As Spark reads a file, or `None` if it would throw. */
  private def load(text: String): Option[Map[String, String]] = Try {
    val properties = new Properties
    properties.load(new StringReader(text))
    properties.asScala.map { case (key, value) => key -> value.trim }.toMap
  }.toOption
}
