"""Keeps an agent running while it, or its machine, has no file descriptor to spare."""

import contextlib
import errno
import os
import resource
from collections.abc import Awaitable, Callable
from functools import cache
from typing import TypeVar

import trio

from rackbank.agents.logs import log

DESCRIPTORS_MAX = 65536
RETRY_S = 0.5
_SPARE = 8
"""More descriptors than measuring or enforcing has open at once."""

_Result = TypeVar("_Result")


@cache
def raise_limit() -> int:
    """Raises the agent's limit of open files. Returns the original one, for tasks."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = DESCRIPTORS_MAX if hard == resource.RLIM_INFINITY else min(hard, DESCRIPTORS_MAX)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return soft


def is_emfile(error: BaseException | None) -> bool:
    """Whether an error is EMFILE or ENFILE, or was raised while handling one."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_emfile, error.exceptions))
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        return True
    return error is not None and is_emfile(error.__context__)


def require_spare_descriptors() -> None:
    """Raises `OSError` if descriptors are short, before code would take that for a missing file."""
    opened = []
    try:
        for _ in range(_SPARE):
            opened.append(os.open("/", os.O_RDONLY))
    finally:
        for descriptor in opened:
            os.close(descriptor)


async def retry_on_emfile(work: Callable[..., Awaitable[_Result]], *arguments: object) -> _Result:
    """Runs the work, and starts it again whenever it fails for lack of file descriptors."""
    while True:
        try:
            return await work(*arguments)
        except Exception as error:
            if not is_emfile(error):
                raise
            log.warning("out_of_descriptors")
        await trio.sleep(RETRY_S)
