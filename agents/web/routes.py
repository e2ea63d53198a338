"""HTTP routes, and the cache that keeps their clients from starving the agent.

`HttpRoute` describes one path. `ResponseCache` caches responses and throttles new ones, both by the
CPU time that a response took to compute. So a small cluster's figures are always fresh, and a large
cluster is queried seldom, with nothing to configure.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from starlette.responses import Response

from rackbank.agents.web.queries import HttpError, QueryParameters, error_status, json_body
from rackbank.common.aliases import Json
from rackbank.common.errors import RackbankError

WorkQueue = Literal["totals", "walks", "locations", "metrics"]
"""`totals` are figures that the root already has, and `walks` ask the whole tree. Responses in one
queue are computed one at a time, and never delay another queue."""


class LocalCaller(Protocol):
    """Sends a request, named by its tag, to this agent as an unprivileged local user would."""

    async def __call__(self, request: str, /, **fields: object) -> Json: ...


@dataclass(frozen=True)
class HttpRoute:
    """How the server answers one path: the handler, its query parameters, and who may call it."""

    handler: Callable[[QueryParameters], Awaitable[Json | Response]]
    parameters: Sequence[str] = ()
    queue: WorkQueue | Callable[[QueryParameters], WorkQueue] | None = None
    """None for a response that is so cheap that it is neither queued nor cached."""
    needs_token: bool = True

    async def respond(self, query: QueryParameters) -> Response:
        result = await self.handler(query)
        if isinstance(result, Response):
            return result
        return Response(json_body(result), media_type="application/json")


def error_response(error: RackbankError) -> Response:
    headers = error.headers if isinstance(error, HttpError) else None
    body = json_body({"error": str(error)})
    return Response(body, error_status(error), headers, "application/json")
