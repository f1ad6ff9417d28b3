package gpuarbiter.server

/**
 * Tells a worker's child process the ticket of the task that it belongs to. A child has no
 * `TaskContext`, and a token in its environment could reach a log. It also tells any process
 * where a GPU that is not its task's own is served.
 *
 * @param ticketOf by the child's pid
 * @param open by the GPU's UUID
 */
final class TicketServer(
    ticketOf: Int => Option[String],
    open: String => Either[String, Protocol.Address],
    failed: Throwable => Unit)
    extends Server.Handler {
  private val secret = Arbiter.newSecret()
  private val server = new Server(this)
  server.start()

  /** What a child needs in order to ask. It is as secret as a token. */
  def address: String = Protocol.address(server.port, secret)

  def receive(connection: Connection, frame: Array[Byte]): Unit = Protocol.decode(frame) match {
    case Protocol.WhoseMessage(shown, pid) if Arbiter.isSecret(shown, secret) =>
      connection.send(Protocol.whose(ticketOf(pid)))
    case Protocol.OpenMessage(shown, uuid) if Arbiter.isSecret(shown, secret) =>
      connection.send(Protocol.opened(open(uuid)))
    case _ => throw new ProtocolException("the secret is wrong")
  }

  def tick(): Unit = ()

  def fail(fault: Throwable): Unit = failed(fault)

  def close(): Unit = server.close()
}
