"""The queries behind `rackbank shares`, `top` and `explain`, answered from the managers' sums.

The cluster's totals come from the root alone, so they cost the same at any size of cluster. Totals
by rack or by node come from the managers further down. A class's target in a part of the cluster is
its cluster-wide target, divided among the nodes by the class's demand on each.
"""

from rackbank.banking.budgets import entitlements
from rackbank.banking.explaining import Sums, explain
from rackbank.banking.manager import OTHER_WORK, Tally
from rackbank.banking.policy.tree import Policy
from rackbank.common.rpc import Coroutine
from rackbank.hierarchy.errands import SILENCE_PERIODS, Call
from rackbank.hierarchy.signed.shelf import Shelf
from rackbank.hierarchy.tree.lineage import TreeView
from rackbank.hierarchy.tree.position import Position
from rackbank.hierarchy.tree.seat import Seat
from rackbank.hierarchy.wire.local import Explain, GetRevision, Result
from rackbank.hierarchy.wire.requests import GetTotals, Problem, Roll, Totals
from rackbank.topology.text.inputs import BadInput

NO_ROOT = Problem("the tree has no root with figures just now; try again in a few seconds")


def get_totals(membership: Position, _: GetTotals) -> Totals | Roll:
    """The root replies with the cluster's totals. Any other member names the root."""
    if (root := membership.seats.get(0)) and root.total:
        return totals_of(root.total, root)
    return Roll(membership.manager_of(0), 0, ())


def totals_of(report: Tally, root: Seat | None = None) -> Totals:
    return Totals(
        report.capacity,
        usage={name: load[0] for name, load in report.loads.items()},
        demand={name: load[1] for name, load in report.loads.items()},
        throttled={name: row[1] for name, row in report.capped.items()},
        revision=f"{root.term} {root.roster.digest()} {root.roster.holdings_stamp()}"
        if root
        else None,
        unmanaged=report.unmanaged,
        squeezed=report.squeezed if root else {},
    )


def explain_class(
    view: TreeView, documents: Shelf, request: Explain
) -> Coroutine[Result | Problem]:
    """Says what keeps a class from getting more CPU."""
    if (totals := (yield from cluster_totals(view))) is None:
        return NO_ROOT
    policy, modes, name = documents.policy, documents.modes, request.service_class
    try:
        policy.require_class(name)
    except BadInput as error:
        return Problem(str(error), is_bad_input=True)
    sums = Sums(totals.capacity, totals.usage, totals.demand, totals.squeezed, totals.unmanaged)
    found = explain(policy, name, sums, modes.usual)
    overrides = "".join(f" The mode is {m} on {names}." for m, names in modes.hostlists().items())
    return Result(
        {
            "name": name,
            "limit": found.limit,
            "text": found.text + overrides,
            "target": round(targets(policy, totals)[name], 6),
            "usage": round(policy.roll_up(totals.usage)[name], 6),
            "demand": round(policy.roll_up(totals.demand)[name], 6),
            "losses": {limit: round(cpus, 6) for limit, cpus in found.losses.items()},
        }
    )


def get_revision(view: TreeView, _: GetRevision) -> Coroutine[Result]:
    """A token that changes soon after any member list or inventory does; None without a root."""
    totals = yield from cluster_totals(view)
    return Result({"revision": totals.revision if totals else None})


def cluster_totals(view: TreeView) -> Coroutine[Totals | None]:
    """Asks the root, then its successors, then any new root that they name."""
    to_ask = list(view.ancestors.addresses(0))
    for address in to_ask:
        reply = yield Call(address, GetTotals(), SILENCE_PERIODS * view.settings.period_s)
        if isinstance(reply, Totals):
            return reply
        if isinstance(reply, Roll) and reply.holder and reply.holder not in to_ask:
            to_ask.append(reply.holder)
    return None


def targets(policy: Policy, cluster: Totals) -> dict[str, float]:
    entitled = entitlements(policy, cluster.capacity, cluster.demand)
    return {name: each.target for name, each in entitled.items()}


def shares_table(documents: Shelf, of: str, totals: Totals, target: dict[str, float]) -> Result:
    policy = documents.policy
    usage, demand, throttled = map(policy.roll_up, (totals.usage, totals.demand, totals.throttled))
    classes = [
        {
            "name": name,
            "leaf": name in policy.leaves,
            "target": round(target[name], 6),
            "usage": round(usage[name], 6),
            "demand": round(demand[name], 6),
            "throttled": round(throttled[name], 6),
        }
        for name in policy.classes
    ]
    unmanaged = sorted(totals.unmanaged.items(), key=lambda row: (row[0] == OTHER_WORK, -row[1]))
    return Result(
        {
            "of": of,
            "capacity": round(totals.capacity, 6),
            "classes": classes,
            "unmanaged": [{"name": name, "usage": round(cpus, 6)} for name, cpus in unmanaged],
            "mode": documents.modes.usual,
            "nodes_by_mode": documents.modes.hostlists(),
        }
    )
