"""The ASGI application: it checks a request, finds its route, and turns any fault into a reply."""

import traceback
from collections import Counter
from collections.abc import Mapping
from functools import partial

import trio
from hypercorn.typing import ASGIReceiveCallable, ASGISendCallable, HTTPScope, Scope

from rackbank.agents.daemon.logs import log
from rackbank.agents.web.access import Access
from rackbank.agents.web.cache import Cache
from rackbank.agents.web.replies import Query, Refusal, Reply, Route, as_error
from rackbank.topology.text.inputs import RackbankError, quoted, suggestion

REQUESTS_PER_S = 20
REQUESTS_BURST = 100
"""Both for each client's address."""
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


class App:
    def __init__(self, access: Access, routes: Mapping[str, Route], served: Counter[int]) -> None:
        """`served` counts replies by their status."""
        self._access, self._routes, self._served = access, routes, served
        self._cache = Cache()
        self._paid_up_at: dict[str, float] = {}

    async def __call__(self, scope: Scope, _: ASGIReceiveCallable, send: ASGISendCallable) -> None:
        if scope["type"] != "http":
            await send({"type": "websocket.close", "code": 1008, "reason": None})
            return
        try:
            reply = await self._answer(scope)
        except RackbankError as error:
            reply = as_error(error)
        except Exception:
            log.warning("http_failed", path=scope["path"][:200], fault=traceback.format_exc())
            reply = as_error(Refusal(500, "the agent failed to answer; its log has the cause"))
        self._served[reply.status] += 1
        described = {"content-type": reply.media_type, "content-length": str(len(reply.body))}
        headers = [
            (k.encode(), v.encode()) for k, v in {**_HEADERS, **described, **reply.headers}.items()
        ]
        await send(
            {
                "type": "http.response.start",
                "status": reply.status,
                "headers": headers,
                "trailers": False,
            }
        )
        await send({"type": "http.response.body", "body": reply.body, "more_body": False})

    async def _answer(self, scope: HTTPScope) -> Reply:
        headers = {name: value.decode("latin-1") for name, value in scope["headers"]}
        path, route = scope["path"], self._routes.get(scope["path"])
        self._access.check_host(headers.get(b"host", ""))
        if route is None or route.needs_token:
            # Health checks are free, so that a greedy neighbour can't get the agent restarted.
            self._charge(scope["client"][0] if scope["client"] else "")
            self._access.check_token(headers.get(b"authorization", ""))
        if scope["method"] not in ("GET", "HEAD"):
            raise Refusal(405, "this server is read-only; use GET", {"allow": "GET, HEAD"})
        if route is None:
            raise Refusal(404, f"there is no {quoted(path)}; {suggestion(path, self._routes)}")
        query = Query(scope["query_string"], route.parameters)
        if route.lane is None:
            return await route.answer(query)
        lane = route.lane(query) if callable(route.lane) else route.lane
        return await self._cache.get((path, query.key), lane, partial(route.answer, query))

    def _charge(self, client: str) -> None:
        now = trio.current_time()
        paid_up_at = max(self._paid_up_at.get(client, now), now) + 1 / REQUESTS_PER_S
        if paid_up_at - now > REQUESTS_BURST / REQUESTS_PER_S:
            text = f"that is more than {REQUESTS_PER_S} requests a second; ask less often"
            raise Refusal(429, text, {"retry-after": "1"})
        self._paid_up_at.pop(client, None)
        self._paid_up_at[client] = paid_up_at
        if len(self._paid_up_at) > CLIENTS_MAX:
            del self._paid_up_at[next(iter(self._paid_up_at))]
