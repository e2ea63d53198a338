"""The agent's log. Each line on stderr has a fixed event name and fields, and is rate-limited."""

import contextlib
import sys
import time
from collections import Counter
from collections.abc import MutableMapping
from typing import Any

from rackbank.agents.imports import deferred, hidden

# structlog imports these for features that we don't use, which would cost an agent over 6 MB.
with hidden("rich", "greenlet"), deferred("asyncio"):
    import structlog

WINDOW_S = 10.0
LINES_PER_WINDOW = 20

log: structlog.typing.FilteringBoundLogger = structlog.get_logger()


class _RateLimiter:
    """Drops an event's lines beyond `LINES_PER_WINDOW`. Its next line says how many were lost."""

    def __init__(self) -> None:
        self._window_at = 0.0
        self._written: Counter[str] = Counter()
        self._left_out: Counter[str] = Counter()

    def __call__(self, _logger: Any, _level: str, line: MutableMapping[str, Any]) -> Any:
        if time.monotonic() - self._window_at > WINDOW_S:
            self._window_at = time.monotonic()
            self._written.clear()
        event = line["event"]
        self._written[event] += 1
        if self._written[event] > LINES_PER_WINDOW:
            self._left_out[event] += 1
            raise structlog.DropEvent
        if event in self._left_out:
            line["left_out"] = self._left_out.pop(event)
        return line


class _Stderr:
    """Prints lines, and ignores errors: a full disk or a closed pipe must not stop the agent."""

    def info(self, line: str) -> None:
        with contextlib.suppress(OSError):
            print(line, file=sys.stderr, flush=True)

    warning = info


def configure_logging(*, as_json: bool) -> None:
    steps = structlog.processors
    logfmt = steps.LogfmtRenderer(key_order=["timestamp", "level", "event"])
    renderer = steps.JSONRenderer() if as_json else logfmt
    processors = _RateLimiter(), steps.add_log_level, steps.TimeStamper(fmt="iso"), renderer
    structlog.configure(processors=processors, logger_factory=lambda *_: _Stderr())


configure_logging(as_json=False)  # structlog's own default is stdout, which is for data.
