"""Links hosts' names and addresses through the system's resolver, for Hadoop.

Hadoop's `CachedDNSToSwitchMapping` turns every name into its address before it asks a script or a
table for the rack. A topology of names alone, as Slurm's always is, would answer none of that.
"""

import socket
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

from rackbank.common.errors import listed
from rackbank.topology.layout import Host, Topology, is_ip_address, without_port

LOOKUPS_AT_ONCE = 32
TIMEOUT_S = 60.0
"""Lookups that haven't been made after this long count as unanswered."""


def with_addresses(topology: Topology) -> Topology:
    """The topology with its names' addresses as aliases. Its warnings are about those alone."""
    hosts = topology.hosts.values()
    found = _look_up(_addresses_of, (name for host in hosts for name in _names_of(host)))
    claims: dict[str, list[Host]] = {}
    for host in hosts:
        for address in dict.fromkeys(each for name in _names_of(host) for each in found[name]):
            claims.setdefault(address, []).append(host)
    added: dict[str, list[str]] = {}
    shared = []
    for address, claimants in claims.items():
        if topology.candidates(address):
            continue  # The file's word stands.
        if len({host.location for host in claimants}) > 1:
            shared.append(address)
        else:
            added.setdefault(claimants[0].name, []).append(address)
    lacking = [
        host.name
        for host in hosts
        if not any(is_ip_address(each) or found.get(each) for each in (host.name, *host.aliases))
    ]
    warnings = []
    if lacking:
        effect = "Hadoop asks by address, so they may get the default rack"
        warnings.append(f"no address is known for {listed(lacking)}; {effect}")
    if shared:
        warnings.append(f"left out, as hosts in several racks resolve to them: {listed(shared)}")
    completed = (replace(h, aliases=(*h.aliases, *added.get(h.name, ()))) for h in hosts)
    return Topology(completed, topology.source, warnings)


def identify(topology: Topology, asked: Sequence[str]) -> tuple[Topology, list[str]]:
    """A topology and a spelling for each host asked about, such that it knows all that it can.

    One lookup for each host usually does. Only without reverse records is every name looked up.
    """
    spellings = (each for host in topology.hosts.values() for each in (host.name, *host.aliases))
    has_addresses = any(map(is_ip_address, spellings))

    def other_spellings(host: str) -> list[str]:
        if is_ip_address(host := without_port(host)):
            return _confirmed_names_of(host)
        return _addresses_of(host) if has_addresses else []

    others = _look_up(other_spellings, (each for each in asked if not topology.candidates(each)))
    known = [next(filter(topology.candidates, others.get(each, ())), each) for each in asked]
    if any(is_ip_address(without_port(each)) and not topology.candidates(each) for each in known):
        topology = with_addresses(topology)
    return topology, known


def _names_of(host: Host) -> list[str]:
    return [each for each in (host.name, *host.aliases) if not is_ip_address(without_port(each))]


def _look_up(ask: Callable[[str], list[str]], keys: Iterable[str]) -> dict[str, list[str]]:
    with ThreadPoolExecutor(LOOKUPS_AT_ONCE) as pool:
        futures = {key: pool.submit(ask, key) for key in dict.fromkeys(keys)}
        wait(futures.values(), TIMEOUT_S)
        pool.shutdown(cancel_futures=True)
    return {key: [] if each.cancelled() else each.result() for key, each in futures.items()}


def _addresses_of(name: str) -> list[str]:
    try:
        return [str(each[4][0]) for each in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)]
    except (OSError, ValueError):
        return []


def _confirmed_names_of(address: str) -> list[str]:
    """The names that resolve back to an address, since a reverse record may be out of date."""
    try:
        name, aliases, _ = socket.gethostbyaddr(address)
    except (OSError, ValueError):
        return []
    return [each for each in (name, *aliases) if address in _addresses_of(each)]
