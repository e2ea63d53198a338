"""Whose processes a cgroup holds.

Finds the cgroups that this machine has. It only reads.
"""

import contextlib
import grp
import os
import pwd
import re
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from rackbank.agents.cgroups.cgroup import Cgroup, find_cgroup, subfolders
from rackbank.agents.cgroups.home import has_systemd
from rackbank.policy.cgroups import (
    UNIT_SUFFIXES,
    CgroupOwner,
    CgroupTree,
    cgroup_contains,
    cgroup_name,
    is_indivisible,
    is_self_managed,
)

_SAMPLED_THREADS_MAX = 16
_LOOKUP_TIMEOUT_S = 0.25
"""A directory server may hang. Until it answers, a user is known by number alone."""
_USER_CACHE_TTL_S = 300.0
_CACHED_USERS_MAX = 10_000

_USER_SLICE = re.compile(r"user-([0-9]{1,10})\.slice")

CGROUPS_MAX = 10_000
DEPTH_MAX = 16
NEW_CGROUP_SCANS = 8
"""A new unit's owner is looked at this often, since many start as root and then become another."""
SCANS_PER_RECHECK = 60
_OWN_NAMES = re.compile(r"rackbank\.slice|rackbank-[0-9a-f]{8}-.+")


def login_uid(name: str) -> int | None:
    """systemd keeps all of a user's logins in one slice."""
    return int(found[1]) if (found := _USER_SLICE.fullmatch(name)) else None


def uid_in(cgroup: Cgroup) -> int | None:
    """The one user beside root, as a server's first process stays root. None if there are more."""
    tids, uids = cgroup.thread_ids(), set[int]()
    for tid in tids[:: len(tids) // _SAMPLED_THREADS_MAX + 1]:
        with contextlib.suppress(OSError), open(f"/proc/{tid}/status", "rb") as status:  # noqa: PTH123
            uids.update(map(int, re.findall(rb"^Uid:\s+([0-9]+)", status.read(), re.M)))
    users = uids - {0} or uids
    return users.pop() if len(users) == 1 else None


class UserCache:
    def __init__(self) -> None:
        self._owners: dict[int, CgroupOwner] = {}
        self._asked_at: dict[int, float] = {}
        self._asking = threading.Thread()

    def owner(self, uid: int) -> CgroupOwner:
        now = time.monotonic()
        if (
            now - self._asked_at.get(uid, -_USER_CACHE_TTL_S) >= _USER_CACHE_TTL_S
            and not self._asking.is_alive()
        ):
            if len(self._asked_at) >= _CACHED_USERS_MAX:
                self._asked_at, self._owners = {}, {}
            self._asked_at[uid] = now
            self._asking = threading.Thread(target=self._look_up, args=[uid], daemon=True)
            self._asking.start()
            self._asking.join(_LOOKUP_TIMEOUT_S)
        return self._owners.get(uid) or CgroupOwner((str(uid),), ())

    def _look_up(self, uid: int) -> None:
        with contextlib.suppress(KeyError, OSError, OverflowError):
            account = pwd.getpwuid(uid)
            groups = [*map(str, gids := os.getgrouplist(account.pw_name, account.pw_gid))]
            for gid in gids:
                with contextlib.suppress(KeyError):
                    groups.append(grp.getgrgid(gid).gr_name)
            self._owners[uid] = CgroupOwner((account.pw_name, str(uid)), tuple(groups))


@dataclass(frozen=True, slots=True)
class CgroupHandle:
    path: str
    inode: int
    cgroup: Cgroup
    unit: str | None
    """Its name, if systemd is the one that writes its files."""


@dataclass(slots=True)
class _ScanEntry:
    handle: CgroupHandle
    obstacle: str | None = None
    uid: int | None = None
    has_processes: bool | None = None
    age: int = 0


class CgroupScanner:
    def __init__(
        self, path: str, root: Cgroup, *, has_systemd: bool, own: Iterable[Cgroup] = ()
    ) -> None:
        """`own` are the cgroups that are rackbank's, or hold this agent."""
        self.path, self.root = path, root
        self._has_systemd = has_systemd and root.version == 2
        self._own = [*filter(None, map(self.path_of, own))]
        self._users = UserCache()
        self._known: dict[str, _ScanEntry] = {}
        self._with_owners = False
        self.is_truncated = False

    @classmethod
    def of_this_machine(cls, path: str, own: Iterable[Cgroup] = ()) -> Self:
        return cls(path, find_cgroup(path=path), has_systemd=has_systemd(), own=own)

    def path_of(self, cgroup: Cgroup) -> str | None:
        """None if it lies elsewhere."""
        beneath = cgroup.cpu.removeprefix(self.root.cpu)
        return (
            self.path.rstrip("/") + beneath
            if beneath.startswith("/") and beneath != cgroup.cpu
            else None
        )

    def scan(self, *, with_owners: bool) -> tuple[CgroupTree, dict[str, CgroupHandle]]:
        before, self._known = self._known, {}
        if with_owners != self._with_owners:
            before, self._with_owners = {}, with_owners
        self.is_truncated = False
        found = CgroupTree(self.path, self._children(self.path, self.root, before, None))
        return found, {path: known.handle for path, known in self._known.items()}

    def _children(
        self, path: str, cgroup: Cgroup, before: dict[str, _ScanEntry], login: int | None
    ) -> tuple[CgroupTree, ...]:
        children = []
        for entry in sorted(subfolders(cgroup.cpu), key=lambda entry: entry.name):
            if len(self._known) >= CGROUPS_MAX:
                self.is_truncated = True
                break
            child_path = f"{path.rstrip('/')}/{entry.name}"
            if not entry.name.isprintable():
                children.append(
                    CgroupTree(
                        repr(os.fsencode(child_path))[2:-1], skip_reason="its name isn't plain text"
                    )
                )
                continue
            known = before.get(child_path)
            if known is None or known.handle.inode != entry.inode():
                known = _ScanEntry(self._site(child_path, entry.inode(), cgroup.child(entry.name)))
            try:
                children.append(self._visit(known, before, login))
            except OSError:  # It has just gone.
                continue
            self._known[child_path] = known
        return tuple(children)

    def _visit(
        self, known: _ScanEntry, before: dict[str, _ScanEntry], login: int | None
    ) -> CgroupTree:
        site = known.handle
        is_due = known.age < NEW_CGROUP_SCANS or (known.age + site.inode) % SCANS_PER_RECHECK == 0
        known.age += 1
        if is_due:
            known.obstacle = self._obstacle(site)
        if known.obstacle:
            return CgroupTree(site.path, skip_reason=known.obstacle)
        uid, children = login_uid(cgroup_name(site.path)), tuple[CgroupTree, ...]()
        if not is_indivisible(site.path) and site.path.count("/") < DEPTH_MAX:
            children = self._children(site.path, site.cgroup, before, login if uid is None else uid)
        if uid is None and login is None and not (children or is_self_managed(site.path)):
            if is_due and self._with_owners:
                known.uid = uid_in(site.cgroup)
            uid = known.uid
        is_strict = bool(children) and site.cgroup.version == 1
        if is_strict and (is_due or known.has_processes is None):
            known.has_processes = bool(site.cgroup.pids())  # They would escape children's quotas.
        by_child = is_strict and not known.has_processes
        return CgroupTree(site.path, children, self._owner(uid), quota_on_children=by_child)

    def _owner(self, uid: int | None) -> CgroupOwner | None:
        return self._users.owner(uid) if self._with_owners and uid is not None else None

    def _site(self, path: str, inode: int, cgroup: Cgroup) -> CgroupHandle:
        *above, name = path.strip("/").split("/")
        is_unit = name.endswith(UNIT_SUFFIXES) and all(each.endswith(".slice") for each in above)
        return CgroupHandle(
            path, inode, cgroup, cgroup_name(path) if is_unit and self._has_systemd else None
        )

    def _obstacle(self, site: CgroupHandle) -> str | None:
        path, cgroup, name = site.path, site.cgroup, cgroup_name(site.path)
        is_own = any(
            path == own or (is_indivisible(path) and cgroup_contains(path, own))
            for own in self._own
        )
        if is_own or _OWN_NAMES.fullmatch(name):
            return "it is rackbank's own, or holds the agent"
        if name == "init.scope":
            return "it is systemd itself"
        if not os.access(cgroup.accounting, os.F_OK):
            return "it has no cpuacct cgroup, so its usage can't be read"
        if not (site.unit or cgroup.has_weight()):
            return "its parent doesn't pass the cpu controller down, so it can have no weight"
        if cgroup.is_idle_class():
            return "cpu.idle is set, so it runs only when nothing else would"
        return None
