"""The constrained optimisation behind the three kinds of Cluster Reserves.

It has two stages: the best totals that the nodes allow, and then a division of those among the
nodes that stays close to the same shares on each. The first is solved exactly, and the second as a
linear programme, by SciPy's HiGHS.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.optimize import linprog
from scipy.sparse import coo_array

from rackbank.banking.budgets import NodeShare
from rackbank.banking.ideal import NodeDemand
from rackbank.banking.policy.tree import Policy, ServiceClass
from rackbank.sims.judging import ideal_for


def nearest_totals(
    wanted: Mapping[str, float], shares: Mapping[str, NodeShare], nodes: Sequence[NodeDemand]
) -> dict[str, float]:
    """The totals that these nodes can deliver, as close to the wanted proportions as possible."""
    # Numbered, since a policy would read a slash in a leaf's name as a parent.
    number = {name: str(index) for index, name in enumerate(shares)}
    policy = Policy(
        ServiceClass(number[name], wanted.get(name, 0.0), node_min=share.node_min)
        for name, share in shares.items()
    )
    numbered = [(cpus, {number[n]: d for n, d in demand.items()}) for cpus, demand in nodes]
    return dict(zip(shares, ideal_for(policy, numbered).values(), strict=True))


def spread(
    totals: Mapping[str, float], shares: Mapping[str, NodeShare], nodes: Sequence[NodeDemand]
) -> list[dict[str, float]]:
    """Divides each class's total among the nodes, and returns each node's CPUs by class.

    It solves a linear programme, by SciPy's HiGHS, that keeps the shares alike on all nodes.
    """
    names = list(shares)
    cpus = np.array([size for size, _ in nodes])
    demand = np.array([[wanted.get(name, 0.0) for name in names] for _, wanted in nodes])
    total = np.array([totals.get(name, 0.0) for name in names])
    reserved = np.minimum(demand, np.outer(cpus, [shares[name].node_min for name in names]))
    reserved *= np.minimum(1.0, total / np.maximum(reserved.sum(axis=0), 1e-12))
    even = np.clip(np.outer(cpus, total / max(total.sum(), 1e-12)), reserved, demand)

    # Two variables wherever a class wants more than is reserved: up to an even share, and beyond.
    node, kind = np.nonzero(demand > reserved)
    if len(node):
        count = 2 * len(node)
        rows = np.concatenate([node, node, len(nodes) + kind, len(nodes) + kind])
        matrix = coo_array(
            (np.ones(2 * count), (rows, np.tile(np.arange(count), 2))),
            shape=(len(nodes) + len(names), count),
        )
        limits = np.concatenate([cpus - reserved.sum(axis=1), total - reserved.sum(axis=0)]).clip(0)
        upper = np.concatenate([(even - reserved)[node, kind], (demand - even)[node, kind]])
        # Evenness is worth too little for the solver ever to leave CPU idle for it.
        gains = np.repeat([1 + 0.5 / len(names), 1.0], len(node))
        bounds = np.column_stack([np.zeros(count), upper])
        # The stubs don't know that linprog takes a sparse matrix.
        result = linprog(-gains, matrix, limits, bounds=bounds, method="highs-ipm")  # type: ignore[call-overload]
        solution = result.x
        assert solution is not None, "nothing at all is always feasible"
        reserved[node, kind] += solution[: len(node)] + solution[len(node) :]
    return [
        {name: amount for name, amount in zip(names, row, strict=True) if name in wanted}
        for row, (_, wanted) in zip(reserved.tolist(), nodes, strict=True)
    ]
