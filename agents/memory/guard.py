"""Reads the memory of the cgroups whose classes have a limit, and keeps their limits up to date.

Its cost follows the number of busy cgroups. One that has used no CPU is read only in rotation,
and limits are planned again only for the classes in which something has changed.
"""

import contextlib
import itertools
import math
import mmap
import re
import resource
from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field, replace
from pathlib import Path

from rackbank.agents.adoption.originals import OriginalSetting
from rackbank.agents.adoption.scanner import CgroupHandle
from rackbank.agents.adoption.settings import MEMORY_ORIGINALS, OriginalSettings, ReleaseMarker
from rackbank.agents.adoption.subtree import log_cgroup_error
from rackbank.agents.adoption.systemd import Systemd
from rackbank.agents.cgroups.memory import LimitKind, has_limit_file, node_bytes
from rackbank.agents.logs import log
from rackbank.agents.memory.kills import KillCounter, LargestProcess, largest_process, machine_kills
from rackbank.agents.memory.settings import MemoryWriter
from rackbank.agents.memory.usage import MemoryReading, make_room, read_memory, read_usage
from rackbank.banking.memory import (
    MIB,
    MemoryLimit,
    MemoryUse,
    held_by_class,
    memory_limits,
    plan_limits,
)
from rackbank.common.errors import RackbankError
from rackbank.hierarchy.events import KilledForMemory, OverMemoryLimit
from rackbank.policy.classes import Policy, effective_leaf

CHECKED_PER_PASS = 2
"""How many cgroups each pass reads in full, in rotation, to notice outside changes."""
IDLE_WRITES_PER_PASS = 4
"""In a parent with many logins, all limits move together. Idle ones are lowered a few at a time."""
WRITES_PER_BATCH = 16
"""A batch's originals are saved together. In a larger one, the last reading would be stale."""
LOOK_AGAIN_PART = 1 / 32
"""The largest process is looked for again when a cgroup's memory has changed by this part."""
OPEN_FILES_PART = 1 / 3
"""The part of the agent's open files that counting kills may take."""
_LOGIN = re.compile(r".*/user-([0-9]+)\.slice")
_PROC = Path("/proc")

MemoryEvent = KilledForMemory | OverMemoryLimit
ClassCgroups = Mapping[str, tuple[str, CgroupHandle]]
"""The class and the memory cgroup of each piece of work, by path."""


@dataclass(slots=True, eq=False)
class _GuardedCgroup:
    """One cgroup under `node_memory_max`: its class, its limits and its last reading."""

    service_class: str
    handle: CgroupHandle
    limits: tuple[MemoryLimit, ...]
    cause: MemoryLimit
    reading: MemoryReading = field(default_factory=MemoryReading)
    in_force: int | None = None
    original: int | None = None
    kills: KillCounter | None = None
    largest: LargestProcess | None = None
    looked_at_held: int = 0
    """What the cgroup held when `largest` was looked for."""

    @property
    def use(self) -> MemoryUse:
        reading = self.reading
        return MemoryUse(self.limits, reading.held, reading.needed, self.in_force, self.original)

    @property
    def is_half_full(self) -> bool:
        return self.reading.held > (self.in_force or math.inf) / 2

    def stop_counting(self) -> None:
        if self.kills:
            self.kills.close()
        self.kills = None


class MemoryGuard:
    """Applies `node_memory_max` to the cgroups that it is given. Its methods block."""

    def __init__(self, state: Path, systemd: Systemd, proc: Path = _PROC) -> None:
        self._systemd, self._proc = systemd, proc
        self._marker, self._store = ReleaseMarker(state), OriginalSettings(state, MEMORY_ORIGINALS)
        self._writer = MemoryWriter(self._store, systemd, log_cgroup_error)
        self._policy: Policy | None = None
        self._cgroups: ClassCgroups = {}
        self._guarded: dict[str, _GuardedCgroup] = {}
        self._sharing: dict[str, list[_GuardedCgroup]] = {}
        """The cgroups beneath each topmost class that has a limit. They are planned together."""
        self._unplanned: set[str] = set()
        self._unread: set[str] = set()
        self._is_enforcing = self._has_leftovers = False
        self._counters_max = int(OPEN_FILES_PART * resource.getrlimit(resource.RLIMIT_NOFILE)[0])
        self._rotation = itertools.count()
        self._reloaded_at, self._rereads = systemd.reloaded_at(), 0
        self._machine_kills, self._had_kills = machine_kills(proc), False

    def limits_on(self, policy: Policy, name: str) -> tuple[MemoryLimit, ...]:
        return memory_limits(policy, effective_leaf(policy, name), node_bytes(), mmap.PAGESIZE)

    def saved_original(self, path: str, kind: LimitKind) -> OriginalSetting | None:
        """What a cgroup's limit was before, if rackbank has set it."""
        return self._store.originals.get((path, kind))

    def update(
        self, policy: Policy, cgroups: ClassCgroups, busy: Set[str], *, is_enforcing: bool
    ) -> list[MemoryEvent]:
        """Makes one pass. `busy` has the paths of the cgroups that have run since the last.

        Pass the same `cgroups` while they are unchanged.
        """
        events: list[MemoryEvent] = []
        try:
            events += self._count_kills()
            self._read_due(policy, cgroups, busy, is_enforcing=is_enforcing)
            groups = [self._sharing[top] for top in sorted(self._unplanned & self._sharing.keys())]
            if is_enforcing:
                self._enforce(groups, busy)
            else:
                events += self._observe(groups)
        except (OSError, RackbankError) as error:  # The next pass tries again.
            log.warning("guarding_memory_failed", reason=str(error))
        return events

    def close(self) -> None:
        for each in self._guarded.values():
            each.stop_counting()
        self._systemd.close()

    def _read_due(
        self, policy: Policy, cgroups: ClassCgroups, busy: Set[str], *, is_enforcing: bool
    ) -> None:
        due = set()
        if (
            self._store.reload(self._marker)
            or is_enforcing != self._is_enforcing
            or self._has_reloaded()
        ):
            self._is_enforcing, self._has_leftovers, due = is_enforcing, True, set(self._guarded)
        if policy is not self._policy or cgroups is not self._cgroups:
            due |= self._follow(policy, cgroups)
        self._unplanned.update(
            self._guarded[p].limits[-1].service_class for p in due & self._guarded.keys()
        )
        if paths := list(self._guarded):
            due.update(paths[next(self._rotation) % len(paths)] for _ in range(CHECKED_PER_PASS))
        # No limit is planned from a cgroup that hasn't been read, even if the bus fails meanwhile.
        self._unread = due = (due | self._unread) & self._guarded.keys()
        for path in (due | busy) & self._guarded.keys():
            with contextlib.suppress(OSError):  # The next scan will see that it has gone.
                self._read(self._guarded[path], in_full=path in due)
        self._unread = set()

    def _observe(self, groups: Iterable[list[_GuardedCgroup]]) -> list[OverMemoryLimit]:
        self._write({})
        self._unplanned.clear()
        return [
            OverMemoryLimit(limit.service_class, held, limit.size)
            for group in groups
            for limit, held in held_by_class([each.use for each in group]).items()
            if held > limit.size
        ]

    def _has_reloaded(self) -> bool:
        """Whether systemd has just reloaded. True for two passes, as a reload takes time."""
        if self._reloaded_at != (reloaded_at := self._systemd.reloaded_at()):
            self._reloaded_at, self._rereads = reloaded_at, 2
        self._rereads -= 1
        return self._rereads >= 0

    def _follow(self, policy: Policy, cgroups: ClassCgroups) -> set[str]:
        """Takes in a new policy, or cgroups that have come or gone. Returns the new ones' paths."""
        before, self._guarded, new = self._guarded, {}, set()
        for path, (name, handle) in cgroups.items():
            known = before.get(path)
            is_same = known and (known.service_class, known.handle) == (name, handle)
            if known and is_same and policy is self._policy:
                self._guarded[path] = before.pop(path)
            elif limits := self.limits_on(policy, name):
                added = self._guarded[path] = _GuardedCgroup(name, handle, limits, limits[0])
                if known and known.handle == handle:
                    added.kills, known.kills = known.kills, None
                new.add(path)
        for each in before.values():
            each.stop_counting()
            self._unplanned.add(each.limits[-1].service_class)
            self._has_leftovers = True
        sharing = defaultdict(list)
        for each in self._guarded.values():
            sharing[each.limits[-1].service_class].append(each)
        self._policy, self._cgroups, self._sharing = policy, cgroups, dict(sharing)
        return new

    def _read(self, guarded: _GuardedCgroup, *, in_full: bool) -> None:
        handle, before = guarded.handle, guarded.reading
        cgroup, top = handle.cgroup, guarded.limits[-1].service_class
        if in_full:
            found = self._writer.limits_of(handle) if self._is_enforcing else (None, None)
            if found != (guarded.in_force, guarded.original):
                guarded.in_force, guarded.original = found
                self._unplanned.add(top)
            if not guarded.in_force:
                guarded.stop_counting()
            if not has_limit_file(cgroup.version, cgroup.cpu, "memory"):
                return  # systemd turns the controller on when it is given the limit.
        else:
            # In a cgroup that is full of cache, what is held can change while the usage doesn't.
            usage = read_usage(cgroup)
            if abs(usage - before.usage) < MIB and usage < (guarded.in_force or math.inf) / 2:
                return
        reading = guarded.reading = read_memory(cgroup)
        if reading.held >> 20 != before.held >> 20 or reading.needed >> 20 != before.needed >> 20:
            self._unplanned.add(top)
        if guarded.in_force:
            self._start_counting(guarded)
        if not guarded.is_half_full:
            guarded.largest, guarded.looked_at_held = None, 0
        elif abs(reading.held - guarded.looked_at_held) > LOOK_AGAIN_PART * reading.held:
            guarded.largest = largest_process(cgroup, self._proc)
            guarded.looked_at_held = reading.held

    def _enforce(self, groups: Iterable[list[_GuardedCgroup]], busy: Set[str]) -> None:
        sizes: dict[_GuardedCgroup, int | None] = {}
        idle_writes, unfinished = 0, set()
        for group in groups:
            top = group[0].limits[-1].service_class
            for each, plan in zip(group, plan_limits([e.use for e in group]), strict=True):
                each.cause = plan.cause
                is_saved = (each.handle.path, "memory") in self._store.originals
                if plan.size == each.in_force and (plan.size or not is_saved):
                    continue
                unfinished.add(top)
                if plan.size and plan.size < (each.in_force or math.inf):
                    is_idle = each.in_force and each.handle.path not in busy
                    can_wait = is_idle and plan.size < min(limit.size for limit in each.limits)
                    if can_wait and (idle_writes := idle_writes + 1) > IDLE_WRITES_PER_PASS:
                        continue
                    if (size := self._lowered(each, plan.size)) and size != each.in_force:
                        sizes[each] = size
                else:
                    sizes[each] = plan.size
                    self._has_leftovers |= plan.size is None
                if len(sizes) >= WRITES_PER_BATCH:
                    self._write(sizes)
                    sizes = {}
        self._write(sizes)
        self._unplanned = unfinished

    def _lowered(self, guarded: _GuardedCgroup, size: int) -> int | None:
        """The nearest limit that is safe now. None if the cgroup can't have one."""
        cgroup = guarded.handle.cgroup
        if not has_limit_file(cgroup.version, cgroup.cpu, "memory"):
            return size if guarded.handle.unit else None
        try:
            size = make_room(cgroup, size)
            # That took time, and the plan may be from an old reading.
            now = read_memory(cgroup)
            if now.needed > guarded.reading.needed:
                alone = (MemoryLimit(guarded.service_class, size),)
                use = replace(guarded.use, limits=alone, needed=now.needed, original=None)
                size = plan_limits([use])[0].size or size
            guarded.reading = now
        except OSError as error:
            if Path(cgroup.cpu).exists():
                log.warning("enforcing_failed", cgroup=guarded.handle.path, reason=str(error))
            return None
        return size if size < (guarded.in_force or guarded.original or math.inf) else None

    def _write(self, sizes: Mapping[_GuardedCgroup, int | None]) -> None:
        """Sets these limits, where None is the original, and puts back those no longer needed."""
        by_handle = {each.handle: size for each, size in sizes.items() if size}
        if not (by_handle or (self._has_leftovers and self._store.originals)):
            self._has_leftovers = False
            return
        with self._marker.write_lock():
            self._store.reload(self._marker)
            if self._marker.is_set():
                by_handle = {}
            for handle in self._writer.write_limits(by_handle):
                guarded = self._guarded[handle.path]
                guarded.in_force = by_handle[handle]
                with contextlib.suppress(OSError):
                    self._start_counting(guarded)
            kept = set(self._guarded) if self._is_enforcing else set()
            for each in (each for each, size in sizes.items() if size is None):
                kept.discard(each.handle.path)
                each.in_force = None
                each.stop_counting()
            self._writer.restore_all_but(kept)
            self._has_leftovers = any(path not in kept for path, _ in self._store.originals)

    def _start_counting(self, guarded: _GuardedCgroup) -> None:
        """Starts a `KillCounter` for a cgroup that has none.

        On v1 each keeps a file open. When those run short, the emptiest cgroup loses its counter.
        """
        if guarded.kills:
            return
        if guarded.handle.cgroup.version == 1 and len(self._guarded) > self._counters_max:
            counting = [each for each in self._guarded.values() if each.kills]
            if len(counting) >= self._counters_max:
                min(counting, key=lambda each: each.reading.held).stop_counting()
        guarded.kills = KillCounter(guarded.handle.cgroup)

    def _count_kills(self) -> list[KilledForMemory]:
        """The new OOM kills. Cgroups are read only for two passes after the machine has one."""
        before, self._machine_kills = self._machine_kills, machine_kills(self._proc)
        total, had_kills = self._machine_kills - before, self._had_kills
        self._had_kills = total > 0
        events, vanished = [], []
        for each in self._guarded.values() if total or had_kills else ():
            try:
                if each.kills and (count := each.kills.count(total)):
                    events.append(_killed(each, count))
            except OSError:
                each.stop_counting()
                vanished.append(each)
        # A service ends with its victim, and its counters go too.
        unexplained = max(0, total - sum(each.count for each in events))
        return events + [_killed(each, 1) for each in vanished if each.is_half_full][:unexplained]


def _killed(guarded: _GuardedCgroup, count: int) -> KilledForMemory:
    largest, guarded.largest = guarded.largest, None
    login = _LOGIN.fullmatch(guarded.handle.path)
    event = KilledForMemory(guarded.service_class, count, guarded.cause.size)
    # A smaller one may have been overtaken since it was noted.
    if largest and largest.size > (guarded.in_force or 0) / 3 and largest.has_ended():
        event = replace(event, command=largest.command, uid=largest.uid)
    return replace(event, uid=int(login[1])) if login else event
