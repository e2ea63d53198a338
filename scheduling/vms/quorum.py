"""Votes among a VM's holders, as in Paxos."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

from rackbank.common.rpc import Coroutine, Until
from rackbank.scheduling.errands import Call
from rackbank.scheduling.wire import vms
from rackbank.scheduling.wire.vms import Ballot, Vm
from rackbank.topology.text.inputs import Failure

_ROUNDS_MAX = 4


def _is_won(vm: Vm, replies: Collection[object]) -> bool:
    return sum(isinstance(each, Ballot) and each.granted for each in replies) >= vm.quorum


def _poll(vm: Vm, question: vms.Promise | vms.Accept) -> Coroutine[list[Ballot]]:
    """Returns as soon as it is won, so that a dead holder delays nothing."""
    calls = [Call(address, question) for address in vm.holders.values()]
    replies = yield Until(calls, partial(_is_won, vm))
    return [each for each in replies if isinstance(each, Ballot)]


def _newest(vm: Vm, ballots: list[Ballot]) -> Vm:
    return max((vm, *(b.papers.vm for b in ballots if b.papers)), key=lambda each: each.version)


def no_quorum(vm: Vm) -> Failure:
    return Failure(
        f"{vm.quorum} of the members that hold {vm.name}'s record ({', '.join(vm.holders)}) must "
        "agree, and didn't; see `rackbank status`, and try again"
    )


def claim(vm: Vm) -> Coroutine[Vm]:
    """The latest record, in a term that is this member's alone. It writes nothing yet."""
    term = vm.term + 1
    for _ in range(_ROUNDS_MAX):
        ballots = yield from _poll(vm, vms.Promise(vm.id, term))
        newest = _newest(vm, ballots)
        has_same_holders = newest.holders.keys() == vm.holders.keys()
        if _is_won(vm, ballots) and has_same_holders and newest.term < term:
            return replace(newest, term=term, holders=vm.holders)
        if len(ballots) < vm.quorum:
            break
        term = 1 + max(term, newest.term, *(b.papers.promised for b in ballots if b.papers))
        vm = replace(newest, holders={n: vm.holders.get(n, a) for n, a in newest.holders.items()})
    raise no_quorum(vm)


def accepted(vm: Vm) -> Coroutine[bool]:
    return _is_won(vm, (yield from _poll(vm, vms.Accept(vm))))


def latest(vm: Vm) -> Coroutine[Vm | None]:
    """As a quorum knows it. Nobody promises term 0, so this only reads."""
    ballots = yield from _poll(vm, vms.Promise(vm.id, 0))
    return _newest(vm, ballots) if len(ballots) >= vm.quorum else None
