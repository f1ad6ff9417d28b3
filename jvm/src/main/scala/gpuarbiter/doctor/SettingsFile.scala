package gpuarbiter.doctor

import java.nio.charset.StandardCharsets.{UTF_16, UTF_16BE, UTF_16LE, UTF_8}

import scala.collection.JavaConverters._

import com.fasterxml.jackson.core.JsonProcessingException
import com.fasterxml.jackson.databind.{DeserializationFeature, JsonNode, ObjectMapper}
import org.apache.spark.gpuarbiter.Shell

/**
 * Spark settings in any form in which people have them. Values may be secrets, so no message shows one.
 *
 * @param form what the file is, unless it is a properties file
 */
final case class SettingsFile(
    settings: Map[String, String],
    problems: Seq[String] = Nil,
    notes: Seq[String] = Nil,
    form: Option[String] = None)

object SettingsFile {
  private val Forms = "a Spark properties file, spark-submit's options, EMR's classification " +
    "JSON or Databricks's cluster JSON"

  private val Json = """\A\s*+(\{|\[\s*+[{\]])""".r
  private val Submit = """(?m)^[ \t]*+(--conf\b|--master\b|(\$ )?+\S*spark-submit\b)""".r
  private val Property = """(?m)^[ \t]*+spark\.""".r

  private val Flags = Set("--supervise", "--verbose", "-v")
  private val Options =
    Map("--master" -> "spark.master", "--executor-cores" -> "spark.executor.cores")

  /** The settings, or why the file holds none that can be told. */
  def parse(bytes: Array[Byte]): Either[String, SettingsFile] = {
    val charset = bytes.take(2).map(_ & 0xff).toList match {
      case List(0xff, 0xfe) | List(0xfe, 0xff) => UTF_16
      case List(_, 0) => UTF_16LE
      case List(0, _) => UTF_16BE
      case _ => UTF_8
    }
    val text = new String(bytes, charset)
    val plain = text.replaceAll("[\\x{FEFF}\\x{200B}]", "").replaceAll("[\\xA0\\x{202F}]", " ")
    // Comments, and the fences that come along from a web page.
    val bare = plain.replaceAll("""(?m)^[ \t]*+(#|//|```).*+""", "")
    val command = bare.replaceAll("""\\[ \t]*+(\r\n?|\n|\z)""", " ")
    val parsed =
      if (Json.findFirstIn(bare).isDefined) json(bare)
      else if (Submit.findFirstIn(plain).isDefined && Property.findFirstIn(command).isEmpty)
        submit(command)
      else {
        val encoding = "Spark finds no settings in the file, which is UTF-16. Save it as UTF-8."
        PropertiesFile.parse(text).map { file =>
          if (charset == UTF_8) file else file.copy(problems = encoding +: file.problems)
        }
      }
    parsed.left.map(why => s"$why. doctor reads $Forms.")
  }

  private def submit(command: String): Either[String, SettingsFile] = {
    val all =
      Shell.split(command).flatMap(w => if (w.startsWith("--")) w.split("=", 2).toSeq else Seq(w))
    // What follows the application is its own.
    val options = all.drop(all.indexWhere(_.endsWith("spark-submit")) + 1)
    val words = ("" +: options)
      .zip(options)
      .takeWhile { case (before, word) =>
        before.startsWith("-") && !Flags(before) || !Seq(".py", ".jar", ".R").exists(word.endsWith)
      }
      .map(_._2)
    val pairs = words.zip(words.drop(1)).collect {
      case ("--conf" | "-c", pair) => pair.split("=", 2).toSeq
      case (option, value) if Options.contains(option) => Seq(Options(option), value)
    }
    if (pairs.exists(_.size < 2) || words.lastOption.contains("--conf"))
      Left("a --conf in the file is not followed by KEY=VALUE")
    else if (words.contains("--properties-file"))
      Left("the file's command has a --properties-file of its own, which must be checked instead")
    else Right(of("spark-submit's options", pairs.map(pair => pair.head -> pair.last)))
  }

  private def json(text: String): Either[String, SettingsFile] =
    try {
      val root =
        new ObjectMapper().enable(DeserializationFeature.FAIL_ON_TRAILING_TOKENS).readTree(text)
      // EMR on EC2 capitalises its keys, and EMR Serverless and EMR on EKS do not.
      val classified =
        Seq("Classification" -> "Properties", "classification" -> "properties").flatMap {
          case (kind, properties) =>
            root
              .findParents(kind)
              .asScala
              .map(node => node.get(kind).asText -> node.path(properties))
        }
      if (classified.nonEmpty) {
        val pairs = classified.filter(_._1 == "spark-defaults").flatMap(c => fields(c._2))
        Right(of("EMR's classification JSON", ("spark.master" -> "yarn") +: pairs))
      } else if (Seq("spark_conf", "spark_version").exists(root.findValue(_) != null))
        Right(databricks(root.findValues("spark_conf").asScala.toList))
      else Left("the file is JSON, but has neither a Classification nor a spark_conf")
    } catch {
      case e: JsonProcessingException =>
        Left(s"the file is not valid JSON${Option(e.getLocation).fold("")(l =>
            s" at line ${l.getLineNr}")}")
    }

  /** A job can have several clusters. */
  private def databricks(confs: Seq[JsonNode]): SettingsFile = {
    val chosen = confs.indexWhere(_.has("spark.plugins")).max(0)
    val file = of("Databricks's cluster JSON", confs.lift(chosen).toList.flatMap(fields))
    val note =
      s"Only number ${chosen + 1} of the file's ${confs.size} spark_conf objects is checked."
    if (confs.size < 2) file else file.copy(notes = note +: file.notes)
  }

  private def fields(node: JsonNode): Seq[(String, String)] =
    node.fieldNames.asScala.toList.map(key => key -> node.get(key).asText)

  private def of(form: String, pairs: Seq[(String, String)]): SettingsFile = {
    val (settings, others) = pairs.partition(_._1.startsWith("spark."))
    val notes = others.map { case (key, _) => s"$key is not a Spark setting, and is left out." }
    SettingsFile(settings.map { case (k, v) => k.trim -> v.trim }.toMap, Nil, notes, Some(form))
  }
}
