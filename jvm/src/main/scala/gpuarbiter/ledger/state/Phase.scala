package gpuarbiter.ledger.state

/** What an account's process is doing. */
private[ledger] sealed abstract class Phase(val kind: Phase.Kind)

private[ledger] object Phase {

  /** It works for a task. */
  final case class Running(task: Task) extends Phase(Kind.Running)

  /** It has asked, and has had no answer. */
  final case class Waiting(request: Request) extends Phase(Kind.Waiting)

  /** It has no task. An account starts here. */
  case object Idle extends Phase(Kind.Idle)

  /** It could not be retired, since a task has yet to read all of its output. */
  final case class Draining(task: Task) extends Phase(Kind.Draining)

  /** It cannot be retired: it is a child process, or has one. */
  case object Staying extends Phase(Kind.Staying)

  /** Spark has closed it. A last message may still be on its way. */
  case object Exiting extends Phase(Kind.Exiting)

  /** It has ended. For up to 5 s it is charged what the card still shows. */
  case object Gone extends Phase(Kind.Gone)

  /** A row of the table below. */
  sealed trait Kind

  object Kind {
    case object Running extends Kind
    case object Waiting extends Kind
    case object Idle extends Kind
    case object Draining extends Kind
    case object Staying extends Kind
    case object Exiting extends Kind
    case object Gone extends Kind

    /** Every change that may happen. */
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
