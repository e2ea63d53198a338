"""Turns host names into addresses, and chooses the one address that a member listens on.

A member binds just that address, so its datagrams come from the address that it gives others. A
cluster is all IPv4 or all IPv6.
"""

import contextlib
import ipaddress
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path

from rackbank.common.errors import BadInput, quoted
from rackbank.topology.address import join_address, parse_address, split_address


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if address.startswith("[") else socket.AF_INET


def udp_socket(address: str) -> socket.socket:
    return socket.socket(family_of(address), socket.SOCK_DGRAM)


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(split_address(address)[0]).is_loopback


def is_numeric(text: str, default_port: int) -> bool:
    try:
        ipaddress.ip_address(parse_address(text, default_port)[0])
    except ValueError:
        return False
    return True


def resolve(text: str, default_port: int, family: int = socket.AF_UNSPEC) -> list[str]:
    """Every address that `HOST[:PORT]` stands for, IPv4 first. It may block, and may find none."""
    host, port = parse_address(text, default_port)
    try:
        found = socket.getaddrinfo(host, port, family, socket.SOCK_DGRAM)
    except (socket.gaierror, UnicodeError):
        return []
    addresses = dict.fromkeys(join_address(str(each[4][0]), port) for each in found)
    return sorted(addresses, key=family_of)


def resolve_seeds(seeds: Sequence[str], default_port: int, own: str) -> dict[str, list[str]]:
    """Maps each seed to the addresses at which this member can reach it."""

    def reachable(address: str) -> str:
        # Debian gives a machine's own name a loopback address, so such a seed is this machine.
        is_own = is_loopback(address) and not is_loopback(own)
        return join_address(split_address(own)[0], split_address(address)[1]) if is_own else address

    return {seed: [*map(reachable, resolve(seed, default_port, family_of(own)))] for seed in seeds}


def choose_address(given: str | None, seeds: Sequence[str], port: int) -> str:
    if given is not None:
        addresses = resolve(given, port)
        if not addresses:
            raise BadInput(f"--address: {quoted(given)} doesn't resolve; give an IP address")
        host = ipaddress.ip_address(split_address(addresses[0])[0])
        if host.is_unspecified or host.is_multicast or (host.version == 6 and host.is_link_local):
            raise BadInput(
                f"--address: others can't reach this member at {quoted(given)}; "
                "give one of this machine's own addresses"
            )
        return addresses[0]
    return join_address(next(_candidate_hosts(seeds, port)), port)


def _candidate_hosts(seeds: Sequence[str], port: int) -> Iterator[str]:
    """Yields the hosts that a member could listen on, the best for reaching its seeds first."""
    resolved = {seed: resolve(seed, port) for seed in seeds}
    remote = [a for addresses in resolved.values() for a in addresses if not is_loopback(a)]
    yield from (split_address(address)[0] for address in remote if _is_local(address))
    yield from filter(None, map(_source_towards, remote))
    for seed, addresses in resolved.items():
        if addresses and (is_numeric(seed, port) or parse_address(seed, port)[0] == "localhost"):
            yield from filter(None, [_source_towards(addresses[0])])
    named = [a for a in _resolve_own_name(port) if not is_loopback(a) and _is_local(a)]
    yield from (split_address(address)[0] for address in named)
    yield from filter(None, map(_source_towards, _default_gateways(port)))
    yield "127.0.0.1"


def _resolve_own_name(port: int) -> list[str]:
    try:
        return resolve(socket.gethostname(), port)
    except BadInput:
        return []


def _is_local(address: str) -> bool:
    with contextlib.suppress(OSError), udp_socket(address) as probe:
        probe.bind((split_address(address)[0], 0))
        return True
    return False


def _source_towards(address: str) -> str | None:
    # Connecting a UDP socket only consults the routing table; nothing is sent.
    with contextlib.suppress(OSError), udp_socket(address) as probe:
        probe.connect(split_address(address))
        return str(probe.getsockname()[0])
    return None


def _default_gateways(port: int) -> list[str]:
    try:
        routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    except OSError:
        return []
    return [
        join_address(str(ipaddress.IPv4Address(socket.ntohl(int(gateway, 16)))), port)
        for _, destination, gateway, *_ in routes
        if destination == "00000000" and gateway != "00000000"
    ]
