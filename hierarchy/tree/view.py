"""What a member knows of the tree beyond its own seats: the managers above it, and other peers."""

import zlib
from collections.abc import Iterable
from dataclasses import replace

from rackbank.hierarchy.events import SaveState
from rackbank.hierarchy.outbox import MemberOutbox
from rackbank.hierarchy.settings import MemberClock, MemberSettings
from rackbank.hierarchy.wire.messages import COUNT_MAX, AncestorManagers, ManagerInfo, MemberInfo

STALE_TERM_REPEATS = 6
"""How many times to tell a manager that its term is too low."""

PEERS_MAX = 32
"""How many other members' addresses a member remembers across restarts."""


def next_count(count: int) -> int:
    """The next term or incarnation, within what the wire carries."""
    return min(count + 1, COUNT_MAX)


class AncestorTable:
    """The manager, term and successors of each domain that contains a member, indexed by depth.

    Entries are as last heard, except that the member's own seats keep theirs current. The table
    also has the highest term ever seen for each domain, so that terms only rise.
    """

    def __init__(self, highest_terms: list[int]) -> None:
        self._managers: list[ManagerInfo | None] = [None] * len(highest_terms)
        self._highest: list[tuple[int, str | None]] = [(term, None) for term in highest_terms]
        """Each term, with the address of its manager unless the term was read from disk."""
        self._digests: list[int] = []
        self._repeats_left = 0

    def set(self, depth: int, manager: ManagerInfo | None) -> bool:
        """Records a domain's manager, and returns whether the entry changed."""
        if manager == self._managers[depth]:
            return False
        self._managers[depth] = manager
        self._digests.clear()
        if manager and manager.term >= self.term_floor(depth, manager.address):
            self._highest[depth] = manager.term, manager.address
        elif manager:
            self._repeats_left = STALE_TERM_REPEATS
        return True

    def highest_term(self, depth: int) -> int:
        return self._highest[depth][0]

    def term_floor(self, depth: int, address: str) -> int:
        """The lowest term at which the member at this address may hold the seat."""
        term, last_manager = self._highest[depth]
        return term if last_manager in (None, address) else next_count(term)

    def take_stale(self) -> list[tuple[int, str]]:
        """The depth and address of each manager to tell of a stale term. Called once a period."""
        if not self._repeats_left:
            return []
        self._repeats_left -= 1
        return [
            (depth, manager.address)
            for depth, manager in enumerate(self._managers)
            if manager and manager.term < self.term_floor(depth, manager.address)
        ]

    def manager(self, depth: int) -> str | None:
        manager = self._managers[depth]
        return manager.address if manager else None

    def addresses(self, depth: int) -> tuple[str, ...]:
        """The manager, then its successors."""
        manager = self._managers[depth]
        return (manager.address, *manager.successors) if manager else ()

    def above(self, depth: int) -> list[str]:
        """Every manager and successor above this depth, the nearest first."""
        return [address for each in reversed(range(depth)) for address in self.addresses(each)]

    def digest(self, depth: int) -> int:
        """A checksum of the entries from the root down to this depth."""
        if not self._digests:
            digest = 0
            for level, manager in enumerate(self._managers):
                text = " ".join((str(manager.term if manager else 0), *self.addresses(level)))
                digest = zlib.crc32(text.encode(), digest)
                self._digests.append(digest)
        return self._digests[depth]

    def message(self, depth: int) -> AncestorManagers:
        return AncestorManagers(0, tuple(self._managers[: depth + 1]))


class TreeView:
    """A member's identity, its ancestor managers, and the addresses by which it can find the tree.

    The incarnation, the peers and the highest terms must survive a restart. So they change only
    through these methods, which have the driver save them.
    """

    def __init__(
        self,
        settings: MemberSettings,
        clock: MemberClock,
        outbox: MemberOutbox,
        member: MemberInfo,
        seeds: Iterable[str],
        saved: SaveState,
    ) -> None:
        self.settings, self._clock, self._outbox = settings, clock, outbox
        self.member = member
        self.seeds = tuple(seeds)
        self.peers = saved.peers
        """Members that this member has known of, the latest first."""
        terms = dict(saved.terms)
        self.ancestors = AncestorTable([terms.get(domain, 0) for domain in settings.domains])
        self.changed_at = 0.0
        """When an entry of `ancestors` last changed."""

    def contacts(self) -> list[str]:
        """Every address to try when looking for a tree."""
        return self.settings.others([*self.seeds, *self.peers])

    def add_peers(self, addresses: Iterable[str]) -> None:
        added = self.settings.others(addresses)
        if not set(added) <= set(self.peers):
            self.peers = tuple(self.settings.others([*added, *self.peers])[:PEERS_MAX])
            self._save()

    def set_manager(self, depth: int, manager: ManagerInfo | None) -> None:
        highest = self.ancestors.highest_term(depth)
        if self.ancestors.set(depth, manager):
            self.changed_at = self._clock.now
        if self.ancestors.highest_term(depth) > highest:
            self._save()

    def raise_incarnation(self, floor: int) -> None:
        if floor > self.member.incarnation:
            self.member = replace(self.member, incarnation=floor)
            self._save()

    def _save(self) -> None:
        domains = enumerate(self.settings.domains)
        terms = tuple((domain, self.ancestors.highest_term(depth)) for depth, domain in domains)
        self._outbox.emit(SaveState(self.member.incarnation, self.peers, terms))
