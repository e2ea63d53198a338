"""What the allocator knows of one owner's request."""

import math
from dataclasses import dataclass, field

from rackbank.scheduling.allocator.fair.fairness import Bid
from rackbank.scheduling.allocator.pool import Node, Pool
from rackbank.scheduling.wire.leases import TEXT_CHARS_MAX, Ask, Lease, Offer, Supply, Verdict


@dataclass(slots=True, eq=False)
class Request:
    pool: Pool
    ask: Ask
    address: str
    born_at: float
    heard_at: float
    objection: str = ""
    """Why the policy no longer lets it have anything."""
    booking: set[str] = field(default_factory=set)
    unseen: dict[str, Lease] = field(default_factory=dict)
    untold: list[Lease] = field(default_factory=list)
    offers: dict[str, Offer] = field(default_factory=dict)
    refused: list[str] = field(default_factory=list)
    filters: dict[str, float] = field(default_factory=dict)
    """Nodes that a framework has declined, and until when."""
    due: int | None = None
    recalled: tuple[str, ...] = ()
    reason: str = ""
    has_no_node: bool = False
    short_since: float = math.inf
    """Since when it has had less than its fair share."""
    passed_over_since: float = math.inf
    promoted_until: float | None = None
    reserved: list[Node] = field(default_factory=list)
    reserved_until: float = 0.0
    reservations: int = 0
    """How many in a row have lapsed."""
    is_preempting: bool = False
    ready: int = 0
    staging: int = 0
    """Of a job with inputs: the tasks that could start, and the inputs that are still to come."""

    @property
    def owner(self) -> str:
        return self.ask.owner

    @property
    def bid(self) -> Bid:
        name = self.ask.need.service_class
        return Bid(self.owner, name, self.born_at, self.promoted_until is not None)

    @property
    def outstanding(self) -> int:
        on_the_way = len(self.booking) + len(self.unseen) + len(self.offers)
        if self.objection or (on_the_way and self.ask.need.together):
            return 0
        more = self.ask.more - on_the_way
        return max(0, min(more, self.ready) if self.ask.backlog else more)

    @property
    def at_once(self) -> int:
        """How many leases its next grant must have."""
        return self.outstanding if self.ask.need.together else 1

    def may_use(self, node: Node) -> bool:
        """Whatever room it has, and wherever it is."""
        return (
            node.reserved_for in (None, self.owner)
            and node.takes_bookings
            and suits(node.stock.supply, self.ask.need.labels, self.ask.user.uid)
            and node.name not in self.filters
            and node.name not in self.ask.avoid
        )

    def next_verdict(self, *, settled: bool, lacks_backlog: bool) -> Verdict:
        """Its new leases and refused offers count as told from then on."""
        untold = tuple(lease for lease in self.untold if lease.id in self.unseen)
        offers, refused = tuple(self.offers.values()), tuple(self.refused)
        self.untold, self.refused = [], []
        is_waiting = self.outstanding or self.objection or self.staging
        return Verdict(
            self.owner,
            untold,
            self.due,
            self.recalled,
            offers,
            refused,
            self.reason[:TEXT_CHARS_MAX] if is_waiting else "",
            settled,
            lacks_backlog,
            self.has_no_node,
        )

    def reserve(self, nodes: list[Node], until: float) -> None:
        self.unreserve()
        self.reserved, self.reserved_until = nodes, until
        for node in nodes:
            self.pool.reserve(node, self.owner)

    def end_waiting(self) -> None:
        self.unreserve()
        self.reserved_until, self.reservations, self.short_since = 0.0, 0, math.inf

    def unreserve(self) -> None:
        for node in self.reserved:
            self.pool.reserve(node, None)
        self.reserved, self.is_preempting = [], False


def suits(supply: Supply, labels: tuple[str, ...], uid: int) -> bool:
    return supply.only_uid in (None, uid) and all(label in supply.labels for label in labels)
