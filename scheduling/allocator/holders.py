"""Says who holds leases: for the list of users' own masters, and for why a request waits."""

import heapq
from collections import Counter
from collections.abc import Collection, Iterable

from rackbank.common.errors import quoted
from rackbank.policy.classes import ancestry
from rackbank.scheduling.allocator.pool import NodePool, PoolNode
from rackbank.scheduling.allocator.requests import LeaseRequest
from rackbank.scheduling.jobs.messages import LISTED_MAX, FindJobs, SessionSummary
from rackbank.scheduling.leases.messages import Lease

NAMED_MAX = 3
IDS_REQUESTS_MAX = 200
"""With more requests than this, reasons name no job. Each change of a reason costs a message."""


def list_sessions(
    requests: Iterable[LeaseRequest], find: FindJobs, now: float, wall_s: float
) -> tuple[SessionSummary, ...]:
    """The latest requests of users' own masters and frameworks, the oldest first."""
    found = (r for r in requests if r.is_session and find.has_user(r.latest.user))
    summaries = []
    for each in heapq.nlargest(find.limit, found, key=lambda each: each.created_at)[::-1]:
        held = [entry.lease for entry in each.leases.values() if entry.state != "offered"]
        waiting = 0 if each.latest.is_framework else each.outstanding
        summary = SessionSummary(
            each.owner,
            each.latest.name,
            each.latest.user.label,
            each.resources.service_class,
            len(held),
            waiting,
            sum(lease.size.millicores for lease in held) / 1000,
            sum(lease.size.memory for lease in held),
            tuple(sorted({lease.node for lease in held})[:LISTED_MAX]),
            each.reason if waiting or each.denial else "",
            wall_s - (now - each.created_at),
        )
        summaries.append(summary)
    return tuple(summaries)


class LeaseHolders:
    """Words whose leases stand in a request's way. It caches, so make a new one for each review."""

    def __init__(self, pool: NodePool, requests: Collection[LeaseRequest]) -> None:
        self._pool, self._requests = pool, {each.owner: each for each in requests}
        self._ranked: dict[object, list[tuple[tuple[str, str], set[str]]]] = {}

    def in_class(self, request: LeaseRequest, name: str) -> str:
        """Whose leases count against a class's `max`."""
        if name not in self._ranked:
            owned = self._pool.by_owner.values()
            leases = (entry.lease for each in owned for entry in each.values())
            self._rank(name, (each for each in leases if name in ancestry(each.service_class)))
        is_own = (request.latest.user.label, request.resources.service_class).__eq__
        if all(is_own(holder) for holder, _ in self._ranked[name]):
            return ""
        return self._phrase(request, name)

    def on_nodes(self, request: LeaseRequest) -> str:
        """Whose leases are on the nodes that are reserved for a request, or that would suit it."""
        resources = request.resources
        places = resources.places if resources.strict else ()
        key = request if request.reserved else (places, resources.labels)
        if key not in self._ranked:
            nodes: Iterable[PoolNode] = request.reserved or self._pool.allowed_nodes(resources)
            suited = (n for n in nodes if n.is_open and set(resources.labels) <= set(n.spec.labels))
            self._rank(key, (entry.lease for node in suited for entry in node.leases.values()))
        return self._phrase(request, key)

    def _rank(self, key: object, leases: Iterable[Lease]) -> None:
        """Groups leases by user and class, those with the most CPUs first."""
        millicores = Counter[tuple[str, str]]()
        owners: dict[tuple[str, str], set[str]] = {}
        for lease in leases:
            request = self._requests.get(lease.owner)
            holder = request.latest.user.label if request else "", lease.service_class
            millicores[holder] += lease.size.millicores
            owners.setdefault(holder, set()).add(lease.owner)
            if lease.is_vm and not request:
                owners[holder].add("")  # Marks the group as having a VM.
        self._ranked[key] = sorted(owners.items(), key=lambda e: (-millicores[e[0]], e[0]))

    def _phrase(self, request: LeaseRequest, key: object) -> str:
        ranked = self._ranked[key][: NAMED_MAX + 2]
        others = [each for each in ranked if len(each[1]) > 1 or request.owner not in each[1]]
        names = [self._name(request, *each) for each in sorted(others[:NAMED_MAX])]
        more = ", and others" if len(others) > NAMED_MAX else ""
        return f"; it waits for {', '.join(names)}{more}" if names else ""

    def _name(self, request: LeaseRequest, holder: tuple[str, str], owners: set[str]) -> str:
        user, where = holder[0], f"in class {quoted(holder[1])}"
        if not user:
            return f"{'VMs' if '' in owners else 'work'} {where}"
        if len(self._requests) <= IDS_REQUESTS_MAX and len(others := owners - {request.owner}) == 1:
            other = self._requests[others.pop()]
            if other.is_session:
                return f"{user}'s leases {where}"
            if not other.latest.is_vm:
                return f"{user}'s job {other.owner} {where}"
        return f"{user}'s work {where}"
