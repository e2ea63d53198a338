"""Stands a few nodes in for many, so that a prediction takes seconds at any size of cluster."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from rackbank.banking.policy.tree import Policy
from rackbank.sims.replay.rounds import Loaded

LOADS_MAX = 2500
"""Beyond this many nodes and busy classes on nodes, a prediction samples. Each costs about 1 ms."""
STEPS = 50
"""Nodes are similar if each class wants the same part of them, to one part in this many."""


def merge_alike(policy: Policy, nodes: Iterable[Loaded]) -> list[Loaded]:
    """Merges similar nodes into one large node, and likewise all the nodes with room to spare."""
    kinds: defaultdict[Hashable, list[Loaded]] = defaultdict(list)
    for node in nodes:
        has_room = sum(node.demand.values()) <= node.capacity
        if has_room and policy.capped.isdisjoint(node.demand):
            kinds[node.static].append(node)
        else:
            steps = ((n, round(cpus / node.capacity * STEPS)) for n, cpus in node.demand.items())
            kinds[node.static, frozenset(steps)].append(node)
    return [
        Loaded(math.fsum(node.capacity for node in kind), _total_demand(kind), kind[0].static)
        for kind in kinds.values()
    ]


def too_many(nodes: Sequence[Loaded]) -> bool:
    return _loads(nodes) > LOADS_MAX


def sample(nodes: Sequence[Loaded]) -> list[Loaded]:
    """A stratified sample of the nodes, scaled to the cluster's capacity and each class's demand.

    Nodes are stratified by their rarest class, so that a class that runs on few nodes isn't missed.
    """
    wanted = _total_demand(nodes)
    strata: defaultdict[Hashable, list[Loaded]] = defaultdict(list)
    for node in nodes:
        strata[node.static, min(node.demand, key=wanted.__getitem__, default="")].append(node)
    picks_per_cpu = LOADS_MAX / _loads(nodes) * len(nodes) / sum(n.capacity for n in nodes)
    picked = [node for stratum in strata.values() for node in _pick(stratum, picks_per_cpu)]
    for _ in range(3):  # What a full node can't take is left for the next pass.
        found = _total_demand(picked)
        picked = [
            Loaded(
                node.capacity,
                {n: min(node.capacity, d * wanted[n] / found[n]) for n, d in node.demand.items()},
                node.static,
            )
            for node in picked
        ]
    return picked


def _pick(nodes: list[Loaded], picks_per_cpu: float) -> list[Loaded]:
    """Systematic sampling: cuts the nodes into equal lots of CPUs, and picks each lot's middle."""
    capacity = sum(node.capacity for node in nodes)
    lot = capacity / max(1, round(capacity * picks_per_cpu))
    picked, passed = [], 0.0
    for node in sorted(nodes, key=_shape):
        lots = int((passed + node.capacity) / lot + 0.5) - int(passed / lot + 0.5)
        passed += node.capacity
        if scale := lots * lot / node.capacity:
            demand = {name: cpus * scale for name, cpus in node.demand.items()}
            picked.append(Loaded(lots * lot, demand, node.static))
    return picked


def _shape(node: Loaded) -> tuple[list[str], float]:
    """A key that sorts similar nodes together: by their heavy classes, and then by load."""
    heavy = sorted(name for name, cpus in node.demand.items() if cpus > node.capacity / 4)
    return heavy, sum(node.demand.values()) / node.capacity


def _loads(nodes: Sequence[Loaded]) -> int:
    return sum(len(node.demand) + 1 for node in nodes)


def _total_demand(nodes: Iterable[Loaded]) -> dict[str, float]:
    total: defaultdict[str, float] = defaultdict(float)
    for node in nodes:
        for name, cpus in node.demand.items():
            total[name] += cpus
    return dict(total)
