"""Lets Ctrl-C stop a command at any moment without leaving anything half made."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


@contextlib.contextmanager
def _handled_by(handler: Callable[[int, object], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield  # Signals disturb no other thread.
        return
    before = [signal.signal(number, handler) for number in _SIGNALS]
    try:
        yield
    finally:
        for number, earlier in zip(_SIGNALS, before, strict=True):
            signal.signal(number, earlier)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Being told to end raises KeyboardInterrupt, once, so the cleaning up runs undisturbed."""
    raised = False

    def interrupt(_number: int, _frame: object) -> None:
        nonlocal raised
        if not raised:
            raised = True
            raise KeyboardInterrupt

    with _handled_by(interrupt):
        yield


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Holds those signals back until the block ends. A mask would be inherited by children."""
    held: list[int] = []
    with _handled_by(lambda number, _frame: held.append(number)):
        yield
    for number in held[:1]:
        signal.raise_signal(number)
