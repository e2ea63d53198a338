"""The agent's HTTP service: it accepts connections, checks each request, and routes it.

Hypercorn's own accept loop takes any number of connections, lets an error in one end them all, and
waits forever for a client that doesn't read, even when cancelled. So connections are accepted here,
and each is given to Hypercorn's `TCPServer` for one request and a bounded time.

A request then passes the middleware (host, rate, token and method checks), and goes through
Starlette's router and the response cache to a handler: see `HttpService.routes`.
"""

import contextlib
import logging
import socket
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import ASGIFramework, ConnectionState
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from rackbank.agents.daemon.health import AgentHealth
from rackbank.agents.descriptors import retry_on_emfile
from rackbank.agents.logs import log
from rackbank.agents.web.access import HttpAccess
from rackbank.agents.web.api import ClusterRoutes, location_routes
from rackbank.agents.web.class_history import ClassHistory
from rackbank.agents.web.class_routes import ClassRoutes
from rackbank.agents.web.metrics import MetricsRoutes
from rackbank.agents.web.node_routes import NodeRoutes
from rackbank.agents.web.page import page_routes
from rackbank.agents.web.queries import HttpError, QueryParameters
from rackbank.agents.web.routes import LocalCaller, ResponseCache, error_response
from rackbank.agents.web.sampling import UsageSeries
from rackbank.agents.web.work_routes import WorkRoutes
from rackbank.common.errors import RackbankError, quoted, suggestion

CONNECTIONS_MAX = 64
CONNECTIONS_PER_CLIENT_MAX = 24
CONNECTIONS_PER_S, CONNECTIONS_BURST = 50, 50
"""Further connections wait in the kernel's queue, where they cost the agent nothing."""
REQUEST_BYTES_MAX = 16 * 1024
REQUEST_TIMEOUT_S = 5.0
CONNECTION_TIMEOUT_S = 30.0
READS_MAX = 64
"""A request that comes a byte at a time would otherwise wake the agent for each."""
REQUESTS_PER_S = 20
REQUESTS_BURST = 100
"""The rate and the burst apply to each client address separately."""
CLIENTS_MAX = 1024

_HEADERS = {
    "cache-control": "no-store",
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
}


class HttpServer:
    """Serves an ASGI application on a listening socket, with one task for each connection."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = ASGIWrapper(cast(ASGIFramework, app))
        config = self._config = Config()
        config.keep_alive_timeout, config.keep_alive_max_requests = REQUEST_TIMEOUT_S, 1
        config.h11_max_incomplete_size = REQUEST_BYTES_MAX
        config.h2_max_concurrent_streams = 1
        config.include_server_header = False
        config.errorlog = logging.Logger("hypercorn")
        config.errorlog.addHandler(_AgentLogHandler())
        self._open: Counter[str] = Counter()

    async def serve(self, listener: socket.socket) -> None:
        slots, next_at = trio.Semaphore(CONNECTIONS_MAX), 0.0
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
                    earliest = trio.current_time() - CONNECTIONS_BURST / CONNECTIONS_PER_S
                    next_at = max(next_at, earliest) + 1 / CONNECTIONS_PER_S
                    await trio.sleep_until(next_at)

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
        await trio.sleep(CONNECTION_TIMEOUT_S)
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


async def serve_http(
    sock: socket.socket,
    access: HttpAccess,
    folder: Path,
    history: Path,
    call: LocalCaller,
    health: AgentHealth,
) -> None:
    log.info("http_started", url=f"http://{access.address}/")
    await HttpService(access, folder, history, call, health).run(sock)


class HttpService:
    """The agent's whole HTTP service: the routes, the server, and the page's usage sampler."""

    def __init__(
        self,
        access: HttpAccess,
        folder: Path,
        history: Path,
        call: LocalCaller,
        health: AgentHealth,
    ) -> None:
        """`folder` is the cluster folder, and `history` the folder for the charts' file."""
        self._access, self._cache = access, ResponseCache()
        self._statuses: Counter[int] = Counter()
        """The responses so far, by status, for the metrics."""
        self.history, self._nodes = ClassHistory(history), NodeRoutes(call, health)
        self.series = UsageSeries(call, health, self.history)
        self._classes = ClassRoutes(call, health, self.series, self.history, self._nodes)
        self.routes = {
            **ClusterRoutes(call, health).routes(),
            **location_routes(folder),
            **MetricsRoutes(call, health, self._statuses).routes(),
            **WorkRoutes(call).routes(),
            **self._classes.routes(),
            **self._nodes.routes(),
            **page_routes(self.series),
        }

    async def run(self, listener: socket.socket) -> None:
        # Health checks skip the rate limit too, so a busy client can't get the agent restarted.
        public = frozenset(path for path, route in self.routes.items() if not route.needs_token)
        uncounted = public | {path for path, route in self.routes.items() if not route.is_counted}
        middleware = [
            Middleware(_ResponseMiddleware, self._statuses),
            Middleware(_CheckMiddleware, self._access.check_host),
            Middleware(_CheckMiddleware, _RateLimiter().check, exempt=uncounted),
            Middleware(_CheckMiddleware, self._access.check_token, exempt=public),
            Middleware(_CheckMiddleware, _check_method),
        ]
        routes = [Route(path, partial(self._respond, path)) for path in self.routes]
        app = Router(routes, redirect_slashes=False, default=self._not_found, middleware=middleware)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(retry_on_emfile, self.series.run)
            nursery.start_soon(retry_on_emfile, self._nodes.count_when_asked)
            nursery.start_soon(retry_on_emfile, self._classes.backfill_when_charted)
            nursery.start_soon(HttpServer(app).serve, listener)

    async def _respond(self, path: str, request: Request) -> Response:
        route = self.routes[path]
        query = QueryParameters(request.scope["query_string"], route.parameters)
        if route.queue is None:
            return await route.respond(query)
        queue = route.queue(query) if callable(route.queue) else route.queue
        return await self._cache.get((path, query.key), queue, partial(route.respond, query))

    async def _not_found(self, scope: Scope, _receive: Receive, _send: Send) -> None:
        path = scope["path"]
        raise HttpError(404, f"there is no {quoted(path)}; {suggestion(path, self.routes)}")


@dataclass
class _ResponseMiddleware:
    """Turns errors into JSON responses, and counts every response and adds the standard headers."""

    app: ASGIApp
    statuses: Counter[int]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await WebSocketClose(1008)(scope, receive, send)
            return
        has_started = False

        async def send_with_headers(message: Message) -> None:
            nonlocal has_started
            if message["type"] == "http.response.start":
                has_started = True
                self.statuses[message["status"]] += 1
                standard = [(name.encode(), value.encode()) for name, value in _HEADERS.items()]
                message = {**message, "headers": [*standard, *message["headers"]]}
            await send(message)

        try:
            await self.app(scope, receive, send_with_headers)
        except RackbankError as error:
            await error_response(error)(scope, receive, send_with_headers)
        except Exception:
            if has_started:  # The connection broke, which the server logs.
                raise
            log.warning("http_failed", path=scope["path"][:200], fault=traceback.format_exc())
            failure = HttpError(500, "the agent failed to answer; its log has the cause")
            await error_response(failure)(scope, receive, send_with_headers)


@dataclass
class _CheckMiddleware:
    """Runs one check on each request, except for exempt paths. The check raises to refuse."""

    app: ASGIApp
    check: Callable[[Request], None]
    exempt: frozenset[str] = frozenset()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] not in self.exempt:
            self.check(Request(scope))
        await self.app(scope, receive, send)


def _check_method(request: Request) -> None:
    if request.method not in ("GET", "HEAD"):
        raise HttpError(405, "this server is read-only; use GET", {"allow": "GET, HEAD"})


class _RateLimiter:
    """A leaky bucket for each client address, for the clients that were seen most recently."""

    def __init__(self) -> None:
        self._empty_at: dict[str, float] = {}

    def check(self, request: Request) -> None:
        now, client = trio.current_time(), request.client.host if request.client else ""
        empty_at = max(self._empty_at.get(client, now), now) + 1 / REQUESTS_PER_S
        if empty_at - now > REQUESTS_BURST / REQUESTS_PER_S:
            text = f"that is more than {REQUESTS_PER_S} requests a second; ask less often"
            raise HttpError(429, text, {"retry-after": "1"})
        self._empty_at.pop(client, None)
        self._empty_at[client] = empty_at
        if len(self._empty_at) > CLIENTS_MAX:
            del self._empty_at[next(iter(self._empty_at))]
