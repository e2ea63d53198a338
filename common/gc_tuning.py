"""Tunes the garbage collector for code that makes very many objects and almost no cycles."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def infrequent_gc() -> Iterator[None]:
    """Makes collections rare. They walk every object, and would take a third of the time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(1_000_000, 50, 50)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
