"""A manager's children, the dead included."""

import heapq
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rackbank.banking.manager import Allotment, Tally
from rackbank.hierarchy.context import Context
from rackbank.hierarchy.wire.codec import merge_part
from rackbank.hierarchy.wire.messages import COUNT_MAX, SUCCESSORS_MAX, Card, Claim, Report
from rackbank.hierarchy.wire.requests import GONE, Entry, Forget, Sighting, State
from rackbank.topology.blocks.holdings import may_hold
from rackbank.topology.location import domains

CHILDREN_MAX = 20_000

# Silence, in periods of the child's link. A domain outlasts a node, so that its tally still
# counts while a successor takes its seat.
SUSPECT_PERIODS = 1.9
NODE_DEAD_PERIODS = 3.0
DOMAIN_DEAD_PERIODS = 5.0
DOUBT_PERIODS = 3
"""After its own pause, how long a manager judges no child by its silence."""
LINGER_PERIODS = 10.0
"""How long the tally of a child that left still counts. Its work runs on under the last weights,
so a restart that takes less than this moves no other node's."""


@dataclass(slots=True, eq=False)
class Child:
    """A member at the manager's own location, or a domain one level down with its manager."""

    card: Card
    domain: str | None
    period_s: float
    heard_at: float
    """When it last spoke, or was inherited from the last manager."""
    joined_at: float | None
    """None while it is inherited, and hasn't spoken to this manager."""
    gone: State | None = None
    term: int = 0
    members: int = 1
    sample: tuple[Sighting, ...] = ()
    sample_tenure: int = 0
    challenged_at: float | None = None
    """When another address first asked to join under its name."""
    serial: int = 0
    lineage: int = 0
    stamps: tuple[int, ...] = ()
    report: Report | None = None
    summary: tuple[int, bytes] = 0, b""
    """Of a node's holdings, with their stamp."""
    tally: Tally | None = None
    allotment: Allotment | None = None
    allotted_serial: int = 0

    @property
    def key(self) -> str:
        """Domains start with a slash and names never do, so the two can't collide."""
        return self.domain or self.card.name

    def state(self, now: float) -> State:
        if self.gone:
            return self.gone
        overdue = now - self.heard_at > SUSPECT_PERIODS * self.period_s
        return "suspect" if overdue or self.joined_at is None else "alive"

    def claim(self, now: float) -> Claim:
        return Claim(self.card, self.term, self.members if self.state(now) == "alive" else 0)

    def may_hold(self, key: int) -> bool:
        stamp, summary = self.summary
        is_current = self.report is not None and self.report.holdings == stamp
        return self.domain is not None or not is_current or may_hold(summary, key)

    def note(self, now: float, report: Report) -> None:
        self.report, self.heard_at, self.serial = report, now, report.serial
        self.term, self.members, self.lineage = report.term, report.members, report.lineage
        self.stamps = report.stamps
        if report.span is None:
            self.tally = Tally(
                report.capacity, report.loads, report.capped, report.unmanaged, report.squeezed
            )
        else:
            known = self.tally or Tally()
            self.tally = Tally(
                report.capacity,
                merge_part(known.loads, report.loads, report.span),
                merge_part(known.capped, report.capped, report.span),
                merge_part(known.unmanaged, report.unmanaged, report.span),
                merge_part(known.squeezed, report.squeezed, report.span),
            )


class Roster:
    def __init__(self, context: Context, depth: int) -> None:
        self._context = context
        self._depth = depth
        self.children: dict[str, Child] = {}
        self.by_address: dict[str, Child] = {}
        self.missing: tuple[str, ...] = ()
        self.revision = 0
        """Rises when a child comes or goes."""
        self._digested = -1, 0
        """A revision, and the digest of this roll alone at it."""
        self._drained = context.shelf.modes.drained
        self._doubt_ends_at = context.now

    def domain_of(self, card: Card) -> str | None:
        """The domain through which a member is a child here; None if it is one itself."""
        path = domains(card.location)
        return path[self._depth + 1] if self._depth + 1 < len(path) else None

    def new_child(self, card: Card) -> Child:
        domain, now = self.domain_of(card), self._context.now
        period_s = self._context.timing.link_period_s(domain is not None)
        return Child(card, domain, period_s, heard_at=now, joined_at=now)

    def add(self, child: Child) -> None:
        """Puts the child in place of any other under its key, or at its address."""
        if former := self.children.get(child.key):
            self._remove(former)
        if displaced := self.by_address.get(child.card.address):
            displaced.gone, displaced.allotment = displaced.gone or "dead", None
        self.children[child.key] = self.by_address[child.card.address] = child
        self.revision += 1

    def inherit(self, entries: Iterable[Entry]) -> None:
        """Adds those of an earlier manager's children that aren't known, as not yet heard from."""
        own_domain = self._context.domains[self._depth]
        for entry in entries:
            child = self.new_child(entry.card)
            is_new = child.key not in self.children and len(self.children) < CHILDREN_MAX
            if is_new and own_domain in domains(entry.card.location):
                child.joined_at, child.term, child.members = None, entry.term, entry.members
                child.sample = entry.sample
                child.gone = entry.state if entry.state in GONE else None
                self.children[child.key] = child
                if self.by_address.setdefault(child.card.address, child) is not child:
                    child.gone = child.gone or "dead"
                self.revision += 1

    def forget(self, request: Forget) -> None:
        names, whole_domains = set(request.names), set(request.children)
        if request.missing:
            self.missing = tuple(each for each in self.missing if each not in request.missing)
            self.revision += 1
        for child in [child for child in self.children.values() if child.gone]:
            known = {each.card.name: each for each in child.sample}
            known.setdefault(child.card.name, Sighting(child.card, child.gone or "dead"))
            kept = [each for name, each in known.items() if name not in names]
            if not kept or child.domain in whole_domains:
                self._remove(child)
            elif len(kept) < len(known):
                self._remove(child)
                child.members = max(0, child.members - len(known) + len(kept))
                child.sample = tuple(kept)
                if child.card.name in names:
                    child.card, child.gone, child.allotment = kept[0].card, "dead", None
                self.children[child.key] = child

    def make_room(self) -> bool:
        """Whether another child fits, if need be in place of one that is gone."""
        if len(self.children) < CHILDREN_MAX:
            return True
        if gone := next((child for child in self.children.values() if child.gone), None):
            self._remove(gone)
        return gone is not None

    def mark(self, child: Child, gone: State | None) -> None:
        child.gone, child.allotment = gone, None
        self.revision += 1
        self._context.log(f"child_{gone or 'back'}", warning=gone == "dead", child=child.key)
        self._context.chronicle.note_child(child.key, gone or "back")

    def note_pause(self) -> None:
        """This member wasn't running: for a while, it can't tell which children it still has."""
        context = self._context
        self._doubt_ends_at = context.now + DOUBT_PERIODS * context.timing.link_period_s(True)

    def notice_drained(self) -> None:
        """A change of who is drained may change the successors, and a new one needs the roll."""
        if self._context.shelf.modes.drained != self._drained:
            self._drained = self._context.shelf.modes.drained
            self.revision += 1

    def mark_silent_dead(self) -> None:
        now, own = self._context.now, self._context.address
        if now < self._doubt_ends_at:
            return
        for child in self.children.values():
            silent_periods = (now - child.heard_at) / child.period_s
            if child.gone == "left" and silent_periods > LINGER_PERIODS:
                child.tally = child.allotment = None
            elif not child.gone and child.card.address != own:
                limit = DOMAIN_DEAD_PERIODS if child.domain else NODE_DEAD_PERIODS
                if silent_periods > limit:
                    self.mark(child, "dead")

    def present(self) -> list[Child]:
        return [child for child in self.children.values() if not child.gone]

    def tallies(self) -> dict[Child, Tally]:
        """Those that count."""
        return {c: c.tally for c in self.children.values() if c.tally and c.gone != "dead"}

    def others(self) -> Iterator[Child]:
        """The children that aren't gone, but for this member itself; the latest first."""
        own = self._context.address
        return (c for c in reversed(self.children.values()) if not c.gone and c.card.address != own)

    def members(self) -> int:
        """Those lately heard from. A manager that was paused claims none, and so loses a merge."""
        now = self._context.now
        if now < self._doubt_ends_at:
            return 1
        heard = sum(c.members for c in self.children.values() if c.state(now) == "alive")
        return min(max(1, heard), COUNT_MAX)

    def digest(self) -> int:
        """Of this roll, and all beneath it."""
        children = self.children.values()
        if self._digested[0] != self.revision:
            lines = (f"{c.key} {c.card.address} {c.gone}" for c in children)
            self._digested = self.revision, sum(zlib.crc32(line.encode()) for line in lines)
        return (self._digested[1] + sum(c.report.rolls for c in children if c.report)) % 2**32

    def holdings_stamp(self) -> int:
        reports = ((c, c.report) for c in self.children.values() if c.report and c.report.holdings)
        # With the child's name, or a block that moved between two children would change nothing.
        return (
            sum(zlib.crc32(c.key.encode(), report.holdings % 2**32) for c, report in reports)
            % 2**32
        )

    def successors(self) -> list[Child]:
        joined = (child for child in self.others() if child.joined_at is not None)
        drained = self._context.shelf.modes.drained
        return heapq.nsmallest(
            SUCCESSORS_MAX, joined, key=lambda c: (c.card.name in drained, c.card.rank)
        )

    def entries(
        self, *, with_documents: bool = False, holding: int | None = None
    ) -> tuple[Entry, ...]:
        now, own = self._context.now, self._context.address
        entries = []
        for c in self.children.values():
            if holding is not None and not c.may_hold(holding):
                continue
            state = "alive" if c.card.address == own and not c.gone else c.state(now)
            report = c.report if with_documents and c.domain is None else None
            stamps = self._context.shelf.stamps if c.card.address == own else c.stamps
            told = (stamps[::2], report.disk_failing, report.released) if report else ((), False)
            entries.append(Entry(c.card, state, c.domain, c.term, c.members, c.sample, *told))
        return tuple(entries)

    def _remove(self, child: Child) -> None:
        del self.children[child.key]
        if self.by_address.get(child.card.address) is child:
            del self.by_address[child.card.address]
        self.revision += 1
