"""Lays out a dev cluster: each member's name, location, address and CPUs."""

import math
import os
import random
import socket
from dataclasses import dataclass, replace

from rackbank.agents.cgroups.cgroup import find_cgroup, tightest_quota
from rackbank.common.errors import BadInput, Failure
from rackbank.topology.address import DEFAULT_PORT, join_address, split_address

MEMBERS_MAX = 200
"""Each member is a process of about 50 MB."""
MACHINE_FRACTION = 0.8
"""The part of the machine that nodes get by default. The rest is for agents and other programs."""


@dataclass(frozen=True)
class PlannedMember:
    """The flags with which one member of a dev cluster is started."""

    name: str
    location: str
    address: str
    pinned: tuple[int, ...]
    manager_only: bool = False
    http: str | None = None


@dataclass(frozen=True)
class DevPlan:
    """The contents of `dev.json`: a dev cluster's members, and the options that they share."""

    members: tuple[PlannedMember, ...]
    cpus: float
    signals: bool = False
    use_pressure: bool = True
    jobs: bool = False
    cache_size: int | None = None


def make_plan(
    racks: int,
    nodes: int,
    cpus: float | None,
    *,
    signals: bool,
    pressure: bool,
    managers: bool = False,
    http_port: int | None = None,
    jobs: bool = False,
) -> DevPlan:
    count, dedicated = racks * nodes, racks * managers
    if count + dedicated > MEMBERS_MAX:
        raise BadInput(
            f"--racks {racks} --nodes {nodes} makes {count + dedicated:,} agents, and the limit is "
            f"{MEMBERS_MAX}; ask for fewer"
        )
    cpu_ids = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    machine = min(len(cpu_ids) or os.cpu_count() or 1, _own_quota())
    if cpus is None:
        cpus = min(1.0, round(MACHINE_FRACTION * machine / count, 6))
    elif cpus > machine:
        raise BadInput(f"--cpus {cpus:g} is more than this machine's {machine:g}; ask for fewer")
    # Unpinned, a node's classes would each find a free CPU, and weights would decide nothing.
    width = math.ceil(cpus)
    addresses = _free_addresses(count + dedicated)
    members = []
    for index, address in enumerate(addresses[:count]):
        rack, place = divmod(index, nodes)
        pinned = tuple(cpu_ids[(index * width + i) % len(cpu_ids)] for i in range(width) if cpu_ids)
        members.append(PlannedMember(f"r{rack + 1}n{place + 1}", f"/r{rack + 1}", address, pinned))
    if http_port is not None:
        # The last node manages the least, so the page survives the usual faults.
        members[-1] = replace(members[-1], http=_http_address(http_port))
    for rack, address in enumerate(addresses[count:], 1):
        members.append(PlannedMember(f"r{rack}m", f"/r{rack}", address, (), manager_only=True))
    return DevPlan(tuple(members), cpus, signals, pressure, jobs)


def _http_address(port: int) -> str:
    """A loopback address that is free to listen on. Port 0 means any port."""
    try:
        with socket.create_server(("127.0.0.1", port)) as probe:
            return join_address(*probe.getsockname())
    except OSError as error:
        raise Failure(
            f"--http: can't listen on port {port} ({os.strerror(error.errno or 0)}); choose another"
        ) from None


def _own_quota() -> float:
    try:
        return tightest_quota(find_cgroup())[0]
    except (Failure, OSError):
        return math.inf


def _free_addresses(count: int) -> list[str]:
    """Addresses in a random subnet of 127.0.0.0/8, so that several dev clusters can run at once."""
    subnet = f"127.{random.randrange(1, 255)}.{random.randrange(256)}"
    own_hosts = [join_address(f"{subnet}.{i + 1}", DEFAULT_PORT) for i in range(count)]
    if all(map(_is_free, own_hosts)):
        return own_hosts
    # macOS answers only at 127.0.0.1. These ports lie below those that the kernel hands out.
    ports = random.sample(range(10_000, 30_000), 4 * count + 20)
    free = [a for port in ports if _is_free(a := join_address("127.0.0.1", port))]
    if len(free) < count:
        raise Failure("can't listen on the loopback interface; see that it is up")
    return free[:count]


def _is_free(address: str) -> bool:
    try:
        for kind in (socket.SOCK_DGRAM, socket.SOCK_STREAM):
            with socket.socket(socket.AF_INET, kind) as probe:
                probe.bind(split_address(address))
    except OSError:
        return False
    return True
