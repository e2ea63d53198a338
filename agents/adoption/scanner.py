"""Scans this machine's cgroups, and finds the user who runs each. It changes nothing."""

import contextlib
import grp
import os
import pwd
import re
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Self

from rackbank.agents.adoption.owners import sole_user, uids_in
from rackbank.agents.cgroups.cgroup import Cgroup, find_cgroup, subfolders
from rackbank.agents.cgroups.home import has_systemd
from rackbank.policy import matching
from rackbank.policy.matching import CgroupTree, cgroup_contains, cgroup_name
from rackbank.policy.owners import Account, Owner

_LOOKUP_TIMEOUT_S = 0.25
"""A directory server may hang. Until it answers, a user is known by number alone."""
_USER_CACHE_TTL_S = 300.0
_CACHED_USERS_MAX = 10_000

_USER_SLICE = re.compile(r"user-([0-9]{1,10})\.slice")
"""systemd keeps each user's logins in such a slice, which names the user."""

CGROUPS_MAX = 10_000
DEPTH_MAX = 16
NEW_CGROUP_SCANS = 8
"""A new cgroup's owner is read in this many scans, since services often start as root."""
SCANS_PER_RECHECK = 60
_OWN_NAMES = re.compile(r"rackbank\.slice|rackbank-[0-9a-f]{8}-.+")


def inode_of(cgroup: Cgroup) -> int:
    return os.stat(cgroup.cpu).st_ino  # noqa: PTH116


class UserCache:
    """Looks up users' names and groups in a thread, and caches them."""

    def __init__(self) -> None:
        self._owners: dict[int, Owner] = {}
        self._looked_up_at: dict[int, float] = {}
        self._lookup = threading.Thread()

    def owner(self, uid: int) -> Owner:
        now = time.monotonic()
        is_stale = now - self._looked_up_at.get(uid, -_USER_CACHE_TTL_S) >= _USER_CACHE_TTL_S
        if is_stale and not self._lookup.is_alive():
            if len(self._looked_up_at) >= _CACHED_USERS_MAX:
                self._looked_up_at, self._owners = {}, {}
            self._looked_up_at[uid] = now
            self._lookup = threading.Thread(target=self._look_up, args=[uid], daemon=True)
            self._lookup.start()
            self._lookup.join(_LOOKUP_TIMEOUT_S)
        return self._owners.get(uid) or Owner(Account(uid))

    def _look_up(self, uid: int) -> None:
        with contextlib.suppress(KeyError, OSError, OverflowError):
            account = pwd.getpwuid(uid)
            gids = dict.fromkeys(
                [account.pw_gid, *os.getgrouplist(account.pw_name, account.pw_gid)]
            )
            groups = {gid: Account(gid) for gid in gids}
            for gid in gids:
                with contextlib.suppress(KeyError):
                    groups[gid] = Account(gid, grp.getgrgid(gid).gr_name)
            self._owners[uid] = Owner(Account(uid, account.pw_name), tuple(groups.values()))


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
    age: int = 0
    """The number of regular scans that have seen the cgroup."""


class CgroupScanner:
    """Walks the cgroups beneath one root, and describes them as a `CgroupTree` for matching."""

    def __init__(
        self, path: str, root: Cgroup, *, has_systemd: bool, own: Iterable[Cgroup] = ()
    ) -> None:
        """`own` lists the cgroups that are rackbank's or hold this agent. They are skipped."""
        self.path, self.root = path, root
        self._has_systemd = has_systemd and root.version == 2
        self._own = [*filter(None, map(self.path_of, own))]
        self._users = UserCache()
        self._entries: dict[str, _ScanEntry] = {}
        self._with_owners = self._is_extra = False
        self.is_truncated = False

    @classmethod
    def of_this_machine(cls, path: str, own: Iterable[Cgroup] = ()) -> Self:
        return cls(path, find_cgroup(path=path), has_systemd=has_systemd(), own=own)

    def path_of(self, cgroup: Cgroup) -> str | None:
        """The path of a cgroup, or None if it doesn't lie beneath the root."""
        beneath = cgroup.cpu.removeprefix(self.root.cpu)
        is_beneath = beneath.startswith("/") and beneath != cgroup.cpu
        return self.path.rstrip("/") + beneath if is_beneath else None

    def scan(
        self, *, with_owners: bool, is_extra: bool = False
    ) -> tuple[CgroupTree, dict[str, CgroupHandle]]:
        """An extra scan, between two periods' own, doesn't make cgroups any older."""
        previous, self._entries, self._is_extra = self._entries, {}, is_extra
        if with_owners != self._with_owners:
            previous, self._with_owners = {}, with_owners
        self.is_truncated = False
        tree = CgroupTree(self.path, self._children(self.path, self.root, previous, None))
        return tree, {path: entry.handle for path, entry in self._entries.items()}

    def owner_by_name(self, path: str) -> tuple[bool, Owner | None]:
        """Whether a cgroup's path settles whose it is, and the owner that a scan would give it."""
        if (uid := self._login_user(path)) is not None:
            return True, self._users.owner(uid) if self._with_owners else None
        above = (p for p in map(str, PurePosixPath(path).parents) if p in self._entries)
        is_in_login = any(self._login_user(each) is not None for each in above)
        return is_in_login or path.endswith(".slice") or not _has_one_owner(path), None

    def awaits_owner(self, path: str) -> bool:
        """Whether a scanned cgroup's processes say whose it is, and none has been seen yet."""
        return path in self._entries and self._entries[path].awaits_owner

    def _login_user(self, path: str) -> int | None:
        """Beneath anything but slices, a user's slice is that of some container's systemd."""
        if not (login := _USER_SLICE.fullmatch(cgroup_name(path))):
            return None
        names = path.removeprefix(self.path).strip("/").split("/")
        return int(login[1]) if all(name.endswith(".slice") for name in names) else None

    def _children(
        self, path: str, cgroup: Cgroup, previous: dict[str, _ScanEntry], login_user: int | None
    ) -> tuple[CgroupTree, ...]:
        children = []
        for folder in sorted(subfolders(cgroup.cpu), key=lambda folder: folder.name):
            if len(self._entries) >= CGROUPS_MAX:
                self.is_truncated = True
                break
            child_path = f"{path.rstrip('/')}/{folder.name}"
            if not folder.name.isprintable():
                escaped = repr(os.fsencode(child_path))[2:-1]
                children.append(CgroupTree(escaped, skip_reason="its name isn't plain text"))
                continue
            entry = previous.get(child_path)
            if entry is None or entry.handle.inode != folder.inode():
                handle = self._new_handle(child_path, folder.inode(), cgroup.child(folder.name))
                entry = _ScanEntry(handle)
            with contextlib.suppress(OSError):  # The cgroup has just gone.
                children.append(self._visit(entry, previous, login_user))
                self._entries[child_path] = entry
        return tuple(children)

    def _visit(
        self, entry: _ScanEntry, previous: dict[str, _ScanEntry], login_user: int | None
    ) -> CgroupTree:
        handle = entry.handle
        is_due = entry.age < NEW_CGROUP_SCANS or (entry.age + handle.inode) % SCANS_PER_RECHECK == 0
        entry.age += not self._is_extra
        if is_due:
            entry.skip_reason = self._skip_reason(handle)
        if entry.skip_reason:
            return CgroupTree(handle.path, skip_reason=entry.skip_reason)
        uid, children = self._login_user(handle.path), tuple[CgroupTree, ...]()
        if not matching.is_indivisible(handle.path) and handle.path.count("/") < DEPTH_MAX:
            user = login_user if uid is None else uid
            children = self._children(handle.path, handle.cgroup, previous, user)
        if uid is None and login_user is None and not children and self._with_owners:
            # A cgroup that has emptied stays its last user's.
            if is_due and _has_one_owner(handle.path):
                found = uids_in(handle.cgroup)
                entry.uids = entry.uids if found is None else found
                entry.awaits_owner = entry.uids is None and not handle.path.endswith(".slice")
            uid = sole_user(entry.uids) if entry.uids else None
        is_v1_parent = bool(children) and handle.cgroup.version == 1
        if is_v1_parent and (is_due or entry.has_processes is None):
            entry.has_processes = bool(handle.cgroup.pids())  # Children's quotas would miss these.
        by_child = is_v1_parent and not entry.has_processes
        owner = self._users.owner(uid) if self._with_owners and uid is not None else None
        return CgroupTree(handle.path, children, owner, quota_on_children=by_child)

    def _new_handle(self, path: str, inode: int, cgroup: Cgroup) -> CgroupHandle:
        *above, name = path.strip("/").split("/")
        is_unit = name.endswith(matching.UNIT_SUFFIXES) and all(n.endswith(".slice") for n in above)
        unit = cgroup_name(path) if is_unit and self._has_systemd else None
        return CgroupHandle(path, inode, cgroup, unit)

    def _skip_reason(self, handle: CgroupHandle) -> str | None:
        """Why rackbank can't control a cgroup, if it can't."""
        path, cgroup, name = handle.path, handle.cgroup, cgroup_name(handle.path)
        holds_own = any(cgroup_contains(path, own) for own in self._own)
        is_own = path in self._own or _OWN_NAMES.fullmatch(name)
        if is_own or (holds_own and matching.is_indivisible(path)):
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


def _has_one_owner(path: str) -> bool:
    """Whether the user ids of a cgroup's processes may make it one of the host's users'."""
    return not (matching.is_self_managed(path) or matching.is_container(path))
