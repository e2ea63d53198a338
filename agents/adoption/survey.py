"""Finds the cgroups that this machine has. It only reads."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from rackbank.agents.adoption.owners import UserDirectory, login_uid, uid_in
from rackbank.agents.work.cgroup import Cgroup, subfolders
from rackbank.agents.work.home import has_systemd
from rackbank.agents.work.mounts import find_cgroup
from rackbank.banking.adoption.cgroups import (
    UNIT_KINDS,
    Found,
    Owner,
    holds,
    is_closed,
    is_kept_whole,
    name_of,
)

CGROUPS_MAX = 10_000
DEPTH_MAX = 16
YOUNG_SURVEYS = 8
"""A new unit's owner is looked at this often, since many start as root and then become another."""
SURVEYS_PER_LOOK = 60
_RACKBANKS = re.compile(r"rackbank\.slice|rackbank-[0-9a-f]{8}-.+")


@dataclass(frozen=True, slots=True)
class Site:
    path: str
    inode: int
    cgroup: Cgroup
    unit: str | None
    """Its name, if systemd is the one that writes its files."""


@dataclass(slots=True)
class _Known:
    site: Site
    obstacle: str | None = None
    uid: int | None = None
    has_processes: bool | None = None
    age: int = 0


class Surveyor:
    def __init__(
        self, path: str, root: Cgroup, *, has_systemd: bool, own: Iterable[Cgroup] = ()
    ) -> None:
        """`own` are the cgroups that are rackbank's, or hold this agent."""
        self.path, self.root = path, root
        self._has_systemd = has_systemd and root.version == 2
        self._own = [*filter(None, map(self.path_of, own))]
        self._users = UserDirectory()
        self._known: dict[str, _Known] = {}
        self._with_owners = False
        self.is_cut_short = False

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

    def survey(self, *, with_owners: bool) -> tuple[Found, dict[str, Site]]:
        before, self._known = self._known, {}
        if with_owners != self._with_owners:
            before, self._with_owners = {}, with_owners
        self.is_cut_short = False
        found = Found(self.path, self._children(self.path, self.root, before, None))
        return found, {path: known.site for path, known in self._known.items()}

    def _children(
        self, path: str, cgroup: Cgroup, before: dict[str, _Known], login: int | None
    ) -> tuple[Found, ...]:
        children = []
        for entry in sorted(subfolders(cgroup.cpu), key=lambda entry: entry.name):
            if len(self._known) >= CGROUPS_MAX:
                self.is_cut_short = True
                break
            child_path = f"{path.rstrip('/')}/{entry.name}"
            if not entry.name.isprintable():
                children.append(
                    Found(repr(os.fsencode(child_path))[2:-1], obstacle="its name isn't plain text")
                )
                continue
            known = before.get(child_path)
            if known is None or known.site.inode != entry.inode():
                known = _Known(self._site(child_path, entry.inode(), cgroup.child(entry.name)))
            try:
                children.append(self._visit(known, before, login))
            except OSError:  # It has just gone.
                continue
            self._known[child_path] = known
        return tuple(children)

    def _visit(self, known: _Known, before: dict[str, _Known], login: int | None) -> Found:
        site = known.site
        is_due = known.age < YOUNG_SURVEYS or (known.age + site.inode) % SURVEYS_PER_LOOK == 0
        known.age += 1
        if is_due:
            known.obstacle = self._obstacle(site)
        if known.obstacle:
            return Found(site.path, obstacle=known.obstacle)
        uid, children = login_uid(name_of(site.path)), tuple[Found, ...]()
        if not is_closed(site.path) and site.path.count("/") < DEPTH_MAX:
            children = self._children(site.path, site.cgroup, before, login if uid is None else uid)
        if uid is None and login is None and not (children or is_kept_whole(site.path)):
            if is_due and self._with_owners:
                known.uid = uid_in(site.cgroup)
            uid = known.uid
        is_strict = bool(children) and site.cgroup.version == 1
        if is_strict and (is_due or known.has_processes is None):
            known.has_processes = bool(site.cgroup.pids())  # They would escape children's quotas.
        by_child = is_strict and not known.has_processes
        return Found(site.path, children, self._owner(uid), caps_by_child=by_child)

    def _owner(self, uid: int | None) -> Owner | None:
        return self._users.owner(uid) if self._with_owners and uid is not None else None

    def _site(self, path: str, inode: int, cgroup: Cgroup) -> Site:
        *above, name = path.strip("/").split("/")
        is_unit = name.endswith(UNIT_KINDS) and all(each.endswith(".slice") for each in above)
        return Site(path, inode, cgroup, name_of(path) if is_unit and self._has_systemd else None)

    def _obstacle(self, site: Site) -> str | None:
        path, cgroup, name = site.path, site.cgroup, name_of(site.path)
        is_own = any(path == own or (is_closed(path) and holds(path, own)) for own in self._own)
        if is_own or _RACKBANKS.fullmatch(name):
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
