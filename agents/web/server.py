"""Accepts HTTP connections and hands them to Hypercorn, within limits that Hypercorn lacks.

Hypercorn's own accept loop takes any number of connections, lets an error in one end them all, and
waits forever for a client that doesn't read, even when cancelled. So connections are accepted here,
and each is given to Hypercorn's `TCPServer` for one request and a bounded time.
"""

import contextlib
import logging
import socket
from collections import Counter
from typing import Any, cast

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import ASGIFramework, ConnectionState
from starlette.types import ASGIApp

from rackbank.agents.logs import log

CONNECTIONS_MAX = 64
CONNECTIONS_PER_CLIENT_MAX = 24
CONNECTIONS_PER_S = 50
"""Further connections wait in the kernel's queue, where they cost the agent nothing."""
REQUEST_BYTES_MAX = 16 * 1024
REQUEST_S = 5.0
CONNECTION_S = 30.0
READS_MAX = 64
"""A request that comes a byte at a time would otherwise wake the agent for each."""


class HttpServer:
    """Serves an ASGI application on a listening socket, with one task for each connection."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = ASGIWrapper(cast(ASGIFramework, app))
        config = self._config = Config()
        config.keep_alive_timeout, config.keep_alive_max_requests = REQUEST_S, 1
        config.h11_max_incomplete_size = REQUEST_BYTES_MAX
        config.h2_max_concurrent_streams = 1
        config.include_server_header = False
        config.errorlog = logging.Logger("hypercorn")
        config.errorlog.addHandler(_AgentLogHandler())
        self._open: Counter[str] = Counter()

    async def serve(self, listener: socket.socket) -> None:
        slots = trio.Semaphore(CONNECTIONS_MAX)
        with trio.socket.from_stdlib_socket(listener) as acceptor:
            async with trio.open_nursery() as nursery:
                while True:
                    await slots.acquire()
                    try:
                        connection, (client, *_) = await acceptor.accept()
                    except OSError as error:  # Out of descriptors, most likely.
                        slots.release()
                        log.warning("accept_failed", reason=str(error))
                    else:
                        nursery.start_soon(self._serve_connection, connection, client, slots)
                    await trio.sleep(1 / CONNECTIONS_PER_S)

    async def _serve_connection(
        self, connection: trio.socket.SocketType, client: str, slots: trio.Semaphore
    ) -> None:
        self._open[client] += 1
        try:
            if self._open[client] <= CONNECTIONS_PER_CLIENT_MAX:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(_close_at_deadline, connection, nursery.cancel_scope)
                    stream = cast(Any, _BoundedStream(trio.SocketStream(connection)))
                    context, state = WorkerContext(None), ConnectionState({})
                    await TCPServer(self._app, self._config, context, state, stream).run()
                    nursery.cancel_scope.cancel()
        except Exception as error:
            log.warning("http_connection_failed", client=client, fault=repr(error)[:300])
        finally:
            connection.close()
            self._open -= Counter([client])
            slots.release()


async def _close_at_deadline(connection: trio.socket.SocketType, scope: trio.CancelScope) -> None:
    """Closing the connection also wakes a write that is shielded from cancellation."""
    with contextlib.closing(connection):
        await trio.sleep(CONNECTION_S)
    scope.cancel()


class _BoundedStream:
    """A socket stream that breaks after more bytes, or more reads, than a request needs."""

    def __init__(self, stream: trio.SocketStream) -> None:
        self.socket, self.aclose = stream.socket, stream.aclose
        self.send_all, self.send_eof = stream.send_all, stream.send_eof
        self._stream, self._reads = stream, 0
        self._bytes_left = REQUEST_BYTES_MAX + 1  # One byte more makes Hypercorn answer 431.

    async def receive_some(self, max_bytes: int) -> bytes:
        self._reads += 1
        if not self._bytes_left or self._reads > READS_MAX:
            raise trio.BrokenResourceError
        data = await self._stream.receive_some(min(max_bytes, self._bytes_left))
        self._bytes_left -= len(data)
        return data


class _AgentLogHandler(logging.Handler):
    """Forwards Hypercorn's error log to the agent's log."""

    def emit(self, record: logging.LogRecord) -> None:
        cause = repr(record.exc_info[1])[:300] if record.exc_info else ""
        log.warning("http_connection_failed", fault=f"{record.getMessage()} {cause}")
