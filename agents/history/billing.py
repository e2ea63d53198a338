"""Decides which class, and whose, a cgroup's CPU time is billed to. It does no I/O."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from rackbank.banking.budgets import NodeShare, node_shares
from rackbank.policy.classes import Policy, ancestry, parent_of
from rackbank.policy.owners import VARIABLES


class BilledClass(NamedTuple):
    """The class that is billed for some work, and its fraction of the cluster at the time."""

    name: str
    fraction: float
    pattern: str = ""
    """For an instance, which parts of the name spell an owner, as in `*/{user}`."""


Classifier = Callable[[str], BilledClass]
"""Maps a cgroup's class to the class that is billed for it."""


@dataclass(frozen=True)
class PolicyShares:
    """What one policy gives each class, in a cluster of one capacity."""

    policy: Policy
    cluster_capacity: float
    granted: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """The shares in the last grant. Where they follow who is busy, only the root knows them."""

    def classify(self, name: str) -> BilledClass:
        """The class to bill: this one, or the nearest above if it has been split or removed.

        For weights such work counts as that class's first leaf, which may be somebody else's.
        """
        policy = self.policy
        billed = policy.find(name) or next(iter(policy.lineage(name)), None)
        if billed is None:
            return BilledClass(name, 0.0)
        if policy.fractions_vary or billed.name in policy.leaves:
            fraction = self.of_leaf(billed.name).fraction
        else:
            fraction = sum(self.of_leaf(leaf).fraction for leaf in policy.leaves_of(billed.name))
        parts = billed.template.split("/") if billed.template else ()
        pattern = "/".join(part if part in VARIABLES else "*" for part in parts)
        return BilledClass(billed.name, fraction, pattern.rstrip("/*"))

    def of_leaf(self, leaf: str) -> NodeShare:
        if not self.policy.fractions_vary:
            return node_shares(self.policy, self.cluster_capacity).get(leaf, NodeShare(0.0, 0.0))
        if leaf in self.granted:
            return NodeShare(*self.granted[leaf])
        return NodeShare(self._estimated_fraction(leaf), 0.0)

    def _estimated_fraction(self, name: str) -> float:
        """For work that no grant covers: its share beside the listed and the granted classes."""
        lineage = self.policy.lineage(name)
        fraction = 1.0 if lineage else 0.0
        for each in lineage:
            siblings, total = self._children.get(parent_of(each.name), ((), 0.0))
            total += 0.0 if each.name in siblings else each.share
            fraction *= each.share / total if total else 1.0
        return fraction

    @cached_property
    def _children(self) -> dict[str, tuple[set[str], float]]:
        """For each parent, its listed and granted children, and the sum of their shares."""
        names = {each for leaf in self.granted for each in ancestry(leaf)}
        shares = defaultdict[str, dict[str, float]](dict)
        for each in filter(None, map(self.policy.find, sorted(names | self.policy.classes.keys()))):
            shares[parent_of(each.name)][each.name] = each.share
        return {parent: (set(each), sum(each.values())) for parent, each in shares.items()}
