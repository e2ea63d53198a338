"""The static baseline: plain weights on every node. The other baselines extend it."""

import math

import msgpack

from rackbank.banking.budgets import entitlements, node_shares
from rackbank.banking.weights import Controls
from rackbank.hierarchy.settings import Timing
from rackbank.hierarchy.wire.encryption import OVERHEAD_BYTES
from rackbank.policy.classes import Policy, ancestry
from rackbank.sims.algorithm import ManagerChange
from rackbank.sims.cluster.network import Callback
from rackbank.sims.cluster.world import SimHost, World

Amounts = dict[str, float]
"""By class."""


class StaticBaseline:
    """Sets plain weights and sends no messages. A `max` is divided among nodes by their size."""

    def __init__(self, world: World, policy: Policy, timing: Timing) -> None:
        self.manager_changes: list[ManagerChange] = []
        self._world, self._policy, self._timing = world, policy, timing
        self._capacity = math.fsum(host.machine.cpus for host in world.hosts.values())
        self._shares = node_shares(policy, self._capacity)
        self._cap_parts = {n: self._cap_part(n) for n in policy.leaves if n in policy.capped}
        self._awake_at = dict.fromkeys(world.hosts, math.inf)
        self._enforced: dict[str, tuple[Amounts, Amounts]] = {}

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

    def _cap_part(self, leaf: str) -> float:
        """The leaf's part of the cluster if only the leaves under its outermost `max` were busy."""
        capped = next(n for n in reversed([*ancestry(leaf)]) if self._policy.classes[n].max)
        busy = dict.fromkeys(self._policy.leaves_of(capped), math.inf)
        return entitlements(self._policy, self._capacity, busy)[leaf].target / self._capacity

    def _is_awake(self, host: SimHost) -> bool:
        return self._world.clock.now >= self._awake_at[host.name]

    def _enforce(self, host: SimHost, weights: Amounts, quotas: Amounts) -> None:
        """Sets a host's controls. Weights are parts of the node, and default to plain weights."""
        self._enforced[host.name], names = (weights, quotas), list(host.machine.demand())
        caps = {n: self._cap_parts[n] * host.machine.cpus for n in names if n in self._cap_parts}
        weights = {name: min(1.0, weights.get(name, self._shares[name].fraction)) for name in names}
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
