"""The JSON form of each location answer, shared by the commands and the HTTP API."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from rackbank.common.aliases import Json
from rackbank.common.serialization import as_dict
from rackbank.topology.blocks import Block
from rackbank.topology.hostlist import expand_hostlist
from rackbank.topology.layout import Topology


def hosts_in(hostlists: Iterable[str]) -> list[str]:
    """Expands hostlists. An IPv6 address in brackets is left alone."""
    return [n for each in hostlists for n in ([each] if ":" in each else expand_hostlist(each))]


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def distance(source: str, target: str, metric: str, value: float) -> Json:
    return {"from": source, "to": target, "metric": metric, "value": finite(value)}


def nearest(to: str, metric: str, ranked: Iterable[tuple[str, float]]) -> Json:
    hosts = [{"name": name, "value": finite(value)} for name, value in ranked]
    return {"to": to, "metric": metric, "hosts": hosts}


def blocks(found: Iterable[Block]) -> Json:
    return {"blocks": [*map(as_dict, found)]}


def topology(tree: Topology, status: Mapping[str, Any]) -> Json:
    """`status` is the cluster's status, which supplies the members' states and the managers."""
    states = {member["name"]: member["state"] for member in status["members"]}
    nodes, guests = [], []
    for host in tree.hosts.values():
        entry = {"name": host.name, "location": host.location, "aliases": host.aliases}
        if host.guest_of:
            guests.append(entry | {"host": host.guest_of})
        else:
            nodes.append(entry | ({"state": states[host.name]} if host.name in states else {}))
    managers = status["managers"]
    return {"nodes": nodes, "guests": guests, "warnings": tree.warnings, "managers": managers}
