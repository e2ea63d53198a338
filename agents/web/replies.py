"""The description of an HTTP route, and the JSON responses that route handlers return."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from starlette.responses import Response

from rackbank.agents.web.queries import Query, Refusal, error_status, json_body
from rackbank.common.aliases import Json
from rackbank.topology.text.inputs import RackbankError

Lane = Literal["sums", "walks", "places", "metrics"]
"""Responses in one queue are computed one at a time, and never delay another queue."""


class Ask(Protocol):
    """Sends a request, named by its tag, to this agent as an unprivileged local user would."""

    async def __call__(self, request: str, /, **fields: object) -> Json: ...


@dataclass(frozen=True)
class Route:
    """How the server answers one path: the handler, its query parameters, and who may call it."""

    answer: Callable[[Query], Awaitable[Response]]
    parameters: Sequence[str] = ()
    lane: Lane | Callable[[Query], Lane] | None = None
    """None for a response that is so cheap that it is neither queued nor cached."""
    needs_token: bool = True


def as_json(data: object) -> Response:
    return Response(json_body(data), media_type="application/json")


def as_error(error: RackbankError) -> Response:
    headers = error.headers if isinstance(error, Refusal) else None
    body = json_body({"error": str(error)})
    return Response(body, error_status(error), headers, "application/json")
