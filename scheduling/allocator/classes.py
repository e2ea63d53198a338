"""`AllocatorClasses`: the tree of classes by which the allocator divides the cluster.

It is the policy with the instances that hold leases or wait for them, and with two things that the
root's manager knows. Past use scales the shares. And a `max` with `max_over` is left out while the
class's allowance lasts.
"""

from collections.abc import Mapping

from rackbank.banking.past_use import with_past_use
from rackbank.policy.classes import ClassTree, Policy, ServiceClass
from rackbank.scheduling.allocator.pool import NodePool
from rackbank.scheduling.allocator.requests import LeaseRequest
from rackbank.scheduling.environment import MemberView

REFILL_PART, REFILL_S_MAX = 0.1, 60.0
"""A spent allowance counts again once it holds what `max` earns in this part of `max_over`, or in
this time. Any sooner, a class would fill the cluster with leases whose CPUs it can't use."""


class AllocatorClasses:
    """Keeps the tree up to date. It is built at most once a tick, and when a class is new."""

    def __init__(
        self, member: MemberView, pool: NodePool, requests: Mapping[str, LeaseRequest]
    ) -> None:
        self._member, self._pool, self._requests = member, pool, requests
        self._instances = ClassTree()
        self._tree: Policy | None = None
        self.spent: frozenset[str] = frozenset()
        """The classes of the tree that have a `max_over`, and have used up their allowance."""

    @property
    def tree(self) -> Policy:
        if self._tree is None or self._tree.written is not self._member.policy:
            self._tree = self._build(self._member.policy)
        return self._tree

    def add(self, name: str) -> None:
        """Makes sure that the tree has a new request's class."""
        if self._tree and name not in self._tree.classes:
            self._tree = None

    def tick(self) -> None:
        self._tree = None

    def _build(self, policy: Policy) -> Policy:
        names = {each.resources.service_class for each in self._requests.values()}
        leaves = set(filter(policy.is_leaf, names | self._pool.used_by_class.keys()))
        tree = self._instances.update(policy, leaves)
        factors = self._member.past_use_factors(leaves) if policy.has_half_life else {}
        allowances = self._member.allowances(leaves) if policy.has_max_over else {}
        averaged = {name: each for name, each in tree.classes.items() if each.max_over}
        self.spent = frozenset(
            name
            for name, each in averaged.items()
            if allowances.get(name, 0) <= self._least_s(each)
        )
        return with_past_use(tree, factors, averaged.keys() - self.spent)

    def _least_s(self, each: ServiceClass) -> float:
        """The CPU-seconds above which a class's allowance counts."""
        refill_s = min(REFILL_PART * (each.max_over or 0.0), REFILL_S_MAX)
        return refill_s * each.cap(self._pool.total.millicores / 1000) * (each.name in self.spent)
