"""The file in which a task may say how far it has come."""

import contextlib
import os

_TAIL_BYTES = 200


def parse_progress(text: bytes) -> float | None:
    """Its last word, such as 0.4, 40% or 2/5."""
    with contextlib.suppress(ValueError, IndexError, ZeroDivisionError):
        done, _, whole = text.split()[-1].replace(b"%", b"/100").replace(b",", b".").partition(b"/")
        if 0 <= (progress := float(done) / float(whole or 1)) <= 1:
            return progress
    return None


class ProgressFile:
    """Only a name that nobody can guess, until a task writes there."""

    def __init__(self) -> None:
        self.path = b"/tmp/rackbank-progress-" + os.urandom(12).hex().encode()

    def renew(self) -> None:
        """Others have seen the last name, so it isn't used again."""
        self.remove()
        self.path = ProgressFile().path

    def read(self) -> float | None:
        with contextlib.suppress(OSError):
            file = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                start = max(0, os.fstat(file).st_size - _TAIL_BYTES)
                return parse_progress(os.pread(file, _TAIL_BYTES, start))
            finally:
                os.close(file)
        return None

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self.path)  # noqa: PTH108
