import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.Socket;

/** Echoes bytes on loopback: the least that a call to a JVM can cost. Prints its port. */
public class Echo {
  public static void main(String[] args) throws Exception {
    try (ServerSocket server = new ServerSocket(0, 1, InetAddress.getLoopbackAddress())) {
      System.out.println(server.getLocalPort());
      byte[] buffer = new byte[256];
      while (true) {
        try (Socket socket = server.accept()) {
          socket.setTcpNoDelay(true);
          for (int n; (n = socket.getInputStream().read(buffer)) > 0; ) {
            socket.getOutputStream().write(buffer, 0, n);
          }
        }
      }
    }
  }
}
