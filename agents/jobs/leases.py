"""What one lease has on this machine: its cgroups, its socket, and a file that names them.

    leases/ID.json     the booking and its cgroups, so that a restarted agent finds them
    leases/ID.sock     its runner listens here, once that is inside the cgroups

A lease's cgroup lies beneath its class's, and has the memory limit. On v1, memory is a hierarchy of
its own, where the lease has one more folder.

Starts a lease's first process in its cgroups, as its user, and clears up afterwards.
"""

import contextlib
import json
import math
import os
import resource
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import trio

from rackbank.agents import json_files
from rackbank.agents.cgroups.cgroup import EXEC_CGROUP, Cgroup, find_folders, read, write
from rackbank.agents.cgroups.cgroup_enforcer import class_cgroup_name
from rackbank.agents.cgroups.enforcer import Enforcer
from rackbank.agents.cgroups.home import HomeCgroup, home_name, kill_all
from rackbank.agents.children.tasks import kill_session
from rackbank.agents.folders import short_path
from rackbank.agents.jobs.children import Spawner
from rackbank.agents.state_folder import LEASES, StateFolder
from rackbank.common.errors import Failure
from rackbank.common.serialization import as_dict, serialized_as
from rackbank.hierarchy.events import WorkArrived
from rackbank.scheduling.leases.messages import CreateLease

_PREFIX = "lease-"
_CLEARING_S = 10.0
_MOVES_MAX = 20

_DESCRIPTORS = 65536


@serialized_as(grant="booking")
@dataclass(frozen=True)
class LeaseCgroups:
    grant: CreateLease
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
            self.limit_memory(self.grant.lease.size.memory)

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

    def __init__(self, state: StateFolder) -> None:
        self.path = state.path / LEASES
        self.label = home_name(state.record.cluster_id, state.record.name)
        self.home = HomeCgroup.from_record(state.record.work, self.label)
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

    def open(self, booking: CreateLease) -> LeaseCgroups:
        """Its class must have a cgroup. It blocks."""
        lease, cgroups = booking.lease, LeaseCgroups(booking)
        if self.home:
            name = _PREFIX + lease.id
            cgroup = self.home.work.child(class_cgroup_name(lease.service_class)).child(name)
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
        draft = self.path / f"{cgroups.grant.lease.id}.draft"
        draft.write_text(json.dumps({"format": json_files.FORMAT, **as_dict(cgroups)}))
        draft.replace(draft.with_suffix(".json"))


def stored_leases(folder: Path) -> Iterator[LeaseCgroups]:
    """Only while no agent is making one: it removes what a killed agent left half made."""
    for path in list(folder.glob("*.*")):
        if not path.with_suffix(".json").exists():
            remove_lease_files(folder, path.stem)
    for path in sorted(folder.glob("*.json")):
        try:
            cgroups = json_files.load(path, LeaseCgroups)
        except json_files.CorruptFile:
            remove_lease_files(folder, path.stem)
            continue
        # The names are checked, since a damaged file must not lead to another's processes.
        folders = [*(cgroups.cgroup.folders if cgroups.cgroup else ()), cgroups.memory]
        if all(str(each).endswith(_PREFIX + path.stem) for each in folders if each):
            yield cgroups


def remove_lease_files(folder: Path, lease: str) -> None:
    for suffix in ("sock", "new", "draft", "json"):
        with contextlib.suppress(OSError):
            (folder / f"{lease}.{suffix}").unlink()


def clear_leases(state: Path) -> None:
    """Kills their tasks. Only a dev cluster's are ever cleared."""
    deadline = time.monotonic() + _CLEARING_S
    for cgroups in stored_leases(state / LEASES):
        while not cgroups.remove() and time.monotonic() < deadline:
            time.sleep(0.02)
        remove_lease_files(state / LEASES, cgroups.grant.lease.id)


def _memory_v1(home: HomeCgroup) -> str | None:
    with contextlib.suppress(Failure):
        path = f"/system.slice/{Path(home.cgroup.cpu).name}" if home.is_scope else None
        if (folder := find_folders(path=path).get("memory")) and os.access(folder, os.W_OK):
            return folder
    return None


def _pass_memory_down(home: HomeCgroup, service_class: Cgroup) -> bool:
    if "memory" in read(f"{service_class.cpu}/cgroup.subtree_control").split():
        return True
    if "memory" not in read(f"{home.cgroup.cpu}/cgroup.controllers").split():
        return False
    for cgroup in (home.cgroup, home.work):
        write(f"{cgroup.cpu}/cgroup.subtree_control", "+memory")
    (entrance := service_class.child(EXEC_CGROUP)).create()
    for _ in range(_MOVES_MAX):  # They may be forking meanwhile.
        for pid in service_class.pids():
            with contextlib.suppress(ProcessLookupError):
                entrance.add(pid)
        with contextlib.suppress(OSError):
            write(f"{service_class.cpu}/cgroup.subtree_control", "+memory")
            return True
    return False


@dataclass(eq=False)
class LeaseProcess:
    grant: CreateLease
    cgroups: LeaseCgroups | None = None
    pid: int | None = None
    """Unknown after the agent's restart."""


class LeaseProcesses:
    def __init__(
        self,
        leases: LeaseFolder,
        spawner: Spawner,
        enforcer: Enforcer | None,
        pinned: frozenset[int] | None,
        tell_member: Callable[[WorkArrived], None],
    ) -> None:
        self.leases, self._spawner, self._enforcer = leases, spawner, enforcer
        self._pinned, self._tell_member = pinned, tell_member
        self._descriptors = _allow_more_descriptors()
        if enforcer:
            with contextlib.suppress(OSError):  # The first lease will try again, and say why.
                spawner.start()

    async def start(self, process: LeaseProcess, terms: Mapping[str, object]) -> None:
        """The process is given a socket to listen on. Raises `OSError`."""
        assert self._enforcer, "a member without CPUs has no room for a lease"
        lease, user = process.grant.lease, process.grant.user
        self._enforcer.prepare(lease.service_class)
        self._tell_member(WorkArrived(lease.service_class))
        cgroups = process.cgroups = self.leases.open(process.grant)
        all_terms = {
            "pinned": sorted(self._pinned or ()),
            "descriptors": self._descriptors,
            "memory": lease.size.memory,
            "oom_file": cgroups.oom_file,
            **terms,
        }
        draft = self.leases.socket(lease.id).with_suffix(".new")
        with socket.socket(socket.AF_UNIX) as listener, short_path(draft) as address:
            listener.bind(address)
            listener.listen(4)
            pid = process.pid = await self._spawner.spawn(user, all_terms, listener)
        if cgroups.cgroup:
            await trio.to_thread.run_sync(cgroups.add, pid)
        else:
            await self._enforcer.add(lease.service_class, pid)
        draft.rename(self.leases.socket(lease.id))

    async def connect(self, process: LeaseProcess) -> trio.SocketStream:
        with short_path(self.leases.socket(process.grant.lease.id)) as address:
            return await trio.open_unix_socket(address)

    async def clean_up(self, process: LeaseProcess) -> None:
        """Returns once its last process has gone."""
        if cgroups := process.cgroups:
            if process.pid and not cgroups.cgroup:
                await trio.to_thread.run_sync(kill_session, process.pid)
            pause_s = 0.001
            while not cgroups.remove():  # noqa: ASYNC110  # v1 has nothing to wait on.
                await trio.sleep(pause_s := min(2 * pause_s, 1.0))
        remove_lease_files(self.leases.path, process.grant.lease.id)


def _allow_more_descriptors() -> int:
    """For links and runners. Returns the limit as it was, which is what tasks get."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _DESCRIPTORS)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return soft
