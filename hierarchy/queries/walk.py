"""A walk down the tree that collects every manager's member list.

No manager knows more than its own children, so every query that needs all the members walks the
tree, a level at a time. The walk also gives its best answer while managers are dead or cut off.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from rackbank.common.rpc import Coroutine
from rackbank.hierarchy.rpc import Call
from rackbank.hierarchy.tree.view import TreeView
from rackbank.hierarchy.wire.messages import SUCCESSORS_MAX, MemberInfo
from rackbank.hierarchy.wire.requests import ListMembers, MemberEntry, MemberList, MemberState
from rackbank.topology.location import domains

VISITS_MAX = 256
"""How many domains are asked at a time, so that reading the replies never delays reports long."""
_CERTAINTY: dict[MemberState, int] = {"suspect": 0, "dead": 1, "left": 2, "alive": 3}
"""Which state to believe when two lists disagree about a member: the higher."""


@dataclass(slots=True)
class _Visit:
    """The attempt to get one domain's member list: from its manager, or else from a successor."""

    domain: str
    to_ask: list[str]
    fallbacks: list[str]
    listing: MemberEntry | None = None
    """What the manager above knows of the domain, for when nobody answers."""
    asked: set[str] = field(default_factory=set)
    copy: Sequence[MemberEntry] = ()
    """A successor's copy of the list."""


class TreeWalk:
    """One walk of the tree, and the members that the walk has found."""

    def __init__(self, view: TreeView, inventory_key: int | None) -> None:
        self._view = view
        self._inventory_key = inventory_key
        self._best: dict[str, tuple[tuple[bool, int, bool, int], MemberEntry]] = {}
        """By name, the most reliable entry so far, after its weight."""
        self._silent_domains: dict[str, int] = {}
        """The domains that couldn't be reached, with how many members each last had."""
        self._visited: set[str] = set()
        self._answered = {view.settings.address}
        self.duplicates: dict[str, MemberEntry] = {}
        """By address, live members whose name another live member has."""
        self.member_lists: dict[str, MemberList] = {}
        """By domain, the lists that came from the managers themselves."""

    def run(self) -> Coroutine[None]:
        view = self._view
        # The lower domains matter only while the way down from the root is broken.
        for depth, domain in enumerate(view.settings.domains):
            if domain not in self._visited:
                known = view.ancestors.addresses(depth)
                visits = [_Visit(domain, [*known[:1]], [*known[1:], view.settings.address])]
                while visits:
                    visits = visits[VISITS_MAX:] + (yield from self._visit(visits[:VISITS_MAX]))
        self._add(MemberEntry(view.member, "alive"))

    def members(self) -> list[MemberEntry]:
        return [*(entry for _, entry in self._best.values()), *self.duplicates.values()]

    def member(self, name: str) -> MemberEntry | None:
        return self._best[name][1] if name in self._best else None

    def alive(self) -> list[MemberInfo]:
        return [entry.member for entry in self.members() if entry.state == "alive"]

    def unlisted(self) -> int:
        """The number of members whose names are known only to managers that can't be reached."""
        listed = Counter(d for each in self.members() for d in domains(each.member.location))
        unnamed = sum(max(0, had - listed[domain]) for domain, had in self._silent_domains.items())
        return unnamed + len(self.missing())

    def missing(self) -> set[str]:
        """The addresses of members that the root once knew of, and that are in no list."""
        once_known = {address for each in self.member_lists.values() for address in each.missing}
        return once_known and once_known - {each.member.address for each in self.members()}

    def _visit(self, visits: list[_Visit]) -> Coroutine[list[_Visit]]:
        """Asks about these domains at once. Returns the visits to retry, and those a level down."""
        key, timeout_s = self._inventory_key, self._view.settings.query_timeout_s
        requests = [(visit, address) for visit in visits for address in visit.to_ask]
        replies = yield [Call(to, ListMembers(v.domain, key), timeout_s) for v, to in requests]
        following: list[_Visit] = []
        for (visit, address), reply in zip(requests, replies, strict=True):
            visit.asked.add(address)
            if not isinstance(reply, MemberList) or visit.domain in self.member_lists:
                continue
            self._answered.add(address)
            if reply.manager == address:
                self.member_lists[visit.domain] = reply
                following += self._read_list(visit.domain, reply.entries, indirect=False)
            else:
                visit.copy = visit.copy or reply.entries
                visit.fallbacks += [reply.manager] if reply.manager else []
        for visit in visits:
            self._visited.add(visit.domain)
            if visit.domain in self.member_lists:
                continue
            visit.to_ask = [a for a in dict.fromkeys(visit.fallbacks) if a not in visit.asked]
            if visit.to_ask:
                following.append(visit)
                continue
            following += self._read_list(visit.domain, visit.copy, indirect=True)
            if listing := visit.listing:
                # A manager that left has no successor if its whole domain was stopped with it.
                is_over = listing.state == "left" and self._answered.isdisjoint(visit.asked)
                self._add_silent_domain(visit.domain, listing, counted=not visit.copy, dead=is_over)
        return following

    def _read_list(
        self, parent: str, entries: Sequence[MemberEntry], *, indirect: bool
    ) -> list[_Visit]:
        visits = []
        for entry in entries:
            if entry.domain is None:
                self._add(entry, indirect=indirect)
            elif entry.state == "dead":
                self._add_silent_domain(entry.domain, entry, counted=True, dead=True)
            elif len(entry.domain) > len(parent):
                alive = [each.member.address for each in entry.sample if each.state == "alive"]
                successors = alive[:SUCCESSORS_MAX]
                visits.append(_Visit(entry.domain, [entry.member.address], successors, entry))
        return visits

    def _add_silent_domain(
        self, domain: str, listing: MemberEntry, *, counted: bool, dead: bool
    ) -> None:
        """Adds what the manager above knows of a domain. If `counted`, the rest are unlisted."""
        if counted:
            self._silent_domains[domain] = listing.members
        self._add(MemberEntry(listing.member, listing.state), indirect=True)
        for each in listing.sample:
            died_too = dead and each.state != "left"
            self._add(MemberEntry(each.member, "dead" if died_too else each.state), indirect=True)

    def _add(self, entry: MemberEntry, *, indirect: bool = False) -> None:
        """Keeps the most reliable entry, as a member that moved or restarted is in several lists.

        An entry is `indirect` unless it came from the member's own manager.
        """
        member = entry.member
        if indirect and entry.state == "alive" and member.address not in self._answered:
            entry = replace(entry, state="suspect")
        weight = entry.state == "alive", member.incarnation, not indirect, _CERTAINTY[entry.state]
        best = self._best.get(member.name)
        both_alive = best and entry.state == best[1].state == "alive"
        if best and both_alive and member.address != best[1].member.address:
            self.duplicates.setdefault(member.address, entry)
        elif best is None or weight > best[0]:
            self._best[member.name] = weight, entry


def walk_tree(view: TreeView, inventory_key: int | None = None) -> Coroutine[TreeWalk]:
    """Walks the tree. With a key, managers leave out the nodes whose summaries lack the key."""
    found = TreeWalk(view, inventory_key)
    yield from found.run()
    return found
