"""Counts the OOM kills at a cgroup's own limit, and names the victims if it can.

Kills at another limit don't count: at a lease's own, or when the whole machine runs out. The
kernel names its victim only in its log, which the agent may not read. But it takes the largest
process, so that one is noted while a cgroup is nearly full.
"""

import contextlib
import mmap
import os
from dataclasses import dataclass
from pathlib import Path

from rackbank.agents.cgroups.cgroup import Cgroup, read, write
from rackbank.agents.memory.usage import counters_in, read_usage
from rackbank.agents.processes.procfs import plain_text

PROCESSES_MAX = 500
"""The largest process isn't looked for among more than these."""
CGROUPS_MAX = 100


def machine_kills(proc: Path) -> int:
    """How many processes the kernel has killed for memory since it booted, for any reason."""
    return int(read(f"{proc}/vmstat").partition("\noom_kill ")[2].partition("\n")[0] or 0)


class KillCounter:
    """Counts one cgroup's kills, from the moment that it is created."""

    def __init__(self, cgroup: Cgroup) -> None:
        self._cgroup, self._eventfd = cgroup, -1
        self._reached = self._kills = self._unexplained = 0
        if cgroup.version == 2:
            self._reached, self._kills = self._read_v2()
        else:
            self._listen_v1()

    def count(self, machine_kills: int) -> int:
        """The kills since the last call, given how many the whole machine has had meanwhile."""
        if self._cgroup.version == 2:
            before = self._reached, self._kills
            self._reached, self._kills = self._read_v2()
            reached, kills = self._reached - before[0], self._kills - before[1]
        else:
            reached, kills = self._read_oom_events(), machine_kills
        # The kernel reports that the limit is reached a moment before it kills.
        recent = reached + self._unexplained
        if self._cgroup.version == 1:
            kills = min(kills, recent)
        self._unexplained = 0 if kills else reached
        return kills if recent else 0

    def close(self) -> None:
        if self._eventfd >= 0:
            os.close(self._eventfd)
        self._eventfd = -1

    def _read_v2(self) -> tuple[int, int]:
        events = own = counters_in(f"{self._cgroup.cpu}/memory.events")
        with contextlib.suppress(FileNotFoundError):  # Before Linux 5.2, the first isn't summed.
            own = counters_in(f"{self._cgroup.cpu}/memory.events.local")
        return own["oom"], events["oom_kill"]

    def _listen_v1(self) -> None:
        """Registers an eventfd for OOM notifications.

        v1 counts a kill only in the victim's own cgroup, which often ends with the victim.
        """
        self._eventfd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        try:
            with Path(self._cgroup.cpu, "memory.oom_control").open("rb") as control:
                write(
                    f"{self._cgroup.cpu}/cgroup.event_control",
                    f"{self._eventfd} {control.fileno()}",
                )
        except OSError:
            self.close()
            raise

    def _read_oom_events(self) -> int:
        """The OOM events at this limit. The eventfd also fires for a parent's, and at removal."""
        folder = self._cgroup.cpu
        try:
            events = os.eventfd_read(self._eventfd)
        except BlockingIOError:
            read_usage(self._cgroup)  # It raises if the cgroup has gone.
            return 0
        peaks = [int(read(f"{folder}/memory.max_usage_in_bytes"))]
        with contextlib.suppress(FileNotFoundError):
            peaks.append(int(read(f"{folder}/memory.memsw.max_usage_in_bytes")))
        return events if max(peaks) >= 0.9 * int(read(f"{folder}/memory.limit_in_bytes")) else 0


@dataclass(frozen=True, slots=True)
class LargestProcess:
    """The process that the kernel would kill first in a cgroup."""

    folder: Path
    size: int
    command: str
    uid: int

    def has_ended(self) -> bool:
        """A process that has been killed may still be giving its memory back."""
        return _resident_bytes(self.folder) < self.size / 2


def largest_process(cgroup: Cgroup, proc: Path) -> LargestProcess | None:
    pids: list[str] = []
    with contextlib.suppress(OSError):
        for count, (folder, _, _) in enumerate(os.walk(cgroup.cpu)):
            pids += read(f"{folder}/cgroup.procs").split()
            if count >= CGROUPS_MAX or len(pids) > PROCESSES_MAX:
                return None
        if pids:
            size, process = max((_resident_bytes(proc / pid), proc / pid) for pid in pids)
            name = (process / "comm").read_bytes().decode(errors="replace").removesuffix("\n")
            uid = int((process / "status").read_bytes().partition(b"\nUid:")[2].split()[0])
            return LargestProcess(process, size, plain_text(name), uid)
    return None


def _resident_bytes(process: Path) -> int:
    try:
        return int(read(f"{process}/statm").split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0
