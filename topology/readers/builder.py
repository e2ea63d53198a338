"""`TopologyBuilder`, to which the reader of each file format adds hosts and warnings."""

import re
from collections.abc import Sequence
from typing import Literal

from rackbank.common.errors import quoted
from rackbank.common.text import Diagnostics, FilePosition, describe_position
from rackbank.topology.hostlist import HOSTS_MAX, count_hostlist, expand_hostlist
from rackbank.topology.layout import Host, Topology, is_ip_address
from rackbank.topology.location import parse_location

ALIASES_MAX = 64
_HOST = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")


def is_host(text: str) -> bool:
    return _HOST.fullmatch(text) is not None or is_ip_address(text)


class TopologyBuilder(Diagnostics):
    """Collects the hosts of one topology file, within the limits, and builds the `Topology`."""

    def __init__(self, source: str) -> None:
        super().__init__(source)
        self.hosts: dict[str, tuple[Host, FilePosition]] = {}
        """Each host and where the file lists it, keyed by name in lower case."""
        self._locations: dict[str, str] = {}
        self._counted = 0

    def parse_location(self, where: FilePosition, text: str) -> str:
        if (location := self._locations.get(text)) is None:
            with self.at(where):
                location = self._locations[text] = parse_location(text)
        return location

    def count_hosts(self, where: FilePosition, hostlist: str) -> None:
        """Readers call this for every hostlist first, to refuse too many before expanding any."""
        with self.at(where):
            self._counted += count_hostlist(hostlist)
        if self._counted > HOSTS_MAX:
            raise self.error(where, f"hostlists name more than {HOSTS_MAX:,} hosts; narrow them")

    def expand_hostlist(self, where: FilePosition, hostlist: str) -> list[str]:
        with self.at(where):
            return expand_hostlist(hostlist)

    def add_host(
        self,
        where: FilePosition,
        name: str,
        location: str,
        aliases: Sequence[str] = (),
        *,
        keep: Literal["first", "last"] = "last",
    ) -> None:
        """`location` is in normal form. For a host listed twice, `keep` picks the location."""
        if not is_host(name):
            raise self.error(where, f"{quoted(name)} is not a host name or address; correct it")
        key = name.lower()
        if key in self.hosts:
            earlier, earlier_where = self.hosts[key]
            name, aliases = earlier.name, (*earlier.aliases, *aliases)
            if earlier.location != location:
                kept = earlier.location if keep == "first" else location
                other = f"by {describe_position(earlier_where)} in {earlier.location}"
                message = f"{name} is in {location}, and {other}; it is taken to be in {kept}"
                self.warn("hosts in two places", where, message)
                where, location = (earlier_where if keep == "first" else where), kept
        elif len(self.hosts) == HOSTS_MAX:
            raise self.error(where, f"more hosts than the limit of {HOSTS_MAX:,}; list fewer")
        others: tuple[str, ...] = ()
        for alias in aliases:
            if len(others) <= ALIASES_MAX and alias not in others and alias.lower() != key:
                others += (alias,)
        if len(others) > ALIASES_MAX:
            message = f"{name} keeps its first {ALIASES_MAX} aliases"
            self.warn("hosts with many aliases", where, message)
            others = others[:ALIASES_MAX]
        self.hosts[key] = Host(name, location, others), where

    def build(self) -> Topology:
        return Topology((host for host, _ in self.hosts.values()), self.source, self.warnings())
