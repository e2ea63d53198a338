"""Moves the caller of `exec` into a class, without freeing it of what others have imposed on it.

A caller that would escape a limit is refused. But every login and unit has a lifetime, and a
default limit on processes, so those two are kept. The work gets a cgroup of its own, named for a
*tether* (`children/tether.py`) that stays behind in its place:

    user-1000.slice/session-3.scope/       the tether, process 4711
    work/class-web/exec-4711-START/        the work; START is when the tether started

The work is frozen while the tether is, and killed once the tether has been. The names hold all
that a restarted agent needs.
"""

import contextlib
import math
import os
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Set
from dataclasses import dataclass
from pathlib import Path

import trio

from rackbank.agents.cgroups import limits
from rackbank.agents.cgroups.cgroup import Cgroup, find_cgroup, read, write
from rackbank.agents.cgroups.home import LEASE_PREFIX, HomeCgroup, kill_all
from rackbank.agents.logs import log
from rackbank.common.errors import Failure

_PROGRAM = Path(__file__).parents[1] / "children/tether.py"
_NAME = re.compile(r"exec-([0-9]+)-([0-9]+)")
_REMEDY = "run the command without `exec`, and have a class adopt it with `match`"


@dataclass(frozen=True)
class _TetheredWork:
    """The cgroup of one `exec`, and the cgroup that it came from."""

    cgroup: Cgroup
    origin: Cgroup

    @property
    def left(self) -> list[Path]:
        return _unified_left(self.origin, self.cgroup)


class Tethers:
    """Moves callers of `exec` into classes, and freezes or kills their work with its tether."""

    def __init__(self, home: HomeCgroup, classes: Iterable[Cgroup]) -> None:
        self._home = home
        self._work: dict[str, _TetheredWork] = {}
        self._children: list[subprocess.Popen[bytes]] = []
        for cgroup in classes:
            for name in filter(_NAME.fullmatch, cgroup.children()):
                self._work[name] = _TetheredWork(cgroup.child(name), _origin(name) or cgroup)

    async def admit(self, pid: int, service_class: Cgroup, shared: Set[Path] = frozenset()) -> None:
        """Moves a process into a class's cgroup. Raises `Failure` if it would escape a limit.

        `shared` has the files of limits that bind the class's cgroup too, by other means.
        """
        origin = self._checked_origin(pid, service_class, shared)
        # A move waits for an RCU grace period on every CPU, which can take tens of milliseconds.
        if not self._needs_tether(pid, origin, service_class):
            await trio.to_thread.run_sync(service_class.exec_cgroup().add, pid)
            return
        self._check_process_limits(origin, service_class)
        tether = self._start_tether()
        assert tether.stdin
        with tether.stdin:  # It ends if it is told nothing.
            await trio.to_thread.run_sync(origin.add, tether.pid)
            name = f"exec-{tether.pid}-{_start_time(tether.pid)}"
            (cgroup := service_class.child(name)).create()
            self._work[name] = _TetheredWork(cgroup, origin)
            self._share_process_limits()
            await trio.to_thread.run_sync(cgroup.add, pid)
            tether.stdin.write(b"\n".join(map(bytes, cgroup.folders)))

    def follow(self) -> None:
        """Freezes, thaws or kills all work to match its tethers. Call it in every period."""
        self._children = [each for each in self._children if each.poll() is None]
        for name, work in list(self._work.items()):
            try:
                if _is_running(name):
                    is_frozen = "frozen 1" in read(f"{work.origin.unified}/cgroup.events")
                    _update(f"{work.cgroup.unified}/cgroup.freeze", int(is_frozen))
                elif work.cgroup.remove():
                    del self._work[name]
                else:
                    kill_all(work.cgroup)
            except OSError as error:
                log.warning("enforcing_failed", cgroup=work.cgroup.cpu, reason=str(error))
        self._share_process_limits()

    def _checked_origin(self, pid: int, destination: Cgroup, shared: Set[Path]) -> Cgroup:
        """The cgroup that the process came from, before any earlier `exec`."""
        origin = find_cgroup(pid=pid)
        if origin.version != destination.version or (destination.unified and not origin.unified):
            raise Failure("the agent can't see this process's cgroup; run this in its container")
        if Path(origin.cpu).name.startswith(LEASE_PREFIX):
            raise Failure("this process belongs to a lease, and can't leave it; submit another job")
        earlier = self._work.get(Path(origin.cpu).name)
        if earlier and earlier.cgroup.cpu == origin.cpu:
            self._check_limits(origin.parent(), destination, shared)
            origin = earlier.origin
        self._check_limits(origin, destination, shared)
        return origin

    def _check_limits(self, origin: Cgroup, destination: Cgroup, shared: Set[Path]) -> None:
        unified = _unified_left(origin, destination)
        left = limits.folders_left(origin.cpu, destination.cpu)
        left += limits.folders_left(origin.accounting, destination.accounting)
        for folder in dict.fromkeys(left + unified):
            is_class = folder.parent == Path(self._home.work.cpu)
            for name, value in limits.limits_of(folder):
                if folder / name in shared:
                    continue
                if name == limits.PROCESSES_FILE and folder in unified:
                    if limits.is_default_process_limit(int(value)):
                        continue
                elif is_class and name in limits.QUOTA_FILES:  # That is the class's `max`.
                    continue
                raise refusal(f"{name} = {value}", folder)
        for folder in unified:
            has_programs = limits.has_bpf_programs(folder)
            if has_programs:
                raise refusal("the filter of devices or the network", folder)
            if has_programs is None and _may_be_filtered(folder):
                raise Failure(
                    f"the agent may not ask whether {folder} filters devices or the network; "
                    "allow it the bpf system call, CAP_BPF and CAP_NET_ADMIN, as its own unit does"
                )

    def _needs_tether(self, pid: int, origin: Cgroup, destination: Cgroup) -> bool:
        work = self._home.work.unified or ""
        left = [f for f in _unified_left(origin, destination) if not f.is_relative_to(work)]
        if not left:
            return False
        uids = read(f"/proc/{pid}/status").partition("\nUid:")[2].split()[:2]
        if {int(uid) for uid in uids} - {0, os.geteuid()}:
            return True
        # Nobody else rules the shell of root, or of the agent's own user.
        return left[0].suffix != ".scope" and any(map(_is_unit, left))

    def _check_process_limits(self, origin: Cgroup, service_class: Cgroup) -> None:
        for folder in _unified_left(origin, service_class):
            if math.isfinite(limit := _process_limit(folder)):
                work = [each for each in self._work.values() if folder in each.left]
                used = _processes(folder) + sum(_processes(each.cgroup.cpu) for each in work)
                if used >= limit:
                    raise Failure(f"{folder} has all the {limit} processes it may; end some")
                if not self._home.enable_beneath(service_class, "pids"):
                    raise refusal(f"{limits.PROCESSES_FILE} = {limit}", folder)

    def _share_process_limits(self) -> None:
        """Divides what is left of each limit among the work that came from beneath it."""
        sharers: defaultdict[Path, list[str]] = defaultdict(list)
        for work in self._work.values():
            for folder in work.left if work.cgroup.version == 2 else ():
                sharers[folder].append(work.cgroup.cpu)
        used = {work.cgroup.cpu: _processes(work.cgroup.cpu) for work in self._work.values()}
        allowed: dict[str, int] = {}
        for folder, cgroups in sharers.items():
            if math.isfinite(limit := _process_limit(folder)):
                spare = max(0, int(limit) - _processes(folder) - sum(used[c] for c in cgroups))
                for each in cgroups:
                    part = used[each] + spare // len(cgroups)
                    allowed[each] = min(part, allowed.get(each, part))
        for cgroup in used:
            with contextlib.suppress(OSError):  # The work has just ended.
                _update(f"{cgroup}/{limits.PROCESSES_FILE}", allowed.get(cgroup, "max"))

    def _start_tether(self) -> subprocess.Popen[bytes]:
        command, null = [sys.executable, "-I", "-S", str(_PROGRAM)], subprocess.DEVNULL
        tether = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=null,
            stderr=null,
            cwd="/",
            start_new_session=True,
        )
        self._children.append(tether)
        return tether


def refusal(limit: str, folder: Path) -> Failure:
    return Failure(f"entering a class would free this process of {limit} in {folder}; {_REMEDY}")


def _unified_left(origin: Cgroup, destination: Cgroup) -> list[Path]:
    if origin.unified and destination.unified:
        return limits.folders_left(origin.unified, destination.unified)
    return []


def _may_be_filtered(folder: Path) -> bool:
    """Guesses whether a cgroup has BPF filters, for when the kernel won't say.

    Only root's agent can move work out of a system unit.
    """
    is_system_unit = _is_unit(folder) and "user.slice" not in folder.parts
    return is_system_unit and os.geteuid() == 0 and limits.may_attach_bpf_programs()


def _is_unit(folder: Path) -> bool:
    return folder.suffix in (".service", ".scope")


def _start_time(pid: int) -> int | None:
    """Tells a process from a later one of the same id. None if it has ended."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if state == b"Z" else int(fields[18])


def _is_running(name: str) -> bool:
    _, pid, start_time = name.split("-")
    return str(_start_time(int(pid))) == start_time


def _origin(name: str) -> Cgroup | None:
    with contextlib.suppress(Failure):
        return find_cgroup(pid=int(name.split("-")[1])) if _is_running(name) else None
    return None


def _process_limit(folder: Path) -> float:
    with contextlib.suppress(OSError, ValueError):
        return int(read(f"{folder}/{limits.PROCESSES_FILE}"))
    return math.inf


def _processes(folder: Path | str) -> int:
    with contextlib.suppress(OSError):
        return int(read(f"{folder}/pids.current"))
    return 0


def _update(file: str, value: object) -> None:
    with contextlib.suppress(FileNotFoundError):  # The kernel or the cgroup lacks the controller.
        if read(file).strip() != str(value):
            write(file, value)
