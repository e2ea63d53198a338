"""Computes the ideal allocation for any number of classes, with SciPy where there are many."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from rackbank.banking import ideal
from rackbank.banking.past_use import PastUse
from rackbank.policy.classes import Policy
from rackbank.sims.extras import require_package

FEW_CLASSES = 8
"""Up to this many busy classes, trying every set is fast enough, and SciPy isn't needed."""
_UNITS = 2**30
"""SciPy's flows are 32-bit integers, so the cluster is cut into this many parts."""


def solve_ideal(policy: Policy, nodes: Iterable[ideal.NodeDemand]) -> dict[str, float]:
    """The CPUs that each leaf should have, given each node's capacity and demand."""

    def search(placement: ideal.PlacementLimits) -> ideal.OverfullSetFinder:
        few = len(placement.reserved) <= FEW_CLASSES
        return ideal.try_every_set(placement) if few else by_minimum_cut(placement)

    return ideal.ideal_allocation(policy, nodes, search)


class IdealTracker:
    """The ideal over the time of one run.

    Past use and `max_over` act on the ideal's own usage, so it is the same under every algorithm.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = self._tree = self._adjusted = policy
        self._past = PastUse() if policy.has_half_life or policy.has_max_over else None
        self._nodes: Sequence[ideal.NodeDemand] = []
        self._capacity = 0.0
        self._demand: dict[str, float] = {}
        self._cpus: dict[str, float] = {}
        self._seconds: defaultdict[str, float] = defaultdict(float)
        """CPU-seconds from `_period_at` to `_accrued_at`."""
        self._period_at = self._accrued_at = 0.0

    def set_load(self, now: float, nodes: Sequence[ideal.NodeDemand]) -> None:
        self._accrue(now)
        self._nodes = nodes
        if self._past:
            self._capacity, self._demand = sum(cpus for cpus, _ in nodes), defaultdict(float)
            for cpus, demand in nodes:
                for name in filter(demand.__getitem__, demand):
                    self._demand[name] += min(cpus, demand[name])
            self._tree = self._policy.with_instances(self._demand)
            self._adjusted = self._past.adjust(self._tree, self._capacity, self._demand)
        self._cpus = solve_ideal(self._adjusted, nodes)

    def end_period(self, now: float) -> dict[str, float]:
        """Each leaf's mean CPUs since the last call."""
        self._accrue(now)
        elapsed_s, self._period_at = now - self._period_at, now
        mean = {name: seconds / elapsed_s for name, seconds in self._seconds.items()}
        self._seconds.clear()
        if self._past and self._capacity:
            self._past.book(self._tree.with_instances(mean), self._capacity, mean, elapsed_s)
            adjusted = self._past.adjust(self._tree, self._capacity, self._demand)
            if adjusted is not self._adjusted:
                self._adjusted, self._cpus = adjusted, solve_ideal(adjusted, self._nodes)
        return mean

    def _accrue(self, now: float) -> None:
        elapsed_s, self._accrued_at = now - self._accrued_at, now
        for name, cpus in self._cpus.items():
            self._seconds[name] += cpus * elapsed_s


def by_minimum_cut(placement: ideal.PlacementLimits) -> ideal.OverfullSetFinder:
    """Finds overfull sets of classes by maximum flow.

    An allocation fits if it can flow through the classes to the nodes. If it can't, the minimum cut
    is the overfull set.
    """
    require_package("scipy", f"judging more than {FEW_CLASSES} busy classes")
    import numpy as np
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import breadth_first_order, maximum_flow

    names, groups = list(placement.reserved), len(placement.room)
    source, sink = len(names) + groups, len(names) + groups + 1
    whole = sum(placement.room) or 1.0
    links = [(row, *each) for row, n in enumerate(names) for each in placement.wanted[n].items()]
    classes, places, wanted = np.array(links).reshape(-1, 3).T
    tails = np.concatenate([np.full(len(names), source), classes, len(names) + np.arange(groups)])
    heads = np.concatenate([np.arange(len(names)), len(names) + places, np.full(groups, sink)])
    # Supply is rounded down and the rest up, so that rounding alone makes no set overfull.
    fixed = np.ceil(np.concatenate([wanted, placement.room]) / whole * _UNITS)

    def overfull(allocation: Mapping[str, float]) -> list[str]:
        supply = np.floor([(allocation[n] - placement.reserved[n]) / whole * _UNITS for n in names])
        limits = np.concatenate([supply, fixed]).clip(0, 1.5 * _UNITS).astype(np.int32)
        edges = tails.astype(np.int32), heads.astype(np.int32)
        graph = csr_array((limits, edges), shape=(sink + 1, sink + 1))
        unused = (graph - maximum_flow(graph, source, sink).flow) > 0
        reached = breadth_first_order(unused, source, return_predecessors=False)
        return [names[vertex] for vertex in sorted(reached) if vertex < len(names)]

    return overfull
