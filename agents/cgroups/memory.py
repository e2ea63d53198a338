"""Where cgroups keep their memory limits, on v1 and v2.

On v1, memory is a hierarchy of its own, and the limit on swap is one on memory and swap together.
"""

import os
from typing import Literal

from rackbank.agents.cgroups.cgroup import UNLIMITED_MIN, read, write

LimitKind = Literal["memory", "swap"]

LIMIT_FILES: dict[int, dict[LimitKind, str]] = {
    1: {"memory": "memory.limit_in_bytes", "swap": "memory.memsw.limit_in_bytes"},
    2: {"memory": "memory.max", "swap": "memory.swap.max"},
}


def node_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def has_limit_file(version: int, folder: str, kind: LimitKind) -> bool:
    return os.access(f"{folder}/{LIMIT_FILES[version][kind]}", os.F_OK)


def read_limit(version: int, folder: str, kind: LimitKind) -> int | None:
    """The limit in bytes. None if there is none, or if the cgroup lacks the controller."""
    try:
        text = read(f"{folder}/{LIMIT_FILES[version][kind]}").strip()
    except FileNotFoundError:
        return None
    return None if text == "max" or int(text) >= UNLIMITED_MIN else int(text)


def write_limit(version: int, folder: str, kind: LimitKind, size: float | None) -> None:
    unlimited = "max" if version == 2 else -1
    write(f"{folder}/{LIMIT_FILES[version][kind]}", unlimited if size is None else int(size))
