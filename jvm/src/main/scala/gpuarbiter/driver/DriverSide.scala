package gpuarbiter.driver

import java.io.File
import java.util

import scala.collection.JavaConverters._
import scala.collection.mutable

import org.apache.spark.{SparkContext, SparkException}
import org.apache.spark.api.plugin.{DriverPlugin, PluginContext}
import org.apache.spark.scheduler._
import org.slf4j.LoggerFactory

import gpuarbiter.conf.{Checks, Mode, Setting, Settings}
import gpuarbiter.faults.OptionalPart
import gpuarbiter.rpc.Messages._

/** Checks the settings, ships the Python client, and acts for executors. Never on the lease path. */
final class DriverSide extends DriverPlugin {
  private val log = LoggerFactory.getLogger(getClass)
  private val deadlocks = new BarrierDeadlocks
  private val checking = new OptionalPart("Executors' splits will not be checked", log.warn(_))
  @volatile private var sparkContext = Option.empty[SparkContext]
  @volatile private var monitor = Option.empty[Monitor]

  /** Cleared at the first warning about a split, so that each executor does not repeat it. */
  @volatile private var splitChecks = Option.empty[Checks]

  override def init(sc: SparkContext, context: PluginContext): util.Map[String, String] = {
    val conf = context.conf().getAll.toMap
    val settings = new Settings(conf)
    val mode = settings.mode.toString.toLowerCase(util.Locale.ROOT)
    log.info(s"spark-gpu-arbiter ${Settings.Version}, mode=$mode")
    val problems = settings.problems
    if (problems.nonEmpty) {
      throw new SparkException(problems.mkString("spark-gpu-arbiter cannot start:\n  ", "\n  ", ""))
    }
    sparkContext = Some(sc)
    new OptionalPart("Python workers must have spark-gpu-arbiter installed", log.warn(_))(
      shipClient(sc, context))
    monitor = Some(new Monitor(sc, observing = settings.mode == Mode.Observe))
    if (sc.isLocal && settings.mode == Mode.Enforce) surviveRefusal(context)
    splitChecks = checking(new Checks(conf))
    checking(splitChecks.foreach(_.atStart.foreach(log.warn(_))))
    sc.addSparkListener(listener(conf))
    DriverSide.current = monitor
    util.Collections.emptyMap()
  }

  override def registerMetrics(appId: String, context: PluginContext): Unit =
    if (new Settings(context.conf().getAll.toMap).mode != Mode.Off)
      monitor.foreach(_.start(context.metricRegistry()))

  override def receive(bytes: AnyRef): AnyRef = decode(bytes) match {
    case state: State =>
      monitor.foreach(_.record(state))
      if (state.snapshot.counters.retirements > 0) checking(checkSplit(state))
      encode(Received)
    case waiting: BarrierWaiting => encode(deadlocks.update(waiting, System.nanoTime() / 1000000))
    case waiting: AwaitsRoom =>
      monitor.foreach(_.record(waiting))
      null
    case noGpu: NoGpu =>
      monitor.foreach(_.record(noGpu))
      null
    case Notice(text, warning) =>
      if (warning) log.warn(text) else log.info(text)
      null
    case Failed(text) =>
      log.error(text)
      for (sc <- sparkContext if sc.isLocal) new Thread(() => sc.stop(), "gpu-arbiter-stop").start()
      encode(Received)
    case Preempt(taskId, reason) =>
      log.warn(s"Task $taskId was $reason. It will run again.")
      sparkContext.foreach(_.killTaskAttempt(taskId, interruptThread = false, reason))
      null
    case other => throw new IllegalArgumentException(s"Unexpected message: $other")
  }

  override def shutdown(): Unit = {
    DriverSide.current = None
    monitor.foreach(_.close())
  }

  private def listener(conf: Map[String, String]) = new SparkListener {
    private val warned = mutable.Set.empty[String]

    /** A job's properties include its session's settings. */
    override def onJobStart(event: SparkListenerJobStart): Unit = for {
      (key, value) <- Option(event.properties).toList.flatMap(_.asScala)
      if key.startsWith(Setting.Prefix) && !conf.get(key).contains(value)
      if !Setting.suitsJob(key, value) && warned.add(key)
    } {
      val unread = Setting.Reruns.read(Map(key -> value)).left.toOption
      log.warn(
        unread.fold(s"$key=$value has no effect: it is read only as the application starts.")(
          _ + " It is taken as false."))
    }

    override def onExecutorRemoved(event: SparkListenerExecutorRemoved): Unit = {
      deadlocks.remove(event.executorId)
      monitor.foreach(_.executorEnded(event.executorId))
    }

    override def onJobEnd(event: SparkListenerJobEnd): Unit = monitor.foreach(_.jobEnded())
  }

  private def checkSplit(state: State): Unit =
    splitChecks.flatMap(_.contexts(state.snapshot.split, state.gpuName)).foreach { warning =>
      log.warn(warning)
      splitChecks = None
    }

  /**
   * An executor whose plugin refuses to start leaves its heartbeats running, and after 60 failures
   * they end the JVM. In local mode that is the user's, who may have started another session.
   */
  private def surviveRefusal(context: PluginContext): Unit =
    context.conf().setIfMissing("spark.executor.heartbeat.maxFailures", Int.MaxValue.toString)

  /** PySpark reads `spark.submit.pyFiles` once the context is up, and takes a jar for a zip. */
  private def shipClient(sc: SparkContext, context: PluginContext): Unit = {
    val jar = new File(getClass.getProtectionDomain.getCodeSource.getLocation.toURI)
    require(jar.isFile, s"$jar is not a jar")
    val key = "spark.submit.pyFiles"
    sc.addFile(jar.getPath)
    context
      .conf()
      .set(
        key,
        (context.conf().getOption(key).filter(_.nonEmpty).toList :+ jar.getPath).mkString(","))
  }
}

object DriverSide {

  /** A JVM has at most one SparkContext. */
  @volatile private var current = Option.empty[Monitor]

  /** For `gpu_arbiter.status`: the state as JSON, or null if the plugin is not running. */
  def statusJson(): String = current.map(_.statusJson).orNull
}
