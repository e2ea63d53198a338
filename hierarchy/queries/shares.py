"""What is read from the root's sums, and so costs the same at any size of cluster."""

from rackbank.banking.budgets import entitlements
from rackbank.banking.explaining import Sums, explain
from rackbank.banking.manager import OTHER_WORK, Tally
from rackbank.banking.policy.tree import Policy
from rackbank.hierarchy.context import Context
from rackbank.hierarchy.errands import SILENCE_PERIODS, Call, Errand
from rackbank.hierarchy.tree.seat import Seat
from rackbank.hierarchy.wire.local import Explain, Result
from rackbank.hierarchy.wire.requests import GetTotals, Problem, Roll, Totals
from rackbank.topology.location import ROOT
from rackbank.topology.text.inputs import BadInput

NO_ROOT = Problem("the tree has no root with figures just now; try again in a few seconds")


def totals_of(tally: Tally, root: Seat | None = None) -> Totals:
    return Totals(
        tally.capacity,
        usage={name: load[0] for name, load in tally.loads.items()},
        demand={name: load[1] for name, load in tally.loads.items()},
        throttled={name: row[1] for name, row in tally.capped.items()},
        revision=f"{root.term} {root.roster.digest()} {root.roster.holdings_stamp()}"
        if root
        else None,
        unmanaged=tally.unmanaged,
        squeezed=tally.squeezed if root else {},
    )


def shares(context: Context) -> Errand[Result | Problem]:
    if (totals := (yield from ask_root(context))) is None:
        return NO_ROOT
    return shares_table(context, ROOT, totals, targets(context.shelf.policy, totals))


def explanation(context: Context, request: Explain) -> Errand[Result | Problem]:
    if (totals := (yield from ask_root(context))) is None:
        return NO_ROOT
    policy, modes, name = context.shelf.policy, context.shelf.modes, request.service_class
    try:
        policy.require_class(name)
    except BadInput as error:
        return Problem(str(error), is_bad_input=True)
    sums = Sums(totals.capacity, totals.usage, totals.demand, totals.squeezed, totals.unmanaged)
    found = explain(policy, name, sums, modes.usual)
    aside = "".join(f" The mode is {m} on {names}." for m, names in modes.hostlists().items())
    return Result(
        {
            "name": name,
            "limit": found.limit,
            "text": found.text + aside,
            "target": round(targets(policy, totals)[name], 6),
            "usage": round(policy.roll_up(totals.usage)[name], 6),
            "demand": round(policy.roll_up(totals.demand)[name], 6),
            "losses": {limit: round(cpus, 6) for limit, cpus in found.losses.items()},
        }
    )


def revision(context: Context) -> Errand[Result]:
    """It changes soon after any roll, or any node's holdings. None while there is no root."""
    totals = yield from ask_root(context)
    return Result({"revision": totals.revision if totals else None})


def ask_root(context: Context) -> Errand[Totals | None]:
    to_ask = list(context.posts.addresses(0))
    for address in to_ask:
        (reply,) = yield [Call(address, GetTotals(), SILENCE_PERIODS * context.period_s)]
        if isinstance(reply, Totals):
            return reply
        if isinstance(reply, Roll) and reply.holder and reply.holder not in to_ask:
            to_ask.append(reply.holder)
    return None


def targets(policy: Policy, cluster: Totals) -> dict[str, float]:
    entitled = entitlements(policy, cluster.capacity, cluster.demand)
    return {name: each.target for name, each in entitled.items()}


def shares_table(context: Context, of: str, totals: Totals, target: dict[str, float]) -> Result:
    policy = context.shelf.policy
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
            "mode": context.shelf.modes.usual,
            "nodes_by_mode": context.shelf.modes.hostlists(),
        }
    )
