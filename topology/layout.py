"""`Host` and `Topology`: a cluster's hosts, their locations, and the hops between them."""

import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from rackbank.common.errors import SUGGESTION_CANDIDATES_MAX, BadInput, listed, quoted, suggestion
from rackbank.topology.location import domains, parse_location

GUEST_HOPS = 0.5
"""The distance between a guest and the machine that it runs on."""
_IP_ADDRESS = re.compile(
    r"[0-9]{1,3}(?:\.[0-9]{1,3}){3}|[0-9A-Fa-f]{0,4}(?::[0-9A-Fa-f.]{0,15}){2,7}"
)
_WITH_PORT = re.compile(r"\[([^\]]+)\](?::[0-9]+)?|([^:]+):[0-9]+")


def is_ip_address(host: str) -> bool:
    return ("." in host or ":" in host) and _IP_ADDRESS.fullmatch(host) is not None


def without_port(host: str) -> str:
    match = _WITH_PORT.fullmatch(host) if ":" in host else None
    return (match[1] or match[2]) if match else host


def short_name(host: str) -> str:
    return host if is_ip_address(host) else host.partition(".")[0]


@dataclass(frozen=True, slots=True)
class Host:
    """A machine, or a guest such as a VM. A guest has the location of its machine."""

    name: str
    location: str
    aliases: tuple[str, ...] = ()
    """The host's addresses and other names."""
    guest_of: str | None = None
    """For a guest, the name of its machine."""

    @property
    def machine(self) -> str:
        return self.guest_of or self.name

    @property
    def hops_to_machine(self) -> float:
        return GUEST_HOPS if self.guest_of else 0.0


class Topology:
    """An immutable snapshot of hosts and their locations. No method does I/O."""

    def __init__(self, hosts: Iterable[Host], source: str, warnings: Sequence[str] = ()) -> None:
        self.hosts: dict[str, Host] = {host.name: host for host in hosts}
        """Keyed by name, guests included."""
        for host in self.hosts.values():
            if host.guest_of and (machine := host.guest_of) not in self.hosts:
                raise BadInput(f"{source}: guest {host.name} is on no known host; add {machine}")
        self.source = source
        self.warnings = tuple(warnings)
        """What the file's reader left out, or had to guess."""
        # Machines of one rack share one path, and paths share their domains, so that `hops` reads
        # little memory and can compare by identity.
        locations = {host.location for host in self.hosts.values()}
        paths = {location: tuple(map(sys.intern, domains(location))) for location in locations}
        self._paths = {n: paths[h.location] for n, h in self.hosts.items() if h.guest_of is None}

    def hops(self, first: str, second: str) -> float:
        """The switches between two hosts: 0 to itself, 1 within a rack, 3 to a sibling rack."""
        try:
            path, other_path = self._paths[first], self._paths[second]
        except KeyError:
            ours, theirs = self.host(first), self.host(second)
            extra = 0.0 if ours is theirs else ours.hops_to_machine + theirs.hops_to_machine
            return self.hops(ours.machine, theirs.machine) + extra
        if path is other_path:
            return 0.0 if first == second else 1.0
        depth, other_depth, shared = len(path), len(other_path), 1
        while shared < depth and shared < other_depth and path[shared] is other_path[shared]:
            shared += 1
        return depth + other_depth - 2 * shared + 1.0

    def host(self, name: str) -> Host:
        """Looks a host up by name, short name, alias or address, in any letter case."""
        if found := self.find(name):
            return found
        remedy = suggestion(name, list(self.hosts)[:SUGGESTION_CANDIDATES_MAX])
        raise BadInput(f"{self.source} has no host {quoted(name)}; {remedy}")

    def find(self, name: str) -> Host | None:
        """Like `host`, but returns None for an unknown host."""
        matches = self._matches(name)
        if len(matches) > 1:
            problem = f"{quoted(name)} may be {listed(matches)}"
            raise BadInput(f"{self.source}: {problem}; give the full name")
        return self.hosts[matches[0]] if matches else None

    def candidates(self, name: str) -> list[Host]:
        """Every host that a name or address may mean. Members on one machine share an address."""
        return [self.hosts[each] for each in self._matches(name)]

    def resolve_host_or_domain(self, name: str) -> str:
        """The canonical name of a host, or of a domain that contains a host."""
        if not name.startswith("/"):
            return self.host(name).name
        if (domain := parse_location(name)) not in self._domains:
            remedy = suggestion(domain, list(self._domains)[:SUGGESTION_CANDIDATES_MAX])
            raise BadInput(f"{self.source} has no domain {quoted(domain)}; {remedy}")
        return domain

    def canonical_name(self, host: str) -> str:
        """The name that this topology has for a host, or `host` itself if unknown or ambiguous."""
        matches = self._matches(host)
        return matches[0] if len(matches) == 1 else host

    def _matches(self, name: str) -> list[str]:
        if name in self.hosts:
            return [name]
        spelling = name.strip().lower()
        bare = without_port(spelling).rstrip(".")
        full, short = self._index
        if found := full.get(spelling) or full.get(bare) or short.get(bare):
            return found
        # A host may be listed without its domain, but n1.a.org is not n1.b.org.
        return [each for each in full.get(short_name(bare), ()) if "." not in each]

    @cached_property
    def _domains(self) -> dict[str, None]:
        return dict.fromkeys(domain for path in self._paths.values() for domain in path)

    @cached_property
    def _index(self) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        """Host names, keyed by each lower-case spelling in full, and by each short name."""
        full: dict[str, list[str]] = {}
        short: dict[str, list[str]] = {}
        for host in self.hosts.values():
            spellings = {each.lower() for each in (host.name, *host.aliases)}
            for spelling in spellings:
                full.setdefault(spelling, []).append(host.name)
            for spelling in {short_name(each) for each in spellings if "." in each} - spellings:
                short.setdefault(spelling, []).append(host.name)
        return full, short
