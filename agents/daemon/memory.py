"""Keeps an agent's memory close to what it has in use."""

import ctypes
import gc
from collections.abc import Callable

import trio

TRIM_S = 5.0


def settle_in() -> None:
    """For when all is loaded. That stays, and need not be searched for garbage again."""
    gc.collect()
    gc.freeze()
    # A round makes many objects and next to no cycles, so young ones are seldom searched.
    # The usual tenfold steps would then let old garbage grow a hundred times as large.
    gc.set_threshold(50_000, 1, 1)


async def keep_trimmed() -> None:
    """Unless it is told, glibc keeps every free page that lies beneath one in use."""
    trim: Callable[[int], int] | None = getattr(ctypes.CDLL(None), "malloc_trim", None)
    while trim:
        trim(0)
        await trio.sleep(TRIM_S)
