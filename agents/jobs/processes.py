"""Starts a lease's first process in its cgroups, as its user, and clears up afterwards."""

import contextlib
import resource
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import trio

from rackbank.agents.folders import short_path
from rackbank.agents.jobs.leases import LeaseCgroups, LeaseFolder, forget
from rackbank.agents.jobs.runner.family import kill_session
from rackbank.agents.jobs.spawning import Spawner
from rackbank.agents.work import Enforcer
from rackbank.hierarchy.events import WorkArrived
from rackbank.scheduling.wire.leases import Book

_DESCRIPTORS = 65536


@dataclass(eq=False)
class LeaseProcess:
    booking: Book
    cgroups: LeaseCgroups | None = None
    pid: int | None = None
    """Unknown after the agent's restart."""


class LeaseProcesses:
    def __init__(
        self,
        leases: LeaseFolder,
        spawner: Spawner,
        enforcer: Enforcer | None,
        pinned: frozenset[int] | None,
        tell_member: Callable[[WorkArrived], None],
    ) -> None:
        self.leases, self._spawner, self._enforcer = leases, spawner, enforcer
        self._pinned, self._tell_member = pinned, tell_member
        self._descriptors = _allow_more_descriptors()
        if enforcer:
            with contextlib.suppress(OSError):  # The first lease will try again, and say why.
                spawner.start()

    async def start(self, process: LeaseProcess, terms: Mapping[str, object]) -> None:
        """The process is given a socket to listen on. Raises `OSError`."""
        assert self._enforcer, "a member without CPUs has no room for a lease"
        lease, user = process.booking.lease, process.booking.user
        self._enforcer.prepare(lease.service_class)
        self._tell_member(WorkArrived(lease.service_class))
        cgroups = process.cgroups = self.leases.open(process.booking)
        all_terms = {
            "pinned": sorted(self._pinned or ()),
            "descriptors": self._descriptors,
            "memory": lease.size.memory,
            "oom_file": cgroups.oom_file,
            **terms,
        }
        draft = self.leases.socket(lease.id).with_suffix(".new")
        with socket.socket(socket.AF_UNIX) as listener, short_path(draft) as address:
            listener.bind(address)
            listener.listen(4)
            pid = process.pid = await self._spawner.spawn(user, all_terms, listener)
        if cgroups.cgroup:
            await trio.to_thread.run_sync(cgroups.add, pid)
        else:
            await self._enforcer.add(lease.service_class, pid)
        draft.rename(self.leases.socket(lease.id))

    async def connect(self, process: LeaseProcess) -> trio.SocketStream:
        with short_path(self.leases.socket(process.booking.lease.id)) as address:
            return await trio.open_unix_socket(address)

    async def clear_up(self, process: LeaseProcess) -> None:
        """Returns once its last process has gone."""
        if cgroups := process.cgroups:
            if process.pid and not cgroups.cgroup:
                await trio.to_thread.run_sync(kill_session, process.pid)
            pause_s = 0.001
            while not cgroups.remove():  # noqa: ASYNC110  # v1 has nothing to wait on.
                await trio.sleep(pause_s := min(2 * pause_s, 1.0))
        forget(self.leases.path, process.booking.lease.id)


def _allow_more_descriptors() -> int:
    """For links and runners. Returns the limit as it was, which is what tasks get."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _DESCRIPTORS)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return soft
