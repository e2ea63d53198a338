"""Creates and removes a member's home cgroup, which holds all the work that rackbank starts.

    <home>/              default weight, so that system services keep theirs
        agent/           the agent, at a high weight; or the process that holds the scope open
        work/            has a quota only with --cpus
            class-web/
                lease-…/     one for each lease
            class-batch:etl/

Under systemd the home is a delegated scope of its own: systemd leaves what is beneath it alone,
and stopping the agent's unit doesn't stop the work. Elsewhere it lies beneath the agent's own
cgroup.
"""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from pydantic import TypeAdapter

from rackbank.agents.cgroups.cgroup import Cgroup, find_cgroup
from rackbank.agents.cgroups.enforcer import WorkRecord
from rackbank.agents.logs import log
from rackbank.common.errors import Failure
from rackbank.common.serialization import as_dict

AGENT_WEIGHT_FACTOR = 10
_SCOPE_TIMEOUT_S = 30.0
_REMOVAL_TIMEOUT_S = 10.0


@dataclass(frozen=True)
class HomeCgroup:
    """The top of one member's own cgroups. `is_scope` says whether it is a systemd scope."""

    cgroup: Cgroup
    is_scope: bool
    origin: Cgroup | None = None
    """The cgroup that this agent was in before it moved into `agent/`."""

    @property
    def agent(self) -> Cgroup:
        return self.cgroup.child("agent")

    @property
    def work(self) -> Cgroup:
        return self.cgroup.child("work")

    def record(self) -> WorkRecord:
        return {"enforcer": "cgroups", "cgroup": as_dict(self.cgroup), "is_scope": self.is_scope}

    @classmethod
    def from_record(cls, record: WorkRecord, name_prefix: str) -> Self | None:
        """The recorded home, if its name fits: a damaged record must not lead to others' work."""
        with contextlib.suppress(ValueError):
            home = TypeAdapter(cls).validate_python(record)
            return home if Path(home.cgroup.cpu).name.startswith(name_prefix) else None
        return None

    @classmethod
    def find(cls, name: str, record: WorkRecord) -> Self | None:
        """The home that an earlier agent left: where the record says, or in a usual place."""
        homes = [home] if (home := cls.from_record(record, name)) else []
        with contextlib.suppress(Failure):
            homes.append(cls(find_cgroup(path=f"/system.slice/{name}.scope"), is_scope=True))
            homes.append(cls(find_cgroup().child(name), is_scope=False))
        named = (h for h in homes if Path(h.cgroup.cpu).name in (name, f"{name}.scope"))
        return next((home for home in named if any(f.exists() for f in home.cgroup.folders)), None)

    def remove_if_empty(self) -> bool:
        for name in self.work.children():
            self.work.child(name).remove_class()
        if not self.work.remove():
            return False
        if self.is_scope:
            kill_all(self.agent)  # systemd removes a scope that has no process.
            return True
        return self.agent.remove() and self.cgroup.remove()

    def destroy(self) -> None:
        """Kills the work and removes the home. This is done only to a dev cluster."""
        deadline = time.monotonic() + _REMOVAL_TIMEOUT_S
        while not self.remove_if_empty():
            if time.monotonic() > deadline:
                raise Failure(f"{self.cgroup.cpu} still holds processes; end them, and try again")
            for cgroup in _subtree(self.work):
                kill_all(cgroup)
                cgroup.remove()
            time.sleep(0.02)


def home_name(cluster_id: str, member: str) -> str:
    return f"rackbank-{cluster_id[:8]}-{member}"


def set_up_home(name: str, parent_path: str | None, earlier: HomeCgroup | None) -> HomeCgroup:
    """Creates a home, or reuses an earlier home, and makes it ready for classes' cgroups."""
    home = earlier
    if home and parent_path and home.cgroup.parent().cpu != find_cgroup(path=parent_path).cpu:
        log.warning("cgroup_flag_ignored", reason="work still runs elsewhere", path=home.work.cpu)
    try:
        if home is None and _uses_scope(parent_path):
            home = HomeCgroup(_open_scope(name), is_scope=True)
        elif home is None:
            home = HomeCgroup(_checked_parent(parent_path).child(name), is_scope=False)
        home.cgroup.create()
        home.agent.create()
        # On v2, only a cgroup without processes can enable controllers, hence this order.
        if home.is_scope:
            for pid in home.cgroup.pids():
                home.agent.add(pid)
        else:
            home = replace(home, origin=find_cgroup())
            _move_in(home)
            home.cgroup.parent().enable_subtree_cpu()
        home.cgroup.enable_subtree_cpu()
        home.agent.set_weight(AGENT_WEIGHT_FACTOR * home.agent.default_weight)
        home.work.create()
        home.work.enable_subtree_cpu()
    except OSError as error:
        if home:
            leave_home(home)
        place = error.filename or (home.cgroup.cpu if home else "cgroups")
        raise Failure(f"{place}: {error.strerror}; {_remedy()}") from None
    return home


def check_home_parent(parent_path: str | None) -> str:
    """The folder in which `set_up_home` would create a home. Raises if that would fail."""
    if not _uses_scope(parent_path):
        parent = _checked_parent(parent_path)
    elif not (parent := find_cgroup(path="/")).has_cpu_controller():
        raise Failure(
            "systemd hasn't been given the cpu controller, so weights would do nothing; "
            "boot without cgroup_disable=cpu, or delegate it to this container"
        )
    if not os.access(parent.cpu, os.W_OK):
        raise Failure(f"{parent.cpu} can't be written; {_remedy()}")
    return parent.cpu


def leave_home(home: HomeCgroup) -> None:
    """Moves this agent out, and removes the home unless work still runs in it."""
    parent = home.cgroup.parent()
    with contextlib.suppress(OSError):
        if home.origin == parent and not parent.may_hold_processes_and_children():
            # While the parent has cpu enabled for its children, it accepts neither this agent nor
            # the next that systemd starts there. Work has no weights until the next agent runs.
            for cgroup in (*_subtree(home.cgroup), parent):
                cgroup.disable_subtree_cpu()
    if home.origin:
        with contextlib.suppress(OSError):
            home.origin.add(os.getpid())
    with contextlib.suppress(OSError):
        home.remove_if_empty()


def _move_in(home: HomeCgroup) -> None:
    try:
        home.agent.add(os.getpid())
    except PermissionError:
        # On v2, only root can cross into a delegated subtree. The agent can work from outside.
        if home.origin == home.cgroup.parent():
            raise


def _remedy() -> str:
    as_root = "as root, or " if os.geteuid() else ""
    return (
        f"run the agent {as_root}alone in a unit with Delegate=cpu, "
        "or name an empty delegated cgroup with --cgroup"
    )


def _checked_parent(path: str | None) -> Cgroup:
    parent = find_cgroup(path=path)
    if not parent.has_cpu_controller():
        raise Failure(
            f"{parent.cpu} hasn't been given the cpu controller, so weights would do nothing; "
            f"{_remedy()}"
        )
    if not parent.may_hold_processes_and_children() and parent.pids() - {os.getpid()}:
        raise Failure(
            f"{parent.cpu} holds other processes, so cgroup v2 won't let it pass the cpu "
            f"controller down; {_remedy()}"
        )
    return parent


def _uses_scope(parent_path: str | None) -> bool:
    return parent_path is None and os.geteuid() == 0 and has_systemd()


def has_systemd() -> bool:
    return Path("/run/systemd/system").is_dir()


def _open_scope(name: str) -> Cgroup:
    unit = f"{name}.scope"
    command = ["systemd-run", "--quiet", "--scope", "--collect", f"--unit={unit}"]
    command += ["--property=Delegate=yes", "--description=Work governed by rackbank"]
    command += ["--property=TasksMax=infinity"]  # The default is meant for one service.
    command, null = [*command, "sleep", "infinity"], subprocess.DEVNULL
    placeholder = subprocess.Popen(
        command, stdin=null, stdout=null, stderr=null, cwd="/", start_new_session=True
    )
    deadline = time.monotonic() + _SCOPE_TIMEOUT_S
    while placeholder.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError, Failure):
            # systemd-run becomes the command only once the scope is complete.
            if Path(f"/proc/{placeholder.pid}/comm").read_text().strip() == "sleep":
                return find_cgroup(Path(f"/proc/{placeholder.pid}"))
        time.sleep(0.01)
    placeholder.kill()
    placeholder.wait()
    raise Failure(f"systemd wouldn't start {unit}; see its journal, or name a cgroup with --cgroup")


def _subtree(cgroup: Cgroup) -> Iterator[Cgroup]:
    """Yields a cgroup and all beneath it, children before their parents."""
    for name in cgroup.children():
        yield from _subtree(cgroup.child(name))
    yield cgroup


def kill_all(cgroup: Cgroup) -> None:
    with contextlib.suppress(FileNotFoundError):
        for pid in cgroup.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
