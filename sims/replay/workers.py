"""An ordered, lazy `map` over a pool of worker processes, which a long replay uses."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import TypeVar

from rackbank.common.errors import Failure

Item = TypeVar("Item")
Output = TypeVar("Output")

PROCESSES_MAX = 8


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, PROCESSES_MAX)


def map_in_order(
    function: Callable[[Item], Output], items: Iterable[Item], processes: int
) -> Iterator[Output]:
    """Like `map`. Only a few items are read ahead, so that they need not all be in memory."""
    if (pool := _pool(processes)) is None:
        yield from map(function, items)
        return
    running: deque[Future[Output]] = deque()
    try:
        for item in items:
            with _sigint_blocked():
                running.append(pool.submit(function, item))
            if len(running) > 2 * processes:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    except BrokenProcessPool:
        raise Failure(
            "a process of the replay was killed, perhaps for want of memory; replay a shorter time"
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _pool(processes: int) -> ProcessPoolExecutor | None:
    if processes < 2:
        return None
    try:
        # A fork would copy the locks of the progress bar's thread.
        context = multiprocessing.get_context("spawn")
        return ProcessPoolExecutor(processes, context, _end_with_parent)
    except (OSError, NotImplementedError):  # There are no semaphores without /dev/shm.
        return None


@contextlib.contextmanager
def _sigint_blocked() -> Iterator[None]:
    """Blocks SIGINT. A worker started meanwhile inherits the mask, and so ignores Ctrl-C."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _end_with_parent() -> None:
    """Makes this worker exit when its parent does, even if the parent is killed."""

    def follow() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=follow, daemon=True).start()
