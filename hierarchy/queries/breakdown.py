"""Shares by rack and by node, from the sums that their managers hold.

A class's target there is its cluster-wide target, spread over the nodes by its demand on each.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rackbank.banking.manager import add_up
from rackbank.hierarchy.context import Context
from rackbank.hierarchy.errands import SILENCE_PERIODS, Call, Errand
from rackbank.hierarchy.queries.shares import NO_ROOT, ask_root, shares_table, targets, totals_of
from rackbank.hierarchy.queries.walk import VISITS_MAX
from rackbank.hierarchy.tree.position import Position
from rackbank.hierarchy.wire.local import GetBreakdown, GetShares, Result
from rackbank.hierarchy.wire.requests import GetParts, Part, Parts, Problem, Totals
from rackbank.topology.location import ROOT, domains, natural_order
from rackbank.topology.text.inputs import listed, quoted


def parts_of(position: Position, request: GetParts) -> Parts | Problem:
    if (seat := position.seat_of(request.domain)) is None:
        return Problem("this member no longer manages that domain")
    tallies = seat.roster.tallies().items()
    parts = [
        Part(child.domain, child.members, totals_of(tally), child.card.address)
        for child, tally in tallies
        if child.domain
    ]
    nodes = {c.key: tally for c, tally in tallies if not (c.domain or c.card.manager_only)}
    if request.by_node:
        asked = (name for name in nodes if request.node in (None, name))
        parts += [Part(name, 1, totals_of(nodes[name])) for name in asked]
    elif nodes:
        parts.append(Part(seat.domain, len(nodes), totals_of(add_up([*nodes.values()]))))
    children = seat.roster.children.values()
    return Parts(tuple(parts), tuple(c.domain for c in children if c.domain and c.gone == "dead"))


@dataclass
class _Descent:
    ends: list[tuple[str, Part]] = field(default_factory=list)
    """Nodes or racks, each with its location."""
    domains: dict[str, Part] = field(default_factory=dict)
    unreached: list[str] = field(default_factory=list)
    dead: list[str] = field(default_factory=list)

    def lacks(self, name: str) -> Problem:
        if self.unreached:
            return Problem(f"the manager of {listed(self.unreached)} didn't answer; try again")
        kind = "domain" if name.startswith("/") else "node"
        return Problem(f"no live {kind} is called {quoted(name)}; see `rackbank status`", True)


def _descend(
    context: Context,
    within: str,
    *,
    by_node: bool = False,
    node: str | None = None,
    enter: bool = True,
) -> Errand[_Descent]:
    """Along the way to one domain, and then through all of it, unless it isn't to be entered."""
    found, way = _Descent(), domains(within)
    visits = [(ROOT, context.posts.holder(0) or context.address)]
    silence_s = 2 * SILENCE_PERIODS * context.period_s
    while visits:
        batch, visits = visits[:VISITS_MAX], visits[VISITS_MAX:]
        replies = yield [
            Call(to, GetParts(domain, by_node, node), silence_s) for domain, to in batch
        ]
        for (domain, _), reply in zip(batch, replies, strict=True):
            if not isinstance(reply, Parts):
                found.unreached.append(domain)
                continue
            found.dead += [each for each in reply.dead if within in domains(each)]
            for part in reply.parts:
                if part.manager is None:
                    found.ends += [(domain, part)] if within in domains(domain) else []
                elif domains(part.name)[:-1] == domains(domain):
                    found.domains[part.name] = part
                    if part.name in way[:-1] or (enter and within in domains(part.name)):
                        visits.append((part.name, part.manager))
    return found


def shares_of(context: Context, request: GetShares) -> Errand[Result | Problem]:
    if (cluster := (yield from ask_root(context))) is None:
        return NO_ROOT
    if request.of.startswith("/"):
        found = yield from _descend(context, request.of, enter=False)
        part = found.domains.get(request.of)
    else:
        found = yield from _descend(context, ROOT, by_node=True, node=request.of)
        part = next((each for _, each in found.ends), None)
    if part is None:
        return found.lacks(request.of)
    policy = context.shelf.policy
    target = policy.roll_up(_spread(targets(policy, cluster), cluster, part.totals))
    return shares_table(context, request.of, part.totals, target)


def breakdown(context: Context, request: GetBreakdown) -> Errand[Result | Problem]:
    if (cluster := (yield from ask_root(context))) is None:
        return NO_ROOT
    found = yield from _descend(context, request.of, by_node=request.by == "node")
    if request.of != ROOT and request.of not in found.domains:
        return found.lacks(request.of)
    target = targets(context.shelf.policy, cluster)
    found.ends.sort(key=lambda end: (natural_order(end[0]), natural_order(end[1].name)))
    rows = [
        {
            "name": part.name,
            "location": location,
            "members": part.members,
            "capacity": round(part.totals.capacity, 6),
            "target": _rounded(_spread(target, cluster, part.totals)),
            "usage": _rounded(part.totals.usage),
            "demand": _rounded(part.totals.demand),
            "throttled": _rounded(part.totals.throttled),
        }
        for location, part in found.ends
    ]
    return Result({"by": request.by, "rows": rows, "unreached": found.unreached + found.dead})


def _spread(target: Mapping[str, float], cluster: Totals, part: Totals) -> dict[str, float]:
    # The two were read at different moments, so the part may exceed the whole.
    return {
        name: target.get(name, 0.0) * cpus / max(cpus, cluster.demand.get(name, 0.0), 1e-9)
        for name, cpus in part.demand.items()
    }


def _rounded(amounts: Mapping[str, float]) -> dict[str, float]:
    return {name: round(cpus, 6) for name, cpus in amounts.items()}
