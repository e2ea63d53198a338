"""Connects the memory guard to an enforcer: finds the cgroups to limit, and checks `exec`."""

import contextlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import trio

from rackbank.agents.adoption.meters import MeteredUnit
from rackbank.agents.adoption.scanner import CgroupHandle
from rackbank.agents.adoption.subtree import AdoptedSubtree
from rackbank.agents.cgroups import limits
from rackbank.agents.cgroups.cgroup import Cgroup, find_folders, read, write
from rackbank.agents.cgroups.cgroup_enforcer import CgroupEnforcer, class_cgroup_name
from rackbank.agents.cgroups.memory import LIMIT_FILES, has_limit_file, read_limit
from rackbank.agents.cgroups.tethers import refusal
from rackbank.agents.logs import log
from rackbank.agents.memory.guard import ClassCgroups, MemoryEvent, MemoryGuard
from rackbank.agents.memory.settings import OWN_PREFIX
from rackbank.common.errors import Failure, quoted
from rackbank.hierarchy.documents.store import DocumentStore

LOGIN_WAIT_S = 5.0
"""How long `exec` waits for the scan that finds its caller's login, which may have just begun."""
_NO_UNITS: Mapping[str, MeteredUnit] = {}


@dataclass(eq=False)
class MemoryService:
    """The memory guard of a running agent. It reads and writes in a thread."""

    _guard: MemoryGuard
    _own: CgroupEnforcer
    _subtree: AdoptedSubtree | None
    _documents: DocumentStore
    _is_enforcing: Callable[[], bool]
    _report: Callable[[MemoryEvent], None]

    def __post_init__(self) -> None:
        self._lock = trio.Lock()
        self._version = self._own.home.cgroup.version
        self._root_v1 = (
            find_folders(path=self._subtree.scanner.path).get("memory") if self._subtree else None
        )
        self._work: list[tuple[str, str, int]] = []
        """The path, the class and the inode of each cgroup that has a class."""
        self._own_work: list[tuple[str, str, int]] = []
        self._units: object = None
        self._cgroups: ClassCgroups = {}
        self._unusable: set[str] = set()
        self._used_s: dict[str, float] = {}
        self._found_for: object = None

    async def update(self) -> None:
        async with self._lock:
            own = self._own.class_meters()
            update = partial(self._update, own, is_enforcing=self._is_enforcing())
            events = await trio.to_thread.run_sync(update)
        for event in events:
            self._report(event)

    def prepare(self, name: str) -> None:
        """Gives a class's own cgroup the memory controller, if the class has a limit."""
        home = self._own.home
        if not (self._is_enforcing() and self._guard.limits_on(self._documents.policy, name)):
            return
        with contextlib.suppress(OSError):  # The next pass finds that it has none, and says so.
            if self._version == 2:
                for cgroup in (home.cgroup, home.work):
                    if "memory" not in read(f"{cgroup.cpu}/cgroup.subtree_control").split():
                        write(f"{cgroup.cpu}/cgroup.subtree_control", "+memory")
            elif folder := self._own_folder(name):
                Path(folder).mkdir(exist_ok=True)

    async def before_move(self, name: str, pid: int) -> tuple[frozenset[Path], str | None]:
        """Sets a class's limit, and refuses a process that would escape a limit by entering it.

        Returns the files of the guard's own limits, which the process may leave behind; and on v1
        the memory cgroup that it must join.
        """
        policy = self._documents.policy
        origin = find_folders(pid=pid).get("memory" if self._version == 1 else "")
        if not (origin and self._is_enforcing()):
            return frozenset(), None
        await self._await_login(origin)
        await self.update()
        entered = self._guard.limits_on(policy, name)
        destination = self._cgroups.get(OWN_PREFIX + name) if entered else None
        if destination and read_limit(self._version, destination[1].cgroup.cpu, "memory") is None:
            destination = None  # Its limit couldn't be set.
        if self._version == 1 and not destination:  # It stays in the memory cgroup that it has.
            return frozenset(), None
        ours = set()
        for path, (origin_class, handle) in self._cgroups.items():
            if not Path(origin).is_relative_to(handle.cgroup.cpu):
                continue
            for limit in self._guard.limits_on(policy, origin_class):
                if limit not in entered or not destination:
                    raise Failure(
                        f"entering {quoted(name)} would free this process of the node_memory_max "
                        f"of {quoted(limit.service_class)}; run the command without `exec`"
                    )
            for kind, file in LIMIT_FILES[self._version].items():
                if saved := self._guard.saved_original(path, kind):
                    if saved.value is not None:
                        raise refusal(f"{file} = {saved.value:.0f}", Path(handle.cgroup.cpu))
                    ours.add(Path(handle.cgroup.cpu, file))
        if self._version == 2 or not destination:
            return frozenset(ours), None
        for folder in limits.folders_left(origin, destination[1].cgroup.cpu):
            for file, value in limits.limits_of(folder):
                if folder / file not in ours:
                    raise refusal(f"{file} = {value}", folder)
        return frozenset(ours), destination[1].cgroup.cpu

    async def _await_login(self, origin: str) -> None:
        def is_found() -> bool:
            units = self._subtree.units if self._subtree else {}
            return any(f"{path}/" in f"{origin}/" for path in units)

        root = self._subtree.scanner.path if self._subtree else None
        if root in ("/", "/user.slice") and "/user.slice/user-" in origin:
            with trio.move_on_after(LOGIN_WAIT_S):
                while not is_found():  # noqa: ASYNC110
                    await trio.sleep(0.05)

    def _update(
        self, own: Mapping[str, tuple[int, float]], *, is_enforcing: bool
    ) -> list[MemoryEvent]:
        policy, units = self._documents.policy, self._subtree.units if self._subtree else _NO_UNITS
        own_work = [(OWN_PREFIX + name, name, inode) for name, (inode, _) in own.items()]
        is_same_policy = self._found_for == (policy, is_enforcing)
        if units is not self._units or own_work != self._own_work or not is_same_policy:
            work = own_work + [
                (path, each.unit.service_class, each.handle.inode)
                for path, each in units.items()
                # A kill for memory would restart a pod, and Kubernetes has limits of its own.
                if each.unit.service_class and not each.unit.is_pod
            ]
            self._find_cgroups(work, {path: each.handle for path, each in units.items()})
            self._work, self._own_work, self._units = work, own_work, units
            self._found_for = policy, is_enforcing
        awake = self._subtree.idle.awake if self._subtree else {}
        used_s = {path: each.meter.usage.last for path, each in awake.items()}
        used_s |= {OWN_PREFIX + name: seconds for name, (_, seconds) in own.items()}
        busy = {path for path, seconds in used_s.items() if seconds != self._used_s.get(path)}
        self._used_s = used_s
        return self._guard.update(policy, self._cgroups, busy, is_enforcing=is_enforcing)

    def _find_cgroups(
        self, work: list[tuple[str, str, int]], adopted: Mapping[str, CgroupHandle]
    ) -> None:
        policy, found, unusable = self._documents.policy, {}, set()
        is_same_policy = self._found_for == (policy, self._is_enforcing())
        unchanged = set(self._work) if is_same_policy else set()
        for path, name, inode in work:
            if (path, name, inode) in unchanged and path in self._cgroups and path in adopted:
                found[path] = self._cgroups[path]
            elif self._guard.limits_on(policy, name):
                if path not in adopted:
                    self.prepare(name)
                if handle := self._memory_handle(path, name, adopted.get(path)):
                    found[path] = name, handle
                elif self._is_enforcing():
                    unusable.add(path)
        for path in sorted(unusable - self._unusable):
            reason = "it lacks the memory controller, so node_memory_max doesn't bind it"
            log.warning("guarding_memory_failed", cgroup=path, reason=reason)
        self._cgroups, self._unusable = found, unusable

    def _memory_handle(
        self, path: str, name: str, adopted: CgroupHandle | None
    ) -> CgroupHandle | None:
        folder, unit = self._own_folder(name), None
        if adopted:
            folder, unit = adopted.cgroup.cpu, adopted.unit
            if self._version == 1:
                assert self._subtree
                beneath = path.removeprefix(self._subtree.scanner.path.rstrip("/"))
                folder = self._root_v1 and self._root_v1 + beneath
        if folder and (unit or has_limit_file(self._version, folder, "memory")):
            with contextlib.suppress(OSError):
                inode = os.stat(folder).st_ino  # noqa: PTH116
                return CgroupHandle(path, inode, Cgroup(self._version, folder, folder, None), unit)
        return None

    def _own_folder(self, name: str) -> str | None:
        home, folder = self._own.home, class_cgroup_name(name)
        if self._version == 2:
            return home.work.child(folder).cpu
        return str(found) if (found := home.class_memory_v1(folder)) else None
