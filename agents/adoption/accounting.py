"""CPU accounting for bills: each class's time in the adopted subtree, as cgroups come and go.

Weights go to the fewest units, but time is counted for every scanned cgroup. So a reading doesn't
depend on how a policy groups them, and a parent's counter gives the time of children that have
gone. `agents/cgroups/counters.py` has the arithmetic.

A cgroup's class may depend on an answer that hasn't come yet, from the user directory, the API
server or Slurm. Its time is then counted under a placeholder, and billed when the answer comes.
"""

import contextlib
import time
from collections.abc import Mapping

from rackbank.agents.adoption.scanner import CgroupHandle, CgroupScanner, inode_of, new_login_owner
from rackbank.agents.adoption.watcher import CgroupWatcher
from rackbank.agents.cgroups.counters import (
    NONE_IS_NEW,
    UNKNOWN,
    CgroupCounter,
    Charge,
    CpuCounters,
    charges,
    common_class,
)
from rackbank.policy.matching import (
    CgroupMatcher,
    CgroupTree,
    cgroup_parent,
    has_match_rules,
)

READING_CPUS_MAX = 0.0015
"""While no cgroup comes, goes or changes, readings are spaced to take no more CPU than this."""
READING_S_MAX = 10.0
"""However many cgroups there are, they are read this often."""
PENDING_S_MAX = 600.0
"""Time stays under a placeholder for at most this long. It is then billed as unknown."""
_PLACEHOLDER_PREFIX = "?"
_WORKLOAD = -1
"""In place of a uid, in the placeholder of a pod or a job."""


class CpuAccounting:
    """Reads the counters of all scanned cgroups, and adds what they gained to their classes.

    `read` blocks. Other threads may look at `counters` and `unmetered_s`, which it replaces.
    """

    def __init__(self, scanner: CgroupScanner) -> None:
        self._scanner, self.watcher = scanner, CgroupWatcher()
        self.counters = CpuCounters({}, NONE_IS_NEW, {})
        self._counters = self.counters
        """The same, with placeholders where `counters` has `UNKNOWN`."""
        self._pending: dict[str, tuple[float, float]] = {}
        """By placeholder: when it first had time to bill, and the CPU-seconds so far."""
        self.unmetered_s: Mapping[str, float] = {}
        """By class, the time of ended cgroups that no unit's meter saw, since the start."""
        self._matcher: CgroupMatcher | None = None
        self._latest = _Reading(scanner, {}, {}, {})
        self._before_meter: dict[int, tuple[str, float]] = {}
        """The time that cgroups used before they had a meter, by inode."""
        self._highest_inode = 0
        self._tree: CgroupTree | None = None
        self._due_at = 0.0

    def is_due(self, matcher: CgroupMatcher, tree: CgroupTree) -> bool:
        is_changed = matcher is not self._matcher or tree is not self._tree
        return is_changed or time.monotonic() >= self._due_at or self.watcher.has_events()

    def read(
        self,
        matcher: CgroupMatcher,
        tree: CgroupTree,
        handles: Mapping[str, CgroupHandle],
        metered_s: Mapping[int, float],
    ) -> None:
        """`matcher` has assigned the tree. `metered_s` has each meter's last reading, by inode."""
        before, began_s = self._counters, time.thread_time()
        # The first reading is needed under any policy, to close the previous agent's accounts.
        if self._matcher and not has_match_rules(matcher.policy):
            self._reset()
            return
        reading = _Reading(self._scanner, handles, matcher.classes, before.totals)
        reading.add_tree(tree, matcher)
        watched = set(self.watcher.watches)
        created = self.watcher.created()
        self.watcher.watch(reading.parents if has_match_rules(matcher.policy) else {})
        seen: dict[int, set[str | None]] = {inode: set() for inode in watched}
        for (parent, name), count in (created or {}).items():
            self._note_child(reading, matcher, parent, name, count, seen)
        for inode in watched if created is None else ():
            seen[inode].add(UNKNOWN)
        reading.find_processes(seen, self._latest)
        if matcher is self._matcher:
            before = self._backdated(before, reading)
        # One scan late, as a scan can pass a place just before a cgroup is created there.
        newest = self._highest_inode or max(reading.totals, default=0)
        self._highest_inode = max([newest, *reading.totals])
        after = CpuCounters(reading.totals, newest)
        before, metered = _with_last_readings(before, after, metered_s)
        found = [each for each in charges(before, after, seen) if each.service_class]
        self._count_unmetered(found, before, after, metered_s)
        found += metered
        billed_s = dict(before.billed_s or {})
        for each in found:
            if each.service_class and each.service_class.startswith(_PLACEHOLDER_PREFIX):
                since, pending_s = self._pending.get(each.service_class, (time.monotonic(), 0.0))
                self._pending[each.service_class] = since, pending_s + each.seconds
            else:
                _add(billed_s, each.service_class, each.seconds)
        self._bill_resolved(matcher, billed_s)
        self._matcher, self._tree, self._latest = matcher, tree, reading
        pause_s = (time.thread_time() - began_s) / READING_CPUS_MAX
        self._due_at = time.monotonic() + min(pause_s, READING_S_MAX)
        self._counters = after._replace(billed_s=billed_s)
        unknown = {i: after.totals[i]._replace(service_class=UNKNOWN) for i in reading.pending}
        self.counters = self._counters._replace(totals=after.totals | unknown)

    def bill_pending(self) -> None:
        """Bills all placeholders' time as unknown, as when the agent stops."""
        billed_s = dict(self.counters.billed_s or {})
        while self._pending:
            _add(billed_s, UNKNOWN, self._pending.popitem()[1][1])
        self._counters = self._counters._replace(billed_s=billed_s)
        self.counters = self.counters._replace(billed_s=billed_s)

    def _bill_resolved(self, matcher: CgroupMatcher, billed_s: dict[str, float]) -> None:
        """Bills the time of each placeholder whose class is now known, or that has timed out."""
        for placeholder, (since, pending_s) in list(self._pending.items()):
            text = placeholder.removeprefix(_PLACEHOLDER_PREFIX)
            uid, _, path = text.replace("\0", "/").partition(" ")
            is_known, name = self._resolve(matcher, path, int(uid))
            if is_known or time.monotonic() - since > PENDING_S_MAX:
                del self._pending[placeholder]
                _add(billed_s, name if is_known else UNKNOWN, pending_s)

    def _resolve(self, matcher: CgroupMatcher, path: str, uid: int) -> tuple[bool, str | None]:
        """Whether a pending cgroup's owner is known by now, and if so its class."""
        if uid != _WORKLOAD:
            owner = new_login_owner(uid)
            return owner is not None, matcher.class_of(path, owner) if owner else None
        source = self._scanner.source_of(path)
        if source is None or (found := source.describe(path, None)).is_pending:
            return False, None
        return True, matcher.class_of_workload(found)

    def _reset(self) -> None:
        self.bill_pending()
        self.watcher.watch({})
        self.watcher.created()
        self._before_meter, self._tree = {}, None
        self.counters = self._counters = CpuCounters({}, NONE_IS_NEW, self.counters.billed_s)
        self._latest, self._highest_inode = _Reading(self._scanner, {}, {}, {}), 0

    def _note_child(
        self,
        reading: "_Reading",
        matcher: CgroupMatcher,
        parent: int,
        name: str,
        count: int,
        seen: dict[int, set[str | None]],
    ) -> None:
        """Accounts for `count` new cgroups of one name. The scan can have found only the last."""
        above = reading.paths.get(parent) or self._latest.paths.get(parent)
        if above is None:
            return
        path = f"{above.rstrip('/')}/{name}"
        if path not in reading.inodes and above in reading.inodes and matcher.is_divisible(above):
            reading.add_late(path, parent, matcher)
        inode = reading.inodes.get(path, 0)
        if count == (inode > 0 and inode not in self.counters.totals):
            return
        while parent and parent not in reading.totals:  # The parent has gone too.
            parent = self.counters.totals[parent].parent if parent in self.counters.totals else 0
        assigned = matcher if matcher.is_divisible(above) else None
        parents_class = (reading if above in reading.inodes else self._latest).class_of(above)
        found = _class_by_name(self._scanner, assigned, path, parents_class)
        seen.setdefault(parent, set()).add(found)

    def _backdated(self, before: CpuCounters, reading: "_Reading") -> CpuCounters:
        """`before`, with each cgroup whose user has just become known moved to that user's class.

        A service starts as root or empty, so the time since the last reading is that user's too.
        """
        totals = dict(before.totals)
        latest = self._latest
        for inode in (reading.with_user - latest.with_user | latest.ownerless) & totals.keys():
            if now := reading.totals.get(inode):
                totals[inode] = totals[inode]._replace(service_class=now.service_class)
        return before._replace(totals=totals)

    def _count_unmetered(
        self,
        found: list[Charge],
        before: CpuCounters,
        after: CpuCounters,
        metered_s: Mapping[int, float],
    ) -> None:
        """Adds to `unmetered_s` what ended cgroups used outside their meters' readings.

        A cgroup's time from before its meter is added only when it ends, or each new unit would
        begin with a false peak.
        """
        unmetered_s = dict(self.unmetered_s)
        for each in found:
            inode = each.inode
            while inode and inode not in metered_s:
                inode = after.totals[inode].parent
            if not inode and each.has_ended:
                _add(unmetered_s, each.service_class, each.seconds)
            elif not inode and each.service_class:
                _, earlier_s = self._before_meter.get(each.inode, ("", 0.0))
                self._before_meter[each.inode] = each.service_class, earlier_s + each.seconds
        for inode in before.totals.keys() - after.totals.keys():
            gone = before.totals[inode]
            _add(unmetered_s, *self._before_meter.pop(inode, (None, 0.0)))
            _add(unmetered_s, gone.service_class, gone.total_s - metered_s.get(inode, gone.total_s))
        self.unmetered_s = unmetered_s


class _Reading:
    """One pass over the counters. A parent is read first, so its residual is never too large."""

    def __init__(
        self,
        scanner: CgroupScanner,
        handles: Mapping[str, CgroupHandle],
        classes: Mapping[str, str | None],
        earlier: Mapping[int, CgroupCounter],
    ) -> None:
        self._scanner, self._handles, self._earlier = scanner, handles, earlier
        self.classes = classes
        self.totals: dict[int, CgroupCounter] = {}
        self.inodes: dict[str, int] = {}
        self.paths: dict[int, str] = {}
        self.parents: dict[int, str] = {}
        """The folders of the cgroups whose children may differ in class, by inode."""
        self.with_user: set[int] = set()
        self.ownerless: set[int] = set()
        """The cgroups in which no process has been seen yet."""
        self.pending: set[int] = set()
        """The cgroups that have a placeholder for a class."""
        self._with_children: set[int] = set()

    def add_tree(self, tree: CgroupTree, matcher: CgroupMatcher) -> None:
        root = self._scanner.root
        handle = CgroupHandle(tree.path, inode_of(root), root, None)
        self._handles = {**self._handles, tree.path: handle}
        self._visit(tree, matcher, 0, is_idle=False)

    def class_of(self, path: str) -> str | None:
        """The class of a cgroup's own processes, or the placeholder for it."""
        inode = self.inodes.get(path, 0)
        return self.totals[inode].service_class if inode in self.pending else self.classes.get(path)

    def add_late(self, path: str, parent: int, matcher: CgroupMatcher) -> None:
        """Adds a cgroup that was created after the scan, if it is still there."""
        if (above := self._handles.get(cgroup_parent(path))) is None:  # It came late too.
            return
        cgroup = above.cgroup.child(path.rpartition("/")[2])
        with contextlib.suppress(OSError):
            inode, total_s = inode_of(cgroup), cgroup.usage_s()
            found = _class_by_name(self._scanner, matcher, path, None)
            self.ownerless.add(inode)
            if found and found.startswith(_PLACEHOLDER_PREFIX):
                self.pending.add(inode)
            parent = parent if parent in self.totals else 0
            self.totals[inode], self.inodes[path] = CgroupCounter(found, total_s, parent), inode

    def find_processes(self, seen: Mapping[int, set[str | None]], latest: "_Reading") -> None:
        """Marks the parents that have processes of their own, which a slice never has."""
        inodes = self._with_children | latest._with_children | {i for i in seen if seen[i]}
        for inode in inodes & self.totals.keys() & self.paths.keys():
            if not (path := self.paths[inode]).endswith(".slice"):
                with contextlib.suppress(OSError):
                    if self._handles[path].cgroup.pids():
                        self.totals[inode] = self.totals[inode]._replace(
                            service_class=self.class_of(path), has_processes=True
                        )

    def _visit(
        self,
        tree: CgroupTree,
        matcher: CgroupMatcher,
        parent: int,
        *,
        is_idle: bool,
        pending: str | None = None,
    ) -> set[str | None]:
        """Reads a cgroup and all beneath it, and returns their classes.

        `pending` is the placeholder for their class, if a cgroup above them has one.
        """
        if tree.is_pending:
            pending = _placeholder(_WORKLOAD, tree.path)
        elif tree.pending_uid is not None and matcher.depends_on_owner(tree.path):
            pending = _placeholder(tree.pending_uid, tree.path)
        own = pending or self.classes.get(tree.path)
        if (handle := self._handles.get(tree.path)) is None:
            return {own}
        is_open = matcher.needs_owners and not tree.children and tree.path in self.classes
        if is_open and self._scanner.awaits_owner(tree.path):
            own = UNKNOWN if matcher.depends_on_owner(tree.path) else own
            self.ownerless.add(handle.inode)
        inode, earlier = handle.inode, self._earlier.get(handle.inode)
        # The machine's root also counts interrupts and the kernel's threads, which have no class.
        if is_counted := tree.path != "/":
            try:
                total_s = earlier.total_s if earlier and is_idle else handle.cgroup.usage_s()
            except OSError:
                return {own}
            if earlier and total_s < earlier.total_s:  # Another of its name has just replaced it.
                return {own}
            is_idle = bool(earlier and earlier.total_s == total_s)
            self.totals[inode] = CgroupCounter(own, total_s, parent)
            if pending:
                self.pending.add(inode)
        self.inodes[tree.path], self.paths[inode] = inode, tree.path
        if tree.pending_uid or (tree.owner and tree.owner.user.id):
            self.with_user.add(inode)
        classes = {own}
        if matcher.is_divisible(tree.path) or (pending and tree.children):
            self.parents[inode] = handle.cgroup.cpu
            for child in tree.children:
                classes |= self._visit(
                    child, matcher, inode * is_counted, is_idle=is_idle, pending=pending
                )
                self._with_children.add(inode)
        if is_counted and len(classes) > 1:
            self.totals[inode] = self.totals[inode]._replace(service_class=common_class(classes))
        return classes


def _with_last_readings(
    before: CpuCounters, after: CpuCounters, metered_s: Mapping[int, float]
) -> tuple[CpuCounters, list[Charge]]:
    """Charges the units that have ended up to their meters' last readings, which are more recent.

    Only what they used after that is left in their parent's residual, where units are mixed.
    """
    totals, found = before.totals, []
    for inode in (metered_s.keys() & totals.keys()) - after.totals.keys():
        gone = totals[inode]
        if (seconds := metered_s[inode] - gone.total_s) > 0:
            totals = dict(totals) if totals is before.totals else totals
            totals[inode] = gone._replace(carried_s=gone.carried_s - seconds)
            found.append(Charge(inode, gone.service_class, seconds, has_ended=True))
    return before._replace(totals=totals), found


def _class_by_name(
    scanner: CgroupScanner, matcher: CgroupMatcher | None, path: str, parents_class: str | None
) -> str | None:
    """The class of a cgroup whose processes were never seen. No matcher if its parent has gone."""
    if source := scanner.source_of(cgroup_parent(path)):
        if source.is_workload(cgroup_parent(path)):  # A pod's container.
            return parents_class
        return _placeholder(_WORKLOAD, path) if source.is_workload(path) else UNKNOWN
    if matcher is None:
        return parents_class
    is_known, owner = scanner.owner_by_name(path)
    if not is_known and matcher.depends_on_owner(path):
        uid = scanner.login_user(path)
        return UNKNOWN if uid is None else _placeholder(uid, path)
    return matcher.class_of(path, owner)


def _placeholder(uid: int, path: str) -> str:
    """A name for a class that isn't known yet. It has no slash, so it has no parent class."""
    return f"{_PLACEHOLDER_PREFIX}{uid} {path}".replace("/", "\0")


def _add(sums: dict[str, float], name: str | None, seconds: float) -> None:
    if name and seconds > 0 and not name.startswith(_PLACEHOLDER_PREFIX):
        sums[name] = sums.get(name, 0.0) + seconds
