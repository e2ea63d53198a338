"""What a route is given, and what it gives back."""

import json
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol
from urllib.parse import parse_qs

from rackbank.topology.blocks.index import NoSuchFile
from rackbank.topology.text.inputs import BadInput, RackbankError, quoted, suggestion

PARAMETERS_MAX = 32

Json = dict[str, Any]
Lane = Literal["sums", "walks", "places", "metrics"]
"""Routes in one lane are worked out one at a time, and keep no other lane waiting."""


class Ask(Protocol):
    async def __call__(self, request: str, /, **fields: object) -> Json:
        """Puts a local request to this member, as a user without privileges."""


@dataclass(frozen=True)
class Reply:
    body: bytes
    media_type: str = "application/json"
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)


class Refusal(RackbankError):
    def __init__(self, status: int, text: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(text)
        self.status, self.headers = status, headers or {}


def as_json(data: object) -> Reply:
    return Reply(json.dumps(data, separators=(",", ":"), allow_nan=False).encode() + b"\n")


def as_error(error: RackbankError) -> Reply:
    headers: Mapping[str, str] = {}
    if isinstance(error, Refusal):
        status, headers = error.status, error.headers
    elif isinstance(error, NoSuchFile):
        status = 404
    else:
        status = 400 if isinstance(error, BadInput) else 503
    return Reply(as_json({"error": str(error)}).body, status=status, headers=headers)


class Query:
    """A URL's parameters. One that the route doesn't know is an error, as it may be a slip."""

    def __init__(self, raw: bytes, known: Sequence[str]) -> None:
        try:
            self._values = parse_qs(
                raw.decode(), keep_blank_values=True, errors="strict", max_num_fields=PARAMETERS_MAX
            )
        except ValueError:
            raise BadInput(
                f"the query can't be read; give up to {PARAMETERS_MAX} parameters, in UTF-8"
            ) from None
        for name in self._values.keys() - known:
            remedy = suggestion(name, known) if known else "this route takes none"
            raise BadInput(f"there is no parameter {quoted(name)}; {remedy}")
        self.key = tuple(sorted((name, *values) for name, values in self._values.items()))

    def every(self, name: str) -> list[str]:
        return self._values.get(name, [])

    def text(self, name: str, default: str | None = None) -> str:
        """Without a default, it is required."""
        values = self.every(name)
        if not values and default is not None:
            return default
        if len(values) != 1 or not values[0]:
            raise BadInput(f"{name}: give it once, with a value, as in ?{name}=VALUE")
        return values[0]

    def number(self, name: str, default: float, low: float, high: float) -> float:
        text = self.text(name, str(default))
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if not low <= number <= high:
            raise BadInput(
                f"{name}: {quoted(text)} won't do; give a number from {low:,.0f} to {high:,.0f}"
            )
        return number


@dataclass(frozen=True)
class Route:
    answer: Callable[[Query], Awaitable[Reply]]
    parameters: Sequence[str] = ()
    lane: Lane | Callable[[Query], Lane] | None = None
    """None for an answer that costs next to nothing, and isn't kept."""
    needs_token: bool = True
