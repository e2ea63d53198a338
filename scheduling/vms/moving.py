"""Gives a VM a new instance. Creating, starting, resuming and migrating are all this.

1. A node grants a lease, and prepares an instance in it, which doesn't run.
2. In a migration the guest is sent there, which ends with its old instance stopped.
3. The keeper stores a record that names the heir. For a VM at rest, so does a quorum.
4. The heir's node stores a record that names the instance, and lets it run.

Up to 3, a failure leaves things as they were. After it, the keeper must first learn whether the
heir has run, and holds the guest still for as long as that takes.
"""

import random
from dataclasses import replace

from rackbank.common.rpc import Coroutine
from rackbank.hierarchy.wire.requests import Done, Problem
from rackbank.scheduling.asking import new_id
from rackbank.scheduling.environment import (
    MemberView,
    SchedulerClock,
    SchedulerOutbox,
)
from rackbank.scheduling.errands import TIMEOUTS_MAX, Call, SchedulerRpc
from rackbank.scheduling.staging.chores import Fault
from rackbank.scheduling.vms import chores, quorum
from rackbank.scheduling.vms.instances import Instances
from rackbank.scheduling.vms.records import successor
from rackbank.scheduling.vms.seeking import Seekers, admitted_need
from rackbank.scheduling.wire import vms
from rackbank.scheduling.wire.jobs import NotNow
from rackbank.scheduling.wire.leases import Lease, Need
from rackbank.scheduling.wire.vms import Entry, Order, Outcome, Unable, Vm
from rackbank.topology.text.inputs import BadInput, Failure

NODES_MAX = 4
"""That are tried in turn."""


def _why(reply: object) -> str:
    return reply.text if isinstance(reply, Unable | Problem | Fault) else "it stopped answering"


class Mover:
    def __init__(
        self,
        clock: SchedulerClock,
        outbox: SchedulerOutbox,
        member: MemberView,
        rng: random.Random,
        rpc: SchedulerRpc,
        instances: Instances,
    ) -> None:
        self._clock, self._member, self._rng, self._rpc = clock, member, rng, rpc
        self._instances, self._records = instances, instances.records
        self.seekers = Seekers(clock, outbox, rng)

    def move(self, vm: Vm, entry: Entry, order: Order, need: Need | None = None) -> Coroutine[Vm]:
        """This member must be its keeper, or have claimed it."""

        def is_wanted() -> bool:
            has_ended = entry == "migrate" and vm.lease not in self._instances.by_lease
            return not has_ended and self._records.by_id.get(vm.id, vm).term <= vm.term

        deadline = self._clock.now + order.wait_s
        need = need or (
            yield from admitted_need(self._clock, self._member, vm.user, vm.design, order)
        )
        faults: dict[str, str] = {}
        while len(faults) < NODES_MAX:
            avoid = (*faults, *[vm.node] * (entry == "migrate"))
            with self.seekers.seeker(is_wanted) as seeker:
                try:
                    lease = yield from seeker.lease(
                        vm.user, need, avoid, deadline - self._clock.now
                    )
                except Failure:
                    if not faults:
                        raise
                    break
                if entry == "create":
                    self._records.amend(vm.id, node=lease.node)
                    vm = self._still_own(vm)
                reply = yield from self._prepare(vm, lease, entry)
            if reply == Done():
                return (yield from self._hand_over(vm, lease, entry))
            if isinstance(reply, Unable) and reply.is_lasting:
                raise (BadInput if entry == "create" else Failure)(reply.text)
            self._rpc.submit(_recall(vm, lease))
            faults[lease.node] = _why(reply)
            # A node that is silent may yet make the folder, or remove it.
            is_unsettled = entry == "create" and not isinstance(reply, Unable)
            if is_unsettled or (need.strict and need.places == (lease.node,)):
                break
        nodes_by_fault: dict[str, list[str]] = {}
        for node, fault in faults.items():
            nodes_by_fault.setdefault(fault, []).append(node)
        raise Failure("; ".join(f"on {', '.join(n)}: {f}" for f, n in nodes_by_fault.items()))

    def resolve(self, vm: Vm, *, is_sure: bool = False) -> Coroutine[None]:
        """One try at learning what became of an heir. If it hasn't run by now, it never will."""
        assert vm.heir
        heir, holders = vm.heir, vm.holders
        found = None if is_sure else (yield Call(self._member.root, vms.Search(vm.id)))
        if isinstance(found, vms.Entries) and found.vms:  # Any of them may have a new address.
            heir = replace(heir, address=found.addresses.get(heir.node, heir.address))
            holders = {name: found.vms[0].holders.get(name, a) for name, a in holders.items()}
        reply = yield _recall(vm, heir)
        if isinstance(reply, Outcome):
            self._records.note(reply.vm)
        if not isinstance(reply, Unable):
            return
        # That node may have passed the VM on long ago, and forgotten it.
        if newest := vm if is_sure else (yield from quorum.latest(replace(vm, holders=holders))):
            self._records.note(newest)
            yield from self._disinherit(vm)

    def _prepare(self, vm: Vm, lease: Lease, entry: Entry) -> Coroutine[object]:
        mark = f"mark-{new_id(self._rng, 16)}" if entry == "migrate" else ""
        if mark and isinstance(fault := (yield chores.Mark(vm, mark)), Fault):
            raise Failure(f"its folder can't be written: {fault.text}")
        prepare = vms.Prepare(new_id(self._rng, 16), False, vm, lease.id, entry, mark)
        return (yield Call(lease.address, prepare, until_done=True))

    def _hand_over(self, vm: Vm, lease: Lease, entry: Entry) -> Coroutine[Vm]:
        records = self._records
        try:
            if entry == "migrate":
                yield from self._send_guest(vm, lease)
            if entry in ("create", "migrate"):
                vm = self._still_own(vm)
            if not (
                yield from records.secure(
                    will := successor(self._clock, self._member, vm, heir=lease)
                )
            ):
                raise Failure(f"{self._member.name} couldn't store its record; see its disk")
        except Failure:
            yield from self._go_back(vm, lease, entry)
            raise
        if entry != "migrate" and not (yield from quorum.accepted(will)):
            yield from self.resolve(will, is_sure=True)
            raise quorum.no_quorum(will)
        return (yield from self._bequeath(will, lease))

    def _still_own(self, vm: Vm) -> Vm:
        now = self._records.by_id.get(vm.id)
        if now is None or (now.term, now.keeper, now.state) != (vm.term, vm.keeper, vm.state):
            raise Failure("it was destroyed or restarted meanwhile")
        return now

    def _send_guest(self, vm: Vm, lease: Lease) -> Coroutine[None]:
        load = vms.Load(new_id(self._rng, 16), False, lease.id, self._member.address)
        sent, loaded = yield [chores.SendGuest(vm.lease, load.token), Call(lease.address, load)]
        if not isinstance(sent, Fault) and isinstance(loaded, NotNow | None):
            loaded = yield Call(lease.address, load, until_done=True)
        if isinstance(sent, Fault) or loaded != Done():
            cause = _why(loaded if isinstance(loaded, Unable) or sent is True else sent)
            raise Failure(f"its migration to {lease.node} failed: {cause}")

    def _go_back(self, vm: Vm, lease: Lease, entry: Entry) -> Coroutine[None]:
        """The guest comes first. The other instance doesn't have the disk, and can't run."""
        now = self._records.by_id.get(vm.id)
        if entry == "migrate" and now and now.lease == vm.lease:
            yield from self._instances.settle(now, running=now.state == "running")
        yield _recall(vm, lease)

    def _bequeath(self, will: Vm, lease: Lease) -> Coroutine[Vm]:
        silences, bequeath = 0, vms.Bequeath(will.id, lease, will.version, will)
        while not isinstance(reply := (yield Call(lease.address, bequeath)), Outcome | Unable):
            if (silences := 0 if reply == NotNow() else silences + 1) >= TIMEOUTS_MAX:
                raise Failure(in_doubt(will))
        if not isinstance(reply, Outcome):
            yield from self._disinherit(will)
            raise Failure(f"on {lease.node}: {_why(reply)}")
        self._records.note(reply.vm)
        if will.lease != reply.vm.lease:
            yield from self._instances.kill(will.lease)
        if reply.text or reply.vm.lease != lease.id:
            raise Failure(f"on {lease.node}: {reply.text or 'it was destroyed or restarted'}")
        return reply.vm

    def _disinherit(self, will: Vm) -> Coroutine[None]:
        vm = successor(self._clock, self._member, will, heir=None, task="")
        if (yield from self._records.secure(vm)) and vm.is_live:
            yield from self._instances.settle(vm, running=vm.state == "running")


def _recall(vm: Vm, lease: Lease) -> Call:
    return Call(lease.address, vms.Bequeath(vm.id, lease, vm.version))


def in_doubt(vm: Vm) -> str:
    assert vm.heir
    return (
        f"{vm.heir.node} fell silent while it was taking the VM over, which stands still until "
        f"that answers; if it is gone for good, the operator can run `rackbank vm start --force`"
    )
