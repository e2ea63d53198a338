"""Starts a lease's first process on its premises, as its user, and clears them afterwards."""

import contextlib
import resource
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import trio

from rackbank.agents.folders import short_path
from rackbank.agents.jobs.premises import Estate, Premises, forget
from rackbank.agents.jobs.runner.family import kill_session
from rackbank.agents.jobs.spawning import Spawner
from rackbank.agents.work import Enforcer
from rackbank.hierarchy.events import WorkArrived
from rackbank.scheduling.wire.leases import Book

_DESCRIPTORS = 65536


@dataclass(eq=False)
class Lodger:
    booking: Book
    premises: Premises | None = None
    pid: int | None = None
    """Unknown after the agent's restart."""


class Landlord:
    def __init__(
        self,
        estate: Estate,
        spawner: Spawner,
        enforcer: Enforcer | None,
        pinned: frozenset[int] | None,
        tell_member: Callable[[WorkArrived], None],
    ) -> None:
        self.estate, self._spawner, self._enforcer = estate, spawner, enforcer
        self._pinned, self._tell_member = pinned, tell_member
        self._descriptors = _allow_more_descriptors()
        if enforcer:
            with contextlib.suppress(OSError):  # The first lease will try again, and say why.
                spawner.start()

    async def move_in(self, lodger: Lodger, terms: Mapping[str, object]) -> None:
        """The process is given a socket to listen on. Raises `OSError`."""
        assert self._enforcer, "a member without CPUs has no room for a lease"
        lease, user = lodger.booking.lease, lodger.booking.user
        self._enforcer.prepare(lease.service_class)
        self._tell_member(WorkArrived(lease.service_class))
        premises = lodger.premises = self.estate.open(lodger.booking)
        all_terms = {
            "uid": user.uid,
            "gid": user.gid,
            "gids": user.gids,
            "pinned": sorted(self._pinned or ()),
            "descriptors": self._descriptors,
            "memory": lease.size.memory,
            "oom_file": premises.oom_file,
            **terms,
        }
        draft = self.estate.socket(lease.id).with_suffix(".new")
        with socket.socket(socket.AF_UNIX) as listener, short_path(draft) as address:
            listener.bind(address)
            listener.listen(4)
            pid = lodger.pid = await self._spawner.spawn(all_terms, listener)
        if premises.cgroup:
            await trio.to_thread.run_sync(premises.add, pid)
        else:
            await self._enforcer.add(lease.service_class, pid)
        draft.rename(self.estate.socket(lease.id))

    async def connect(self, lodger: Lodger) -> trio.SocketStream:
        with short_path(self.estate.socket(lodger.booking.lease.id)) as address:
            return await trio.open_unix_socket(address)

    async def move_out(self, lodger: Lodger) -> None:
        """Returns once its last process has gone."""
        if premises := lodger.premises:
            if lodger.pid and not premises.cgroup:
                await trio.to_thread.run_sync(kill_session, lodger.pid)
            pause_s = 0.001
            while not premises.vacate():  # noqa: ASYNC110  # v1 has nothing to wait on.
                await trio.sleep(pause_s := min(2 * pause_s, 1.0))
        forget(self.estate.folder, lodger.booking.lease.id)


def _allow_more_descriptors() -> int:
    """For links and runners. Returns the limit as it was, which is what tasks get."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _DESCRIPTORS)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return soft
