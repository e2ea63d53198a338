"""Query strings, JSON bodies and error statuses: the parts of HTTP that need no framework.

The agent's HTTP server and a VM's metadata server share them. The metadata server starts afresh
for each request, so this module must stay quick to import.
"""

import json
import math
from collections.abc import Mapping, Sequence
from urllib.parse import parse_qs

from rackbank.common.errors import BadInput, RackbankError, quoted, suggestion
from rackbank.topology.blocks import NoSuchFile

PARAMETERS_MAX = 32
OFFSET_MAX = 1_000_000


class HttpError(RackbankError):
    """An error that is sent with a given HTTP status and headers."""

    def __init__(self, status: int, text: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(text)
        self.status, self.headers = status, headers or {}


def error_status(error: RackbankError) -> int:
    if isinstance(error, HttpError):
        return error.status
    if isinstance(error, NoSuchFile):
        return 404
    return 400 if isinstance(error, BadInput) else 503


def json_body(data: object) -> bytes:
    return json.dumps(data, separators=(",", ":"), allow_nan=False).encode() + b"\n"


class QueryParameters:
    """The parameters of a URL. One that the route doesn't know is an error, as it may be a typo."""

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

    def get_all(self, name: str) -> list[str]:
        return self._values.get(name, [])

    def text(self, name: str, default: str | None = None) -> str:
        """The single value of a parameter. Without a default, the parameter is required."""
        values = self.get_all(name)
        if not values and default is not None:
            return default
        if len(values) != 1 or not values[0]:
            raise BadInput(f"{name}: give it once, with a value, as in ?{name}=VALUE")
        return values[0]

    def filter(self, name: str) -> str:
        """The value of an optional parameter, which may be empty."""
        return self.text(name) if any(self.get_all(name)) else ""

    def choice(self, name: str, choices: Sequence[str], default: str) -> str:
        if (text := self.filter(name)) and text not in choices:
            raise BadInput(f"{name}: {quoted(text)} won't do; give one of {', '.join(choices)}")
        return text or default

    def page(self, default: int, most: int) -> slice:
        """The rows that `offset` and `limit` ask for."""
        offset = int(self.number("offset", 0, 0, OFFSET_MAX))
        return slice(offset, offset + int(self.number("limit", default, 1, most)))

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
