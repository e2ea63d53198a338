"""Takes members that are gone off their managers' rolls."""

from collections.abc import Collection

from rackbank.common.rpc import Coroutine
from rackbank.hierarchy.errands import Call
from rackbank.hierarchy.queries.walk import Walk, walk
from rackbank.hierarchy.tree.lineage import TreeView
from rackbank.hierarchy.wire.local import ForgetMembers, Result
from rackbank.hierarchy.wire.requests import GONE, Done, Forget, Problem
from rackbank.topology.location import ROOT, domains, natural_order
from rackbank.topology.text.inputs import listed, quoted


def forget_members(view: TreeView, request: ForgetMembers) -> Coroutine[Result | Problem]:
    """Removes members that are gone from their managers' lists: all that are named, or none."""
    found = yield from walk(view)
    for name in request.names:
        entry = found.member(name)
        if entry is None:
            return Problem(f"there is no member {quoted(name)}; see `rackbank status`")
        if entry.state not in GONE:
            return Problem(f'member "{name}" is {entry.state}; stop it, or wait until it is dead')
    within = set(request.domains)
    if unknown := within - {d for each in found.members() for d in domains(each.card.location)}:
        return Problem(f"there is no domain {quoted(min(unknown))}; see `rackbank status`")
    names = set(request.names) | {
        entry.card.name
        for entry in found.members()
        if entry.state in GONE and within.intersection(domains(entry.card.location))
    }
    if unreached := (yield from remove_from_lists(found, names, within)):
        return Problem(
            f"the manager of {listed(unreached)} didn't do it; try again, or upgrade that member"
        )
    return Result({"forgotten": sorted(names, key=natural_order)})


def remove_from_lists(
    found: Walk, names: Collection[str], within: Collection[str] = ()
) -> Coroutine[list[str]]:
    """Has every manager that lists these members as gone forget them, and the domains `within`.

    Returns the domains whose managers didn't confirm that.
    """
    calls = {}
    still_missing = () if ROOT in within else found.missing()
    for domain, member_list in found.rolls.items():
        gone = [entry for entry in member_list.entries if entry.state in GONE]
        here = {e.card.name for e in gone} | {each.card.name for e in gone for each in e.sample}
        whole = [e.domain for e in gone if e.domain and any(d in within for d in domains(e.domain))]
        named = sorted(name for name in here if name in names)
        missing = tuple(each for each in member_list.missing if each not in still_missing)
        if member_list.holder and (named or whole or missing):
            calls[domain] = Call(
                member_list.holder, Forget(domain, tuple(named), tuple(whole), missing)
            )
    replies = yield list(calls.values())
    return [domain for domain, reply in zip(calls, replies, strict=True) if reply != Done()]
