"""What a node does with the VMs that it runs: users' commands, and routine maintenance."""

import math
import random
from dataclasses import dataclass, field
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
from rackbank.scheduling.vms.records import FORCED_TERM_JUMP, VmRecordStore, replicate, win_term

BUSY_TIMEOUT_HEARTBEATS = 10
"""How long a command waits for another operation on the same VM."""
POWER_BUTTON_HEARTBEATS = 3
"""The interval between presses of the power button, which a booting guest doesn't notice."""
DRAINED_AT_ONCE = 2
DRAIN_WAIT_S, DRAIN_RETRY_HEARTBEATS = 10.0, 30


def require_owner(vm: VmRecord, uid: int) -> None:
    if uid not in (0, vm.user.uid):
        raise Failure(f"VM {vm.name} is {vm.user.label}'s; only they and root may do that")


def _raise_if_failed(result: object, failed: str) -> None:
    if isinstance(result, IoFailure):
        raise Failure(f"{failed}: {result.text}")


@dataclass(eq=False)
class VmPrimary:
    """Acts for the VMs whose primary this member is, one operation on each VM at a time."""

    _clock: SchedulerClock
    _outbox: SchedulerOutbox
    _member: MemberView
    _rng: random.Random
    _rpc: SchedulerRpc
    _instances: VmInstances
    _records: VmRecordStore
    _handover: HandoverCoordinator
    _backoff_until: dict[str, float] = field(default_factory=dict)
    _draining: int = 0

    def execute(self, command: messages.VmCommand) -> Coroutine[VmResult | NotFound]:
        """Returns `NotFound` if the VM is inactive by now, or has another primary."""
        instances, action = self._instances, command.action
        if (vm := self._records.own(command.id)) is None:
            return NotFound()
        require_owner(vm, command.uid)
        was_live = vm.is_live
        if action.verb == "destroy" or (action.verb == "shutdown" and action.force):
            # Killing the instance also ends any other operation on the VM.
            yield from instances.kill("" if vm.target else vm.lease)
        yield from self._wait_until_idle(vm)
        self._record_exit(vm.id)
        if (vm := self._records.own(vm.id)) is None:
            return NotFound()
        if vm.is_inactive and not (action.verb == "destroy" and was_live):
            return VmResult(vm) if action.verb == "shutdown" and was_live else NotFound()
        with instances.working_on(vm.id):
            text = yield from self._run_action(vm, action)
        if action.verb == "shutdown":  # Other commands may run while the guest takes its time.
            yield from self._shut_down(vm, action)
        self._record_exit(vm.id)
        return VmResult(self._records.by_id.get(vm.id, vm), text or "")

    def tick(self) -> None:
        """Resolves doubtful handovers, matches records to instances, and drains the node."""
        member, instances = self._member, self._instances
        own = [each for each in self._records.by_id.values() if each.primary == member.name]
        backoff = self._backoff_until = {vm.id: self._backoff_until.get(vm.id, 0.0) for vm in own}
        for vm in sorted(own, key=lambda vm: backoff[vm.id]):
            if vm.id in instances.busy or self._record_exit(vm.id):
                continue
            instance, is_due = instances.by_lease.get(vm.lease), backoff[vm.id] <= self._clock.now
            if vm.target:
                if is_due:
                    self._start_maintenance(vm, self._handover.resolve(vm), 1)
            elif vm.state == "starting":  # This agent restarted while it was creating the VM.
                self._records.update(self._records.next_inactive(vm, "destroyed"))
            elif instance is None or instance.is_killed:
                pass
            elif instance.is_running is None or vm.operation:
                if is_due:
                    self._start_maintenance(vm, self._resume_as_recorded(vm), 5)
            elif instance.is_running != (vm.state == "running"):
                reason = "" if instance.is_running else "its monitor stopped it"
                state = "running" if instance.is_running else "paused"
                self._records.amend(vm.id, state=state, reason=reason)
            elif member.is_drained and is_due and self._draining < DRAINED_AT_ONCE:
                self._start_maintenance(vm, self._drain(vm), DRAIN_RETRY_HEARTBEATS)
            elif vm.reason.startswith(DRAIN_FAILED_PREFIX) and not member.is_drained:
                self._backoff_until.pop(vm.id, None)
                self._records.amend(vm.id, reason="")

    def on_change_replicas(self, change: messages.ChangeReplicas) -> None:
        self._records.update(change.vm)
        if change.vm.id not in self._instances.busy:
            self._start_maintenance(change.vm, self._change_replicas(change), 0)

    def _wait_until_idle(self, vm: VmRecord) -> Coroutine[None]:
        deadline = self._clock.after(BUSY_TIMEOUT_HEARTBEATS)
        while vm.id in self._instances.busy:
            if self._clock.now > deadline:
                operation = self._records.by_id.get(vm.id, vm).operation or "busy"
                raise Failure(f"{vm.name} is {operation}; try again when that is over")
            yield Wait(1.0, self._instances.changed)

    def _record_exit(self, vm_id: str) -> bool:
        """Records a VM as stopped if its instance has ended, and says whether it did."""
        vm, instances = self._records.own(vm_id), self._instances
        if not (vm and vm.is_live) or vm.target or vm.lease in instances.by_lease:
            return False
        reason = instances.exit_reasons.get(vm.id, "it ended while its node's agent was down")
        stopped = self._records.next_inactive(vm, "stopped", reason=reason[:TEXT_CHARS_MAX])
        self._records.update(stopped)
        return True

    def _run_action(self, vm: VmRecord, action: VmAction) -> Coroutine[str | None]:
        if vm.target and not (action.force and action.verb in ("start", "destroy")):
            raise Failure(in_doubt_message(vm))
        match action.verb:
            case "pause" | "unpause":
                yield from self._set_running(vm, action.verb == "unpause")
            case "migrate":
                yield from self._migrate(vm, action)
            case "suspend":
                yield from self._suspend(vm, action)
            case "shutdown":
                if vm.state == "paused":
                    yield from self._set_running(vm, True)
            case "destroy":
                return (yield from self._destroy(vm))
            case "call":
                reply = yield io_requests.CallMonitor(vm.lease, action.call)
                _raise_if_failed(reply, "the call failed")
                return str(reply)
            case "start" if vm.target:
                yield from self._override_target(vm)
            case "start" | "resume":
                hint = "; use `rackbank vm unpause`" * (vm.state == "paused")
                raise Failure(f"{vm.name} is {vm.state} on {vm.node}{hint}")
            case _:
                assert_never(action.verb)
        return None

    def _set_running(self, vm: VmRecord, running: bool) -> Coroutine[None]:
        fault = yield from self._instances.set_run_state(vm, running=running)
        _raise_if_failed(fault, f"{vm.name} couldn't be {'un' * running}paused")
        state = "running" if running else "paused"
        self._records.amend(vm.id, state=state, operation="", reason="")

    def _migrate(self, vm: VmRecord, action: VmAction) -> Coroutine[None]:
        if action.strict and action.places == (vm.node,):
            return
        self._records.amend(vm.id, operation="migrating")
        try:
            yield from self._handover.move(self._records.by_id[vm.id], "migrate", action)
        except RackbankError as error:
            current = self._records.own(vm.id)
            if current is None or current.target or current.lease != vm.lease:
                raise
            self._records.amend(vm.id, operation="")
            is_here = vm.lease in self._instances.by_lease
            raise type(error)(f"{vm.name} stays on {vm.node}: " * is_here + str(error)) from None

    def _suspend(self, vm: VmRecord, action: VmAction) -> Coroutine[None]:
        records = self._records
        image = {"image": action.file or f"{vm.folder}/memory", "image_id": new_id(self._rng, 16)}
        records.amend(vm.id, operation="suspending")
        suspended = records.next_inactive(records.by_id[vm.id], "suspended", **image)
        result = yield io_requests.SaveMemory(vm.lease, suspended)
        if not isinstance(result, IoFailure):
            if (yield from records.update_durably(suspended)):
                yield from self._instances.kill(vm.lease)
                return
            yield io_requests.RemoveVmFiles(suspended, only_image=True)
            result = IoFailure(f"{self._member.name} couldn't store its record")
        yield from self._resume_as_recorded(vm)
        _raise_if_failed(result, f"{vm.name} couldn't be suspended")

    def _shut_down(self, vm: VmRecord, action: VmAction) -> Coroutine[None]:
        clock, instances = self._clock, self._instances
        deadline, press_at = clock.now + action.wait_s, -math.inf
        while vm.lease in instances.by_lease:
            if clock.now >= press_at:
                press_at = clock.after(POWER_BUTTON_HEARTBEATS)
                yield io_requests.PressPowerButton(vm.lease)
            elif clock.now > deadline:
                raise Failure(
                    f"{vm.name} hasn't shut down in {action.wait_s:g} s; its guest may ignore the "
                    "power button, so use --force to pull the plug"
                )
            else:
                yield Wait(0.5, instances.changed)
        yield from self._wait_until_idle(vm)
        self._record_exit(vm.id)
        if (current := self._records.by_id.get(vm.id, vm)).state not in ("stopped", "destroyed"):
            raise Failure(f"{vm.name} was moved or suspended meanwhile, and is {current.state}")

    def _destroy(self, vm: VmRecord) -> Coroutine[str]:
        if vm.target:  # The target may have written a later record in this term.
            vm = yield from win_term(vm)
        tombstone = self._records.next_inactive(vm, "destroyed")
        if not (yield from self._records.update_durably(tombstone)):
            self._records.update(tombstone)  # Destroying must work even when the disk is full.
        fault = yield from self._instances.delete_files(tombstone)
        return f"{vm.folder} is left: {fault.text}" if fault else ""

    def _override_target(self, vm: VmRecord) -> Coroutine[None]:
        """If the target is running after all, it holds the disk's lock, and this fails."""
        claimed = yield from win_term(vm)
        if not (claimed.target and claimed.lease == vm.lease):
            raise Failure(f"{vm.name} has been taken over by {claimed.primary}")
        if vm.is_live and vm.lease in self._instances.by_lease:
            fault = yield from self._instances.restore_run_state(vm)
            _raise_if_failed(fault, f"{vm.name} may be running on {claimed.target.node}")
        self._records.update(self._records.next_version(claimed, target=None, operation=""))

    def _start_maintenance(self, vm: VmRecord, work: Coroutine[None], backoff: float) -> None:
        """Runs `work`, then leaves the VM alone for `backoff` heartbeats."""

        def guarded() -> Coroutine[None]:
            with self._instances.working_on(vm.id):
                try:
                    yield from work
                except RackbankError as error:
                    self._outbox.log("vm_upkeep_failed", warning=True, vm=vm.name, why=str(error))
            self._backoff_until[vm.id] = self._clock.after(backoff)

        self._rpc.start(guarded())

    def _resume_as_recorded(self, vm: VmRecord) -> Coroutine[None]:
        """Returns the instance to its recorded state, after an operation was cut short."""
        fault = yield from self._instances.restore_run_state(vm)
        if (current := self._records.own(vm.id)) and current.operation and not fault:
            self._records.amend(vm.id, operation="")

    def _drain(self, vm: VmRecord) -> Coroutine[None]:
        action = VmAction("migrate", (self._member.info.location,), wait_s=DRAIN_WAIT_S)
        self._draining += 1
        try:
            yield from self._migrate(vm, action)
        except RackbankError as error:
            if (current := self._records.own(vm.id)) and current.is_live and not current.target:
                self._records.amend(vm.id, reason=f"{DRAIN_FAILED_PREFIX}{error}"[:TEXT_CHARS_MAX])
        finally:
            self._draining -= 1

    def _change_replicas(self, change: messages.ChangeReplicas) -> Coroutine[None]:
        """One replica is added or removed at a time, so old and new quorums always overlap."""
        records = self._records
        if change.is_forced:
            if (vm := records.by_id[change.vm.id]).version == change.vm.version:
                term = vm.term + FORCED_TERM_JUMP
                vm = records.next_version(vm, term=term, replicas=change.replicas)
                yield from records.update_durably(vm)
            return
        vm = yield from win_term(change.vm)
        known = records.by_id.get(vm.id, vm)
        if vm.target or not change.vm.serial == vm.serial == known.serial:
            return
        if vm.is_inactive or vm.primary == self._member.name:
            vm = records.next_version(vm)
            if (yield from records.update_durably(vm)) and (yield from replicate(vm)):
                records.update(records.next_version(vm, replicas=change.replicas))
