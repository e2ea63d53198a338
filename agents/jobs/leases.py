"""What one lease has on this machine: its cgroups, its socket, and a file that names them.

    leases/ID.json     the booking and its cgroups, so that a restarted agent finds them
    leases/ID.sock     its runner listens here, once that is inside the cgroups

A lease's cgroup lies beneath its class's, and has the memory limit. On v1, memory is a hierarchy of
its own, where the lease has one more folder.
"""

import contextlib
import json
import math
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rackbank.agents import stored
from rackbank.agents.state import LEASES, State
from rackbank.agents.work.by_cgroups import folder_of
from rackbank.agents.work.cgroup import ENTRANCE, Cgroup, read, write
from rackbank.agents.work.home import Home, kill_all, label_of
from rackbank.agents.work.mounts import find_folders
from rackbank.common.serialization import as_dict
from rackbank.scheduling.wire.leases import Book
from rackbank.topology.text.inputs import Failure

_PREFIX = "lease-"
_CLEARING_S = 10.0
_MOVES_MAX = 20


@dataclass(frozen=True)
class LeaseCgroups:
    booking: Book
    cgroup: Cgroup | None = None
    memory: str | None = None
    """The folder with its memory limit. Without one, its runner watches that itself."""

    @property
    def oom_file(self) -> str | None:
        is_v1 = self.cgroup is not None and self.cgroup.version == 1
        return self.memory and f"{self.memory}/memory.{'oom_control' if is_v1 else 'events'}"

    def create(self) -> None:
        if self.cgroup:
            self.cgroup.create()
        if self.memory:
            Path(self.memory).mkdir(exist_ok=True)
            self.limit_memory(self.booking.lease.size.memory)

    def limit_memory(self, limit: int) -> None:
        """Swap counts too, or a task that outgrew its lease would crawl instead of ending."""
        if not (self.memory and self.cgroup):
            return
        limits = {"max": limit, "swap.max": 0}
        if self.cgroup.version == 1:  # The second must never be below the first.
            is_growing = limit > int(read(f"{self.memory}/memory.limit_in_bytes"))
            names = ["limit_in_bytes", "memsw.limit_in_bytes"][:: -1 if is_growing else 1]
            limits = dict.fromkeys(names, limit)
        for name, value in limits.items():
            with contextlib.suppress(FileNotFoundError):  # Swap may not be accounted.
                write(f"{self.memory}/memory.{name}", value)

    def add(self, pid: int) -> None:
        if self.cgroup:
            self.cgroup.add(pid)
        if self.memory:
            write(f"{self.memory}/cgroup.procs", pid)

    def remove(self) -> bool:
        """Kills whatever is left. Says whether all has gone."""
        if self.cgroup and not self.cgroup.remove():
            kill_all(self.cgroup)
            return False
        if self.memory:
            with contextlib.suppress(OSError):
                Path(self.memory).rmdir()
        return True


class LeaseFolder:
    """A member's `leases/`. It makes each lease's cgroups, and stores their names."""

    def __init__(self, state: State) -> None:
        self.path = state.path / LEASES
        self.label = label_of(state.record.cluster_id, state.record.name)
        self.home = Home.recorded(state.record.work, self.label)
        self._memory_v1 = _memory_v1(self.home) if self.home else None

    def memory_bound(self) -> float:
        """The tightest limit of the cgroups above."""
        start = self._memory_v1 or (self.home and self.home.cgroup.cpu)
        name, bound = "memory.limit_in_bytes" if self._memory_v1 else "memory.max", math.inf
        for folder in (Path(start), *Path(start).parents) if start else ():
            with contextlib.suppress(OSError, ValueError):
                bound = min(bound, int(read(f"{folder}/{name}")))
        return bound

    def socket(self, lease: str) -> Path:
        return self.path / f"{lease}.sock"

    def open(self, booking: Book) -> LeaseCgroups:
        """Its class must have a cgroup. It blocks."""
        lease, cgroups = booking.lease, LeaseCgroups(booking)
        if self.home:
            name = _PREFIX + lease.id
            cgroup = self.home.work.child(folder_of(lease.service_class)).child(name)
            memory = self._memory_v1 and f"{self._memory_v1}/{self.label}-{name}"
            if cgroup.version == 2 and _pass_memory_down(self.home, cgroup.parent()):
                memory = cgroup.cpu
            cgroups = LeaseCgroups(booking, cgroup, memory)
        self.save(cgroups)
        cgroups.create()
        return cgroups

    def save(self, cgroups: LeaseCgroups) -> None:
        """Not synced, as no lease outlives a power cut."""
        self.path.mkdir(0o700, exist_ok=True)
        draft = self.path / f"{cgroups.booking.lease.id}.draft"
        draft.write_text(json.dumps({"format": stored.FORMAT, **as_dict(cgroups)}))
        draft.replace(draft.with_suffix(".json"))


def stored_leases(folder: Path) -> Iterator[LeaseCgroups]:
    """Only while no agent is making one: it removes what a killed agent left half made."""
    for path in list(folder.glob("*.*")):
        if not path.with_suffix(".json").exists():
            forget(folder, path.stem)
    for path in sorted(folder.glob("*.json")):
        try:
            cgroups = stored.load(path, LeaseCgroups)
        except stored.Corrupt:
            forget(folder, path.stem)
            continue
        # The names are checked, since a damaged file must not lead to another's processes.
        folders = [*(cgroups.cgroup.folders if cgroups.cgroup else ()), cgroups.memory]
        if all(str(each).endswith(_PREFIX + path.stem) for each in folders if each):
            yield cgroups


def forget(folder: Path, lease: str) -> None:
    for suffix in ("sock", "new", "draft", "json"):
        with contextlib.suppress(OSError):
            (folder / f"{lease}.{suffix}").unlink()


def clear_leases(state: Path) -> None:
    """Kills their tasks. Only a dev cluster's are ever cleared."""
    deadline = time.monotonic() + _CLEARING_S
    for cgroups in stored_leases(state / LEASES):
        while not cgroups.remove() and time.monotonic() < deadline:
            time.sleep(0.02)
        forget(state / LEASES, cgroups.booking.lease.id)


def _memory_v1(home: Home) -> str | None:
    with contextlib.suppress(Failure):
        path = f"/system.slice/{Path(home.cgroup.cpu).name}" if home.is_scope else None
        if (folder := find_folders(path=path).get("memory")) and os.access(folder, os.W_OK):
            return folder
    return None


def _pass_memory_down(home: Home, service_class: Cgroup) -> bool:
    if "memory" in read(f"{service_class.cpu}/cgroup.subtree_control").split():
        return True
    if "memory" not in read(f"{home.cgroup.cpu}/cgroup.controllers").split():
        return False
    for cgroup in (home.cgroup, home.work):
        write(f"{cgroup.cpu}/cgroup.subtree_control", "+memory")
    (entrance := service_class.child(ENTRANCE)).create()
    for _ in range(_MOVES_MAX):  # They may be forking meanwhile.
        for pid in service_class.pids():
            with contextlib.suppress(ProcessLookupError):
                entrance.add(pid)
        with contextlib.suppress(OSError):
            write(f"{service_class.cpu}/cgroup.subtree_control", "+memory")
            return True
    return False
