"""The allocator's record of each owner's request for leases, and the choice of nodes for it."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rackbank.scheduling.allocator.pool import NodePool, PoolLease, PoolNode, pack
from rackbank.scheduling.leases import messages


class QueueEntry(NamedTuple):
    """What the DRF queue needs to know about a request."""

    owner: str
    service_class: str
    created_at: float
    is_promoted: bool = False
    """Whether the request's first lease comes before all others."""


@dataclass(slots=True, eq=False)
class LeaseRequest:
    """One owner's latest `AllocateRequest`, and the allocator's progress in serving it."""

    pool: NodePool
    latest: messages.AllocateRequest
    address: str
    created_at: float
    last_request_at: float
    denial: str = ""
    """Why the policy no longer lets the owner have any lease, or ""."""
    creating: set[str] = field(default_factory=set)
    """Leases that their nodes have yet to confirm."""
    unseen: dict[str, messages.Lease] = field(default_factory=dict)
    """Confirmed leases that the owner has yet to acknowledge."""
    declined_until: dict[str, float] = field(default_factory=dict)
    """The nodes that a framework has declined, and those that keep refusing this owner's leases."""
    refusals: Counter[str] = field(default_factory=Counter)
    """How many of the owner's leases each node has refused in a row."""
    bad_nodes: tuple[str, ...] = ()
    """The nodes on which other jobs like this one keep failing."""
    failed_attempts: tuple[int, ...] = ()
    """Those that the owner has asked to have judged, so that a repeat isn't counted again."""
    # What the next `AllocateResponse` will carry.
    unsent: list[messages.Lease] = field(default_factory=list)
    offers: dict[str, messages.Offer] = field(default_factory=dict)
    refused: list[str] = field(default_factory=list)
    fair_share: int | None = None
    recalled: tuple[str, ...] = ()
    reason: str = ""
    has_no_node: bool = False
    needs_avoided: tuple[str, ...] = ()
    # The state of `preemption.py`.
    below_share_since: float = math.inf
    passed_over_since: float = math.inf
    promoted_until: float | None = None
    reserved: list[PoolNode] = field(default_factory=list)
    reserved_until: float = 0.0
    """When the reservation expires; or after that, the earliest time for the next one."""
    expired_reservations: int = 0
    is_preempting: bool = False
    # For a job with inputs: the tasks that could start, and the inputs that aren't staged yet.
    ready: int = 0
    staging: int = 0

    @property
    def owner(self) -> str:
        return self.latest.owner

    @property
    def is_session(self) -> bool:
        """Whether the owner is a user's own master or framework, whose id starts with the uid."""
        return self.owner.startswith(f"{self.latest.user.uid}-") and not self.latest.is_vm

    @property
    def resources(self) -> messages.ResourceRequest:
        return self.latest.resources

    @property
    def leases(self) -> dict[str, PoolLease]:
        """The owner's leases and offers."""
        return self.pool.by_owner.get(self.latest.owner, {})

    @property
    def avoided(self) -> tuple[str, ...]:
        return self.latest.avoid + self.bad_nodes

    @property
    def queue_entry(self) -> QueueEntry:
        name = self.resources.service_class
        return QueueEntry(self.owner, name, self.created_at, self.promoted_until is not None)

    @property
    def outstanding(self) -> int:
        """How many more leases the allocator should grant now."""
        in_flight = len(self.creating) + len(self.unseen) + len(self.offers)
        if self.denial or (in_flight and self.resources.together):
            return 0
        more = self.latest.more - in_flight
        return max(0, min(more, self.ready) if self.latest.backlog_serial else more)

    @property
    def next_grant_count(self) -> int:
        """How many leases must be granted at once: a whole gang, or else one."""
        return self.outstanding if self.resources.together else 1

    @property
    def verdict(self) -> tuple[object, ...]:
        """What a review decides, and the owner must be told when it changes."""
        return self.fair_share, self.recalled, self.reason, self.needs_avoided

    def move_to(self, leaf: str) -> None:
        """Puts the request's further leases in a class, whichever one its owner has named."""
        if leaf != self.resources.service_class:
            self.latest = replace(
                self.latest, resources=replace(self.resources, service_class=leaf)
            )

    def may_use(self, node: PoolNode) -> bool:
        """Whether the request may have a lease on a node, leaving aside free room and `places`."""
        return (
            node.reserved_for in (None, self.owner)
            and node.accepts_leases
            and spec_matches(node.spec, self.resources.labels, self.latest.user.uid)
            and node.name not in self.declined_until
            and node.name not in self.avoided
        )

    def slots_if_empty(self, node: PoolNode) -> int:
        """How many of the request's leases a node could hold, or 0 if `may_use` is false."""
        return self.resources.size.count_in(node.spec.capacity) if self.may_use(node) else 0

    def fits_on(self, node: PoolNode) -> bool:
        """Whether the request may use a node, and one lease fits there now."""
        return self.resources.size.fits(node.free) and self.may_use(node)

    def candidate_nodes(self) -> Iterator[PoolNode]:
        """Yields a node for each lease in turn. Create each lease before asking for the next node.

        Reserved nodes come first, then preferred nodes, then their racks. Then the fullest node
        with room is taken, which leaves large gaps for large requests.
        """
        pool, resources = self.pool, self.resources
        places, nodes = resources.places, pool.nodes
        racks = () if resources.strict else {nodes[p].location: 0 for p in places if p in nodes}
        nearby = (node for rack in racks if rack not in places for node in pool.in_place(rack))
        for node in itertools.chain(self.reserved, pool.named_nodes(resources), nearby):
            while node.free.millicores and self.fits_on(node):
                yield node
        while not resources.strict:
            with_room = pool.with_room(resources.size, resources.labels)
            if (fullest := next(filter(self.fits_on, with_room), None)) is None:
                return
            while self.fits_on(fullest):
                yield fullest

    def nodes_with_room(self) -> list[PoolNode]:
        """Every node on which the request could have a lease now."""
        pool, resources = self.pool, self.resources
        if resources.strict:
            return list(filter(self.fits_on, pool.named_nodes(resources)))
        nodes = *self.reserved, *pool.with_room(resources.size, resources.labels)
        return list(filter(self.fits_on, nodes))

    def gang_nodes(self) -> list[PoolNode]:
        """A node for every lease of a gang, or no nodes if the gang doesn't fit."""

        def pack_on(nodes: Iterable[PoolNode]) -> list[PoolNode]:
            room = {node: self.resources.size.count_in(node.free) for node in nodes}
            return pack(room, self.outstanding)

        preferred = filter(self.may_use, self.pool.named_nodes(self.resources))
        return pack_on(preferred) or pack_on(self.nodes_with_room())

    def next_response(self, *, is_warm: bool, lacks_backlog: bool) -> messages.AllocateResponse:
        """Builds a response. Its new leases and refused offers then count as sent."""
        leases = tuple(lease for lease in self.unsent if lease.id in self.unseen)
        offers, refused = tuple(self.offers.values()), tuple(self.refused)
        self.unsent, self.refused = [], []
        is_waiting = self.outstanding or self.denial or self.staging
        return messages.AllocateResponse(
            self.owner,
            leases,
            self.fair_share,
            self.recalled,
            offers,
            refused,
            self.reason[: messages.TEXT_CHARS_MAX] if is_waiting else "",
            is_warm,
            lacks_backlog,
            self.has_no_node,
            self.needs_avoided,
        )

    def reserve(self, nodes: list[PoolNode], until: float) -> None:
        self.unreserve()
        self.reserved, self.reserved_until = nodes, until
        for node in nodes:
            self.pool.reserve(node, self.owner)

    def end_waiting(self) -> None:
        self.unreserve()
        self.reserved_until, self.expired_reservations, self.below_share_since = 0.0, 0, math.inf

    def unreserve(self) -> None:
        for node in self.reserved:
            self.pool.reserve(node, None)
        self.reserved, self.is_preempting = [], False


def spec_matches(spec: messages.NodeSpec, labels: tuple[str, ...], uid: int) -> bool:
    return spec.only_uid in (None, uid) and all(label in spec.labels for label in labels)
