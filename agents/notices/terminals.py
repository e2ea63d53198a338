"""Writes to users' terminals, as write(1) does.

A terminal is a user's if they own its device. That needs no utmp, which newer systems lack.
"""

import contextlib
import errno
import os
import stat
import textwrap
from collections import defaultdict
from pathlib import Path

from rackbank.agents.processes.procfs import plain_text

PSEUDO_TERMINALS = Path("/dev/pts")
TERMINALS_PER_USER_MAX = 32
_COLUMNS = 79
_UNAVAILABLE = errno.EAGAIN, errno.ENOENT, errno.EIO, errno.ENXIO, errno.EBUSY
"""Why a terminal may not open: it is coming or going, or a program has it to itself."""


def terminals_by_owner(folder: Path) -> dict[int, list[Path]]:
    """The terminals that accept messages, by uid, those that were typed in last first."""
    found = defaultdict(list)
    for path in folder.glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if _accepts_messages(status := path.stat()):
                found[status.st_uid].append((-status.st_atime, path))
    return {
        uid: [path for _, path in sorted(each)[:TERMINALS_PER_USER_MAX]]
        for uid, each in found.items()
    }


def write_to(terminal: Path, uid: int, heading: str, text: str) -> None:
    """Writes without blocking. A terminal that is stopped or full misses all or part of it."""
    paragraphs = plain_text(heading), plain_text(text)
    lines = [n for p in paragraphs for n in textwrap.wrap(p, _COLUMNS, break_on_hyphens=False)]
    try:
        descriptor = os.open(terminal, os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError as error:
        if error.errno in _UNAVAILABLE:
            return
        raise
    try:
        status = os.fstat(descriptor)  # Another user may have been given its number by now.
        if status.st_uid == uid and _accepts_messages(status):
            with contextlib.suppress(OSError):  # It may also have hung up.
                os.write(descriptor, "\r\n".join(["", *lines, ""]).encode())
    finally:
        os.close(descriptor)


def _accepts_messages(status: os.stat_result) -> bool:
    """`mesg n` takes away the group's right to write."""
    return stat.S_ISCHR(status.st_mode) and bool(status.st_mode & stat.S_IWGRP)
