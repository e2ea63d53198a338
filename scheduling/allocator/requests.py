"""What the allocator knows of one owner's request."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from rackbank.scheduling.allocator.pool import NodePool, PoolNode
from rackbank.scheduling.leases.messages import (
    TEXT_CHARS_MAX,
    AllocateRequest,
    AllocateResponse,
    Lease,
    NodeSpec,
    Offer,
)


class QueueEntry(NamedTuple):
    owner: str
    service_class: str
    created_at: float
    is_promoted: bool = False
    """Its first lease comes before all others."""


@dataclass(slots=True, eq=False)
class LeaseRequest:
    pool: NodePool
    latest: AllocateRequest
    address: str
    created_at: float
    heard_at: float
    denial: str = ""
    """Why the policy no longer lets it have anything."""
    creating: set[str] = field(default_factory=set)
    unseen: dict[str, Lease] = field(default_factory=dict)
    unsent: list[Lease] = field(default_factory=list)
    offers: dict[str, Offer] = field(default_factory=dict)
    refused: list[str] = field(default_factory=list)
    declined_until: dict[str, float] = field(default_factory=dict)
    """Nodes that a framework has declined, and until when."""
    fair_share: int | None = None
    recalled: tuple[str, ...] = ()
    reason: str = ""
    has_no_node: bool = False
    below_share_since: float = math.inf
    """Since when it has had less than its fair share."""
    passed_over_since: float = math.inf
    promoted_until: float | None = None
    reserved: list[PoolNode] = field(default_factory=list)
    reserved_until: float = 0.0
    expired_reservations: int = 0
    """How many in a row have lapsed."""
    is_preempting: bool = False
    ready: int = 0
    staging: int = 0
    """Of a job with inputs: the tasks that could start, and the inputs that are still to come."""

    @property
    def owner(self) -> str:
        return self.latest.owner

    @property
    def queue_entry(self) -> QueueEntry:
        name = self.latest.resources.service_class
        return QueueEntry(self.owner, name, self.created_at, self.promoted_until is not None)

    @property
    def outstanding(self) -> int:
        on_the_way = len(self.creating) + len(self.unseen) + len(self.offers)
        if self.denial or (on_the_way and self.latest.resources.together):
            return 0
        more = self.latest.more - on_the_way
        return max(0, min(more, self.ready) if self.latest.backlog_serial else more)

    @property
    def next_grant_count(self) -> int:
        """How many leases its next grant must have."""
        return self.outstanding if self.latest.resources.together else 1

    def may_use(self, node: PoolNode) -> bool:
        """Whatever room it has, and wherever it is."""
        return (
            node.reserved_for in (None, self.owner)
            and node.accepts_leases
            and spec_matches(
                node.heartbeat.spec, self.latest.resources.labels, self.latest.user.uid
            )
            and node.name not in self.declined_until
            and node.name not in self.latest.avoid
        )

    def next_response(self, *, settled: bool, lacks_backlog: bool) -> AllocateResponse:
        """Its new leases and refused offers count as told from then on."""
        untold = tuple(lease for lease in self.unsent if lease.id in self.unseen)
        offers, refused = tuple(self.offers.values()), tuple(self.refused)
        self.unsent, self.refused = [], []
        is_waiting = self.outstanding or self.denial or self.staging
        return AllocateResponse(
            self.owner,
            untold,
            self.fair_share,
            self.recalled,
            offers,
            refused,
            self.reason[:TEXT_CHARS_MAX] if is_waiting else "",
            settled,
            lacks_backlog,
            self.has_no_node,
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


def spec_matches(supply: NodeSpec, labels: tuple[str, ...], uid: int) -> bool:
    return supply.only_uid in (None, uid) and all(label in supply.labels for label in labels)
