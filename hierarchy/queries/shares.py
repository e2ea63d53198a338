"""The queries behind `rackbank shares`, `top` and `explain`, answered from the managers' sums.

The cluster's totals come from the root alone, so they cost the same at any size of cluster. Totals
by rack or by node come from the managers further down. A class's target in a part of the cluster is
its cluster-wide target, divided among the nodes by the class's demand on each.
"""

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rackbank.banking.budgets import entitlements
from rackbank.banking.class_states import RecentUse, state_without_demand, summarize
from rackbank.banking.explanation import explain
from rackbank.banking.losses import ClusterTotals
from rackbank.banking.own_cores import with_own_cores
from rackbank.banking.past_use import ShareFactor
from rackbank.banking.reports import OTHER_WORK, ClassLoad, UsageReport, sum_reports
from rackbank.common.errors import BadInput, listed, quoted
from rackbank.common.rpc import Coroutine, ErrorReply
from rackbank.hierarchy.documents.modes import Modes
from rackbank.hierarchy.documents.store import DocumentStore
from rackbank.hierarchy.queries.totals import (
    NO_ROOT,
    class_tree,
    cluster_totals,
    count_classes,
    offload_if_large,
    totals_of,
)
from rackbank.hierarchy.queries.walk import VISITS_MAX
from rackbank.hierarchy.rpc import Call
from rackbank.hierarchy.tree.membership import Membership
from rackbank.hierarchy.tree.view import TreeView
from rackbank.hierarchy.wire import local, requests
from rackbank.hierarchy.wire.local import LocalCoroutine, LocalReply
from rackbank.hierarchy.wire.requests import DomainTotals, GetSubtotals, Subtotal
from rackbank.policy.classes import Policy
from rackbank.topology.location import ROOT, domains, natural_sort_key

PAGE_BYTES_MAX = 2 << 20
"""Each child of a manager may have thousands of instances, which together could exceed a frame."""


def explain_class(
    view: TreeView, documents: DocumentStore, request: local.Explain
) -> LocalCoroutine:
    """Says what keeps a class from getting more CPU."""
    policy = documents.policy
    name = policy.canonical_name(request.service_class)
    about = name if policy.find(name) else None
    if (totals := (yield from cluster_totals(view, about, with_states=True))) is None:
        return NO_ROOT
    try:
        policy.require_class(name)
    except BadInput as error:
        return ErrorReply(str(error), is_bad_input=True)
    arguments = policy, documents.modes, totals, name, not view.contacts()
    return (yield from offload_if_large(count_classes(policy, totals), _explanation, *arguments))


def _explanation(
    written: Policy, modes: Modes, totals: DomainTotals, name: str, is_one_machine: bool
) -> LocalReply:
    policy = class_tree(written, totals, name)
    preface = _describe_template(written, totals, name) if name.endswith("}") else ""
    if policy.templates and not policy.leaves_of(name):  # A template stands in for its instances.
        beneath = policy.templates.named_beneath(name, with_templates=True)
        policy = class_tree(written, totals, name, *beneath)
    sums = ClusterTotals(
        totals.capacity,
        totals.usage,
        totals.demand,
        totals.contention,
        totals.unmanaged,
        totals.throttled,
        {each: ShareFactor(*figures) for each, figures in totals.past_use.items()},
        totals.allowances,
        is_one_machine,
        totals.nodes,
        totals.work,
        totals.requests,
    )
    figures = _ClusterFigures(policy, totals)
    recent = None if totals.recent is None else figures.recent(name)
    found = explain(policy, name, sums, modes.default, recent)
    usage = figures.usage[name]
    is_troubled = recent and recent.state in ("short", "hogging")
    trouble = summarize(name, recent, totals.capacity) if recent and is_troubled else ""
    found = with_own_cores(found, name, usage, policy.roll_up(totals.own_cores)[name], trouble)
    overrides = "".join(f" The mode is {m} on {names}." for m, names in modes.hostlists().items())
    return LocalReply(
        {
            "name": name,
            "limit": found.limit,
            "text": preface + found.text + overrides,
            "notes": [*found.notes],
            "target": round(figures.targets[name], 6),
            "usage": round(usage, 6),
            "demand": round(figures.demand[name], 6),
            "losses": _rounded(found.losses),
            "capacity": round(totals.capacity, 6),
            **figures.as_json(name),
        }
    )


def _describe_template(policy: Policy, cluster: DomainTotals, name: str) -> str:
    tree, found = policy.with_instances(cluster.demand), policy.find(name)
    within = name.partition("{")[0]
    classes = (each for each in tree.classes.values() if each.name.startswith(within))
    count = sum(each.template == found.template for each in classes if found)
    instances = "one instance" if count == 1 else f"{count:,} instances"
    return f"This is a template with {instances} now, and stands here for a new one. "


def count_instances(policy: Policy, cluster: DomainTotals) -> list[dict[str, object]]:
    """Each template, with how many instances have work."""
    return _templates(policy, policy.with_instances(cluster.demand))


def _templates(policy: Policy, tree: Policy) -> list[dict[str, object]]:
    counts = Counter(each.template for each in tree.classes.values())
    templates = (each.template for n, each in policy.outline.classes.items() if n.endswith("}"))
    return [{"name": name, "instances": counts[name]} for name in dict.fromkeys(templates)]


def get_revision(view: TreeView, _: local.GetRevision) -> LocalCoroutine:
    """A token that changes soon after any member list or inventory does; None without a root."""
    totals = yield from cluster_totals(view)
    return LocalReply({"revision": totals.revision if totals else None})


class _ClusterFigures:
    """Each class's cluster-wide figures, which a reply about one rack or node shows too."""

    def __init__(self, policy: Policy, cluster: DomainTotals) -> None:
        self._cluster = cluster
        entitled = entitlements(policy, cluster.capacity, cluster.demand, cluster.requests)
        self.targets = {name: each.target for name, each in entitled.items()}
        self._running = policy.roll_up({name: each[0] for name, each in cluster.work.items()})
        self._waiting = policy.roll_up({name: each[1] for name, each in cluster.work.items()})
        self.usage, self.demand = map(policy.roll_up, (cluster.usage, cluster.demand))

    def recent(self, name: str) -> RecentUse:
        if known := (self._cluster.recent or {}).get(name):
            return RecentUse(*known)
        if self.demand[name]:  # The root has yet to judge it.
            return RecentUse("ok", self.usage[name], self.targets[name])
        running, waiting = int(self._running[name]), int(self._waiting[name])
        return RecentUse(state_without_demand(running, waiting))

    def as_json(self, name: str) -> dict[str, object]:
        factor, seconds, _ = self._cluster.past_use.get(name, (1.0, 0.0, 1.0))
        left, recent = self._cluster.allowances.get(name), self.recent(name)
        return {
            "past_use_factor": round(factor, 3),
            "past_use_s": round(seconds, 1),
            "allowance_s": None if left is None else round(left, 1),
            "state": recent.state,
            "due": round(recent.due, 6),
            "recent_usage": round(recent.usage, 6),
            "running": int(self._running[name]),
            "waiting": int(self._waiting[name]),
        }


def _shares_table(
    written: Policy, modes: Modes, cluster: DomainTotals, of: str, totals: DomainTotals
) -> LocalReply:
    policy = class_tree(written, cluster)
    figures = _ClusterFigures(policy, cluster)
    target, usage, demand = figures.targets, figures.usage, figures.demand
    if of != ROOT:
        target = policy.roll_up(_local_targets(target, cluster, totals))
        usage, demand = map(policy.roll_up, (totals.usage, totals.demand))
    throttled = policy.roll_up(totals.throttled)
    classes = [
        {
            "name": name,
            "leaf": name in policy.leaves,
            "template": each.template,
            "target": round(target[name], 6),
            "usage": round(usage[name], 6),
            "demand": round(demand[name], 6),
            "throttled": round(throttled[name], 6),
            **figures.as_json(name),
        }
        for name, each in policy.classes.items()
    ]
    unmanaged = sorted(totals.unmanaged.items(), key=lambda row: (row[0] == OTHER_WORK, -row[1]))
    return LocalReply(
        {
            "of": of,
            "capacity": round(totals.capacity, 6),
            "cluster_nodes": cluster.nodes,
            "classes": classes,
            "templates": _templates(written, policy),
            "has_half_life": written.has_half_life,
            "unmanaged": [{"name": name, "usage": round(cpus, 6)} for name, cpus in unmanaged],
            "mode": modes.default,
            "nodes_by_mode": modes.hostlists(),
        }
    )


def is_within(leaf: str, name: str) -> bool:
    """Whether a leaf is at or beneath a class. Every leaf is within the empty name."""
    return not name or leaf == name or leaf.startswith(f"{name}/")


def _totals_within(request: GetSubtotals, reports: Sequence[UsageReport]) -> DomainTotals:
    """The totals of some reports, with only the classes that a request asks for."""
    name = request.within
    if request.largest:
        reports = [UsageReport(each.capacity, _loads_within(each, name)) for each in reports]
    total = sum_reports(reports) if reports[1:] else reports[0]
    if request.largest and len(total.loads) > request.largest:
        rest = dict(total.loads)
        largest = heapq.nlargest(request.largest, rest, key=rest.__getitem__)
        loads = {leaf: rest.pop(leaf) for leaf in largest}
        usage, demand, _ = map(sum, zip(loads.pop(name, (0, 0, 0)), *rest.values(), strict=True))
        total = UsageReport(total.capacity, loads | {name: (usage, demand, 0.0)})
    return totals_of(total)


def _loads_within(report: UsageReport, name: str) -> dict[str, ClassLoad]:
    if not name or name in report.loads:
        return {name: report.loads[name]} if name else report.loads
    return {leaf: load for leaf, load in report.loads.items() if leaf.startswith(f"{name}/")}


def get_subtotals(membership: Membership, request: GetSubtotals) -> requests.Subtotals | ErrorReply:
    """A manager's totals for each child domain, and for its own nodes."""
    if (seat := membership.seat_of(request.domain)) is None:
        return ErrorReply("this member no longer manages that domain")
    reports = seat.children.usage_reports().items()
    parts = [
        Subtotal(c.domain, c.members, _totals_within(request, [usage]), c.member.address)
        for c, usage in reports
        if c.domain
    ]
    nodes = {c.key: usage for c, usage in reports if not (c.domain or c.member.manager_only)}
    if request.by_node:
        asked = (name for name in nodes if request.node in (None, name))
        parts += [Subtotal(name, 1, _totals_within(request, [nodes[name]])) for name in asked]
    elif nodes:
        parts.append(Subtotal(seat.domain, len(nodes), _totals_within(request, [*nodes.values()])))
    children = seat.children.by_key.values()
    dead = tuple(c.domain for c in children if c.domain and c.gone == "dead")
    if request.after is None:
        return requests.Subtotals(tuple(parts), dead)
    page, has_more = _page_of(parts, request.after)
    return requests.Subtotals(page, () if has_more else dead, has_more)


def _page_of(parts: Sequence[Subtotal], after: str) -> tuple[tuple[Subtotal, ...], bool]:
    """The next subtotals by name, at least one, and whether any are left."""
    waiting = sorted((each for each in parts if each.name > after), key=lambda each: each.name)
    size = 0
    for count, each in enumerate(waiting, 1):
        size += 3 * sum(len(name) + 12 for name in each.totals.usage)  # A name is in three maps.
        if size > PAGE_BYTES_MAX:
            return tuple(waiting[:count]), count < len(waiting)
    return tuple(waiting), False


@dataclass
class GatheredSubtotals:
    """The result of `gather_subtotals`: what the managers replied, and which didn't."""

    rows: list[tuple[str, Subtotal]] = field(default_factory=list)
    """The subtotal of each node or rack, with its location."""
    domains: dict[str, Subtotal] = field(default_factory=dict)
    unreached: list[str] = field(default_factory=list)
    dead: list[str] = field(default_factory=list)

    def not_found(self, name: str) -> ErrorReply:
        if self.unreached:
            return ErrorReply(f"the manager of {listed(self.unreached)} didn't answer; try again")
        kind = "domain" if name.startswith("/") else "node"
        text = f"no live {kind} is called {quoted(name)}; see `rackbank status`"
        return ErrorReply(text, is_bad_input=True)


def gather_subtotals(
    view: TreeView, request: GetSubtotals, *, enter: bool = True
) -> Coroutine[GatheredSubtotals]:
    """Asks the managers on the path to the request's domain and, if `enter`, all within it."""
    found, within, path = GatheredSubtotals(), request.domain, domains(request.domain)
    visits = [(ROOT, view.ancestors.manager(0) or view.settings.address, "")]
    timeout_s = 2 * view.settings.query_timeout_s
    while visits:
        batch, visits = visits[:VISITS_MAX], visits[VISITS_MAX:]
        replies = yield [
            Call(to, replace(request, domain=domain, after=after), timeout_s)
            for domain, to, after in batch
        ]
        for (domain, manager, after), reply in zip(batch, replies, strict=True):
            if not isinstance(reply, requests.Subtotals):
                found.unreached.append(domain)
                continue
            if reply.has_more and reply.subtotals and reply.subtotals[-1].name > after:
                visits.append((domain, manager, reply.subtotals[-1].name))
            found.dead += [each for each in reply.dead if within in domains(each)]
            for part in reply.subtotals:
                if part.manager is None:
                    found.rows += [(domain, part)] if within in domains(domain) else []
                elif domains(part.name)[:-1] == domains(domain):
                    found.domains[part.name] = part
                    if part.name in path[:-1] or (enter and within in domains(part.name)):
                        visits.append((part.name, part.manager, ""))
    return found


def get_shares(
    view: TreeView, documents: DocumentStore, request: local.GetShares
) -> LocalCoroutine:
    """Each class's target and usage in the cluster, in one domain or on one node."""
    if (cluster := (yield from cluster_totals(view, with_states=True))) is None:
        return NO_ROOT
    totals = cluster
    if request.of != ROOT:
        if request.of.startswith("/"):
            found = yield from gather_subtotals(view, GetSubtotals(request.of), enter=False)
            part = found.domains.get(request.of)
        else:
            found = yield from gather_subtotals(
                view, GetSubtotals(ROOT, by_node=True, node=request.of)
            )
            part = next((each for _, each in found.rows), None)
        if part is None:
            return found.not_found(request.of)
        totals = part.totals
    arguments = documents.policy, documents.modes, cluster, request.of, totals
    return (
        yield from offload_if_large(
            count_classes(documents.policy, cluster), _shares_table, *arguments
        )
    )


def get_breakdown(
    view: TreeView, documents: DocumentStore, request: local.GetBreakdown
) -> LocalCoroutine:
    """A row of targets and usage for each rack, or each node, of a domain."""
    if (cluster := (yield from cluster_totals(view))) is None:
        return NO_ROOT
    found = yield from gather_subtotals(
        view, GetSubtotals(request.of, by_node=request.by == "node")
    )
    if request.of != ROOT and request.of not in found.domains:
        return found.not_found(request.of)
    arguments = documents.policy, cluster, request.by, found
    rows = count_classes(documents.policy, cluster) + len(found.rows)
    return (yield from offload_if_large(rows, _breakdown_table, *arguments))


def _breakdown_table(
    policy: Policy, cluster: DomainTotals, by: str, found: GatheredSubtotals
) -> LocalReply:
    entitled = entitlements(
        class_tree(policy, cluster), cluster.capacity, cluster.demand, cluster.requests
    )
    target = {name: each.target for name, each in entitled.items()}
    found.rows.sort(key=lambda row: (natural_sort_key(row[0]), natural_sort_key(row[1].name)))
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
        for location, part in found.rows
    ]
    return LocalReply({"by": by, "rows": rows, "unreached": found.unreached + found.dead})


def _local_targets(
    target: Mapping[str, float], cluster: DomainTotals, part: DomainTotals
) -> dict[str, float]:
    """Each class's target in one part of the cluster, in proportion to its demand there."""
    # The two totals were read at different moments, so the part may exceed the whole.
    return {
        name: target.get(name, 0.0) * cpus / max(cpus, cluster.demand.get(name, 0.0), 1e-9)
        for name, cpus in part.demand.items()
    }


def _rounded(amounts: Mapping[Any, float]) -> dict[str, float]:
    return {name: round(cpus, 6) for name, cpus in amounts.items()}
