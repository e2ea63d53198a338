"""What the parts of one member share: who it is, what it knows, and its way out."""

from collections.abc import Iterable
from dataclasses import dataclass

from rackbank.hierarchy.chronicle import Chronicle
from rackbank.hierarchy.events import Effect, Log, Received, Remember, Send
from rackbank.hierarchy.signed.shelf import Shelf
from rackbank.hierarchy.tree.detours import Detours
from rackbank.hierarchy.tree.lineage import Posts
from rackbank.hierarchy.wire.messages import Card, Message, Post
from rackbank.hierarchy.wire.requests import Happening
from rackbank.topology.blocks.holdings import Holdings
from rackbank.topology.location import domains

PEERS_MAX = 32


@dataclass(frozen=True, slots=True)
class Timing:
    """Every timeout is a multiple of these."""

    period_s: float = 0.5
    """Shorter follows load and notices failures sooner, and costs more CPU and traffic."""
    manager_rounds: int = 1
    """Managers report up once in this many periods."""

    def link_period_s(self, from_manager: bool) -> float:
        return self.period_s * self.manager_rounds if from_manager else self.period_s


class Context:
    __slots__ = (
        "address",
        "card",
        "chronicle",
        "detours",
        "domains",
        "effects",
        "heard_at",
        "holdings",
        "loopback",
        "now",
        "peers",
        "period_s",
        "posts",
        "posts_changed_at",
        "released",
        "seeds",
        "shelf",
        "started_at",
        "timing",
    )

    def __init__(
        self,
        card: Card,
        timing: Timing,
        shelf: Shelf,
        seeds: Iterable[str],
        memory: Remember,
        holdings: Holdings,
        happenings: Iterable[Happening] = (),
    ) -> None:
        self.card = card
        self.address = card.address
        self.domains = domains(card.location)
        self.timing = timing
        self.period_s = timing.period_s
        self.shelf = shelf
        self.holdings = holdings
        self.chronicle = Chronicle(card.name, happenings)
        self.posts = Posts([dict(memory.terms).get(domain, 0) for domain in self.domains])
        self.detours = Detours(timing.link_period_s(True))
        self.seeds = tuple(seeds)
        self.peers = memory.peers
        """Members that this one has known of, the latest first."""
        self.now = self.started_at = self.posts_changed_at = 0.0
        self.heard_at = 0.0
        """When a datagram last came from anyone."""
        self.released = False
        """As the latest measurement had it."""
        self.effects: list[Effect] = []
        self.loopback: list[Received] = []
        """Messages between this member's own node and seats. They take the same code as any."""

    def send(self, address: str, message: Message) -> None:
        if address == self.address:
            self.loopback.append(Received(address, message))
        else:
            self.effects.append(Send(address, message))
            if self.detours.open:
                self.effects += self.detours.copies(self.now, address, message)

    def log(self, event: str, *, warning: bool = False, **fields: object) -> None:
        self.effects.append(Log(event, fields, warning))

    def contacts(self) -> list[str]:
        """Everyone to try, when looking for a tree."""
        return self.others([*self.seeds, *self.peers])

    def others(self, addresses: Iterable[str]) -> list[str]:
        return [address for address in dict.fromkeys(addresses) if address != self.address]

    def remember(self, addresses: Iterable[str]) -> None:
        fresh = self.others(addresses)
        if not set(fresh) <= set(self.peers):
            self.peers = tuple(self.others([*fresh, *self.peers])[:PEERS_MAX])
            self.save()

    def note_post(self, depth: int, post: Post | None) -> None:
        highest = self.posts.highest_term(depth)
        if post != self.posts[depth]:
            self.posts_changed_at = self.now
        self.posts[depth] = post
        if self.posts.highest_term(depth) > highest:
            self.save()

    def save(self) -> None:
        terms = tuple((each, self.posts.highest_term(i)) for i, each in enumerate(self.domains))
        self.effects.append(Remember(self.card.incarnation, self.peers, terms))
