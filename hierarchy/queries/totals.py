"""The cluster's totals: what the root replies when it is asked for them, and how to ask it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from rackbank.banking.past_use import with_past_use
from rackbank.banking.reports import UsageReport
from rackbank.common.rpc import Coroutine, ErrorReply
from rackbank.hierarchy.rpc import Call, Computation
from rackbank.hierarchy.tree.membership import Membership
from rackbank.hierarchy.tree.view import TreeView
from rackbank.hierarchy.wire.local import Reply
from rackbank.hierarchy.wire.requests import DomainTotals, GetTotals, MemberList
from rackbank.policy.classes import Policy

NO_ROOT = ErrorReply("the tree has no root with figures just now; try again in a few seconds")
INLINE_ROWS_MAX = 200
"""An answer about more classes or members would delay a period, so it is a `Computation`."""

CountWork = Callable[[], dict[str, tuple[int, int]]]
"""Gives the tasks, leases and VMs that run and that wait in each leaf, if jobs are on."""
_ReplyT = TypeVar("_ReplyT", bound=Reply)


def get_totals(
    membership: Membership, count_work: CountWork, request: GetTotals
) -> DomainTotals | MemberList:
    """The root replies with the cluster's totals. Any other member names the root."""
    if not ((root := membership.seats.get(0)) and root.total):
        return MemberList(membership.manager_of(0), 0, ())
    work = count_work() if request.with_states else {}
    factors, allowances = root.budget_controller.past_use(*filter(None, [request.about]), *work)
    return replace(
        totals_of(root.total),
        revision=f"{root.term} {root.children.digest()} {root.children.inventory_digest()}",
        contention=root.total.contention,
        own_cores=root.total.own_cores,
        past_use={name: (e.factor, e.seconds, e.effect) for name, e in factors.items()},
        allowances=allowances,
        recent=root.recent_use() if request.with_states else None,
        work=work,
        nodes=root.children.nodes(),
    )


def totals_of(report: UsageReport) -> DomainTotals:
    return DomainTotals(
        report.capacity,
        usage={name: load[0] for name, load in report.loads.items()},
        demand={name: load[1] for name, load in report.loads.items()},
        throttled={name: claim[1] for name, claim in report.quota_claims.items()},
        unmanaged=report.unmanaged,
        requests=report.requests,
    )


def cluster_totals(
    view: TreeView, about: str | None = None, *, with_states: bool = False
) -> Coroutine[DomainTotals | None]:
    """Asks the root, then the members next in line for its seat, then any root that they name."""
    to_ask = list(view.ancestors.addresses(0))
    for address in to_ask:
        reply = yield Call(address, GetTotals(about, with_states), view.settings.query_timeout_s)
        if isinstance(reply, DomainTotals):
            return reply
        if isinstance(reply, MemberList) and reply.manager and reply.manager not in to_ask:
            to_ask.append(reply.manager)
    return None


def class_tree(policy: Policy, cluster: DomainTotals, *also: str) -> Policy:
    """The tree that the root is dividing the cluster by, with any other instances named."""
    factors = {name: factor for name, (factor, _, _) in cluster.past_use.items()}
    lifted = {name for name, left in cluster.allowances.items() if left}
    marked = (name for name, (state, _, _) in (cluster.recent or {}).items() if state != "ok")
    tree = policy.with_instances({*cluster.demand, *cluster.work, *marked, *also})
    return with_past_use(tree, factors, lifted)


def count_classes(policy: Policy, cluster: DomainTotals) -> int:
    """About how many classes `class_tree` would have."""
    return len(policy.classes) + len(cluster.demand) + len(cluster.work)


def offload_if_large(
    rows: int, function: Callable[..., _ReplyT], *arguments: object
) -> Coroutine[_ReplyT]:
    """Calls a function inline if its `rows` are few, and otherwise as a `Computation`."""
    if rows <= INLINE_ROWS_MAX:
        return function(*arguments)
    reply: _ReplyT = yield Computation(partial(function, *arguments))
    return reply
