"""Writes a topology as Slurm's topology.conf or as Hadoop's rack table."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from rackbank.topology.hostlist import compress_hostlist
from rackbank.topology.layout import Topology, without_port
from rackbank.topology.location import DEFAULT_LOCATION, ROOT, domains, natural_sort_key

SWITCH_NAME_CHARS_MAX = 64


def domain_tree(topology: Topology) -> dict[str, tuple[list[str], list[str]]]:
    """Each domain's child domains and its own machines. A parent comes before its children."""
    tree: dict[str, tuple[list[str], list[str]]] = {ROOT: ([], [])}
    machines: dict[str, list[str]] = {}
    for host in topology.hosts.values():
        if host.guest_of is None:
            machines.setdefault(host.location, []).append(host.name)
    for location in sorted(machines, key=lambda each: [*map(natural_sort_key, each.split("/"))]):
        for parent, child in pairwise(domains(location)):
            if child not in tree:
                tree[child] = [], []
                tree[parent][0].append(child)
        tree[location][1].extend(machines[location])
    return tree


def as_slurm(topology: Topology) -> str:
    """A topology.conf. A switch can't list both nodes and switches, so some get an extra leaf."""
    tree = domain_tree(topology)
    for domain, (children, machines) in list(tree.items()):
        if children and machines:
            leaf = f"{domain.rstrip('/')}/nodes\0"
            tree[leaf], tree[domain] = ([], machines), ([*children, leaf], [])
    names = _switch_names(list(tree))
    return "".join(
        f"SwitchName={names[domain]} "
        + (f"Switches={compress_hostlist(map(names.__getitem__, children))}\n" if children else "")
        + (f"Nodes={compress_hostlist(machines)}\n" if machines else "")
        for domain, (children, machines) in tree.items()
    )


def _switch_names(paths: list[str]) -> dict[str, str]:
    """Gives each switch a unique name: its path's last part, or the whole path, or with a hash."""

    def sanitize(text: str) -> str:
        return re.sub(r"[^A-Za-z0-9_.-]", "-", text.strip("/\0")) or "root"

    def hashed(path: str) -> str:
        return f"{sanitize(path)[-50:]}-{hashlib.sha256(path.encode()).hexdigest()[:8]}"

    names = {path: sanitize(path.rpartition("/")[2]) for path in paths}
    for longer in (sanitize, hashed):
        uses = Counter(name.lower() for name in names.values())
        for path, name in names.items():
            if uses[name.lower()] > 1 or len(name) > SWITCH_NAME_CHARS_MAX:
                names[path] = longer(path)
    return names


def as_hadoop(topology: Topology) -> str:
    """A table for Hadoop's TableMapping, which may look a host up by any of its names."""
    hosts = topology.hosts.values()
    racks = hadoop_racks(topology, list(topology.hosts))
    return "".join(
        f"{name} {rack}\n"
        for host, rack in zip(hosts, racks, strict=True)
        for name in dict.fromkeys(map(without_port, (host.name, *host.aliases)))
    )


def hadoop_racks(topology: Topology, hosts: Sequence[str]) -> list[str]:
    """Each host's rack. Hadoop splits the output at spaces, and needs all racks equally deep."""
    locations = {host.location for host in topology.hosts.values()}
    depth = max((len(domains(location)) - 1 for location in locations), default=1)
    racks = []
    for name in hosts:
        found = {host.location for host in topology.candidates(name)}
        location = found.pop() if len(found) == 1 and ROOT not in found else DEFAULT_LOCATION
        racks.append("/default" * (depth - location.count("/")) + re.sub(r"\s", "_", location))
    return racks
