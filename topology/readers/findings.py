"""What a reader has found in a file so far: hosts, and things to warn of."""

import re
from collections.abc import Sequence
from typing import Literal

from rackbank.topology.hostlist import HOSTS_MAX, count_hostlist, expand_hostlist
from rackbank.topology.layout import Host, Topology, is_ip_address
from rackbank.topology.location import parse_location
from rackbank.topology.text.inputs import quoted
from rackbank.topology.text.remarks import Place, Remarks, worded

ALIASES_MAX = 64
_HOST = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")


def is_host(text: str) -> bool:
    return _HOST.fullmatch(text) is not None or is_ip_address(text)


class Findings(Remarks):
    def __init__(self, source: str) -> None:
        super().__init__(source)
        self.hosts: dict[str, tuple[Host, Place]] = {}
        """By name in lower case."""
        self._locations: dict[str, str] = {}
        self._counted = 0

    def location(self, place: Place, text: str) -> str:
        if (location := self._locations.get(text)) is None:
            with self.at(place):
                location = self._locations[text] = parse_location(text)
        return location

    def count(self, place: Place, hostlist: str) -> None:
        """Readers count every hostlist first, so that too many are refused before any is made."""
        with self.at(place):
            self._counted += count_hostlist(hostlist)
        if self._counted > HOSTS_MAX:
            raise self.fault(place, f"hostlists name more than {HOSTS_MAX:,} hosts; narrow them")

    def expand(self, place: Place, hostlist: str) -> list[str]:
        with self.at(place):
            return expand_hostlist(hostlist)

    def add(
        self,
        place: Place,
        name: str,
        location: str,
        aliases: Sequence[str] = (),
        *,
        keep: Literal["first", "last"] = "last",
    ) -> None:
        """`location` is in normal form. `keep` decides for a host that is in two places."""
        if not is_host(name):
            raise self.fault(place, f"{quoted(name)} is not a host name or address; correct it")
        key = name.lower()
        if key in self.hosts:
            earlier, earlier_place = self.hosts[key]
            name, aliases = earlier.name, (*earlier.aliases, *aliases)
            if earlier.location != location:
                kept = earlier.location if keep == "first" else location
                self.warn(
                    "hosts in two places",
                    place,
                    f"{name} is in {location}, and by {worded(earlier_place)} in "
                    f"{earlier.location}; it is taken to be in {kept}",
                )
                place, location = (earlier_place if keep == "first" else place), kept
        elif len(self.hosts) == HOSTS_MAX:
            raise self.fault(place, f"more hosts than the limit of {HOSTS_MAX:,}; list fewer")
        others: tuple[str, ...] = ()
        for alias in aliases:
            if len(others) <= ALIASES_MAX and alias not in others and alias.lower() != key:
                others += (alias,)
        if len(others) > ALIASES_MAX:
            self.warn(
                "hosts with many aliases", place, f"{name} keeps its first {ALIASES_MAX} aliases"
            )
            others = others[:ALIASES_MAX]
        self.hosts[key] = Host(name, location, others), place

    def topology(self) -> Topology:
        return Topology((host for host, _ in self.hosts.values()), self.source, self.warnings())
