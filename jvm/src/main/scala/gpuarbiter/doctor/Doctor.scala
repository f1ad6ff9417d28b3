package gpuarbiter.doctor

import java.nio.file.Files

import scala.collection.JavaConverters._
import scala.util.{Failure, Success, Try}

import com.fasterxml.jackson.databind.ObjectMapper
import com.fasterxml.jackson.module.scala.DefaultScalaModule

import gpuarbiter.budget.CardMemory
import gpuarbiter.budget.Sizes.mib
import gpuarbiter.conf.{Checks, Mode, Setting, Settings}
import gpuarbiter.device.{ExclusiveMode, Gpu}
import gpuarbiter.host.{NodeDir, Occupancy}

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

  /**
   * What `cli/doctor.py` sends for a value that a shell or a template has yet to fill in. As a key,
   * it stands for settings that could not be read at all.
   */
  private[doctor] val Unknown = "$" + "{?}"

  /** Reads a request from `cli/doctor.py` on standard input, and prints the answer as one line. */
  def main(arguments: Array[String]): Unit = {
    val mapper = new ObjectMapper().registerModule(DefaultScalaModule)
    val request = mapper.readTree(System.in)
    val confs = request.get("confs").asScala.toList.map { conf =>
      conf.fieldNames.asScala.map(key => key -> conf.get(key).asText).toMap
    }
    val planned = Option(request.get("device_memory").textValue).map(Setting.DeviceMemory.key -> _)
    val answer: Map[String, Any] = Setting.DeviceMemory.read(planned.toMap) match {
      case Left(why) =>
        Map("wrong_call" -> why.replace(Setting.DeviceMemory.key, "--device-memory"))
      case Right(None) => Map("findings" -> confs.map(examineKnown(_)(examineHere)))
      case Right(Some(bytes)) =>
        Map("findings" -> confs.map(examineKnown(_)(examine(_, Right(Seq(declared(bytes)))))))
    }
    System.out.write(mapper.writeValueAsBytes(answer) :+ '\n'.toByte)
    System.out.flush()
  }

  /** Leaves out the settings whose values are unknown, but not a misspelt one. */
  private[doctor] def examineKnown(conf: Map[String, String])(
      judge: Map[String, String] => Findings): Findings = {
    val unknown = conf.collect {
      case (key, Unknown)
          if new Settings(Map(key -> Unknown)).problems.forall(_.contains(Unknown)) =>
        key
    }
    val found = judge(conf -- unknown)
    // The file may already follow advice to set one of them.
    val unread = new Checks(conf -- unknown).missingPlugin.filter(_ => conf.contains(Unknown))
    val (doubtful, sure) =
      found.problems.diff(unread.toList).partition(p => unknown.exists(k => p.contains(s"$k=")))
    val notes = doubtful.map("Unless a value that was not expanded cures it: " + _)
    found.copy(problems = sure, notes = found.notes ++ notes)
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
    val problems = settings.problems ++ checks.ofSettings ++ exclusiveMode(conf)
    Findings(Nil, problems, checks.notes) ++ plans
  }

  /** That plugin claims a GPU by making a context on it, with RAPIDS's own plugin or without. */
  private def exclusiveMode(conf: Map[String, String]): Option[String] = {
    val key = "spark.resources.discoveryPlugin"
    conf.get(key).filter(_.contains("ExclusiveModeGpuDiscoveryPlugin")).map { _ =>
      s"$key implies exclusive-process mode, in which the executor's JVM holds the card and " +
        "Python cannot open it. Set the default compute mode (nvidia-smi -c DEFAULT, as root), " +
        s"remove $key, and let a discovery script find the GPUs."
    }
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
        // It throws if the user's minimum rules the pool out.
        settings.rapidsSettings(split, memory)
        split
      }
    } match {
      case Success(_) if settings.mode == Mode.Off =>
        noSplit("under mode=off the plugin does nothing")
      case Success(split) =>
        val free = s"${mib(memory.freeBytes)} of ${mib(memory.totalBytes)} MiB free"
        val problems = checks.noLeaseFits(split, name).toList ++ checks.smallLeases(split, name)
        val notes = Seq(split).filter(_.lends).map { _ =>
          s"Each executor tries a loan as it starts. Where that fails on $name, it says so and " +
            s"takes the fixed split: ${settings.split(memory).describe}."
        }
        Findings(Seq(s"$name, $free: ${split.describe}"), problems, notes)
      case Failure(e) =>
        Findings(problems = Seq(s"Executors cannot start on $name. ${e.getMessage}"))
    })
  }

  private def declared(bytes: Long) = Card("the declared GPU", CardMemory(bytes, 0, bytes))

  private def noSplit(why: String) = Findings(notes = Seq(s"No split is shown: $why."))

  /** Executors come and go, so only strangers count. The folder is left for an executor to make. */
  private def withoutExecutors(gpu: Gpu, conf: Map[String, String]): CardMemory = {
    val folder = Some(Setting.NodeDir.getOrDefault(conf)).filter(Files.isDirectory(_))
    def all = folder.flatMap(path => Try(new NodeDir(path, _ => ()).others()).toOption)
    val now = Occupancy.read(gpu, all.getOrElse(Nil).filter(r => gpu.uuid.contains(r.gpu)))
    now.card.copy(freeBytes = now.card.usableBytes - now.strangerBytes)
  }

  /** As an executor would find them. A declared size stands in where NVML cannot tell. */
  private def examineHere(conf: Map[String, String]): Findings = {
    val declaredBytes = Setting.DeviceMemory.get(conf)
    val found = Gpu.all(declaredBytes).filterOrElse(_.nonEmpty, "this host has no GPU")
    val (unsized, sized) = found.getOrElse(Nil).partition(_.isLeft)
    val cards = sized.flatMap(_.toOption).map { gpu =>
      Card(gpu.name, withoutExecutors(gpu, conf), gpu.exclusive)
    }
    val elsewhere = declaredBytes.map(bytes => Seq(declared(bytes)))
    Findings(problems = unsized.flatMap(_.left.toOption).map(_ + ".")) ++ examine(
      conf,
      found.map(_ => cards).left.flatMap(elsewhere.toRight(_)))
  }
}
