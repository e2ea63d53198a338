"""Reads processes from /proc, and says whom /proc would show them to. See proc(5)."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rackbank.agents.adoption.owners import is_contained
from rackbank.hierarchy.queries.users import Viewer
from rackbank.policy.owners import encode_part

PROCESSES_MAX = 100_000
TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_PF_KTHREAD = 0x00200000
_CREDENTIALS = re.compile(rb"\nUid:\t(\d+)\t(\d+)\t(\d+)\t\d+\nGid:\t(\d+)\t(\d+)\t(\d+)")
_RESIDENT = re.compile(rb"\nRssAnon:\s*(\d+) kB\nRssFile:\s*(\d+) kB\nRssShmem:\s*(\d+)")
_LOGIN = re.compile(rb":/user\.slice/user-(\d{1,10})\.slice/")


class ProcessTimes(NamedTuple):
    """One process's line of /proc/PID/stat. Times are in clock ticks."""

    command: str
    parent: int
    started: int
    own: int
    reaped: int
    """The time of the children that it has waited for."""


class ProcessStatus(NamedTuple):
    """Whose a process is, and the bytes that it has in memory."""

    uid: int | None
    """None in a container that is no user's."""
    is_on_host: bool
    tracer: tuple[int, int] | None
    """The uid and gid that may trace it without privilege, if any may."""
    private_bytes: int
    shared_bytes: int


def read_times(proc: Path) -> dict[int, ProcessTimes]:
    """The times of each process, by pid. The kernel's own threads are left out."""
    times = {}
    for name in [*filter(str.isdecimal, os.listdir(proc))][:PROCESSES_MAX]:  # noqa: PTH208
        with contextlib.suppress(OSError, ValueError, IndexError):  # It has just ended.
            # The command may hold anything, even a parenthesis.
            head, _, tail = _read(f"{proc}/{name}/stat")[0].rpartition(b")")
            fields = tail.split()
            if not int(fields[6]) & _PF_KTHREAD:
                command = plain_text(head.partition(b"(")[2].decode(errors="replace"))
                own, reaped = int(fields[11]) + int(fields[12]), int(fields[13]) + int(fields[14])
                times[int(name)] = ProcessTimes(
                    command, int(fields[1]), int(fields[19]), own, reaped
                )
    return times


def plain_text(text: str) -> str:
    """The text with `?` for each control character, as ps(1) shows a command."""
    return text if text.isprintable() else "".join(c if c.isprintable() else "?" for c in text)


def plain_name(user: str) -> str:
    """A user's name, encoded as in a class if it isn't printable, so that no two look alike."""
    return user if user.isprintable() else encode_part(user)


def ticks_between(
    before: Mapping[int, ProcessTimes], after: Mapping[int, ProcessTimes], ticks_max: float
) -> dict[int, int]:
    """The time that each process used between two readings.

    A compiler may come and go between them, so children that have ended count for their parent.
    `ticks_max` is what the whole machine could have used.
    """
    survivors = {
        pid for pid in before.keys() & after.keys() if before[pid].started == after[pid].started
    }
    reaped = {pid: each.reaped for pid, each in after.items()}
    for pid, each in before.items():
        ancestor: int | None = pid if pid in survivors else _living_ancestor(pid, before, survivors)
        if ancestor is not None:
            reaped[ancestor] -= each.reaped if ancestor == pid else each.own + each.reaped
    ticks = {}
    for pid, each in after.items():
        ticks[pid] = max(0, each.own - (before[pid].own if pid in survivors else 0))
        # Whoever reaps an orphan is credited with its whole life.
        if pid != 1 and 0 < reaped[pid] <= ticks_max:
            ticks[pid] += reaped[pid]
    return ticks


def _living_ancestor(
    pid: int, times: Mapping[int, ProcessTimes], survivors: set[int]
) -> int | None:
    """The nearest ancestor that is still there."""
    for _ in times:  # Reused pids could make a circle.
        if (pid := times[pid].parent) in survivors:
            return pid
        if pid not in times:
            break
    return None


def read_status(proc: Path, pid: int, *, is_on_host: bool) -> ProcessStatus | None:
    """None if the process has ended. `is_on_host` says that its ids are known to be the host's."""
    try:
        status, file_owner = _read(f"{proc}/{pid}/status")
        if not (credentials := _CREDENTIALS.search(status)):
            return None
        ids = [*map(int, credentials.groups())]
        uid: int | None = ids[0]
        if not is_on_host:
            cgroups = _read(f"{proc}/{pid}/cgroup")[0]
            login = _LOGIN.search(cgroups)
            is_service = not login and b".service\n" in cgroups
            is_on_host = not is_contained(proc, pid, status, is_service=is_service)
            if not is_on_host:
                # A rootless container is the work of whoever logged in, whatever ids it maps.
                uid = int(login[1]) if login else None
    except OSError:
        return None
    # The files of a process that can't be dumped, such as ssh-agent, are root's.
    is_traceable = len({*ids[:3], file_owner}) == len({*ids[3:]}) == 1
    resident = _RESIDENT.search(status)
    private, files, shared = (1024 * int(kb) for kb in resident.groups()) if resident else (0, 0, 0)
    tracer = (ids[0], ids[3]) if is_traceable else None
    return ProcessStatus(uid, is_on_host, tracer, private, files + shared)


@dataclass(frozen=True, slots=True)
class HidepidOptions:
    """The `hidepid` and `gid` options of /proc."""

    is_on: bool = False
    exempt_gid: int | None = None

    def shows_all_to(self, viewer: Viewer) -> bool:
        return not self.is_on or viewer.uid == 0 or self.exempt_gid in viewer.gids


def read_hidepid(proc: Path) -> HidepidOptions:
    """The options of the /proc that users see. That is init's, as a sandboxed unit has its own."""
    for process in ("1", "self"):
        try:
            options = dict(_proc_options(proc / process))
        except OSError:
            return HidepidOptions(is_on=True)  # Even this agent isn't shown init.
        if (level := options.get("hidepid", "off")) not in ("0", "off"):
            has_exemption = level not in ("4", "ptraceable")
            return HidepidOptions(True, int(options.get("gid", 0)) if has_exemption else None)
    return HidepidOptions()


def _proc_options(process: Path) -> Iterator[tuple[str, str]]:
    lines = (process / "mountinfo").read_text(errors="replace").splitlines()
    mounts = [line.split(" ") for line in lines if " - proc " in line]
    on_top = [mount[-1] for mount in mounts if mount[4] == "/proc"][-1:]
    return (option.partition("=")[::2] for each in on_top for option in each.split(","))


def _read(path: str) -> tuple[bytes, int]:
    """A small file's content and owner. pathlib would double the cost of a sample."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return b"".join(iter(lambda: os.read(descriptor, 8192), b"")), os.fstat(descriptor).st_uid
    finally:
        os.close(descriptor)
