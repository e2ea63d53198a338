"""The simulated cluster's VM monitors. Their files are on one shared store, which has no locks.

So nothing but the protocol keeps a guest from running twice, and that is checked here.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import assert_never

from rackbank.scheduling import events
from rackbank.scheduling.leases.messages import CreateLease
from rackbank.scheduling.staging.io_requests import IoFailure
from rackbank.scheduling.vms import io_requests
from rackbank.scheduling.vms.messages import ConsoleChunk, VmRecord
from rackbank.sims.cluster.world import SimHost, World

IO_S, LAUNCH_S, MIGRATION_S, CALL_S = 0.002, 0.1, 2.5, 15.0
_STEP_S = 0.25

Done = Callable[[object], None]


@dataclass(slots=True, eq=False)
class SimGuest:
    booking: CreateLease
    vm: VmRecord
    host: SimHost
    is_running: bool = False
    memory: int | None = None
    """Which turn of the VM its memory is from. None before it boots."""
    transfer: str | None = None


class SimHypervisor:
    def __init__(self, world: World, tell: Callable[[str, events.SchedulerEvent], None]) -> None:
        self._clock, self._tell = world.clock, tell
        self.guests: dict[str, SimGuest] = {}
        """By lease."""
        self.run_counts: dict[str, int] = {}
        """For each VM that has files, how often an instance has been let run."""
        self.images: dict[str, int | None] = {}
        self.faults: dict[str, IoFailure] = {}
        """Why a node can launch nothing."""
        self._fetching: dict[str, tuple[SimGuest, Done]] = {}

    def leases_on(self, name: str) -> tuple[CreateLease, ...]:
        return tuple(each.booking for each in self.guests.values() if each.host.name == name)

    def running(self, name: str) -> list[str]:
        """The nodes on which a VM of that name runs."""
        return [g.host.name for g in self.guests.values() if g.vm.name == name and g.is_running]

    def crash(self, name: str) -> None:
        self.guests = {lease: g for lease, g in self.guests.items() if g.host.name != name}

    def lose_agent(self, name: str) -> None:
        for guest in (each for each in self.guests.values() if each.host.name == name):
            guest.transfer = None

    def end(self, lease: str, reason: str = "") -> None:
        if guest := self.guests.pop(lease, None):
            self._tell(guest.host.name, events.RunnerEnded(lease, "lost", reason))

    def do(self, host: SimHost, chore: io_requests.VmIo, done: Done) -> None:
        if isinstance(chore, io_requests.LaunchInstance):
            self.guests[chore.booking.lease.id] = SimGuest(chore.booking, chore.vm, host)
            self._clock.after(LAUNCH_S, self._launch, host, chore, done)
        else:
            self._clock.after(IO_S, self._do, chore, done)

    def _launch(self, host: SimHost, launch: io_requests.LaunchInstance, done: Done) -> None:
        fault = self.faults.get(host.name)
        if launch.booking.lease.id not in self.guests:
            fault = IoFailure("it ended")
        elif launch.mode == "create" and not fault:
            self.run_counts[launch.vm.id] = 0
        elif launch.vm.id not in self.run_counts:
            fault = fault or IoFailure("its disk is missing")
        done(fault or io_requests.InstanceLaunched(1, {}, ()))

    def _do(
        self,
        chore: io_requests.KillInstance | io_requests.InstanceIo | io_requests.VmFileIo,
        done: Done,
    ) -> None:
        if isinstance(chore, io_requests.VmFileIo):
            if isinstance(chore, io_requests.RemoveVmFiles):
                self.images.pop(chore.vm.image_id, None)
                if not chore.only_image:
                    self.run_counts.pop(chore.vm.id, None)
            done(ConsoleChunk(b"", "") if isinstance(chore, io_requests.ReadConsoleFile) else True)
        elif isinstance(chore, io_requests.KillInstance):
            self.end(chore.lease)
            done(True)
        elif (guest := self.guests.get(chore.lease)) is None:
            done(IoFailure("it has ended"))
        elif (outcome := self._do_to(guest, chore, done)) is not None:
            done(outcome)

    def _do_to(self, guest: SimGuest, chore: io_requests.InstanceIo, done: Done) -> object:
        """None if it takes longer."""
        match chore:
            case io_requests.SetRunState():
                guest.transfer = None
                self._let_run(guest)
                guest.is_running = chore.running
            case io_requests.SendGuest():
                guest.transfer = chore.token
                self._send(guest, chore.token, self._clock.now + CALL_S, MIGRATION_S, done)
                return None
            case io_requests.FetchGuest():
                guest.transfer, self._fetching[chore.token] = chore.token, (guest, done)
                self._clock.after(CALL_S, self._end_fetch, chore.token, None)
                return None
            case io_requests.SaveMemory():
                guest.is_running, self.images[chore.vm.image_id] = False, guest.memory
            case io_requests.RestoreMemory():
                if chore.vm.image_id not in self.images:
                    return IoFailure("its file is missing")
                guest.memory = self.images[chore.vm.image_id]
            case io_requests.PressPowerButton():
                if guest.is_running:
                    self._clock.after(1, self.end, chore.lease)
            case io_requests.CallMonitor():
                return "{}"
            case _:
                assert_never(chore)
        return True

    def _let_run(self, guest: SimGuest) -> None:
        """Even one that is to be paused takes the disk."""
        vm, turn = guest.vm, self.run_counts.get(guest.vm.id)
        others = [g for g in self.guests.values() if g.vm.id == vm.id and g is not guest]
        assert not any(each.is_running for each in others), f"{vm.name} runs twice"
        if turn is not None:
            assert guest.memory in (None, turn), f"{vm.name} runs on from an outdated memory"
            guest.memory = self.run_counts[vm.id] = turn + 1

    def _send(
        self, guest: SimGuest, token: str, deadline: float, left_s: float, done: Done
    ) -> None:
        other = self._fetching.get(token, (None,))[0]
        is_whole = all(
            each.transfer == token and each.booking.lease.id in self.guests
            for each in filter(None, (guest, other))
        )
        if other and is_whole:
            is_whole = guest.host.link.connects(other.host.link)
        if not is_whole or self._clock.now > deadline:
            self._end_fetch(token, None)
            done(IoFailure("its peer hung up"))
        elif other and left_s <= 0:
            guest.is_running = False
            self._end_fetch(token, guest)
            done(True)
        else:
            left_s -= _STEP_S * bool(other)
            self._clock.after(_STEP_S, self._send, guest, token, deadline, left_s, done)

    def _end_fetch(self, token: str, source: SimGuest | None) -> None:
        if token in self._fetching:
            guest, done = self._fetching.pop(token)
            guest.memory = source.memory if source else None
            done(True if source else IoFailure("it hung up"))
