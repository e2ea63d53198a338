"""Simulated VMs, which check that the handover protocol never runs a guest twice.

The VMs' files are on one shared store without locks, so nothing but the protocol prevents that.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import assert_never

from rackbank.scheduling import events
from rackbank.scheduling.leases.messages import CreateLease
from rackbank.scheduling.staging.io_requests import IoFailure
from rackbank.scheduling.vms import io_requests as io
from rackbank.scheduling.vms.messages import ConsoleChunk, VmRecord
from rackbank.sims.cluster.world import SimHost, World
from rackbank.sims.jobs.staging import OnDone

IO_S, LAUNCH_S, MIGRATION_S, MIGRATION_TIMEOUT_S = 0.002, 0.1, 2.5, 15.0
"""The times for a request, a launch and a live migration; and a migration's timeout."""
_STEP_S = 0.25


@dataclass(slots=True, eq=False)
class SimGuest:
    """One instance of a VM on one host. During a migration, a VM has two."""

    create: CreateLease
    vm: VmRecord
    host: SimHost
    is_running: bool = False
    memory: int | None = None
    """The VM's run count at the time that this memory was current. None before it boots."""
    transfer: str | None = None
    """The token of the migration that the instance is part of."""


class SimHypervisor:
    """Performs the VM I/O requests of every host's scheduler."""

    def __init__(self, world: World, deliver: Callable[[str, events.SchedulerEvent], None]) -> None:
        self._clock, self._deliver = world.clock, deliver
        self.guests: dict[str, SimGuest] = {}
        """By lease."""
        self.run_counts: dict[str, int] = {}
        """For each VM that has files: how many times an instance has been allowed to run."""
        self.images: dict[str, int | None] = {}
        """The saved memory images, as run counts."""
        self.faults: dict[str, IoFailure] = {}
        """By host: a failure that every launch there meets."""
        self._fetching: dict[str, tuple[SimGuest, OnDone]] = {}

    def leases_on(self, name: str) -> tuple[CreateLease, ...]:
        return tuple(each.create for each in self.guests.values() if each.host.name == name)

    def running(self, name: str) -> list[str]:
        """The nodes on which a VM of that name runs."""
        return [g.host.name for g in self.guests.values() if g.vm.name == name and g.is_running]

    def crash(self, name: str) -> None:
        self.guests = {lease: g for lease, g in self.guests.items() if g.host.name != name}

    def lose_agent(self, name: str) -> None:
        """Breaks the migrations of a host whose agent has ended. Its guests run on."""
        for guest in (each for each in self.guests.values() if each.host.name == name):
            guest.transfer = None

    def end(self, lease: str, reason: str = "") -> None:
        if guest := self.guests.pop(lease, None):
            self._deliver(guest.host.name, events.RunnerEnded(lease, "lost", reason))

    def do(self, host: SimHost, request: io.VmIo, done: OnDone) -> None:
        if isinstance(request, io.LaunchInstance):
            self.guests[request.create.lease.id] = SimGuest(request.create, request.vm, host)
            self._clock.after(LAUNCH_S, self._launch, host, request, done)
        else:
            self._clock.after(IO_S, self._do, request, done)

    def _launch(self, host: SimHost, launch: io.LaunchInstance, done: OnDone) -> None:
        fault = self.faults.get(host.name)
        if launch.create.lease.id not in self.guests:
            fault = IoFailure("it ended")
        elif launch.mode == "create" and not fault:
            self.run_counts[launch.vm.id] = 0
        elif launch.vm.id not in self.run_counts:
            fault = fault or IoFailure("its disk is missing")
        done(fault or io.InstanceLaunched(1, {}, ()))

    def _do(self, request: io.KillInstance | io.InstanceIo | io.VmFileIo, done: OnDone) -> None:
        if isinstance(request, io.VmFileIo):
            if isinstance(request, io.RemoveVmFiles):
                self.images.pop(request.vm.image_id, None)
                if not request.only_image:
                    self.run_counts.pop(request.vm.id, None)
            done(ConsoleChunk(b"", "") if isinstance(request, io.ReadConsoleFile) else True)
        elif isinstance(request, io.KillInstance):
            self.end(request.lease)
            done(True)
        elif (guest := self.guests.get(request.lease)) is None:
            done(IoFailure("it has ended"))
        elif (result := self._do_on_instance(guest, request, done)) is not None:
            done(result)

    def _do_on_instance(self, guest: SimGuest, request: io.InstanceIo, done: OnDone) -> object:
        """Performs a request on an instance. Returns None if `done` will be called later."""
        match request:
            case io.SetRunState():
                guest.transfer = None
                self._check_may_run(guest)
                guest.is_running = request.running
            case io.SendGuest():
                guest.transfer = request.token
                ends_at = self._clock.now + MIGRATION_TIMEOUT_S
                self._send(guest, request.token, ends_at, MIGRATION_S, done)
                return None
            case io.FetchGuest():
                guest.transfer, self._fetching[request.token] = request.token, (guest, done)
                self._clock.after(MIGRATION_TIMEOUT_S, self._end_fetch, request.token, None)
                return None
            case io.SaveMemory():
                guest.is_running, self.images[request.vm.image_id] = False, guest.memory
            case io.RestoreMemory():
                if request.vm.image_id not in self.images:
                    return IoFailure("its file is missing")
                guest.memory = self.images[request.vm.image_id]
            case io.PressPowerButton():
                if guest.is_running:
                    self._clock.after(1, self.end, request.lease)
            case io.CallMonitor():
                return "{}"
            case _:
                assert_never(request)
        return True

    def _check_may_run(self, guest: SimGuest) -> None:
        """Checks that the instance may take the VM's disk, as even a paused instance does."""
        vm, run_count = guest.vm, self.run_counts.get(guest.vm.id)
        others = [g for g in self.guests.values() if g.vm.id == vm.id and g is not guest]
        assert not any(each.is_running for each in others), f"{vm.name} runs twice"
        if run_count is not None:
            assert guest.memory in (None, run_count), f"{vm.name} runs on from an outdated memory"
            guest.memory = self.run_counts[vm.id] = run_count + 1

    def _send(
        self, guest: SimGuest, token: str, ends_at: float, left_s: float, done: OnDone
    ) -> None:
        """Advances a live migration by one step, as long as both ends live and are connected."""
        other = self._fetching.get(token, (None,))[0]
        is_intact = all(
            each.transfer == token and each.create.lease.id in self.guests
            for each in filter(None, (guest, other))
        )
        if other and is_intact:
            is_intact = guest.host.link.connects(other.host.link)
        if not is_intact or self._clock.now > ends_at:
            self._end_fetch(token, None)
            done(IoFailure("its peer hung up"))
        elif other and left_s <= 0:
            guest.is_running = False
            self._end_fetch(token, guest)
            done(True)
        else:
            left_s -= _STEP_S * bool(other)
            self._clock.after(_STEP_S, self._send, guest, token, ends_at, left_s, done)

    def _end_fetch(self, token: str, source: SimGuest | None) -> None:
        if token in self._fetching:
            guest, done = self._fetching.pop(token)
            guest.memory = source.memory if source else None
            done(True if source else IoFailure("it hung up"))
