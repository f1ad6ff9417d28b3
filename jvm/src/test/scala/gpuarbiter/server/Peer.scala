package gpuarbiter.server

import java.io.{DataInputStream, IOException}
import java.net.Socket
import java.nio.charset.StandardCharsets.UTF_8

/** A client of a test's own server. */
final class Peer(port: Int) extends AutoCloseable {
  private val socket = new Socket("127.0.0.1", port)
  private val input = new DataInputStream(socket.getInputStream)
  socket.setSoTimeout(20000)

  def write(bytes: Array[Byte]): Peer = {
    socket.getOutputStream.write(bytes)
    this
  }

  def send(json: String): Peer = write(Frames.encode(json.getBytes(UTF_8)).array())

  /** The next message that is not a recall or a survey. */
  def next(): String = {
    val body = new Array[Byte](input.readInt())
    input.readFully(body)
    val json = new String(body, UTF_8)
    if (json.contains("\"recall\"") || json.contains("\"survey\"")) next() else json
  }

  def closedByServer: Boolean =
    try input.read() < 0
    catch { case e: IOException => e.getMessage.contains("reset") }

  def close(): Unit = socket.close()
}

object Peer {
  def ask(token: String, pid: Int, mb: Int, id: Int = 1, protocol: Int = Protocol.Version): String =
    s"""{"protocol":$protocol,"type":"ask","token":"$token","pid":$pid,"id":$id,"name":"udf","site":"",""" +
      s""""size":${mb.toLong << 20},"nested":0,"timeoutMs":null,"pinned":0,"hasContext":false,""" +
      """"inside":0,"held":0,"live":0}"""
}
