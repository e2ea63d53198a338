"""Checks the arguments of jobs, leases and VMs, and converts them to the fields of a request.

Each check raises `BadInput` with a message that names the argument and says what to give.
"""

import contextlib
import math
import os
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput, quoted
from rackbank.common.sizes import parse_size
from rackbank.scheduling import limits
from rackbank.scheduling.leases.task_queue import TaskCommand
from rackbank.scheduling.resources import MEMORY_MIN, Resources, format_bytes, millicores_of
from rackbank.topology.hostlist import expand_hostlist
from rackbank.topology.location import parse_location, parse_member_name

Argument = str | bytes | os.PathLike[str]
"""A command's argument, or a path."""
Memory = int | str
"""Bytes, or text such as "2G"."""
Duration = float | str
"""Seconds, or text such as "2h" or "02:00:00"."""
Names = str | Iterable[str]
"""One or several names, hostlists, domains or labels."""
_UNSET = Resources(0, 0)
"""Asks for the cluster's default size."""
_PER_JOB_VARIABLES = [b"RACKBANK_" + name for name in b"NODES INPUT SOURCE OFFSET OUTPUT".split()]
"""Variables that only some tasks are given. A job that a task submits must not inherit them."""


def check_integer(name: str, value: object, low: int, high: int) -> int:
    if isinstance(value, int) and low <= value <= high:
        return int(value)
    raise BadInput(f"{name}: {quoted(value)} won't do; give a whole number from {low} to {high:,}")


def check_seconds(
    name: str, value: Duration, low: float, high: float = limits.SECONDS_MAX
) -> float:
    count = _in_seconds(value)
    if isinstance(count, int | float) and low <= count <= high:
        return float(count)
    raise BadInput(f"{name}: {quoted(value)} won't do; give seconds, from {low:g} to {high:,.0f}")


def timeout_seconds(timeout: Duration | None) -> float | None:
    return None if timeout is None else _in_seconds(timeout)


def _in_seconds(value: Duration) -> float:
    if not isinstance(value, str):
        return value
    from rackbank.common.times import parse_seconds  # Jobs start sooner without it.

    return parse_seconds(value)


def check_size(cpus: float | None, memory: Memory | None, default: Resources = _UNSET) -> Resources:
    """Returns the size of a lease. An amount that isn't given is taken from `default`."""
    if cpus is not None and not (isinstance(cpus, int | float) and 0.001 <= cpus <= 1e6):
        raise BadInput(f"cpus: {quoted(cpus)} won't do; give a number from 0.001 to 1,000,000")
    count = parse_size(memory) if isinstance(memory, str) else memory
    if count is not None and not (math.isfinite(count) and MEMORY_MIN <= count < 2**60):
        least = format_bytes(MEMORY_MIN)
        raise BadInput(f"memory: {quoted(memory)} won't do; give {least} or more, as in 64M or 2G")
    return Resources(millicores_of(cpus or 0) or default.millicores, int(count or default.memory))


def resource_request(
    service_class: str, size: Resources, prefer: Names, only: Names, labels: Names, together: bool
) -> Json:
    """The fields that say which leases are wanted: their class, size, places and node labels."""
    preferred, required = _parse_places(prefer), _parse_places(only)
    if preferred and required:
        raise BadInput("places may be preferred or required, but not both; drop one")
    wanted = sorted({limits.parse_label(label) for label in as_list(labels)})
    check_integer("the number of labels", len(wanted), 0, limits.LABELS_MAX)
    name = service_class.strip().encode(errors="replace")[:200].decode(errors="ignore")
    return {
        "service_class": name,
        "size": size,
        "places": preferred or required,
        "strict": bool(required),
        "labels": wanted,
        "together": bool(together),
    }


def build_command(
    argv: Sequence[Argument],
    environment: Mapping[str, str] | None,
    directory: Argument | None,
    time_limit: Duration | None,
    *,
    unchecked: bool,
) -> TaskCommand:
    """Builds a task's command. By default it has the caller's environment, directory and umask."""
    if isinstance(argv, str | bytes) or not argv:
        raise BadInput('give the command as a list, such as ["echo", "hi"]; no shell will split it')
    given: Mapping[Any, Any] = own_environment() if environment is None else environment
    try:
        arguments = tuple(map(os.fsencode, argv))
        variables = {os.fsencode(name): os.fsencode(value) for name, value in given.items()}
    except (TypeError, UnicodeError):
        raise BadInput("a command's arguments and variables must be text or bytes") from None
    for name in (*_PER_JOB_VARIABLES, b""):
        variables.pop(name, None)
    try:
        folder = os.fsencode(Path(os.fsdecode(directory or ".")).absolute())
    except FileNotFoundError:
        raise BadInput("the current directory has been removed; change to another") from None
    if directory and b"PWD" in variables:
        variables[b"PWD"] = folder
    texts = [*arguments, *variables, *variables.values(), folder]
    if any(b"\0" in text for text in texts) or any(b"=" in name for name in variables):
        raise BadInput("no command can be given a null character, or a variable with = in its name")
    if sum(len(text) + 1 for text in texts) > limits.COMMAND_BYTES_MAX:
        limit = format_bytes(limits.COMMAND_BYTES_MAX)
        raise BadInput(f"the command and its environment are over {limit}; pass a file instead")
    if not unchecked:
        _check_program(*map(os.fsdecode, (arguments[0], folder, variables.get(b"PATH", b""))))
    return TaskCommand(arguments, variables, folder, check_time_limit(time_limit), _umask())


def check_time_limit(limit: Duration | None) -> float | None:
    if limit is None or str(limit).lower() in ("unlimited", "infinite"):  # Slurm's words.
        return None
    if isinstance(limit, str) and set(limit) & set(":-") and not _in_seconds(limit):
        return None  # So is its time of zero.
    return check_seconds("the time limit", limit, 0.001)


def own_environment() -> dict[bytes, bytes]:
    """This process's environment, without the `LC_CTYPE` that Python sets in the C locale."""
    variables = dict(os.environb)
    if sys.flags.utf8_mode and variables.get(b"LC_CTYPE") in (b"C.UTF-8", b"C.utf8", b"UTF-8"):
        with contextlib.suppress(OSError):
            at_start = Path("/proc/self/environ").read_bytes().split(b"\0")
            del variables[b"LC_CTYPE"]
            variables |= {e[:8]: e[9:] for e in at_start if e.startswith(b"LC_CTYPE=")}
    return variables


def _check_program(name: str, folder: str, path: str) -> None:
    remedy = "if only the nodes have it, say so with --unchecked"
    if not Path(folder).is_dir():
        raise BadInput(f"{quoted(folder)} is not a directory here; {remedy}")
    folders = [str(Path(folder, each)) for each in (path or os.defpath).split(":")]
    if not shutil.which(str(Path(folder, name)) if "/" in name else name, path=":".join(folders)):
        remedy = f"check its path and mode, or {remedy}"
        raise BadInput(f"{quoted(name)} is not a program here; {remedy}")


def _umask() -> int:
    try:  # os.umask() reads it by setting it, which would race with the caller's other threads.
        return int(Path("/proc/self/status").read_bytes().partition(b"\nUmask:")[2].split()[0], 8)
    except (OSError, IndexError):
        return 0o022


def as_list(given: Names) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _parse_places(given: Names) -> list[str]:
    """Expands hostlists and comma-separated domains to a list of node names and domains."""
    places: list[str] = []
    for each in as_list(given):
        if each.strip().startswith("/"):
            places += map(parse_location, each.split(","))
        elif each.strip() and (names := expand_hostlist(each)):
            places += map(parse_member_name, names)
        else:
            remedy = "give a hostlist, or a domain such as /r1"
            raise BadInput(f"{quoted(each)} names no place; {remedy}")
    check_integer("the number of places", len(places), 0, limits.PLACES_MAX)
    return list(dict.fromkeys(places))
