package gpuarbiter.report

import com.fasterxml.jackson.annotation.{JsonInclude, JsonSetter, Nulls}
import com.fasterxml.jackson.annotation.JsonInclude.Include.{NON_DEFAULT, NON_EMPTY}
import com.fasterxml.jackson.databind.{DeserializationFeature, JsonNode, PropertyNamingStrategies}
import com.fasterxml.jackson.databind.annotation.JsonDeserialize
import com.fasterxml.jackson.databind.json.JsonMapper
import com.fasterxml.jackson.module.scala.DefaultScalaModule

/**
 * All that the tab, the closing summary and `status(spark)` show.
 *
 * Its JSON is kept in event logs. Fields may be added; any other change needs a new
 * [[GpuMemoryEvent.Version]], and a reader for the old one.
 */
final case class Report(
    timeMs: Long,
    observing: Boolean,
    totals: Report.Totals,
    leases: Seq[Report.Lease],
    gpus: Seq[Report.Gpu],
    omittedGpus: Int,
    @JsonInclude(NON_EMPTY) @JsonSetter(nulls = Nulls.AS_EMPTY) waitingExecutors: Seq[
      Report.WaitingExecutor],
    @JsonInclude(NON_EMPTY) advice: Option[String],
    @JsonInclude(NON_EMPTY) @JsonSetter(nulls = Nulls.AS_EMPTY) stages: Seq[Report.Stage],
    @JsonInclude(NON_EMPTY) version: Option[String]) {

  def json: JsonNode = Report.mapper.valueToTree[JsonNode](this)
}

object Report {
  final case class Totals(
      grants: Long,
      refusals: Long,
      recalls: Long,
      retirements: Long,
      preemptions: Long,
      waitS: Double,
      @JsonInclude(NON_DEFAULT) loans: Long,
      @JsonInclude(NON_DEFAULT) spilledMb: Long,
      @JsonInclude(NON_DEFAULT) rapidsWaitS: Double,
      @JsonInclude(NON_DEFAULT) overdrafts: Long)

  /** What has happened under one name. `note` says why the suggestion is missing or will not do. */
  final case class Lease(
      name: String,
      blocks: Long,
      askedMb: Long,
      peakMb: Long,
      waitS: Double,
      @JsonDeserialize(contentAs = classOf[java.lang.Long]) suggestedMb: Option[Long],
      @JsonInclude(NON_DEFAULT) refusals: Long,
      @JsonInclude(NON_DEFAULT) ranOut: Long,
      @JsonInclude(NON_DEFAULT) overruns: Long,
      @JsonInclude(NON_DEFAULT) preemptions: Long,
      @JsonInclude(NON_DEFAULT) reruns: Long,
      @JsonInclude(NON_EMPTY) error: Option[String],
      @JsonInclude(NON_EMPTY) errorStageId: Option[Int],
      @JsonInclude(NON_EMPTY) errorStageAttempt: Option[Int],
      @JsonInclude(NON_EMPTY) note: Option[String]) {

    /** What has gone wrong, in words. */
    def mishaps: Seq[String] = Seq(
      "refused" -> refusals,
      "ran out" -> ranOut,
      "overran" -> overruns,
      "preempted" -> preemptions,
      "run again" -> reruns
    ).collect { case (what, count) if count > 0 => s"$count $what" }
  }

  /** @param why the usual cause of its waits */
  final case class Stage(
      stageId: Int,
      stageAttempt: Int,
      waitS: Double,
      preemptions: Long,
      reruns: Long,
      retirements: Long,
      why: Option[String])

  /** One that has not started, for want of room on its GPU. */
  final case class WaitingExecutor(
      executorId: String,
      host: String,
      why: String,
      waitS: Double,
      ended: Boolean)

  /** One executor's part of one GPU. */
  final case class Gpu(
      executorId: String,
      host: String,
      name: String,
      uuid: Option[String],
      ended: Boolean,
      budgetMb: Long,
      headroomMb: Long,
      jvmContextMb: Long,
      jvmPoolMb: Long,
      jvmUncapped: Boolean,
      pythonMb: Long,
      largestLeaseMb: Long,
      strangerMb: Long,
      use: Use,
      timeline: Option[Timeline],
      holders: Seq[Holder],
      waiters: Seq[Waiter],
      omittedHolders: Int,
      omittedWaiters: Int,
      @JsonInclude(NON_DEFAULT) jvmExtraMb: Long,
      @JsonInclude(NON_DEFAULT) lendableMb: Long,
      @JsonInclude(NON_DEFAULT) lentMb: Long,
      @JsonInclude(NON_DEFAULT) neighbourMb: Long)

  final case class Holder(
      pid: Int,
      name: String,
      @JsonDeserialize(contentAs = classOf[java.lang.Long]) taskId: Option[Long],
      stageId: Option[Int],
      stageAttempt: Option[Int],
      grantMb: Long,
      heldMb: Long,
      chargeMb: Long)

  final case class Waiter(
      pid: Int,
      name: String,
      taskId: Long,
      stageId: Int,
      stageAttempt: Int,
      askedMb: Long,
      waitS: Double,
      @JsonInclude(NON_EMPTY) why: Option[String])

  private val mapper = JsonMapper
    .builder()
    .addModule(DefaultScalaModule)
    .propertyNamingStrategy(PropertyNamingStrategies.SNAKE_CASE)
    .disable(DeserializationFeature.FAIL_ON_UNKNOWN_PROPERTIES)
    .build()

  def parse(json: String): Report = mapper.readValue(json, classOf[Report])
}
