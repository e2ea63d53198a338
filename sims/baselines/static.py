"""The static baseline: plain weights on every node. The other baselines extend it."""

import math
from collections.abc import Iterable

import msgpack

from rackbank.banking.budgets import NodeShare, entitlements, node_shares
from rackbank.banking.local_weights import local_plain_weights
from rackbank.banking.weights import Controls
from rackbank.hierarchy.settings import Timing
from rackbank.hierarchy.wire.encryption import OVERHEAD_BYTES
from rackbank.policy.classes import ClassTree, Policy
from rackbank.sims.algorithm import ManagerChange
from rackbank.sims.cluster.network import Callback
from rackbank.sims.cluster.world import SimHost, World

Amounts = dict[str, float]
"""By class."""
NO_SHARE = NodeShare(0.0, 0.0)


class StaticBaseline:
    """Sets plain weights and sends no messages. A `max` is divided among nodes by their size.

    Under templates, plain weights are those of nested cgroups: one for each instance on the node.
    """

    def __init__(self, world: World, policy: Policy, timing: Timing) -> None:
        self.manager_changes: list[ManagerChange] = []
        self._world, self._written, self._timing = world, policy, timing
        self._capacity = math.fsum(host.machine.cpus for host in world.hosts.values())
        self._awake_at = dict.fromkeys(world.hosts, math.inf)
        self._enforced: dict[str, tuple[Amounts, Amounts]] = {}
        self._tree = ClassTree()
        self._use_tree(policy)
        if policy.templates:
            world.clock.at(timing.period_s, self._follow_instances)

    def start(self, name: str) -> None:
        self._awake_at[name] = 0.0
        self._enforce(self._world.hosts[name], {}, {})

    def kill(self, name: str) -> None:
        self._awake_at[name] = math.inf

    stop = wipe = kill

    def pause(self, name: str, seconds: float) -> None:
        self._awake_at[name] = max(self._awake_at[name], self._world.clock.now + seconds)

    def work_arrived(self, name: str, service_class: str) -> None:
        if self._is_awake(host := self._world.hosts[name]):
            self._enforce(host, *self._enforced.get(name, ({}, {})))

    def managers_of(self, domain: str) -> list[str]:
        return [change.member for change in self.manager_changes if change.domain == domain]

    def _use_tree(self, policy: Policy) -> None:
        self._policy, self._shares = policy, node_shares(policy, self._capacity)
        self._cap_parts: dict[str, Amounts] = {}

    def _follow_instances(self) -> None:
        """Learns which instances are busy in the cluster, at no cost, once a period."""
        hosts = self._world.hosts.values()
        tree = self._tree.update(self._written, {name for host in hosts for name in _busy(host)})
        if tree is not self._policy:
            self._use_tree(tree)
        for host in filter(self._is_awake, hosts):
            self._enforce(host, *self._enforced.get(host.name, ({}, {})))
        self._world.clock.after(self._timing.period_s, self._follow_instances)

    def _shares_of(self, names: Iterable[str]) -> dict[str, NodeShare]:
        """The shares of the tree's leaves, and of any named instances that aren't in it."""
        return self._shares | {name: NO_SHARE for name in names if name not in self._shares}

    def _cap_part(self, leaf: str) -> float:
        """The leaf's part of the cluster if only the leaves under its outermost `max` were busy."""
        tree, capacity = self._policy, self._capacity
        capped = next(each for each in reversed(tree.lineage(leaf)) if each.max)
        if capped.name == leaf or leaf not in tree.leaves:
            return min(1.0, *(each.cap(capacity) / capacity for each in tree.lineage(leaf)))
        if capped.name not in self._cap_parts:
            busy = dict.fromkeys(tree.leaves_of(capped.name), math.inf)
            entitled = entitlements(tree, capacity, busy)
            self._cap_parts[capped.name] = {n: entitled[n].target / capacity for n in busy}
        return self._cap_parts[capped.name][leaf]

    def _is_awake(self, host: SimHost) -> bool:
        return self._world.clock.now >= self._awake_at[host.name]

    def _enforce(self, host: SimHost, weights: Amounts, quotas: Amounts) -> None:
        """Sets a host's controls. Weights are parts of the node, and default to plain weights."""
        self._enforced[host.name], names = (weights, quotas), list(host.machine.demand())
        if self._written.templates:
            tree = self._written.with_instances(names)
            plain = local_plain_weights(tree, _busy(host))
        else:
            tree, plain = self._written, {name: self._shares[name].fraction for name in names}
        caps = {n: self._cap_part(n) * host.machine.cpus for n in names if n in tree.capped}
        weights = {name: min(1.0, weights.get(name, plain[name])) for name in names}
        host.machine.enforce(self._world.clock.now, Controls(weights, caps | quotas))

    def _send(self, source: SimHost, target: SimHost, content: object, deliver: Callback) -> None:
        """Sends a datagram. `content` only sets its size: bare msgpack, plus encryption."""

        def arrive() -> None:
            if self._is_awake(target):
                deliver()

        if source is target:
            self._world.clock.after(0.0, arrive)
        else:
            size = len(msgpack.packb(content, use_single_float=True)) + OVERHEAD_BYTES
            self._world.network.datagram(source.link, target.link, size, arrive)


def _busy(host: SimHost) -> list[str]:
    return [name for name, cpus in host.machine.demand().items() if cpus]
