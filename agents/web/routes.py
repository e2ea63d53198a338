"""The description of an HTTP route, and the JSON responses that route handlers return."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from starlette.responses import Response

from rackbank.agents.web.queries import HttpError, QueryParameters, error_status, json_body
from rackbank.common.aliases import Json
from rackbank.common.errors import RackbankError

WorkQueue = Literal["sums", "walks", "places", "metrics"]
"""Responses in one queue are computed one at a time, and never delay another queue."""


class LocalCaller(Protocol):
    """Sends a request, named by its tag, to this agent as an unprivileged local user would."""

    async def __call__(self, request: str, /, **fields: object) -> Json: ...


@dataclass(frozen=True)
class HttpRoute:
    """How the server answers one path: the handler, its query parameters, and who may call it."""

    handler: Callable[[QueryParameters], Awaitable[Response]]
    parameters: Sequence[str] = ()
    queue: WorkQueue | Callable[[QueryParameters], WorkQueue] | None = None
    """None for a response that is so cheap that it is neither queued nor cached."""
    needs_token: bool = True


def json_response(data: object) -> Response:
    return Response(json_body(data), media_type="application/json")


def error_response(error: RackbankError) -> Response:
    headers = error.headers if isinstance(error, HttpError) else None
    body = json_body({"error": str(error)})
    return Response(body, error_status(error), headers, "application/json")
