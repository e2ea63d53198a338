"""The accept loop and limits that the TCP server and the Unix socket server share."""

import contextlib
import socket
from collections.abc import Awaitable, Callable

import trio

from rackbank.agents.logs import log

CONNECTION_ERRORS = (OSError, trio.BrokenResourceError, EOFError)
"""Every way in which a connection can fail."""
LARGE_BYTES = 256 * 1024
LARGE_FRAMES_MAX = 4
"""How many frames over `LARGE_BYTES` are read at once, so that they can't fill the memory."""
_Handler = Callable[[trio.SocketStream], Awaitable[None]]


async def serve_connections(
    listener: socket.socket, handler: _Handler, connections_max: int
) -> None:
    """Serves up to `connections_max` at once. Other connections wait in the kernel's queue."""
    slots = trio.Semaphore(connections_max)

    async def serve_one(stream: trio.SocketStream) -> None:
        try:
            async with stream:
                with contextlib.suppress(*CONNECTION_ERRORS):
                    await handler(stream)
        finally:
            slots.release()

    async with (
        trio.SocketListener(trio.socket.from_stdlib_socket(listener)) as acceptor,
        trio.open_nursery() as nursery,
    ):
        while True:
            await slots.acquire()
            try:
                nursery.start_soon(serve_one, await acceptor.accept())
            except OSError as error:  # Out of descriptors, most likely.
                slots.release()
                log.warning("accept_failed", reason=str(error))
                await trio.sleep(0.1)


async def receive_exactly(stream: trio.SocketStream, count: int) -> bytes:
    data = bytearray()
    while len(data) < count:
        if not (chunk := await stream.receive_some(min(count - len(data), 1 << 20))):
            raise EOFError
        data += chunk
    return bytes(data)
