"""Applies `half_life` and `max_over` in a replay, where each minute depends on those before.

It uses `PastUse`, as the root does. That starts with no usage and full buckets, and is fed what
the classes would have used under the policy, not what they were recorded to use.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rackbank.banking.past_use import PastUse
from rackbank.policy.classes import CpuAmount, Policy
from rackbank.sims.replay.vectorized import CpuArray, busy_trees, settled_usage

STEPS_PER_HALF_LIFE = 50
"""Minutes are settled together, which is much faster, for up to this part of a `half_life`."""
MINUTE_S = 60.0


class ReplayedPastUse:
    """Replays minutes in order under a policy that has `half_life` or `max_over`."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._past = policy, PastUse()
        half_lives = [policy.top.half_life, *(each.half_life for each in policy.tables.values())]
        self._step_s = min(filter(None, half_lives), default=math.inf) / STEPS_PER_HALF_LIFE
        self._booked_s = 0.0

    def usage(
        self, minutes: Sequence[int], names: Sequence[str], capacity: CpuArray, demand: CpuArray
    ) -> CpuArray:
        """As `settled_usage`, for some `minutes` that come after those of the last call."""
        demand = np.minimum(demand, capacity)
        trees, sizes = busy_trees(self._policy, names, demand), capacity.sum(1).tolist()
        wanted, usage, start = _by_name(names, demand), np.zeros_like(demand), 0
        while start < len(minutes):
            # A short history is outweighed by new usage long before its half-life is over.
            step_s = min(self._step_s, self._booked_s / STEPS_PER_HALF_LIFE)
            step = slice(start, start + max(1, int(step_s / MINUTE_S)))
            self._past.book(self._policy, sizes[start], {}, 0.0, now=MINUTE_S * minutes[start])
            adjusted = self._adjusted(trees[step], sizes[step], wanted[step])
            step = slice(start, start + len(adjusted))
            rows = np.flatnonzero(demand[:, step].any((1, 2)))
            busy = [names[row] for row in rows.tolist()]
            usage[rows, step] = settled = settled_usage(
                self._policy, busy, capacity[step], demand[rows, step], adjusted
            )
            for index, used in enumerate(_by_name(busy, settled), start):
                ends_at = MINUTE_S * (minutes[index] + 1)
                self._past.book(trees[index], sizes[index], used, MINUTE_S, now=ends_at)
            start, self._booked_s = step.stop, self._booked_s + MINUTE_S * len(adjusted)
        return usage

    def _adjusted(
        self, trees: list[Policy], sizes: list[float], wanted: list[dict[str, float]]
    ) -> list[Policy]:
        """The trees with past use applied, for as many minutes as can be told without their usage.

        A bucket may run empty within a minute, so what it holds raises that minute's `max`.
        """
        adjusted: list[Policy] = []
        drawn: dict[str, float] = {}  # The most CPU-seconds that may have left each bucket.
        for tree, capacity, demand in zip(trees, sizes, wanted, strict=True):
            classes, totals = dict(tree.classes), tree.roll_up(demand)
            for name, left in self._past.allowances(tree, capacity).items():
                cap = classes[name].cap(capacity)
                beyond = (totals[name] - cap) * MINUTE_S
                drawn[name] = max(0.0, drawn.get(name, 0.0) + beyond)
                if adjusted and left and drawn[name] > left:
                    return adjusted
                if beyond > 0 and left:
                    classes[name] = replace(classes[name], max=CpuAmount(cap + left / MINUTE_S))
            raised = tree if classes == tree.classes else tree.with_classes(classes.values())
            adjusted.append(raised.with_factors(self._past.factors(raised, capacity, demand)))
        return adjusted


def _by_name(names: Sequence[str], amounts: CpuArray) -> list[dict[str, float]]:
    """For each minute, the cluster's total of each class that has any."""
    rows = amounts.sum(2).T.tolist()
    return [{name: cpus for name, cpus in zip(names, row, strict=True) if cpus} for row in rows]
