"""The worker's end of the socket to its executor. See docs/internals/protocol.md."""

from __future__ import annotations

import json
import socket
import time
from typing import Any

from gpu_arbiter._foreign import ignoring

PROTOCOL = 11

# Far above any GPU. The executor drops a connection that sends a number past twice this.
MAX_BYTES = 1 << 49

_MAX_FRAME_BYTES = 65536
_CONNECT_TIMEOUT_S = 30

# A flooded server closes connections that have not sent their token yet.
ATTEMPTS = 3

Message = dict[str, Any]


class Connection:
    def __init__(self, port: int, timeout_s: float | None = None) -> None:
        self._socket = socket.create_connection(
            ("127.0.0.1", port), timeout_s or _CONNECT_TIMEOUT_S
        )
        self._socket.settimeout(timeout_s)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, message: Message) -> None:
        """A failure shows as a ``goodbye``."""
        body = json.dumps({**message, "protocol": PROTOCOL}).encode()
        with ignoring(OSError):
            self._socket.sendall(len(body).to_bytes(4, "big") + body)

    def await_message(self) -> None:
        with ignoring(OSError):
            self._socket.recv(1, socket.MSG_PEEK)

    def receive(self) -> Message:
        """The last message is always a ``goodbye``, whichever side ended the connection."""
        with ignoring(OSError, ValueError) as fault:
            length = min(int.from_bytes(self._read(4), "big"), _MAX_FRAME_BYTES)
            return dict(json.loads(self._read(length)))
        return goodbye(fault.text)

    def close(self) -> None:
        """Closes this process's handle only, so a forked child leaves its parent connected."""
        self._socket.close()

    def hang_up(self) -> None:
        with ignoring(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self.close()

    def _read(self, length: int) -> bytes:
        data = b""
        while len(data) < length:
            if not (chunk := self._socket.recv(length - len(data))):
                raise ConnectionError("the connection was closed")
            data += chunk
        return data


def goodbye(why: object) -> Message:
    return {"type": "goodbye", "message": str(why)}


def call(port: int, message: Message, timeout_s: float = 3) -> Message:
    """One question, on a connection of its own. If it is never answered, returns a ``goodbye``."""
    answer, deadline = goodbye("timed out"), time.monotonic() + timeout_s
    for _ in range(ATTEMPTS):
        if time.monotonic() > deadline:
            break
        with ignoring(OSError) as fault:
            connection = Connection(port, timeout_s)
            try:
                connection.send(message)
                answer = connection.receive()
            finally:
                connection.hang_up()
        if fault.text:
            answer = goodbye(fault.text)
        if answer["type"] != "goodbye":
            break
    return answer
