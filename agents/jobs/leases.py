"""What a lease has on this machine: its cgroups, its files, and its first process.

The first process is a runner or a VM's launcher. A restarted agent finds it through two files:

    leases/ID.json     the request that created the lease, and the lease's cgroups
    leases/ID.sock     the process's socket, which gets this name once it is inside the cgroups

A lease's cgroup lies beneath its class's cgroup, and has the memory limit. On cgroup v1, memory is
a separate hierarchy, in which the lease has a second cgroup.
"""

import contextlib
import json
import math
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import trio

from rackbank.agents import json_files
from rackbank.agents.cgroups.cgroup import Cgroup, read, write
from rackbank.agents.cgroups.cgroup_enforcer import class_cgroup_name
from rackbank.agents.cgroups.enforcer import Enforcer
from rackbank.agents.cgroups.home import LEASE_PREFIX, HomeCgroup, home_name, kill_all
from rackbank.agents.children.tasks import kill_session
from rackbank.agents.descriptors import raise_limit, retry_on_emfile
from rackbank.agents.folders import files_in, is_present, short_path
from rackbank.agents.jobs.children import Spawner
from rackbank.agents.state_folder import LEASES, StateFolder
from rackbank.common.errors import Failure
from rackbank.common.serialization import as_dict, serialized_as
from rackbank.hierarchy.events import WorkArrived
from rackbank.scheduling.leases.messages import CreateLease

_CLEAR_TIMEOUT_S = 10.0


@serialized_as(grant="booking")
@dataclass(frozen=True)
class LeaseCgroups:
    """A lease and its cgroups, as stored in `leases/ID.json`. `cgroup` is None without cgroups."""

    grant: CreateLease
    cgroup: Cgroup | None = None
    memory: str | None = None
    """The cgroup folder that has the memory limit. Without one, the runner enforces the limit."""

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
        if self.cgroup.version == 1:  # The limit with swap must never be below the plain limit.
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
        """Removes the cgroups, or else kills their processes. Returns whether they are gone."""
        if self.cgroup and not self.cgroup.remove():
            kill_all(self.cgroup)
            return False
        if self.memory:
            with contextlib.suppress(OSError):
                Path(self.memory).rmdir()
        return True


class LeaseFolder:
    """A member's `leases/` folder. It creates each lease's cgroups, and stores their paths."""

    def __init__(self, state: StateFolder) -> None:
        self.path = state.path / LEASES
        self.label = home_name(state.record.cluster_id, state.record.name)
        self.home = HomeCgroup.from_record(state.record.work, self.label)
        self._memory_v1 = self.home.memory_v1() if self.home else None

    def memory_bound(self) -> float:
        """The lowest memory limit of the cgroups that contain this member's leases, in bytes."""
        start = self._memory_v1 or (self.home and self.home.cgroup.cpu)
        name, bound = "memory.limit_in_bytes" if self._memory_v1 else "memory.max", math.inf
        for folder in (Path(start), *Path(start).parents) if start else ():
            with contextlib.suppress(OSError, ValueError):
                bound = min(bound, int(read(f"{folder}/{name}")))
        return bound

    def socket(self, lease: str) -> Path:
        return self.path / f"{lease}.sock"

    def open(self, create: CreateLease) -> LeaseCgroups:
        """Creates a lease's file and cgroups. The class's cgroup must exist. This blocks."""
        lease, cgroups = create.lease, LeaseCgroups(create)
        if self.home:
            name = LEASE_PREFIX + lease.id
            cgroup = self.home.work.child(class_cgroup_name(lease.service_class)).child(name)
            memory = self._memory_v1 and f"{self._memory_v1}/{self.label}-{name}"
            guarded = self.home.class_memory_v1(class_cgroup_name(lease.service_class))
            if guarded and guarded.is_dir():  # So that it counts against `node_memory_max`.
                memory = str(guarded / name)
            if cgroup.version == 2 and self.home.enable_beneath(cgroup.parent(), "memory"):
                memory = cgroup.cpu
            cgroups = LeaseCgroups(create, cgroup, memory)
        self.save(cgroups)
        cgroups.create()
        return cgroups

    def save(self, cgroups: LeaseCgroups) -> None:
        """The file isn't synced, since no lease survives a power cut."""
        self.path.mkdir(0o700, exist_ok=True)
        temp = self.path / f"{cgroups.grant.lease.id}.draft"
        temp.write_text(json.dumps({"format": json_files.FORMAT, **as_dict(cgroups)}))
        temp.replace(temp.with_suffix(".json"))


def stored_leases(folder: Path) -> Iterator[LeaseCgroups]:
    """The leases in the folder. Half-made ones are removed, so no agent may be creating one."""
    for path in files_in(folder, "*.*"):
        if not is_present(path.with_suffix(".json")):
            remove_lease_files(folder, path.stem)
    for path in files_in(folder, "*.json"):
        try:
            cgroups = json_files.load(path, LeaseCgroups)
        except json_files.CorruptFile:
            remove_lease_files(folder, path.stem)
            continue
        # The names are checked, since a damaged file must not get other processes killed.
        folders = [*(cgroups.cgroup.folders if cgroups.cgroup else ()), cgroups.memory]
        if all(str(each).endswith(LEASE_PREFIX + path.stem) for each in folders if each):
            yield cgroups


def remove_lease_files(folder: Path, lease: str) -> None:
    for suffix in ("sock", "new", "draft", "json"):
        with contextlib.suppress(OSError):
            (folder / f"{lease}.{suffix}").unlink()


def clear_leases(state: Path) -> None:
    """Kills and removes all of a member's leases. Only dev clusters use this."""
    deadline = time.monotonic() + _CLEAR_TIMEOUT_S
    for cgroups in stored_leases(state / LEASES):
        while not cgroups.remove() and time.monotonic() < deadline:
            time.sleep(0.02)
        remove_lease_files(state / LEASES, cgroups.grant.lease.id)


@dataclass(eq=False)
class LeaseProcess:
    """A lease's first process: a runner, or a VM's launcher."""

    create: CreateLease
    cgroups: LeaseCgroups | None = None
    pid: int | None = None
    """None if the process was started before the agent's last restart."""


@dataclass(eq=False)
class LeaseProcesses:
    """Starts each lease's first process in its cgroups and as its user, and cleans up after it."""

    leases: LeaseFolder
    spawner: Spawner
    _enforcer: Enforcer | None
    _pinned: frozenset[int] | None
    _notify_member: Callable[[WorkArrived], None]

    def __post_init__(self) -> None:
        self._descriptors = raise_limit()
        if self._enforcer:
            with contextlib.suppress(OSError):  # The first lease will try again, and say why.
                self.spawner.start()

    async def start(self, process: LeaseProcess, spec: Mapping[str, object]) -> None:
        """Spawns the process with a listening socket, for `connect`. Raises `OSError`."""
        assert self._enforcer, "a member without CPUs has no room for a lease"
        lease, user = process.create.lease, process.create.user
        try:
            self._enforcer.prepare(lease.service_class)
        except Failure as error:
            raise OSError(str(error)) from None
        self._notify_member(WorkArrived(lease.service_class))
        cgroups = process.cgroups = self.leases.open(process.create)
        limits = {"descriptors": self._descriptors, "memory": lease.size.memory}
        spec = {
            "pinned": sorted(self._pinned or ()),
            "oom_file": cgroups.oom_file,
            **limits,
            **spec,
        }
        temp = self.leases.socket(lease.id).with_suffix(".new")
        with socket.socket(socket.AF_UNIX) as listener, short_path(temp) as address:
            listener.bind(address)
            listener.listen(4)
            pid = process.pid = await self.spawner.spawn(user, spec, listener)
        if cgroups.cgroup:
            await trio.to_thread.run_sync(cgroups.add, pid)
        else:
            await self._enforcer.add(lease.service_class, pid)
        temp.rename(self.leases.socket(lease.id))

    async def connect(self, process: LeaseProcess) -> trio.SocketStream:
        return await retry_on_emfile(self._connect, process)

    async def _connect(self, process: LeaseProcess) -> trio.SocketStream:
        with short_path(self.leases.socket(process.create.lease.id)) as address:
            return await trio.open_unix_socket(address)

    async def clean_up(self, process: LeaseProcess) -> None:
        """Kills the lease's processes, waits until they are gone, and removes its files."""
        await retry_on_emfile(self._clean_up, process)

    async def _clean_up(self, process: LeaseProcess) -> None:
        if cgroups := process.cgroups:
            if process.pid and not cgroups.cgroup:
                await trio.to_thread.run_sync(kill_session, process.pid)
            pause_s = 0.001
            while not cgroups.remove():  # noqa: ASYNC110  # v1 has nothing to wait on.
                await trio.sleep(pause_s := min(2 * pause_s, 1.0))
        remove_lease_files(self.leases.path, process.create.lease.id)
