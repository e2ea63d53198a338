"""What a keeper does to its live VMs: their users' orders, and its own upkeep."""

import math
import random
from typing import assert_never

from rackbank.common.errors import Failure, RackbankError
from rackbank.common.rpc import Coroutine
from rackbank.scheduling import DRAIN_FAILED_PREFIX
from rackbank.scheduling.environment import MemberView, SchedulerClock, SchedulerOutbox
from rackbank.scheduling.jobs.messages import NotFound
from rackbank.scheduling.leases.messages import TEXT_CHARS_MAX
from rackbank.scheduling.rpc import SchedulerRpc, Wait, new_id
from rackbank.scheduling.staging.io_requests import IoFailure
from rackbank.scheduling.vms import io_requests, messages
from rackbank.scheduling.vms.handover import HandoverCoordinator, in_doubt_message
from rackbank.scheduling.vms.instances import VmInstances
from rackbank.scheduling.vms.messages import VmAction, VmRecord, VmResult
from rackbank.scheduling.vms.records import inactive_record, next_record, replicate, win_term

BUSY_TIMEOUT_HEARTBEATS = 10
"""For which an order waits while another is being carried out."""
POWER_BUTTON_HEARTBEATS = 3
"""Between presses of the power button, which a guest that is still booting doesn't notice."""
DRAINED_AT_ONCE = 2
DRAIN_WAIT_S, DRAIN_RETRY_HEARTBEATS = 10.0, 30


def require_owner(vm: VmRecord, uid: int) -> None:
    if uid not in (0, vm.user.uid):
        owner = vm.user.name or vm.user.uid
        raise Failure(f"VM {vm.name} is {owner}'s; only they and root may do that")


def _check(outcome: object, failed: str) -> None:
    if isinstance(outcome, IoFailure):
        raise Failure(f"{failed}: {outcome.text}")


class VmPrimary:
    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        member: MemberView,
        rng: random.Random,
        rpc: SchedulerRpc,
        instances: VmInstances,
        mover: HandoverCoordinator,
    ) -> None:
        self._clock, self._outbox, self._member, self._rng = clock, outbox, member, rng
        self._rpc, self._mover = rpc, mover
        self._instances, self._records = instances, instances.records
        self._resting_until: dict[str, float] = {}
        self._draining = 0

    def execute(self, obey: messages.VmCommand) -> Coroutine[VmResult | NotFound]:
        """`NotFound` is for a VM that is at rest by now, or has another keeper."""
        instances, order = self._instances, obey.action
        if (vm := self._own(obey.id)) is None:
            return NotFound()
        require_owner(vm, obey.uid)
        was_live = vm.is_live
        if order.verb == "destroy" or (order.verb == "shutdown" and order.force):
            # This ends other work on it too.
            yield from instances.kill("" if vm.heir else vm.lease)
        yield from self._await_turn(vm)
        self._record_ending(vm.id)
        if (vm := self._own(vm.id)) is None:
            return NotFound()
        if vm.is_inactive and not (order.verb == "destroy" and was_live):
            return VmResult(vm) if order.verb == "shutdown" and was_live else NotFound()
        with instances.working_on(vm.id):
            text = yield from self._carry_out(vm, order)
        if order.verb == "shutdown":  # Others may be carried out while the guest takes its time.
            yield from self._shut_down(vm, order)
        self._record_ending(vm.id)
        return VmResult(self._records.by_id.get(vm.id, vm), text or "")

    def tick(self) -> None:
        member, instances = self._member, self._instances
        is_drained = member.is_drained
        own = [each for each in self._records.by_id.values() if each.primary == member.name]
        rests = self._resting_until = {vm.id: self._resting_until.get(vm.id, 0.0) for vm in own}
        for vm in sorted(own, key=lambda vm: rests[vm.id]):
            if vm.id in instances.busy or self._record_ending(vm.id):
                continue
            instance, is_rested = instances.by_lease.get(vm.lease), rests[vm.id] <= self._clock.now
            if vm.heir:
                if is_rested:
                    self._start_upkeep(vm, self._mover.resolve(vm), 1)
            elif vm.state == "starting":  # The agent that was creating it has restarted.
                self._records.update(inactive_record(self._clock, member, vm, "destroyed"))
            elif instance is None or instance.is_killed:
                pass
            elif instance.is_running is None or vm.task:
                if is_rested:
                    self._start_upkeep(vm, self._take_up(vm), 5)
            elif instance.is_running != (vm.state == "running"):
                reason = "" if instance.is_running else "its monitor stopped it"
                state = "running" if instance.is_running else "paused"
                self._records.amend(vm.id, state=state, reason=reason)
            elif is_drained and is_rested and self._draining < DRAINED_AT_ONCE:
                self._start_upkeep(vm, self._leave(vm), DRAIN_RETRY_HEARTBEATS)
            elif vm.reason.startswith(DRAIN_FAILED_PREFIX) and not is_drained:
                self._resting_until.pop(vm.id, None)
                self._records.amend(vm.id, reason="")

    def on_change_replicas(self, rehold: messages.ChangeReplicas) -> None:
        self._records.update(rehold.vm)
        if rehold.vm.id not in self._instances.busy:
            self._start_upkeep(rehold.vm, self._rehold(rehold), 0)

    def _own(self, vm_id: str) -> VmRecord | None:
        vm = self._records.by_id.get(vm_id)
        return vm if vm and vm.primary == self._member.name else None

    def _await_turn(self, vm: VmRecord) -> Coroutine[None]:
        deadline = self._clock.now + BUSY_TIMEOUT_HEARTBEATS * self._clock.heartbeat_s
        while vm.id in self._instances.busy:
            if self._clock.now > deadline:
                task = self._records.by_id.get(vm.id, vm).task or "busy"
                raise Failure(f"{vm.name} is {task}; try again when that is over")
            yield Wait(1.0, self._instances.changed)

    def _record_ending(self, vm_id: str) -> bool:
        vm, instances = self._own(vm_id), self._instances
        if not (vm and vm.is_live) or vm.heir or vm.lease in instances.by_lease:
            return False
        reason = instances.exit_reasons.get(vm.id, "it ended while its node's agent was down")
        self._records.update(
            inactive_record(
                self._clock, self._member, vm, "stopped", reason=reason[:TEXT_CHARS_MAX]
            )
        )
        return True

    def _carry_out(self, vm: VmRecord, order: VmAction) -> Coroutine[str | None]:
        if vm.heir and not (order.force and order.verb in ("start", "destroy")):
            raise Failure(in_doubt_message(vm))
        match order.verb:
            case "pause" | "unpause":
                yield from self._set_running(vm, order.verb == "unpause")
            case "migrate":
                yield from self._migrate(vm, order)
            case "suspend":
                yield from self._suspend(vm, order)
            case "shutdown":
                if vm.state == "paused":
                    yield from self._set_running(vm, True)
            case "destroy":
                return (yield from self._destroy(vm))
            case "call":
                _check(
                    reply := (yield io_requests.CallMonitor(vm.lease, order.call)),
                    "the call failed",
                )
                return str(reply)
            case "start" if vm.heir:
                yield from self._overrule_heir(vm)
            case "start" | "resume":
                hint = "; use `rackbank vm unpause`" * (vm.state == "paused")
                raise Failure(f"{vm.name} is {vm.state} on {vm.node}{hint}")
            case _:
                assert_never(order.verb)
        return None

    def _set_running(self, vm: VmRecord, running: bool) -> Coroutine[None]:
        fault = yield from self._instances.set_run_state(vm, running=running)
        _check(fault, f"{vm.name} couldn't be {'un' * running}paused")
        self._records.amend(vm.id, state="running" if running else "paused", task="", reason="")

    def _migrate(self, vm: VmRecord, order: VmAction) -> Coroutine[None]:
        if order.strict and order.places == (vm.node,):
            return
        self._records.amend(vm.id, task="migrating")
        try:
            yield from self._mover.move(self._records.by_id[vm.id], "migrate", order)
        except RackbankError as error:
            if (now := self._own(vm.id)) is None or now.heir or now.lease != vm.lease:
                raise
            self._records.amend(vm.id, task="")
            is_here = vm.lease in self._instances.by_lease
            raise type(error)(f"{vm.name} stays on {vm.node}: " * is_here + str(error)) from None

    def _suspend(self, vm: VmRecord, order: VmAction) -> Coroutine[None]:
        records = self._records
        image = {"image": order.file or f"{vm.folder}/memory", "image_id": new_id(self._rng, 16)}
        records.amend(vm.id, task="suspending")
        frozen = inactive_record(
            self._clock, self._member, records.by_id[vm.id], "suspended", **image
        )
        outcome = yield io_requests.SaveMemory(vm.lease, frozen)
        if not isinstance(outcome, IoFailure):
            if (yield from records.update_durably(frozen)):
                yield from self._instances.kill(vm.lease)
                return
            yield io_requests.RemoveVmFiles(frozen, only_image=True)
            outcome = IoFailure(f"{self._member.name} couldn't store its record")
        yield from self._take_up(vm)
        _check(outcome, f"{vm.name} couldn't be suspended")

    def _shut_down(self, vm: VmRecord, order: VmAction) -> Coroutine[None]:
        clock, instances = self._clock, self._instances
        deadline, press_at = clock.now + order.wait_s, -math.inf
        while vm.lease in instances.by_lease:
            if clock.now >= press_at:
                press_at = clock.now + POWER_BUTTON_HEARTBEATS * clock.heartbeat_s
                yield io_requests.PressPowerButton(vm.lease)
            elif clock.now > deadline:
                raise Failure(
                    f"{vm.name} hasn't shut down in {order.wait_s:g} s; its guest may ignore the "
                    "power button, so use --force to pull the plug"
                )
            else:
                yield Wait(0.5, instances.changed)
        yield from self._await_turn(vm)
        self._record_ending(vm.id)
        if (now := self._records.by_id.get(vm.id, vm)).state not in ("stopped", "destroyed"):
            raise Failure(f"{vm.name} was moved or suspended meanwhile, and is {now.state}")

    def _destroy(self, vm: VmRecord) -> Coroutine[str]:
        if vm.heir:  # That may have a later record of this term.
            vm = yield from win_term(vm)
        tombstone = inactive_record(self._clock, self._member, vm, "destroyed")
        if not (yield from self._records.update_durably(tombstone)):
            self._records.update(tombstone)  # A full disk is the time to destroy something.
        fault = yield from self._instances.delete_files(tombstone)
        return f"{vm.folder} is left: {fault.text}" if fault else ""

    def _overrule_heir(self, vm: VmRecord) -> Coroutine[None]:
        """Should the heir be running after all, it has the disk's lock, and this fails."""
        claimed = yield from win_term(vm)
        if not (claimed.heir and claimed.lease == vm.lease):
            raise Failure(f"{vm.name} has been taken over by {claimed.primary}")
        if vm.is_live and vm.lease in self._instances.by_lease:
            fault = yield from self._instances.set_run_state(vm, running=vm.state == "running")
            _check(fault, f"{vm.name} may be running on {claimed.heir.node}")
        self._records.update(next_record(self._clock, self._member, claimed, heir=None, task=""))

    def _start_upkeep(self, vm: VmRecord, coroutine: Coroutine[None], rest_beats: float) -> None:
        def guarded() -> Coroutine[None]:
            with self._instances.working_on(vm.id):
                try:
                    yield from coroutine
                except RackbankError as error:
                    self._outbox.log("vm_upkeep_failed", warning=True, vm=vm.name, why=str(error))
            self._resting_until[vm.id] = self._clock.now + rest_beats * self._clock.heartbeat_s

        self._rpc.start(guarded())

    def _take_up(self, vm: VmRecord) -> Coroutine[None]:
        """After work on it was cut short, it goes on as its record says."""
        fault = yield from self._instances.set_run_state(vm, running=vm.state == "running")
        if (now := self._own(vm.id)) and now.task and not fault:
            self._records.amend(vm.id, task="")

    def _leave(self, vm: VmRecord) -> Coroutine[None]:
        location = self._member.info.location
        self._draining += 1
        try:
            yield from self._migrate(vm, VmAction("migrate", (location,), wait_s=DRAIN_WAIT_S))
        except RackbankError as error:
            if (now := self._own(vm.id)) and now.is_live and not now.heir:
                self._records.amend(vm.id, reason=f"{DRAIN_FAILED_PREFIX}{error}"[:TEXT_CHARS_MAX])
        finally:
            self._draining -= 1

    def _rehold(self, rehold: messages.ChangeReplicas) -> Coroutine[None]:
        """One holder comes or goes at a time, so that old and new quorums always meet."""
        member, records = self._member, self._records
        vm = yield from win_term(rehold.vm)
        known = records.by_id.get(vm.id, vm)
        if vm.heir or not rehold.vm.serial == vm.serial == known.serial:
            return
        if vm.is_inactive or vm.primary == member.name:
            vm = next_record(self._clock, member, vm)
            if (yield from records.update_durably(vm)) and (yield from replicate(vm)):
                records.update(next_record(self._clock, member, vm, holders=rehold.replicas))
