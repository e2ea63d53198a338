"""Runs a long computation in a thread, so that it doesn't delay the agent's periods."""

import sys
from collections.abc import Callable
from typing import TypeVar

import trio
from trio.lowlevel import RunVar

SWITCH_INTERVAL_S = 0.0002
"""The main loop waits this long for the interpreter's lock after each system call. At Python's
usual 5 ms, reading a few hundred cgroups would take longer than a period."""

_Result = TypeVar("_Result")
_limiter = RunVar[trio.CapacityLimiter | None]("computing", None)


async def compute_aside(function: Callable[[], _Result]) -> _Result:
    """Computations take turns, since each further thread would slow the main loop more."""
    _limiter.set(limiter := _limiter.get() or trio.CapacityLimiter(1))
    return await trio.to_thread.run_sync(
        _giving_way, function, limiter=limiter, abandon_on_cancel=True
    )


def _giving_way(function: Callable[[], _Result]) -> _Result:
    usual_s = sys.getswitchinterval()
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    try:
        return function()
    finally:
        sys.setswitchinterval(usual_s)
