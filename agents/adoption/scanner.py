"""Scans this machine's cgroups, and finds the user who runs each. It changes nothing.

A scan reads only what may have changed, and shares the rest of its tree with the scan before.
"""

import os
import re
import time
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Self

from rackbank.agents.adoption.owners import sole_user, uids_in
from rackbank.agents.adoption.workloads import WorkloadSource
from rackbank.agents.cgroups.cgroup import Cgroup, find_cgroup, subfolders
from rackbank.agents.cgroups.home import has_systemd
from rackbank.agents.directory import FIRST_ANSWER_S, directory
from rackbank.policy import matching
from rackbank.policy.match_rules import UNIT_SUFFIXES
from rackbank.policy.matching import CgroupTree, cgroup_contains, cgroup_name, cgroup_parent
from rackbank.policy.owners import Owner

NEW_LOGIN_S = 5.0
"""A new login's user is looked up again if the cached entry is older, since uids are reused."""

_USER_SLICE = re.compile(r"user-([0-9]{1,10})\.slice")
"""systemd keeps each user's logins in such a slice, which names the user."""

CGROUPS_MAX = 10_000
DEPTH_MAX = 16
NEW_CGROUP_SCANS = 8
"""A new cgroup's owner is read in this many scans, since services often start as root."""
SCANS_PER_RECHECK = 60
BATCHED_SCANS = 6
"""Rechecks are batched into one scan in this many, as each also rebuilds its parents' trees."""
SCANS_PER_LOGIN_RECHECK = 600
"""A login's name says whose it is, so there is little to read again."""
SCANS_PER_USER_RECHECK = 20
_OWN_NAMES = re.compile(r"rackbank\.slice|rackbank-[0-9a-f]{8}-.+")


def inode_of(cgroup: Cgroup) -> int:
    return os.stat(cgroup.cpu).st_ino  # noqa: PTH116


@dataclass(frozen=True, slots=True)
class CgroupHandle:
    """A cgroup that a scan found: its path as in /proc/PID/cgroup, and how to write it."""

    path: str
    inode: int
    cgroup: Cgroup
    unit: str | None
    """The unit's name, if systemd writes the cgroup's files."""


@dataclass(slots=True)
class _ScanEntry:
    """What the scanner remembers about a cgroup, so that most scans need not read its files."""

    handle: CgroupHandle
    skip_reason: str | None = None
    uids: set[int] | None = None
    """The host's users who last had processes in it. None until a process has been seen."""
    awaits_owner: bool = False
    has_processes: bool | None = None
    found_in: int = 0
    """The number of the regular scan in or after which the cgroup was found."""
    is_login: bool = False
    """Whether the cgroup is a user's slice, or lies in one."""
    uid: int | None = None
    source: WorkloadSource | None = None
    """For a cgroup of another scheduler's, whose pods or jobs the policy tells apart."""
    children: dict[str, "_ScanEntry"] = field(default_factory=dict)
    tree: CgroupTree | None = None
    """The result of the last visit."""


class CgroupScanner:
    """Walks the cgroups beneath one root, and describes them as a `CgroupTree` for matching."""

    def __init__(
        self, path: str, root: Cgroup, *, has_systemd: bool, own: Iterable[Cgroup] = ()
    ) -> None:
        """`own` lists the cgroups that are rackbank's or hold this agent. They are skipped."""
        self.path, self.root = path, root
        self._has_systemd = has_systemd and root.version == 2
        self._own = [*filter(None, map(self.path_of, own))]
        self._with_owners = self.is_truncated = False
        self._scans = self._users_version = self._sources_version = 0
        self._sources: Sequence[WorkloadSource] = ()
        self._reset()

    def _reset(self) -> None:
        self._top = _ScanEntry(CgroupHandle(self.path, 0, self.root, None))
        self._entries: dict[str, _ScanEntry] = {}
        self._handles: dict[str, CgroupHandle] | None = None
        self._parents: dict[int, str] = {}
        """The cgroups whose children are scanned, by inode."""
        self._young: set[str] = set()
        self._pending: set[str] = set()
        """The cgroups whose users the directory has yet to name."""
        self._rotation: list[str] = []
        self._due: set[str] = set()
        """The cgroups whose files the present scan reads again."""
        self._failed: set[str] = set()
        """The cgroups with a child that couldn't be read."""

    @classmethod
    def of_this_machine(cls, path: str, own: Iterable[Cgroup] = ()) -> Self:
        return cls(path, find_cgroup(path=path), has_systemd=has_systemd(), own=own)

    def use_sources(self, sources: Sequence[WorkloadSource]) -> None:
        """Makes later scans find the pods or jobs inside these schedulers' cgroups."""
        if sources or self._sources:
            self._sources = sources
            self._reset()

    def source_of(self, path: str) -> WorkloadSource | None:
        """The source whose root is this cgroup, or lies above it."""
        while self._sources and path not in (self.path, "/"):
            if source := next((each for each in self._sources if each.is_root(path)), None):
                return source
            path = cgroup_parent(path)
        return None

    def path_of(self, cgroup: Cgroup) -> str | None:
        """The path of a cgroup, or None if it doesn't lie beneath the root."""
        beneath = cgroup.cpu.removeprefix(self.root.cpu)
        is_beneath = beneath.startswith("/") and beneath != cgroup.cpu
        return self.path.rstrip("/") + beneath if is_beneath else None

    def scan(
        self,
        *,
        with_owners: bool,
        is_extra: bool = False,
        quiet: Set[int] = frozenset(),
        wait_for_sources: bool = False,
    ) -> tuple[CgroupTree, dict[str, CgroupHandle]]:
        """The tree and its handles, which are the last scan's own objects if nothing has changed.

        An extra scan, between two periods' own, doesn't make cgroups any older. `quiet` has the
        inodes of cgroups that are known to have kept their children. Only the first scan waits,
        briefly, for the user directory. `wait_for_sources` also waits for pods and jobs to be
        identified, for a command that scans just once.
        """
        if with_owners != self._with_owners:
            self._with_owners = with_owners
            self._reset()
        quiet = frozenset() if self.is_truncated else quiet
        unsure = self._failed | {self._parents[inode] for inode in self._parents.keys() - quiet}
        self._failed, self.is_truncated = set(), False
        self._due = self._young | (set() if is_extra else self._next_to_recheck())
        tree = self._walk(self._relist(unsure))
        self._due = set()
        for source in self._sources if wait_for_sources else ():
            source.wait()
            tree = self._walk(())
        deadline = time.monotonic() + FIRST_ANSWER_S
        while not self._scans and self._pending and time.monotonic() < deadline:
            time.sleep(0.01)
            tree = self._walk(())
        self._scans += not is_extra
        if self._handles is None:
            self._handles = {path: entry.handle for path, entry in self._entries.items()}
        return tree, self._handles

    def owner_by_name(self, path: str) -> tuple[bool, Owner | None]:
        """Whether a cgroup's path settles whose it is, and the owner that a scan would give it."""
        if (uid := self.login_user(path)) is not None:
            owner = new_login_owner(uid) if self._with_owners else None
            return owner is not None or not self._with_owners, owner
        above = (p for p in map(str, PurePosixPath(path).parents) if p in self._entries)
        is_in_login = any(self.login_user(each) is not None for each in above)
        return is_in_login or path.endswith(".slice") or not _has_one_owner(path), None

    def awaits_owner(self, path: str) -> bool:
        """Whether a scanned cgroup's processes say whose it is, and none has been seen yet."""
        return path in self._entries and self._entries[path].awaits_owner

    def login_user(self, path: str) -> int | None:
        """The uid in a `user-N.slice`. One beneath anything but slices is a container's: None."""
        if not (login := _USER_SLICE.fullmatch(cgroup_name(path))):
            return None
        names = path.removeprefix(self.path).strip("/").split("/")
        return int(login[1]) if all(name.endswith(".slice") for name in names) else None

    def _next_to_recheck(self) -> set[str]:
        if (turn := self._scans % SCANS_PER_RECHECK) == 0 or self._scans == 1:
            self._rotation = [path for path, each in self._entries.items() if not each.is_login]
        turns = range(turn, turn + BATCHED_SCANS) if turn % BATCHED_SCANS == 0 else ()
        due = {path for each in turns for path in self._rotation[each::SCANS_PER_RECHECK]}
        if turn == 0:
            rounds = SCANS_PER_LOGIN_RECHECK // SCANS_PER_RECHECK
            logins = [path for path, each in self._entries.items() if each.is_login]
            due.update(logins[self._scans // SCANS_PER_RECHECK % rounds :: rounds])
        return due

    def _changed_owners(self) -> list[str]:
        """The cgroups whose users' names or groups have changed. Asking keeps the names fresh."""
        before, self._users_version = self._users_version, directory.version()
        is_due = before != self._users_version or self._scans % SCANS_PER_USER_RECHECK == 0
        return [
            path
            for path, each in (self._entries.items() if is_due else ())
            if each.uid is not None and each.tree and each.tree.owner != directory.owner(each.uid)
        ]

    def _changed_workloads(self) -> list[str]:
        """The paths of all pods and jobs, if a source has changed since the last call."""
        before, self._sources_version = (
            self._sources_version,
            sum(e.version() for e in self._sources),
        )
        entries = self._entries.items() if before != self._sources_version else ()
        return [path for path, each in entries if each.source and each.source.is_workload(path)]

    def _relist(self, paths: set[str]) -> list[str]:
        """Lists these cgroups' children again, and returns the cgroups where that changed any."""
        changed = []
        for path in sorted(paths):
            entry = self._top if path == self.path else self._entries.get(path)
            try:
                if entry and self._list_children(entry):
                    changed.append(path)
            except OSError:  # Its parent's list will show whether it has gone.
                if entry is self._top:
                    raise
                self._failed |= {path, cgroup_parent(path)}
        return changed

    def _walk(self, changed: Iterable[str]) -> CgroupTree:
        """Visits the cgroups that have changed or are due, and those above them."""
        self._to_visit = set[str]()
        renamed = self._changed_owners() if self._with_owners else ()
        for path in (*changed, *self._due, *self._pending, *renamed, *self._changed_workloads()):
            while path not in self._to_visit:
                self._to_visit.add(path)
                path = cgroup_parent(path)
        top = self._top
        if top.tree is None or self._to_visit:
            tree = CgroupTree(self.path, self._children(top, None))
            top.tree = top.tree if top.tree and top.tree == tree else tree
        return top.tree

    def _children(self, parent: _ScanEntry, login_user: int | None) -> tuple[CgroupTree, ...]:
        handle, trees = parent.handle, []
        if handle.inode not in self._parents:
            self._list_children(parent)
        for name, entry in list(parent.children.items()):
            try:
                is_known = entry.tree and entry.handle.path not in self._to_visit
                trees.append(
                    entry.tree if entry.tree and is_known else self._visit(entry, login_user)
                )
            except OSError:  # The cgroup has just gone, or can't be read just now.
                self._remove(parent.children.pop(name))
                self._failed.add(handle.path)
        return tuple(trees)

    def _list_children(self, parent: _ScanEntry) -> bool:
        """Returns whether any child has come or gone."""
        handle, children, has_new = parent.handle, {}, False
        for folder in sorted(subfolders(handle.cgroup.cpu), key=lambda folder: folder.name):
            entry = parent.children.get(folder.name)
            if entry and entry.handle.inode == folder.inode():
                children[folder.name] = parent.children.pop(folder.name)
            elif len(self._entries) >= CGROUPS_MAX:
                self.is_truncated = True
            else:
                if entry:
                    self._remove(parent.children.pop(folder.name))
                children[folder.name] = self._add(handle, folder.name, folder.inode())
                has_new = True
        gone, parent.children = parent.children, children
        for entry in gone.values():
            self._remove(entry)
        if parent is self._top:
            parent.handle = CgroupHandle(self.path, inode_of(self.root), self.root, None)
        self._parents[parent.handle.inode] = handle.path
        return has_new or bool(gone)

    def _add(self, parent: CgroupHandle, name: str, inode: int) -> _ScanEntry:
        path = f"{parent.path.rstrip('/')}/{name}"
        entry = _ScanEntry(self._new_handle(path, inode, parent.cgroup.child(name)))
        entry.found_in, entry.source = self._scans, self.source_of(path)
        if name.isprintable():
            self._entries[path], self._handles = entry, None
        else:
            escaped = repr(os.fsencode(path))[2:-1]
            entry.tree = CgroupTree(escaped, skip_reason="its name isn't plain text")
        return entry

    def _remove(self, entry: _ScanEntry) -> None:
        self._remove_children(entry)
        self._young.discard(entry.handle.path)
        self._pending.discard(entry.handle.path)
        self._entries.pop(entry.handle.path, None)
        self._handles = None

    def _remove_children(self, entry: _ScanEntry) -> None:
        self._parents.pop(entry.handle.inode, None)
        while entry.children:
            self._remove(entry.children.popitem()[1])

    def _visit(self, entry: _ScanEntry, login_user: int | None) -> CgroupTree:
        path = entry.handle.path
        if is_due := entry.tree is None or path in self._due:
            entry.skip_reason = self._skip_reason(entry.handle, entry.source)
        source = entry.source if entry.source and entry.source.is_workload(path) else None
        if entry.skip_reason:
            self._remove_children(entry)
            work = source.describe(path, None).workload if source else None
            entry.uid, tree = None, CgroupTree(path, skip_reason=entry.skip_reason, workload=work)
        elif source:
            tree = source.describe(path, entry.handle.cgroup)
            entry.uid = tree.owner.user.id if tree.owner else None
            if tree.quota_on_children:
                tree = replace(tree, children=self._children(entry, None))
            else:
                self._remove_children(entry)
        else:
            tree = self._describe(entry, login_user, is_due=is_due)
        entry.is_login = not entry.skip_reason and bool(login_user or self.login_user(path))
        is_young = self._scans + 1 < entry.found_in + NEW_CGROUP_SCANS and not entry.is_login
        (self._young.add if is_young else self._young.discard)(path)
        is_pending = tree.is_pending or tree.pending_uid is not None
        (self._pending.add if is_pending else self._pending.discard)(path)
        entry.tree = entry.tree if entry.tree and entry.tree == tree else tree
        return entry.tree

    def _describe(self, entry: _ScanEntry, login_user: int | None, *, is_due: bool) -> CgroupTree:
        handle = entry.handle
        uid, children = self.login_user(handle.path), tuple[CgroupTree, ...]()
        if source := entry.source:  # A pod's container counts as a whole.
            is_divisible = not source.is_workload(cgroup_parent(handle.path))
        else:
            is_divisible = not matching.is_indivisible(handle.path)
        if is_divisible and handle.path.count("/") < DEPTH_MAX:
            children = self._children(entry, login_user if uid is None else uid)
        if uid is None and login_user is None and not children and self._with_owners:
            # A cgroup that has emptied stays its last user's.
            if is_due and _has_one_owner(handle.path) and not entry.source:
                found = uids_in(handle.cgroup)
                entry.uids = entry.uids if found is None else found
                entry.awaits_owner = entry.uids is None and not handle.path.endswith(".slice")
            uid = sole_user(entry.uids) if entry.uids else None
        is_v1_parent = bool(children) and handle.cgroup.version == 1
        if is_v1_parent and (is_due or entry.has_processes is None):
            entry.has_processes = bool(handle.cgroup.pids())  # Children's quotas would miss these.
        by_child = is_v1_parent and not entry.has_processes
        entry.uid, owner = uid if self._with_owners else None, None
        if entry.uid is not None:
            is_new = self._scans > 0 and not (entry.tree and entry.tree.owner)
            is_new_login = is_new and self.login_user(handle.path) is not None
            owner = new_login_owner(entry.uid) if is_new_login else directory.owner(entry.uid)
        elif login_user is not None and self._with_owners and entry.tree is None:
            directory.owner(login_user, NEW_LOGIN_S)  # The user may have joined a group.
        pending_uid = None if owner else entry.uid
        return CgroupTree(handle.path, children, owner, None, by_child, pending_uid)

    def _new_handle(self, path: str, inode: int, cgroup: Cgroup) -> CgroupHandle:
        *above, name = path.strip("/").split("/")
        is_unit = name.endswith(UNIT_SUFFIXES) and all(n.endswith(".slice") for n in above)
        # The kubelet undoes what is set through systemd too, which would only add to the cost.
        is_unit = is_unit and not any(map(matching.is_pods_root, above))
        unit = cgroup_name(path) if is_unit and self._has_systemd else None
        return CgroupHandle(path, inode, cgroup, unit)

    def _skip_reason(self, handle: CgroupHandle, source: WorkloadSource | None) -> str | None:
        """Why rackbank can't control a cgroup, if it can't."""
        path, cgroup, name = handle.path, handle.cgroup, cgroup_name(handle.path)
        holds_own = any(cgroup_contains(path, own) for own in self._own)
        is_own = path in self._own or _OWN_NAMES.fullmatch(name)
        is_whole = source.is_workload(path) if source else matching.is_indivisible(path)
        if is_own or (holds_own and is_whole):
            return "it is rackbank's own, or holds the agent"
        if name == "init.scope":
            return "it is systemd itself"
        if not os.access(cgroup.accounting, os.F_OK):
            return "it has no cpuacct cgroup, so its usage can't be read"
        if not (handle.unit or cgroup.has_weight()):
            return "its parent doesn't pass the cpu controller down, so it can have no weight"
        if cgroup.is_idle_class():
            return "cpu.idle is set, so it runs only when nothing else would"
        return None


def new_login_owner(uid: int) -> Owner | None:
    """The user of a new login, or None while the directory's answer is awaited."""
    owner = directory.owner(uid, NEW_LOGIN_S)
    return None if directory.is_awaited(uid) else owner


def _has_one_owner(path: str) -> bool:
    """Whether the user ids of a cgroup's processes may make it one of the host's users'."""
    return not (matching.is_self_managed(path) or matching.is_container(path))
