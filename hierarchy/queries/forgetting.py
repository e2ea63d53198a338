"""Takes members that are gone off their managers' rolls."""

from collections.abc import Collection

from rackbank.hierarchy.context import Context
from rackbank.hierarchy.errands import Call, Errand
from rackbank.hierarchy.queries.walk import Walk, walk
from rackbank.hierarchy.wire.local import ForgetMembers, Result
from rackbank.hierarchy.wire.requests import GONE, Done, Forget, Problem
from rackbank.topology.location import ROOT, domains, natural_order
from rackbank.topology.text.inputs import listed, quoted


def forget_members(context: Context, request: ForgetMembers) -> Errand[Result | Problem]:
    """All that the request names, or none."""
    found = yield from walk(context)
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
    if unreached := (yield from strike_off(found, names, within)):
        return Problem(
            f"the manager of {listed(unreached)} didn't do it; try again, or upgrade that member"
        )
    return Result({"forgotten": sorted(names, key=natural_order)})


def strike_off(
    found: Walk, names: Collection[str], within: Collection[str] = ()
) -> Errand[list[str]]:
    """From every roll that has them as gone. Returns the domains where that wasn't confirmed."""
    calls = {}
    still_missing = () if ROOT in within else found.missing()
    for domain, roll in found.rolls.items():
        gone = [entry for entry in roll.entries if entry.state in GONE]
        here = {e.card.name for e in gone} | {each.card.name for e in gone for each in e.sample}
        whole = [e.domain for e in gone if e.domain and any(d in within for d in domains(e.domain))]
        named = sorted(name for name in here if name in names)
        missing = tuple(each for each in roll.missing if each not in still_missing)
        if roll.holder and (named or whole or missing):
            calls[domain] = Call(roll.holder, Forget(domain, tuple(named), tuple(whole), missing))
    replies = yield list(calls.values())
    return [domain for domain, reply in zip(calls, replies, strict=True) if reply != Done()]
