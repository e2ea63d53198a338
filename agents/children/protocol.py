"""The protocol between the agent and its child processes: msgpack arrays on a Unix socket.

A message is `(kind, *fields)`. A child answers a request with `("result", value)` or
`("error", text, is_permanent)`, to which a storage proxy adds `retry_after_s`.
docs/internals/processes.md lists the messages of each child.

Runners outlive an upgrade of the agent, so their messages can't change. Both ends ignore kinds and
trailing fields that they don't know. A runner's only message, a batch of task updates, has no kind.
"""

import contextlib
import socket
from typing import Any

import msgpack

READ_BYTES = 256 << 10


def encode(*message: object) -> bytes:
    """Paths and environment variables that aren't UTF-8 hold surrogates, which are preserved."""
    return msgpack.packb(message, unicode_errors="surrogatepass")


def child_decoder() -> msgpack.Unpacker:
    """A stream decoder for a child, which trusts the agent."""
    return msgpack.Unpacker(use_list=False, unicode_errors="surrogatepass", max_buffer_size=0)


def agent_decoder(bytes_max: int) -> msgpack.Unpacker:
    """A stream decoder for the agent, which doesn't trust a child that runs as a user.

    It bounds the size of a message, and yields only valid text, which may safely go on the wire.
    """
    return msgpack.Unpacker(use_list=False, unicode_errors="replace", max_buffer_size=bytes_max)


class AgentConnection:
    """A child's blocking connection to the agent."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        self._socket, self._decoder = connection, child_decoder()
        self._descriptors: list[int] = []

    def close(self) -> None:
        self._socket.close()

    def send(self, *message: object) -> None:
        self._socket.sendall(encode(*message))

    def reply(self, *message: object) -> None:
        """Sends a child's result or error, unless the agent has stopped waiting for it."""
        with contextlib.suppress(OSError):
            self.send(*message)

    def receive(self) -> Any:
        """The next message, or None once the agent has closed the connection."""
        while (message := next(self._decoder, None)) is None:
            data, descriptors, _, _ = socket.recv_fds(self._socket, READ_BYTES, 1)
            if not data:
                return None
            self._descriptors += descriptors
            self._decoder.feed(data)
        return message

    def take_socket(self) -> socket.socket:
        """The socket that the agent passed along with the last message."""
        return socket.socket(fileno=self._descriptors.pop())
