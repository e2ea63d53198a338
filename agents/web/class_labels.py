"""Bounds the cardinality of the metrics' `class` label, however many instances come and go.

A class that the policy names always has its own series. So do the busiest instances. The others
are summed under their template's name, such as `bio/{user}`, so every total stays right.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Mapping

INSTANCE_LABELS_MAX = 100
RECHOOSE_S = 600.0
"""An instance keeps its series until the next choice, even if it is idle, so that few churn."""
INCUMBENT_FACTOR = 2.0
"""To take another's place, an instance must have used this many times as much."""
BUSY_CPUS_MIN = 0.01

TemplateOf = Callable[[str], str | None]
"""Gives an instance's template, and None for any other class."""


class ClassLabels:
    """Chooses which instances have series of their own."""

    def __init__(self, template_of: TemplateOf) -> None:
        self.template_of = template_of
        self.chosen: set[str] = set()
        self._used = defaultdict[str, float](float)
        """Each instance's usage, summed over the scrapes since the last choice."""
        self._rechoose_at = -math.inf

    def update(self, now: float, usage: Mapping[str, float]) -> None:
        """Takes in one scrape's usage, in CPUs. Free places are filled at once."""
        busy = {n: cpus for n, cpus in usage.items() if cpus >= BUSY_CPUS_MIN}
        for name in filter(self.template_of, busy):
            self._used[name] += busy[name]
        used, is_due = self._used, now >= self._rechoose_at
        ranks = {n: used[n] * (INCUMBENT_FACTOR if n in self.chosen else 1) for n in used}
        if is_due:
            self.chosen, self._rechoose_at = set(), now + RECHOOSE_S
            used.clear()
        self.chosen = set(filter(self.template_of, self.chosen))  # The policy may have changed.
        waiting = [name for name in ranks if name not in self.chosen and self.template_of(name)]
        free = INSTANCE_LABELS_MAX - len(self.chosen)
        self.chosen.update(heapq.nlargest(free, waiting, key=ranks.__getitem__))

    def label_of(self, name: str) -> str:
        return name if name in self.chosen else self.template_of(name) or name

    def sums(self, amounts: Mapping[str, float]) -> dict[str, float]:
        """Amounts by class, as amounts by label."""
        by_label = defaultdict[str, float](float)
        for name, amount in amounts.items():
            by_label[self.label_of(name)] += amount
        return by_label


class UsageCounters:
    """CPU time by label. No counter falls, and no second is counted under two labels."""

    def __init__(self, labels: ClassLabels) -> None:
        self._labels = labels
        self._seen: dict[str, float] = {}
        self._own: dict[str, float] = {}
        self._apart = defaultdict[str, float](float)
        """By template, the time that has been counted under its instances' own labels."""

    def read(
        self, by_class: Mapping[str, float], by_template: Mapping[str, float]
    ) -> dict[str, float]:
        """The counters' values by label, from the agent's totals in CPU-seconds.

        A total in `by_class` restarts from zero when its class returns. `by_template` includes the
        instances that have gone.
        """
        labels = self._labels
        self._own = {name: self._own.get(name, 0.0) for name in labels.chosen}
        for name in self._own.keys() & by_class.keys():
            used_s, seen_s = by_class[name], self._seen.get(name, 0.0)
            gained_s = used_s - seen_s if used_s >= seen_s else used_s
            self._own[name] += gained_s
            self._apart[labels.template_of(name) or ""] += gained_s
        self._seen = dict(by_class)
        named = {name: used_s for name, used_s in by_class.items() if not labels.template_of(name)}
        # Rounding errors could make a counter fall, which Prometheus takes for a restart.
        rest = {t: max(0.0, round(used_s - self._apart[t], 3)) for t, used_s in by_template.items()}
        return named | self._own | rest
