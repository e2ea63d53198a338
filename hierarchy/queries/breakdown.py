"""Shares by rack and by node, from the sums that their managers hold.

A class's target there is its cluster-wide target, spread over the nodes by its demand on each.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rackbank.banking.manager import add_up
from rackbank.common.rpc import Coroutine
from rackbank.hierarchy.errands import SILENCE_PERIODS, Call
from rackbank.hierarchy.queries.shares import (
    NO_ROOT,
    cluster_totals,
    shares_table,
    targets,
    totals_of,
)
from rackbank.hierarchy.queries.walk import VISITS_MAX
from rackbank.hierarchy.signed.shelf import Shelf
from rackbank.hierarchy.tree.lineage import TreeView
from rackbank.hierarchy.tree.position import Position
from rackbank.hierarchy.wire.local import GetBreakdown, GetShares, Result
from rackbank.hierarchy.wire.requests import GetParts, Part, Parts, Problem, Totals
from rackbank.topology.location import ROOT, domains, natural_order
from rackbank.topology.text.inputs import listed, quoted


def get_subtotals(membership: Position, request: GetParts) -> Parts | Problem:
    """A manager's totals for each child domain, and for its own nodes."""
    if (seat := membership.seat_of(request.domain)) is None:
        return Problem("this member no longer manages that domain")
    reports = seat.roster.tallies().items()
    parts = [
        Part(child.domain, child.members, totals_of(usage), child.card.address)
        for child, usage in reports
        if child.domain
    ]
    nodes = {c.key: usage for c, usage in reports if not (c.domain or c.card.manager_only)}
    if request.by_node:
        asked = (name for name in nodes if request.node in (None, name))
        parts += [Part(name, 1, totals_of(nodes[name])) for name in asked]
    elif nodes:
        parts.append(Part(seat.domain, len(nodes), totals_of(add_up([*nodes.values()]))))
    children = seat.roster.children.values()
    return Parts(tuple(parts), tuple(c.domain for c in children if c.domain and c.gone == "dead"))


@dataclass
class _Descent:
    """The subtotals that were gathered on one way down the tree."""

    leaves: list[tuple[str, Part]] = field(default_factory=list)
    """Nodes or racks, each with its location."""
    domains: dict[str, Part] = field(default_factory=dict)
    unreached: list[str] = field(default_factory=list)
    dead: list[str] = field(default_factory=list)

    def not_found(self, name: str) -> Problem:
        if self.unreached:
            return Problem(f"the manager of {listed(self.unreached)} didn't answer; try again")
        kind = "domain" if name.startswith("/") else "node"
        return Problem(f"no live {kind} is called {quoted(name)}; see `rackbank status`", True)


def _descend(
    view: TreeView,
    within: str,
    *,
    by_node: bool = False,
    node: str | None = None,
    enter: bool = True,
) -> Coroutine[_Descent]:
    """Asks the managers on the path to one domain and, if `enter`, every manager within it."""
    found, path = _Descent(), domains(within)
    visits = [(ROOT, view.ancestors.manager(0) or view.settings.address)]
    timeout_s = 2 * SILENCE_PERIODS * view.settings.period_s
    while visits:
        batch, visits = visits[:VISITS_MAX], visits[VISITS_MAX:]
        replies = yield [
            Call(to, GetParts(domain, by_node, node), timeout_s) for domain, to in batch
        ]
        for (domain, _), reply in zip(batch, replies, strict=True):
            if not isinstance(reply, Parts):
                found.unreached.append(domain)
                continue
            found.dead += [each for each in reply.dead if within in domains(each)]
            for part in reply.parts:
                if part.manager is None:
                    found.leaves += [(domain, part)] if within in domains(domain) else []
                elif domains(part.name)[:-1] == domains(domain):
                    found.domains[part.name] = part
                    if part.name in path[:-1] or (enter and within in domains(part.name)):
                        visits.append((part.name, part.manager))
    return found


def get_shares(view: TreeView, documents: Shelf, request: GetShares) -> Coroutine[Result | Problem]:
    """Each class's target and usage in the cluster, in one domain or on one node."""
    if (cluster := (yield from cluster_totals(view))) is None:
        return NO_ROOT
    if request.of == ROOT:
        return shares_table(documents, ROOT, cluster, targets(documents.policy, cluster))
    if request.of.startswith("/"):
        found = yield from _descend(view, request.of, enter=False)
        part = found.domains.get(request.of)
    else:
        found = yield from _descend(view, ROOT, by_node=True, node=request.of)
        part = next((each for _, each in found.leaves), None)
    if part is None:
        return found.not_found(request.of)
    policy = documents.policy
    target = policy.roll_up(_local_targets(targets(policy, cluster), cluster, part.totals))
    return shares_table(documents, request.of, part.totals, target)


def get_breakdown(
    view: TreeView, documents: Shelf, request: GetBreakdown
) -> Coroutine[Result | Problem]:
    """A row of targets and usage for each rack, or each node, of a domain."""
    if (cluster := (yield from cluster_totals(view))) is None:
        return NO_ROOT
    found = yield from _descend(view, request.of, by_node=request.by == "node")
    if request.of != ROOT and request.of not in found.domains:
        return found.not_found(request.of)
    target = targets(documents.policy, cluster)
    found.leaves.sort(key=lambda leaf: (natural_order(leaf[0]), natural_order(leaf[1].name)))
    rows = [
        {
            "name": part.name,
            "location": location,
            "members": part.members,
            "capacity": round(part.totals.capacity, 6),
            "target": _rounded(_local_targets(target, cluster, part.totals)),
            "usage": _rounded(part.totals.usage),
            "demand": _rounded(part.totals.demand),
            "throttled": _rounded(part.totals.throttled),
        }
        for location, part in found.leaves
    ]
    return Result({"by": request.by, "rows": rows, "unreached": found.unreached + found.dead})


def _local_targets(target: Mapping[str, float], cluster: Totals, part: Totals) -> dict[str, float]:
    # The two were read at different moments, so the part may exceed the whole.
    return {
        name: target.get(name, 0.0) * cpus / max(cpus, cluster.demand.get(name, 0.0), 1e-9)
        for name, cpus in part.demand.items()
    }


def _rounded(amounts: Mapping[str, float]) -> dict[str, float]:
    return {name: round(cpus, 6) for name, cpus in amounts.items()}
