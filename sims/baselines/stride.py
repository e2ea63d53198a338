"""The stride baseline: stride scheduling across nodes, in which each node probes k random others.

There is no manager. A node keeps a *pass* for each class, which advances by the class's usage over
its budget, as the probes estimate them. Classes whose pass lags get more weight. A node also
averages its passes with those of the nodes that it probes, or they would drift apart.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean

from rackbank.banking.budgets import Entitlement, entitlements
from rackbank.banking.measure import ClassReading, Measurement
from rackbank.banking.water_filling import clamp, water_level
from rackbank.hierarchy.settings import Timing
from rackbank.policy.classes import Policy
from rackbank.sims.baselines.static import StaticBaseline
from rackbank.sims.cluster.world import SimHost, World

ANSWER_PERIODS = 0.05
"""How long a node waits for answers to its probes, beyond the network's round trip."""


@dataclass(frozen=True, slots=True)
class StrideTuning:
    """The stride baseline's parameters. `python -m benchmarks.simulated tuning` tunes them."""

    probes: int = 16
    gain: float = 1.2
    """How far a period's lag moves the logarithm of a weight."""
    lag_max: float = 3.0
    """Bounds the logarithm, since a class that placement holds back would lag for ever."""


@dataclass(slots=True)
class _Node:
    """One node's state: its latest measurement, each class's lag, and this period's answers."""

    host: SimHost
    measured: Measurement
    lags: dict[str, float] = field(default_factory=dict)
    answers: list[tuple[Measurement, dict[str, float]]] = field(default_factory=list)


class StrideBaseline(StaticBaseline):
    """Runs stride scheduling on all hosts."""

    def __init__(
        self, world: World, policy: Policy, timing: Timing, tuning: StrideTuning | None = None
    ) -> None:
        super().__init__(world, policy, timing)
        self._tuning = tuning or StrideTuning()
        self._rng = world.rng("stride")
        hosts = [host for host in world.hosts.values() if host.machine.cpus]
        self._nodes = [_Node(host, Measurement(host.machine.cpus, {})) for host in hosts]
        world.clock.at(timing.period_s, self._probe)

    def _probe(self) -> None:
        clock, period_s = self._world.clock, self._timing.period_s
        for index, node in enumerate(self._nodes):
            if self._is_awake(node.host):
                node.measured = node.host.machine.measure(clock.now)
                node.answers = []
                count = min(self._tuning.probes, len(self._nodes) - 1)
                for place in self._rng.sample(range(len(self._nodes) - 1), count):
                    peer = self._nodes[place + (place >= index)]
                    self._send(node.host, peer.host, None, partial(self._answer, peer, node))
        conditions = self._world.network.conditions
        round_trip_s = 2 * (conditions.delay_s + conditions.jitter_s)
        clock.after(
            min(0.9 * period_s, ANSWER_PERIODS * period_s + round_trip_s), self._advance_all
        )
        clock.after(period_s, self._probe)

    def _answer(self, peer: _Node, prober: _Node) -> None:
        rows = {name: (r.usage, r.demand) for name, r in peer.measured.readings.items() if r.demand}
        content = peer.measured.capacity, rows, peer.lags
        deliver = partial(prober.answers.append, (peer.measured, peer.lags))
        self._send(peer.host, prober.host, content, deliver)

    def _advance_all(self) -> None:
        for node in self._nodes:
            if self._is_awake(node.host):
                self._advance(node, [(node.measured, node.lags), *node.answers])

    def _advance(self, node: _Node, sample: list[tuple[Measurement, dict[str, float]]]) -> None:
        # Scaled by the count of nodes, so that the estimate of a sum has no bias.
        scale = len(self._nodes) / len(sample)
        usage = dict.fromkeys(self._policy.leaves, 0.0)
        demand = usage.copy()
        for measured, _ in sample:
            for name, reading in self._readings(measured).items():
                usage[name] += scale * reading.usage
                demand[name] += scale * reading.demand
        entitled = entitlements(self._policy, self._capacity, demand)
        strides = {name: usage[name] / entitled[name].budget for name in self._policy.leaves}

        # A class lags only behind the classes that it competes with. Otherwise a class with nodes
        # to itself would stay ahead for ever, and push all the others to the bound.
        behind: dict[str, list[float]] = {name: [] for name in strides}
        for measured, _ in sample:
            competing = {n: r.usage for n, r in self._readings(measured).items() if r.needy}
            total_stride = sum(strides[name] * cpus for name, cpus in competing.items())
            if len(competing) > 1 and total_stride:
                for name in competing:
                    lag = 1 - strides[name] * sum(competing.values()) / total_stride
                    behind[name].append(clamp(lag, -1, 1))
        bound, gain = self._tuning.lag_max, self._tuning.gain
        node.lags = {}
        for name, steps in behind.items():
            mean_lag = fmean(lags.get(name, 0.0) for _, lags in sample)
            node.lags[name] = clamp(mean_lag + gain * fmean(steps or [0.0]), -bound, bound)
        self._set_weights(node, entitled, demand)

    def _readings(self, measured: Measurement) -> dict[str, ClassReading]:
        """The readings, less those of instances that have no work any more."""
        return {n: each for n, each in measured.readings.items() if n in self._policy.leaves}

    def _set_weights(
        self, node: _Node, entitled: Mapping[str, Entitlement], demand: Mapping[str, float]
    ) -> None:
        cpus, readings = node.host.machine.cpus, self._readings(node.measured)
        quotas = {
            name: cpus
            if entitled[name].demand >= demand[name]
            else each.demand * entitled[name].demand / demand[name]
            for name, each in readings.items()
            if name in self._policy.capped
        }
        bids = {
            name: (
                entitled[name].budget * math.exp(node.lags[name]),
                self._shares[name].node_min * cpus,
                min(each.demand, quotas.get(name, cpus)),
            )
            for name, each in readings.items()
        }
        level = water_level(cpus, list(bids.values()))
        weights = {}
        if level is not None:
            weights = {n: max(level * bid, floor) / cpus for n, (bid, floor, _) in bids.items()}
        self._enforce(node.host, weights, quotas)
