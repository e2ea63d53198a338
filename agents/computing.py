"""Ways to do a long computation without delaying the agent's periods."""

import sys
import threading
from collections.abc import Callable, Mapping
from typing import TypeVar

import trio
from trio.lowlevel import RunVar

SWITCH_INTERVAL_S = 0.0002
"""The main loop waits this long for the interpreter's lock after each system call. At Python's
usual 5 ms, reading a few hundred cgroups would take longer than a period."""
ROWS_PER_STEP = 500

_Result = TypeVar("_Result")
_limiter = RunVar[trio.CapacityLimiter | None]("computing", None)
_USUAL_INTERVAL_S = sys.getswitchinterval()
_yielding_threads, _lock = set[int](), threading.Lock()


async def compute_in_thread(function: Callable[[], _Result]) -> _Result:
    """Runs a function in a thread. One runs at a time, as each would slow the main loop more."""
    _limiter.set(limiter := _limiter.get() or trio.CapacityLimiter(1))
    return await trio.to_thread.run_sync(
        call_yielding_gil, function, limiter=limiter, abandon_on_cancel=True
    )


async def encode_in_steps(data: Mapping[str, object], encode: Callable[[object], bytes]) -> bytes:
    """Encodes a JSON object, and lets other tasks run between the parts of any long list in it.

    A thread wouldn't help, as the encoder keeps the interpreter's lock.
    """
    long = {k: v for k, v in data.items() if isinstance(v, list) and len(v) > ROWS_PER_STEP}
    if not long:
        return encode(data)
    members = []
    for key, value in data.items():
        parts = []
        for first in range(0, len(long.get(key, ())), ROWS_PER_STEP):
            await trio.lowlevel.checkpoint()
            parts.append(encode(long[key][first : first + ROWS_PER_STEP]).strip()[1:-1])
        members.append(
            encode(key).strip()
            + b":"
            + (b"[%s]" % b",".join(parts) if parts else encode(value).strip())
        )
    return b"{%s}" % b",".join(members)


def call_yielding_gil(function: Callable[[], _Result]) -> _Result:
    """Calls a function with a short switch interval, so the main loop gets the GIL back soon."""
    with _lock:
        _yielding_threads.add(threading.get_ident())
        sys.setswitchinterval(SWITCH_INTERVAL_S)
    try:
        return function()
    finally:
        with _lock:
            _yielding_threads.remove(threading.get_ident())
            if not _yielding_threads:
                sys.setswitchinterval(_USUAL_INTERVAL_S)
