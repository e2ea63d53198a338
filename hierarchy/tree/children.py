"""A manager's table of its children, the dead included, with the last report of each."""

import heapq
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rackbank import __version__
from rackbank.banking.reports import Allocation, UsageReport
from rackbank.hierarchy.documents.store import DocumentStore
from rackbank.hierarchy.event_log import EventLog
from rackbank.hierarchy.outbox import MemberOutbox
from rackbank.hierarchy.settings import MemberClock, MemberSettings
from rackbank.hierarchy.wire import messages, requests
from rackbank.hierarchy.wire.codec import merge_tables
from rackbank.hierarchy.wire.messages import MemberInfo, Report
from rackbank.hierarchy.wire.requests import MemberEntry, MemberState, SampledMember
from rackbank.topology.inventory import summary_contains
from rackbank.topology.location import domains

CHILDREN_MAX = 20_000

# How long a child may be silent, in periods of its link. A domain gets longer than a node, so that
# its usage still counts while a successor takes its seat.
SUSPECT_PERIODS = 1.9
NODE_DEAD_PERIODS = 3.0
DOMAIN_DEAD_PERIODS = 5.0
GRACE_PERIODS = 3
"""How long a manager that was itself paused waits before it declares any child dead."""
LINGER_PERIODS = 10.0
"""How long the usage of a child that left or died still counts. If only its agent has ended, its
work keeps running under the last weights, and a restart within this time must not disturb that."""


def merge_report(known: UsageReport | None, report: Report) -> UsageReport:
    """The usage that is known once this report, or part of a report, has arrived."""
    if report.span is not None:
        return UsageReport(report.capacity, **merge_tables(known, report))
    return UsageReport(  # The same for a whole report, at less cost.
        report.capacity,
        report.loads,
        report.quota_claims,
        report.unmanaged,
        report.contention,
        report.steps,
        report.unenforced_usage,
        report.own_cores,
        report.requests,
    )


@dataclass(slots=True, eq=False)
class Child:
    """One child of a manager: a node at the manager's own location, or a domain one level down."""

    member: MemberInfo
    """The node, or the domain's manager."""
    domain: str | None
    """None for a node."""
    period_s: float
    """The time that the child is given for each report, which includes the pace."""
    heard_at: float
    """When the child last reported, or was inherited from the previous manager."""
    joined_at: float | None
    """None while the child is only inherited, and hasn't joined this manager."""
    gone: MemberState | None = None
    """Either "dead" or "left", once the child is gone."""
    term: int = 0
    members: int = 1
    sample: tuple[SampledMember, ...] = ()
    """Some of a domain's members, to name them if the whole domain dies."""
    sample_first_term: int = 0
    """The first term of the manager that sent the sample."""
    challenged_at: float | None = None
    """When another address first asked to join under this child's name."""
    serial: int = 0
    ancestors_digest: int = 0
    document_versions: tuple[int, ...] = ()
    report: Report | None = None
    summary: tuple[int, bytes] = 0, b""
    """The digest of a node's inventory, and a summary of the inventory with that digest."""
    usage: UsageReport | None = None
    allocation: Allocation | None = None
    allocated_serial: int = 0
    """The serial of the report that the allocation was computed from."""
    paced: bool = True
    """False for a member of release 0.5, which must report in every round."""
    pace: int = 1
    """The pace that the child was last told."""
    due_at: float | None = None
    """When the next report is due, if the pace is above 1 and the child has been given a turn."""
    awaits_grant: bool = False
    """Whether the child has reported at a pace above 1, and hasn't yet been answered."""

    @property
    def key(self) -> str:
        """Domains start with a slash and names never do, so the two can't collide."""
        return self.domain or self.member.name

    def state(self, now: float) -> MemberState:
        if self.gone:
            return self.gone
        overdue = now - self.heard_at > SUSPECT_PERIODS * self.period_s
        return "suspect" if overdue or self.joined_at is None else "alive"

    def candidacy(self, now: float) -> messages.Candidacy:
        members = self.members if self.state(now) == "alive" else 0
        return messages.Candidacy(self.member, self.term, members)

    def may_hold(self, key: int) -> bool:
        """False only for a node whose summary is current, and lacks this inventory key."""
        digest, summary = self.summary
        is_current = self.report is not None and self.report.inventory_digest == digest
        return self.domain is not None or not is_current or summary_contains(summary, key)

    def record_report(self, now: float, report: Report) -> None:
        """Records a report, or one part of a large report."""
        self.report, self.heard_at, self.serial = report, now, report.serial
        self.term, self.members = report.term, report.members
        self.ancestors_digest = report.ancestors_digest
        self.document_versions = report.document_versions
        self.usage = merge_report(self.usage, report)


@dataclass(eq=False)
class ChildTable:
    """The children of one seat. Detects their failures, and picks the seat's successors.

    A child that is gone stays listed until the operator forgets it, so that `status` can show it.
    """

    _settings: MemberSettings
    _clock: MemberClock
    _outbox: MemberOutbox
    _documents: DocumentStore
    _event_log: EventLog
    depth: int

    def __post_init__(self) -> None:
        self.by_key: dict[str, Child] = {}
        self.by_address: dict[str, Child] = {}
        self.missing: tuple[str, ...] = ()
        """The members that a root knew of, if it took the seat without a copy of the table."""
        self.revision = 0
        """Rises whenever the copies of the table, or the choice of successors, may be stale."""
        self._cached_digest = -1, 0
        """A revision, and the digest of this table alone at that revision."""
        self._drained = self._documents.modes.drained
        self.outdated: set[Child] = set()
        """The children of another release that lack the policy, and so may be unable to read it."""
        self._grace_ends_at = self._clock.now

    def new_child(self, member: MemberInfo) -> Child:
        """The child that a member would be here: itself, or the next domain on the way to it."""
        path, now = domains(member.location), self._clock.now
        domain = path[self.depth + 1] if self.depth + 1 < len(path) else None
        period_s = self._settings.timing.link_period_s(domain is not None) * self._clock.pace.own
        return Child(member, domain, period_s, heard_at=now, joined_at=now)

    def set_pace(self, child: Child, pace: int) -> None:
        """Records the pace that a child is being told."""
        child.pace, child.due_at = pace, None
        self.allow_time(child)

    def allow_time(self, child: Child) -> None:
        """Gives a child time for this member's pace, or for a slower one that it still keeps."""
        link_period_s = self._settings.timing.link_period_s(child.domain is not None)
        child.period_s = link_period_s * max(child.pace, self._clock.pace.own)

    def add(self, child: Child) -> None:
        """Adds a child, in place of any other under the same key or at the same address."""
        if former := self.by_key.get(child.key):
            self._remove(former)
        if displaced := self.by_address.get(child.member.address):
            displaced.gone = displaced.gone or "dead"
            displaced.usage = displaced.allocation = None
        self.by_key[child.key] = self.by_address[child.member.address] = child
        self.revision += 1

    def inherit(self, entries: Iterable[MemberEntry]) -> None:
        """Adds the children of a previous manager that aren't known here, as not yet heard from."""
        own_domain = self._settings.domains[self.depth]
        for entry in entries:
            child = self.new_child(entry.member)
            is_new = child.key not in self.by_key and len(self.by_key) < CHILDREN_MAX
            if is_new and own_domain in domains(entry.member.location):
                child.joined_at, child.term, child.members = None, entry.term, entry.members
                child.sample = entry.sample
                child.gone = entry.state if entry.state in requests.GONE else None
                self.by_key[child.key] = child
                if self.by_address.setdefault(child.member.address, child) is not child:
                    child.gone = child.gone or "dead"
                self.revision += 1

    def forget(self, request: requests.ForgetChildren) -> None:
        """Drops the named members and domains, as far as they are gone."""
        names, whole_domains = set(request.names), set(request.children)
        if request.missing:
            self.missing = tuple(each for each in self.missing if each not in request.missing)
            self.revision += 1
        for child in [child for child in self.by_key.values() if child.gone]:
            known = {each.member.name: each for each in child.sample}
            known.setdefault(child.member.name, SampledMember(child.member, child.gone or "dead"))
            kept = [each for name, each in known.items() if name not in names]
            if not kept or child.domain in whole_domains:
                self._remove(child)
            elif len(kept) < len(known):
                self._remove(child)
                child.members = max(0, child.members - len(known) + len(kept))
                child.sample = tuple(kept)
                if child.member.name in names:
                    child.member, child.gone, child.allocation = kept[0].member, "dead", None
                self.by_key[child.key] = child

    def make_room(self) -> bool:
        """Whether another child fits, if necessary after dropping a child that is gone."""
        if len(self.by_key) < CHILDREN_MAX:
            return True
        if gone := next((child for child in self.by_key.values() if child.gone), None):
            self._remove(gone)
        return gone is not None

    def mark(self, child: Child, gone: MemberState | None) -> None:
        """Records that a child is dead or has left, or with None, that it is back."""
        child.gone, child.allocation = gone, None
        self.revision += 1
        self._outbox.log(f"child_{gone or 'back'}", warning=gone == "dead", child=child.key)
        self._event_log.record_child(child.key, gone or "back")

    def on_pause(self) -> None:
        """This member wasn't running, so for a while it can't tell which children it still has."""
        grace_s = GRACE_PERIODS * self._settings.timing.link_period_s(True)
        self._grace_ends_at = self._clock.now + grace_s * self._clock.pace.own

    def refresh(self) -> None:
        """Declares silent children dead, and notices drained members. Called once a round."""
        now = self._clock.now
        least_period_s = self._clock.pace.children_timeout_factor * self._settings.period_s
        for child in self.by_key.values() if now >= self._grace_ends_at else ():
            silent_periods = (now - child.heard_at) / max(child.period_s, least_period_s)
            if child.gone and silent_periods > LINGER_PERIODS:
                child.usage = child.allocation = None
            elif not child.gone and child.member.address != self._settings.address:
                limit = DOMAIN_DEAD_PERIODS if child.domain else NODE_DEAD_PERIODS
                if silent_periods > limit:
                    self.mark(child, "dead")
        # Draining may change the successors, and a new successor needs a copy of the table.
        if self._documents.modes.drained != self._drained:
            self._drained = self._documents.modes.drained
            self.revision += 1
        policy = self._documents.full_version_of("policy")
        others = (c for c in self.others() if c.member.release != __version__)
        outdated = {c for c in others if c.report and c.document_versions[:2] < policy}
        if outdated != self.outdated:
            self.outdated = outdated
            self.revision += 1

    def present(self) -> list[Child]:
        return [child for child in self.by_key.values() if not child.gone]

    def usage_reports(self) -> dict[Child, UsageReport]:
        """The usage that counts. A silent child's last report counts for `LINGER_PERIODS`."""
        return {c: c.usage for c in self.by_key.values() if c.usage}

    def others(self) -> Iterator[Child]:
        """The children that aren't gone, except this member itself; the latest to join first."""
        own = self._settings.address
        return (c for c in reversed(self.by_key.values()) if not c.gone and c.member.address != own)

    def members(self) -> int:
        """The live members in the domain. A paused manager counts only itself, and loses merges."""
        now = self._clock.now
        if now < self._grace_ends_at:
            return 1
        heard = sum(c.members for c in self.by_key.values() if c.state(now) == "alive")
        return min(max(1, heard), messages.COUNT_MAX)

    def nodes(self) -> int:
        """How many of the live members are nodes."""
        return max(0, self.members() - self.managers_only())

    def managers_only(self) -> int:
        """How many of the live members have no CPUs to share."""
        now = self._clock.now
        return sum(
            (c.report.managers_only if c.report else 0) if c.domain else c.member.manager_only
            for c in self.by_key.values()
            if (c.domain or c.member.manager_only) and c.state(now) == "alive"
        )

    def record_return(self, child: Child) -> None:
        """Records that a child which was taken for dead has joined, and so was only cut off."""
        self._event_log.record_child(child.key, "back")

    def digest(self) -> int:
        """A checksum of this table and of all the tables beneath it."""
        children = self.by_key.values()
        if self._cached_digest[0] != self.revision:
            lines = (f"{c.key} {c.member.address} {c.gone}" for c in children)
            self._cached_digest = self.revision, sum(zlib.crc32(line.encode()) for line in lines)
        beneath = sum(c.report.members_digest for c in children if c.report)
        return (self._cached_digest[1] + beneath) % 2**32

    def inventory_digest(self) -> int:
        """A checksum of the inventories of all the nodes in the domain."""
        digests = ((c.key, c.report.inventory_digest) for c in self.by_key.values() if c.report)
        # Without the child's key, a block that moved between two children would change nothing.
        return sum(zlib.crc32(key.encode(), each % 2**32) for key, each in digests if each) % 2**32

    def successors(self) -> list[Child]:
        joined = (child for child in self.others() if child.joined_at is not None)
        drained, outdated = self._documents.modes.drained, self.outdated
        return heapq.nsmallest(
            messages.SUCCESSORS_MAX,
            joined,
            key=lambda c: (c in outdated, c.member.name in drained, c.member.rank),
        )

    def entries(
        self, *, with_documents: bool = False, inventory_key: int | None = None
    ) -> tuple[MemberEntry, ...]:
        """The table as it is sent to others, without the nodes that surely lack `inventory_key`."""
        now, own = self._clock.now, self._settings.address
        entries = []
        for c in self.by_key.values():
            if inventory_key is not None and not c.may_hold(inventory_key):
                continue
            state = "alive" if c.member.address == own and not c.gone else c.state(now)
            report = c.report if with_documents and c.domain is None else None
            versions = self._documents.versions if c.member.address == own else c.document_versions
            extra = (versions[::2], report.disk_failing, report.released) if report else ((), False)
            entry = MemberEntry(c.member, state, c.domain, c.term, c.members, c.sample, *extra)
            entries.append(entry)
        return tuple(entries)

    def _remove(self, child: Child) -> None:
        del self.by_key[child.key]
        if self.by_address.get(child.member.address) is child:
            del self.by_address[child.member.address]
        self.revision += 1
