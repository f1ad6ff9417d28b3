package gpuarbiter.doctor

import java.util.Base64

import scala.collection.JavaConverters._
import scala.util.{Failure, Success, Try}

import com.fasterxml.jackson.databind.ObjectMapper

import gpuarbiter.budget.CardMemory
import gpuarbiter.budget.Sizes.mib
import gpuarbiter.conf.{Checks, Mode, Setting, Settings}
import gpuarbiter.device.{ExclusiveMode, Gpu}

/** What a set-up would give: a line for each kind of card, and what is wrong or worth knowing. */
final case class Findings(
    splits: Seq[String] = Nil,
    problems: Seq[String] = Nil,
    notes: Seq[String] = Nil) {
  def ++(other: Findings): Findings =
    Findings(splits ++ other.splits, problems ++ other.problems, notes ++ other.notes)
}

/** The JVM half of `gpu-arbiter doctor`. It starts no Spark, and reads GPUs only through NVML. */
object Doctor {
  final case class Card(name: String, memory: CardMemory, exclusive: Boolean = false)

  /** Reads a request from `cli/doctor.py` on standard input, and prints the answer as one line. */
  def main(arguments: Array[String]): Unit = {
    val mapper = new ObjectMapper
    val request = mapper.readTree(System.in)
    val answer = mapper.createObjectNode()
    val planned = Option(request.get("device_memory").textValue).map(Setting.DeviceMemory.key -> _)
    val inputs = for {
      plannedBytes <- Setting.DeviceMemory.read(planned.toMap).left.map {
        _.replace(Setting.DeviceMemory.key, "--device-memory")
      }
      file <- SettingsFile.parse(Base64.getDecoder.decode(request.get("file").asText))
    } yield (plannedBytes, file)
    inputs match {
      case Left(why) => answer.put("wrong_call", why)
      case Right((plannedBytes, file)) =>
        val pairs = request.get("conf").asScala.map(p => p.get(0).asText -> p.get(1).asText).toList
        val conf = file.settings ++ pairs
        val ignored = pairs.map(_._1).filterNot(_.startsWith("spark.")).map { key =>
          s"--conf $key is ignored by Spark, since it does not start with 'spark.'."
        }
        val examined =
          plannedBytes.fold(examineHere(conf))(n => examine(conf, Right(Seq(declared(n)))))
        val findings = Findings(Nil, file.problems ++ ignored, file.notes) ++ examined
        answer.put("form", file.form.orNull)
        findings.splits.foldLeft(answer.putArray("splits"))(_.add(_))
        findings.problems.foldLeft(answer.putArray("problems"))(_.add(_))
        findings.notes.foldLeft(answer.putArray("notes"))(_.add(_))
    }
    System.out.write(mapper.writeValueAsBytes(answer) :+ '\n'.toByte)
    System.out.flush()
  }

  /** @param cards the GPUs to plan for, or why there are none */
  def examine(conf: Map[String, String], cards: Either[String, Seq[Card]]): Findings = {
    val settings = new Settings(conf)
    val checks = new Checks(conf)
    val plans = cards match {
      case _ if settings.problems.nonEmpty => noSplit("the driver would not start")
      case Left(why) => noSplit(s"$why. Pass --device-memory to plan for a card that is elsewhere")
      case Right(all) => all.distinct.map(plan(_, settings, checks)).foldLeft(Findings())(_ ++ _)
    }
    Findings(problems = settings.problems ++ checks.ofSettings) ++ plans
  }

  private def plan(card: Card, settings: Settings, checks: Checks): Findings = {
    import card.{memory, name}
    val exclusive =
      if (card.exclusive) Seq(s"${ExclusiveMode.problem(name, settings.jvmUsesGpu)}.") else Nil
    Findings(problems = exclusive) ++ (Try {
      val refusal =
        settings.rapidsRefusal(memory).orElse(settings.tooFull(memory, memory.usedBytes))
      refusal.foreach(why => throw new IllegalArgumentException(why))
      if (settings.mode != Mode.Enforce) settings.observedSplit(memory)
      else {
        val fixed = settings.split(memory)
        val split = if (settings.lends) fixed.lending else fixed
        settings.rapidsSettings(
          split,
          memory
        ) // It throws if the user's minimum rules the pool out.
        split
      }
    } match {
      case Success(_) if settings.mode == Mode.Off =>
        noSplit("under mode=off the plugin does nothing")
      case Success(split) =>
        val free = s"${mib(memory.freeBytes)} of ${mib(memory.totalBytes)} MiB free"
        val problems = checks.noLeaseFits(split, name).toList ++ checks.contexts(split, name)
        val notes = Seq(split).filter(_.lends).map { _ =>
          s"Each executor tries a loan as it starts. Where that fails on $name, it warns and " +
            s"takes the fixed split: ${settings.split(memory).describe}."
        }
        Findings(Seq(s"$name, $free: ${split.describe}"), problems, notes)
      case Failure(e) =>
        Findings(problems = Seq(s"Executors cannot start on $name. ${e.getMessage}"))
    })
  }

  private def declared(bytes: Long) = Card("the declared GPU", CardMemory(bytes, 0, bytes))

  private def noSplit(why: String) = Findings(notes = Seq(s"No split is shown: $why."))

  /** As an executor would find them. A declared size stands in where NVML cannot tell. */
  private def examineHere(conf: Map[String, String]): Findings = {
    val declaredBytes = Setting.DeviceMemory.get(conf)
    val found = Gpu.all(declaredBytes).filterOrElse(_.nonEmpty, "this host has no GPU")
    val (unsized, sized) = found.getOrElse(Nil).partition(_.isLeft)
    val cards = sized.flatMap(_.toOption).map(gpu => Card(gpu.name, gpu.atStart, gpu.exclusive))
    val elsewhere = declaredBytes.map(bytes => Seq(declared(bytes)))
    Findings(problems = unsized.flatMap(_.left.toOption).map(_ + ".")) ++ examine(
      conf,
      found.map(_ => cards).left.flatMap(elsewhere.toRight(_)))
  }
}
