package gpuarbiter.ledger

/** Workers that finish together or not at all: a task's, or a barrier stage's. */
private[ledger] final class TaskGroup(val workers: List[Worker], val tasks: List[Task]) {
  val requests: List[Request] = workers.flatMap(_.request)
  val chargeBytes: Long = workers.map(_.chargeBytes).sum
  val floorBytes: Long = workers.map(_.floorBytes).sum
  val inside: Boolean = workers.exists(_.inside)

  def info: TaskInfo = tasks.head.info
  def barrier: Boolean = tasks.head.barrier

  /** Each task of a barrier stage is taken to need as much as any, and to hold on to all of it. */
  lazy val needs: Needs = {
    val stage = tasks.head.stage
    val growthBytes = if (tasks.head.automatic) stage.history.claimBytes else 0
    val each = (Needs(0, growthBytes, growthBytes) :: tasks.map(_.needs)).fold(stage.needs)(_ max _)
    val allBytes = each.claimBytes * info.barrierTasks
    if (barrier) each.copy(claimBytes = allBytes, heldBytes = allBytes) else each
  }
}
