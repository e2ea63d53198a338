"""Assembles the agent's HTTP service, and runs it.

A request comes from `server.py`, passes the middleware here (host, rate, token and method checks),
and goes through Starlette's router and the response cache to a handler in `api.py`, `metrics.py` or
`page.py`.
"""

import socket
import traceback
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import trio
from starlette import routing
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from rackbank.agents.daemon.health import AgentHealth
from rackbank.agents.logs import log
from rackbank.agents.web.access import HttpAccess
from rackbank.agents.web.api import ClusterRoutes, location_routes
from rackbank.agents.web.metrics import MetricsRoutes
from rackbank.agents.web.page import UsageSeries, page_routes
from rackbank.agents.web.queries import HttpError, QueryParameters
from rackbank.agents.web.routes import HttpRoute, LocalCaller, ResponseCache, error_response
from rackbank.agents.web.server import HttpServer
from rackbank.common.errors import RackbankError, quoted, suggestion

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


async def serve_http(
    listener: socket.socket,
    access: HttpAccess,
    folder: Path,
    call: LocalCaller,
    health: AgentHealth,
) -> None:
    log.info("http_started", url=f"http://{access.address}/")
    await HttpService(access, folder, call, health).run(listener)


class HttpService:
    """The agent's whole HTTP service: the routes, the server, and the page's usage sampler."""

    def __init__(
        self, access: HttpAccess, folder: Path, call: LocalCaller, health: AgentHealth
    ) -> None:
        self._access = access
        self._statuses: Counter[int] = Counter()
        self.series = UsageSeries(call, health)
        self.routes = {
            **ClusterRoutes(call, health).routes(),
            **location_routes(folder),
            **MetricsRoutes(call, health, self._statuses).routes(),
            **page_routes(call, self.series),
        }

    async def run(self, listener: socket.socket) -> None:
        server = HttpServer(build_app(self._access, self.routes, self._statuses))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.series.run)
            nursery.start_soon(server.serve, listener)


def build_app(
    access: HttpAccess, routes: Mapping[str, HttpRoute], statuses: Counter[int]
) -> ASGIApp:
    """`statuses` is where the application counts its responses, for the metrics."""
    cache = ResponseCache()
    # Health checks skip the rate limit too, so that a busy client can't get the agent restarted.
    public = frozenset(path for path, route in routes.items() if not route.needs_token)

    async def respond(path: str, request: Request) -> Response:
        route = routes[path]
        query = QueryParameters(request.scope["query_string"], route.parameters)
        if route.queue is None:
            return await route.respond(query)
        queue = route.queue(query) if callable(route.queue) else route.queue
        return await cache.get((path, query.key), queue, partial(route.respond, query))

    async def not_found(scope: Scope, _receive: Receive, _send: Send) -> None:
        path = scope["path"]
        raise HttpError(404, f"there is no {quoted(path)}; {suggestion(path, routes)}")

    return routing.Router(
        [routing.Route(path, partial(respond, path)) for path in routes],
        redirect_slashes=False,
        default=not_found,
        middleware=[
            Middleware(_ResponseMiddleware, statuses),
            Middleware(_CheckMiddleware, access.check_host),
            Middleware(_CheckMiddleware, _RateLimiter().check, exempt=public),
            Middleware(_CheckMiddleware, access.check_token, exempt=public),
            Middleware(_CheckMiddleware, _check_method),
        ],
    )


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
