"""Creates and removes a member's home cgroup, which holds all the work that rackbank starts.

    <home>/              default weight, so that system services keep theirs
        agent/           the agent, at a high weight; or the process that holds the scope open
        work/            has a quota only with --cpus
            class-web/
                lease-…/     one for each lease
                exec-…/      one for each `exec` that has a tether; see `tethers.py`
            class-batch:etl/

Under systemd the home is a delegated scope of its own: systemd leaves what is beneath it alone,
and stopping the agent's unit doesn't stop the work. Elsewhere it lies beneath the agent's own
cgroup.

A home turns on the cpu controller above it, which changes how the whole machine is scheduled. So
`plan_home` only says where the home would be, and `open_home` makes it once it is needed.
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

from rackbank.agents.cgroups.cgroup import (
    EXEC_CGROUP,
    Cgroup,
    find_cgroup,
    find_folders,
    read,
    write,
)
from rackbank.agents.cgroups.enforcer import WorkRecord
from rackbank.agents.logs import log
from rackbank.common.errors import Failure
from rackbank.common.serialization import as_dict

AGENT_WEIGHT_FACTOR = 10
LEASE_PREFIX = "lease-"
_DELEGATED = "cpu cpuacct memory pids"
"""Never cpuset: before Linux 6.2, turning that on resets every task's affinity."""
_MOVE_ATTEMPTS = 20
_SCOPE_REMOVAL_S = 2.0
_SCOPE_TIMEOUT_S = 30.0
_REMOVAL_TIMEOUT_S = 10.0


@dataclass(frozen=True)
class HomeCgroup:
    """The top of one member's own cgroups. `is_scope` says whether it is a systemd scope."""

    cgroup: Cgroup
    is_scope: bool
    origin: Cgroup | None = None
    """The cgroup that this agent was in before it moved into `agent/`."""
    parent_had_cpu: bool = True
    """Whether the parent passed the cpu controller down before the home was made."""

    @property
    def agent(self) -> Cgroup:
        return self.cgroup.child("agent")

    @property
    def work(self) -> Cgroup:
        return self.cgroup.child("work")

    def record(self) -> WorkRecord:
        place = {"cgroup": as_dict(self.cgroup), "is_scope": self.is_scope}
        return {"enforcer": "cgroups", **place, "parent_had_cpu": self.parent_had_cpu}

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
            homes.append(cls(_scope_cgroup(name), is_scope=True))
            homes.append(cls(find_cgroup().child(name), is_scope=False))
        named = (h for h in homes if Path(h.cgroup.cpu).name in (name, f"{name}.scope"))
        return next((home for home in named if any(f.exists() for f in home.cgroup.folders)), None)

    def enable_beneath(self, service_class: Cgroup, controller: str) -> bool:
        """Enables a v2 controller beneath a class's cgroup. Returns whether that worked.

        Such a cgroup can't have processes of its own, so those are first moved to a child cgroup.
        """
        if _passes_down(service_class, controller):
            return True
        if controller not in read(f"{self.cgroup.cpu}/cgroup.controllers").split():
            return False
        for cgroup in (self.cgroup, self.work):
            write(f"{cgroup.cpu}/cgroup.subtree_control", f"+{controller}")
        (exec_cgroup := service_class.child(EXEC_CGROUP)).create()
        for _ in range(_MOVE_ATTEMPTS):  # The processes may be forking meanwhile.
            if not (pids := service_class.pids()):
                write(f"{service_class.cpu}/cgroup.subtree_control", f"+{controller}")
                return True
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    exec_cgroup.add(pid)
        return False

    def memory_v1(self) -> str | None:
        """The folder for this member's work in v1's memory hierarchy, if one is writable."""
        with contextlib.suppress(Failure):
            path = f"/system.slice/{Path(self.cgroup.cpu).name}" if self.is_scope else None
            folder = find_folders(path=path).get("memory")
            # The scope may be yet to be made.
            if folder and os.access(Path(folder).parent if self.is_scope else folder, os.W_OK):
                return folder
        return None

    def class_memory_v1(self, class_cgroup: str) -> Path | None:
        """A class's place in v1's memory hierarchy. It exists if the class has had a limit."""
        folder = self.memory_v1() if self.cgroup.version == 1 else None
        return Path(folder, f"{Path(self.cgroup.cpu).name}-{class_cgroup}") if folder else None

    def remove_class(self, class_cgroup: str) -> bool:
        """Returns whether the class's cgroup is gone. The kernel refuses while it isn't empty."""
        if not self.work.child(class_cgroup).remove_class():
            return False
        if memory := self.class_memory_v1(class_cgroup):
            with contextlib.suppress(OSError):
                memory.rmdir()
        return True

    def remove_if_empty(self) -> bool:
        for name in self.work.children():
            self.remove_class(name)
        if not self.work.remove():
            return False
        if self.is_scope:
            kill_all(self.agent)  # systemd removes a scope that has no process.
            return True
        if not (self.agent.remove() and self.cgroup.remove()):
            return False
        if not self.parent_had_cpu:
            _disable_unused_cpu(self.cgroup.parent())
        return True

    def work_pids(self) -> set[int]:
        with contextlib.suppress(OSError):  # A lease's cgroup may go meanwhile.
            return {pid for cgroup in _subtree(self.work) for pid in cgroup.pids()}
        return set()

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


def plan_home(name: str, parent_path: str | None, earlier: HomeCgroup | None) -> HomeCgroup:
    """An earlier home, or the place for a new one. It changes nothing."""
    if earlier:
        if parent_path and earlier.cgroup.parent().cpu != find_cgroup(path=parent_path).cpu:
            reason = "work still runs elsewhere"
            log.warning("cgroup_flag_ignored", reason=reason, path=earlier.work.cpu)
        return earlier
    check_home_parent(parent_path)
    if _uses_scope(parent_path):
        return HomeCgroup(_scope_cgroup(name), is_scope=True)
    parent = find_cgroup(path=parent_path)
    had_cpu = parent.version == 1 or _passes_down(parent, "cpu")
    return HomeCgroup(parent.child(name), is_scope=False, parent_had_cpu=had_cpu)


def open_home(home: HomeCgroup) -> HomeCgroup:
    """Creates the home unless it exists, and makes it ready for classes' cgroups."""
    try:
        if home.is_scope and not home.work.exists():
            _open_scope(home)
        home.cgroup.create()
        home.agent.create()
        # On v2, only a cgroup without processes can enable controllers, hence this order.
        if home.is_scope:
            for pid in home.cgroup.pids():
                home.agent.add(pid)
        else:
            home = replace(home, origin=home.origin or find_cgroup())
            _move_in(home)
            home.cgroup.parent().enable_subtree_cpu()
        home.cgroup.enable_subtree_cpu()
        home.agent.set_weight(AGENT_WEIGHT_FACTOR * home.agent.default_weight)
        home.work.create()
        home.work.enable_subtree_cpu()
    except OSError as error:
        remedy = _remedy()
        if home.is_scope and home.cgroup.exists() and not home.cgroup.has_cpu_controller():
            remedy = "the kernel may be refusing the cpu controller while real-time threads run"
        leave_home(home)
        raise Failure(f"{error.filename or home.cgroup.cpu}: {error.strerror}; {remedy}") from None
    return home


def check_home_parent(parent_path: str | None) -> str:
    """The folder in which `open_home` would create a home. Raises if that would fail."""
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


def leave_home(home: HomeCgroup, *, with_children: bool = False) -> None:
    """Moves this agent out, and removes the home unless work still runs in it."""
    parent = home.cgroup.parent()
    needs_parent = home.origin == parent and not parent.may_hold_processes_and_children()
    with contextlib.suppress(OSError):
        if needs_parent:
            # While the parent has cpu enabled for its children, it accepts neither this agent nor
            # the next that systemd starts there. Work has no weights until the next agent runs.
            for cgroup in (*_subtree(home.cgroup), parent):
                cgroup.disable_subtree_cpu()
    if home.origin:
        with contextlib.suppress(OSError):
            # The cleanup process comes along too, unless it would be in the next agent's way.
            others = home.agent.pids() if with_children or not needs_parent else ()
            for pid in (os.getpid(), *others):
                with contextlib.suppress(ProcessLookupError):
                    home.origin.add(pid)
    with contextlib.suppress(OSError):
        home.remove_if_empty()


def _move_in(home: HomeCgroup) -> None:
    try:
        for pid in _agent_and_children(home.origin or home.agent):
            home.agent.add(pid)
    except PermissionError:
        # On v2, only root can cross into a delegated subtree. The agent can work from outside.
        if home.origin == home.cgroup.parent():
            raise


def _agent_and_children(cgroup: Cgroup) -> list[int]:
    """This process, and those of its children, such as the spawner, that are in the cgroup."""
    pids = [os.getpid()]
    for pid in cgroup.pids():
        with contextlib.suppress(OSError):
            parent = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()[1]
            pids += [pid] if int(parent) == os.getpid() else []
    return pids


def _passes_down(cgroup: Cgroup, controller: str) -> bool:
    return controller in read(f"{cgroup.cpu}/cgroup.subtree_control").split()


def _disable_unused_cpu(parent: Cgroup) -> None:
    """Turns the controller off again, unless another program has come to rely on it."""
    with contextlib.suppress(OSError):
        children = map(parent.child, parent.children())
        if all(each.weight() == each.default_weight and not each.quota() for each in children):
            parent.disable_subtree_cpu()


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


def _scope_cgroup(name: str) -> Cgroup:
    return find_cgroup(path=f"/system.slice/{name}.scope")


def _open_scope(home: HomeCgroup) -> None:
    deadline = time.monotonic() + _SCOPE_REMOVAL_S
    while home.cgroup.exists() and time.monotonic() < deadline:  # systemd is removing the last.
        time.sleep(0.01)
    if any(each.pids() for each in (home.cgroup, home.agent)):
        return  # An agent was killed as it made this one.
    unit = Path(home.cgroup.cpu).name
    command = ["systemd-run", "--quiet", "--scope", "--collect", f"--unit={unit}"]
    command += [f"--property=Delegate={_DELEGATED}", "--description=Work governed by rackbank"]
    command += ["--property=TasksMax=infinity"]  # The default is meant for one service.
    command, null = [*command, "sleep", "infinity"], subprocess.DEVNULL
    placeholder = subprocess.Popen(
        command, stdin=null, stdout=null, stderr=null, cwd="/", start_new_session=True
    )
    deadline = time.monotonic() + _SCOPE_TIMEOUT_S
    while placeholder.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            # systemd-run becomes the command only once the scope is complete.
            if Path(f"/proc/{placeholder.pid}/comm").read_text().strip() == "sleep":
                return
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
    if cgroup.unified:
        with contextlib.suppress(OSError):  # Since Linux 5.14. No fork can outrun it.
            write(f"{cgroup.unified}/cgroup.kill", 1)
    with contextlib.suppress(FileNotFoundError):
        for pid in cgroup.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
