"""Finds this machine in a topology file, so that one command line serves every node."""

import socket
from collections.abc import Iterator, Sequence
from pathlib import Path

from rackbank.agents.logs import log
from rackbank.common.errors import BadInput, listed
from rackbank.topology.address import split_address
from rackbank.topology.layout import Host, Topology
from rackbank.topology.readers import read_topology


def find_location(
    file: Path, labels: Sequence[str], name: str, address: str, fallback: str | None
) -> str:
    topology = read_topology(file, labels)
    for warning in topology.warnings:
        log.warning("topology_read", warning=warning)
    host, tried = find_own_host(topology, name, address)
    if host:
        log.info("location_found", location=host.location, listed_as=host.name)
        return host.location
    if fallback is None:
        raise BadInput(
            f"{file} doesn't list this machine, as {listed(tried)}; add it there, "
            "or give --location for machines that it doesn't list"
        )
    log.warning("not_in_topology", tried=" ".join(tried), location=fallback)
    return fallback


def find_own_host(topology: Topology, name: str, address: str) -> tuple[Host | None, list[str]]:
    """Returns this machine's entry, if any, and the names that were tried."""
    tried: dict[str, None] = {}
    ambiguity = None
    for candidate in _own_names(name, address):
        tried[candidate] = None
        try:
            if host := topology.find(candidate):
                return host, list(tried)
        except BadInput as error:  # Several hosts have this short name. The address may decide.
            ambiguity = error
    if ambiguity:
        raise ambiguity
    return None, list(tried)


def _own_names(name: str, address: str) -> Iterator[str]:
    """The names that this machine may be listed by. Those that need a look-up come last."""
    yield name
    yield split_address(address)[0]
    # The manager's unit uses HOST-manager. A member with another name may share its machine.
    if name.removesuffix("-manager") == socket.gethostname():
        yield socket.gethostname()
        yield socket.getfqdn()
        import psutil

        found = (each for interface in psutil.net_if_addrs().values() for each in interface)
        own = (e.address for e in found if e.family in (socket.AF_INET, socket.AF_INET6))
        yield from (each for each in own if not each.startswith(("127.", "::1", "fe80:")))
