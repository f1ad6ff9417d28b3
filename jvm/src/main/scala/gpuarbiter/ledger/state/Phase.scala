package gpuarbiter.ledger.state

/** What an account's process is doing. */
private[ledger] sealed abstract class Phase(val kind: Phase.Kind)

private[ledger] object Phase {
  final case class Running(task: Task) extends Phase(Kind.Running)
  final case class Waiting(request: Request) extends Phase(Kind.Waiting)
  case object Idle extends Phase(Kind.Idle)
  final case class Draining(task: Task) extends Phase(Kind.Draining)
  case object Staying extends Phase(Kind.Staying)
  case object Exiting extends Phase(Kind.Exiting)
  case object Gone extends Phase(Kind.Gone)

  /** A row of the table below. */
  sealed abstract class Kind(val meaning: String)

  object Kind {
    case object Running extends Kind("It works for a task.")
    case object Waiting extends Kind("It has asked, and has had no answer.")
    case object Idle extends Kind("It has no task. An account starts here.")
    case object Draining
        extends Kind("It could not be retired, since a task has yet to read all of its output.")
    case object Staying extends Kind("It cannot be retired: it is a child process, or has one.")
    case object Exiting extends Kind("Spark has closed it. A last message may still be on its way.")
    case object Gone
        extends Kind("It has ended. For up to 5 s it is charged what the card still shows.")

    /** Every change that may happen. docs/internals/architecture.md shows this table. */
    val changes: List[(Kind, List[Kind])] = List(
      Idle -> List(Running, Waiting, Draining, Staying, Exiting, Gone),
      Running -> List(Running, Waiting, Idle, Exiting, Gone),
      Waiting -> List(Running, Idle, Staying),
      Draining -> List(Running, Waiting, Idle, Draining, Staying, Exiting, Gone),
      Staying -> List(Running, Waiting, Idle, Draining, Exiting, Gone),
      Exiting -> List(Running, Waiting, Gone),
      Gone -> Nil
    )
  }

  def mayChange(from: Phase, to: Phase): Boolean =
    Kind.changes.exists { case (kind, next) => kind == from.kind && next.contains(to.kind) }
}
