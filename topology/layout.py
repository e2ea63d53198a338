"""Where each host stands, under any of its names, and how many switches lie between two."""

import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from rackbank.topology.location import domains, parse_location
from rackbank.topology.text.inputs import SUGGESTED_FROM_MAX, BadInput, listed, quoted, suggestion

GUEST_HOPS = 0.5
"""Between a guest and its host."""
_IP_ADDRESS = re.compile(
    r"[0-9]{1,3}(?:\.[0-9]{1,3}){3}|[0-9A-Fa-f]{0,4}(?::[0-9A-Fa-f.]{0,15}){2,7}"
)
_WITH_PORT = re.compile(r"\[([^\]]+)\](?::[0-9]+)?|([^:]+):[0-9]+")


def is_ip_address(host: str) -> bool:
    return ("." in host or ":" in host) and _IP_ADDRESS.fullmatch(host) is not None


def without_port(host: str) -> str:
    found = _WITH_PORT.fullmatch(host) if ":" in host else None
    return (found[1] or found[2]) if found else host


def short_name(host: str) -> str:
    return host if is_ip_address(host) else host.partition(".")[0]


@dataclass(frozen=True, slots=True)
class Host:
    """A machine, or a guest on one, which has its location."""

    name: str
    location: str
    aliases: tuple[str, ...] = ()
    """Its addresses and other names."""
    guest_of: str | None = None

    @property
    def machine(self) -> str:
        return self.guest_of or self.name

    @property
    def hops_to_machine(self) -> float:
        return GUEST_HOPS if self.guest_of else 0.0


class Topology:
    """A snapshot: it never changes, and answers without I/O."""

    def __init__(self, hosts: Iterable[Host], source: str, warnings: Sequence[str] = ()) -> None:
        self.hosts: dict[str, Host] = {host.name: host for host in hosts}
        """By name, guests included."""
        guests = [host for host in self.hosts.values() if host.guest_of]
        if stray := next((guest for guest in guests if guest.machine not in self.hosts), None):
            raise BadInput(f"{source}: guest {stray.name} is on no known host; add {stray.machine}")
        self.source = source
        self.warnings = tuple(warnings)
        """What the reader dropped, or had to decide."""
        # Machines of one rack share one path, and paths share their domains, so that `hops` reads
        # little memory and can compare by identity.
        locations = {host.location for host in self.hosts.values()}
        paths = {location: tuple(map(sys.intern, domains(location))) for location in locations}
        self._paths = {n: paths[h.location] for n, h in self.hosts.items() if h.guest_of is None}

    def hops(self, first: str, second: str) -> float:
        """Switches on the way: 0 to oneself, 1 within a rack, 3 across one switch above that."""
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
        """By name, short name, alias or address, in any letter case."""
        if found := self.find(name):
            return found
        remedy = suggestion(name, list(self.hosts)[:SUGGESTED_FROM_MAX])
        raise BadInput(f"{self.source} has no host {quoted(name)}; {remedy}")

    def find(self, name: str) -> Host | None:
        """Like `host`, but None for one that is unknown."""
        matches = self._matches(name)
        if len(matches) > 1:
            raise BadInput(
                f"{self.source}: {quoted(name)} may be {listed(matches)}; give the full name"
            )
        return self.hosts[matches[0]] if matches else None

    def place(self, name: str) -> str:
        """A host's name, or a domain that has a host in it."""
        if not name.startswith("/"):
            return self.host(name).name
        if (domain := parse_location(name)) not in self._domains:
            remedy = suggestion(domain, list(self._domains)[:SUGGESTED_FROM_MAX])
            raise BadInput(f"{self.source} has no domain {quoted(domain)}; {remedy}")
        return domain

    def name_for(self, host: str) -> str:
        """Its name here if it has just one, and otherwise what it was called."""
        matches = self._matches(host)
        return matches[0] if len(matches) == 1 else host

    def _matches(self, name: str) -> list[str]:
        if name in self.hosts:
            return [name]
        spelt = name.strip().lower()
        bare = without_port(spelt).rstrip(".")
        full, short = self._index
        if found := full.get(spelt) or full.get(bare) or short.get(bare):
            return found
        # A host may be listed without its domain, but n1.a.org is not n1.b.org.
        return [each for each in full.get(short_name(bare), ()) if "." not in each]

    @cached_property
    def _domains(self) -> dict[str, None]:
        return dict.fromkeys(domain for path in self._paths.values() for domain in path)

    @cached_property
    def _index(self) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        full: dict[str, list[str]] = {}
        short: dict[str, list[str]] = {}
        for host in self.hosts.values():
            spellings = {each.lower() for each in (host.name, *host.aliases)}
            for spelling in spellings:
                full.setdefault(spelling, []).append(host.name)
            for spelling in {short_name(each) for each in spellings if "." in each} - spellings:
                short.setdefault(spelling, []).append(host.name)
        return full, short
