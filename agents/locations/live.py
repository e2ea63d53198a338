"""A running cluster's topology and latencies, through a member on this machine."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rackbank.agents.local.client import ask, is_gone
from rackbank.topology.address import split_address
from rackbank.topology.layout import Host, Topology


class Snapshot:
    def __init__(self, folder: Path, beside: Topology | None) -> None:
        """`beside` gives hosts that aren't members, and members' other names."""
        status, told = ask(folder, "GetStatus"), ask(folder, "GetGuests")
        self.status: dict[str, Any] = status
        self.members: dict[str, Any] = {each["name"]: each for each in status["members"]}
        self.is_complete: bool = told["complete"]
        others = dict(beside.hosts) if beside else {}
        hosts = {}
        for name, member in self.members.items():
            aliases = [split_address(member["address"])[0], member["address"]]
            for known_as in (name, aliases[0]) if beside else ():
                if beside and (listed := others.pop(beside.name_for(known_as), None)):
                    aliases += [listed.name, *listed.aliases]
            unique = tuple(each for each in dict.fromkeys(aliases) if each != name)
            hosts[name] = Host(name, member["location"], unique)
        guests = [
            Host(each["name"], hosts[each["host"]].location, tuple(each["aliases"]), each["host"])
            for each in told["guests"]
            if each["host"] in hosts and each["name"] not in hosts
        ]
        warnings = list(beside.warnings if beside else ())
        if not self.is_complete:
            warnings.append("some members didn't answer, so hosts may be missing")
        self.topology = Topology(
            [*others.values(), *hosts.values(), *guests], "the cluster", warnings
        )

    def gone(self) -> set[str]:
        return {name for name, each in self.members.items() if is_gone(each)}


class Latency:
    """A round trip in seconds, as the source times it. A guest's is its host's."""

    more_is_nearer = False

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def measure(self, sources: Sequence[Host], targets: Sequence[Host]) -> list[Sequence[float]]:
        ends = ([host.machine for host in hosts] for hosts in (sources, targets))
        rows = ask(self._folder, "GetLatency", sources=next(ends), targets=next(ends))["rows"]
        return [[math.nan if seconds is None else seconds for seconds in row] for row in rows]
