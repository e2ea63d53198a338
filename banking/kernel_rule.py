"""Detects from measured usage whether a node's kernel applies weights per cgroup or per thread.

Before Linux 7.3, a cgroup's weight is spread over its threads, so it stands for the whole cgroup.
From 7.3, the weight is by default multiplied by the cgroup's runnable threads, up to its number of
CPUs (`calc_concur_shares` in `kernel/sched/fair.c`). A class of few threads would then lose to one
of many, so its weight must be divided by that number. The rule can be changed at run time, and
vendors move it between versions, so the node goes by what it sees.
"""

import math
from collections.abc import Mapping

from rackbank.banking.measure import ClassReading

SATISFIED_PART = 0.75
"""A class that gets more than this part of its demand is *satisfied*: it is limited by its own
work, and not by its weight."""
SURPLUS = 0.3
"""The logarithm of the factor by which a satisfied class may exceed its weight by chance."""
EVIDENCE_MIN, EVIDENCE_KEPT = 0.15, 4.0
"""Evidence is the sum of squares of the logarithms of the classes' threads, about their mean. Two
classes with 1.7 times the threads give the least that counts."""
PER_THREAD_ABOVE, PER_CGROUP_BELOW = 0.65, 0.4
"""The slope is 1 under the new rule, and up to about 0.25 under the old one."""
SLOPE_MAX = 1.5
"""No rule gives a steeper slope. A load balancer that is catching up does."""
THREAD_CPUS_MAX = 4.0
"""One thread weighs as much as this many CPUs at most."""
CPU_WEIGHT_MIN = 2 / 1024
"""The least that a cgroup weighs on each CPU where it runs, as a multiple of the default weight."""
MISFIT_MAX = 1.5
"""Usage that is further than this factor from what either rule gives has some other cause."""


class KernelRule:
    """An estimate of whether one node's kernel multiplies weights by runnable threads.

    It is the slope of log(usage / weight) against log(runnable threads), fitted across classes.
    """

    __slots__ = ("_evidence", "_slope", "_was_contradicted", "per_thread")

    def __init__(self) -> None:
        self.per_thread = False
        """Whether the kernel multiplies a cgroup's weight by its runnable threads."""
        self._evidence = self._slope = 0.0
        self._was_contradicted = False
        """Whether the last evidence was against the rule that is assumed."""

    def assume_per_thread(self) -> None:
        """Starts from what an earlier agent learned: weights that suit the rule hardly show it."""
        self.per_thread, self._slope, self._evidence = True, 1.0, EVIDENCE_KEPT / 2

    def observe(
        self, written: Mapping[str, float], readings: Mapping[str, ClassReading], cpus: float
    ) -> None:
        """Learns from a period in which the kernel had the `written` weights."""
        if any(each.by_rule for each in readings.values()):
            points = _adopted_points(readings)
        else:
            points = self._own_points(written, readings, cpus)
        if len(points) < 2:
            return
        mean = sum([x for x, _ in points]) / len(points)
        if (evidence := sum([(x - mean) ** 2 for x, _ in points])) < EVIDENCE_MIN:
            return
        slope = sum([(x - mean) * y for x, y in points]) / evidence
        if slope > SLOPE_MAX:
            return
        self._slope += (slope - self._slope) * evidence / (self._evidence + evidence)
        self._evidence = min(self._evidence + evidence, EVIDENCE_KEPT)
        line = PER_CGROUP_BELOW if self.per_thread else PER_THREAD_ABOVE
        # Work that ran for only part of a period also shows a slope of 1, so one isn't enough.
        before, self._was_contradicted = self._was_contradicted, (slope > line) != self.per_thread
        if before and self._was_contradicted:
            self._was_contradicted = (self._slope > line) == self.per_thread
            self.per_thread = self._slope > line

    def _own_points(
        self, written: Mapping[str, float], readings: Mapping[str, ClassReading], cpus: float
    ) -> list[tuple[float, float]]:
        """The points to fit, where each class is one cgroup and all are siblings."""
        points: list[tuple[float, float]] = []
        satisfied: list[tuple[float, float]] = []
        for name, each in readings.items():
            weight = written.get(name, 0.0) * each.dead_band_ratio
            if weight and each.usage and not each.throttled:
                point = math.log(max(1.0, each.runnable)), math.log(each.usage / weight)
                waits = (
                    each.usage < SATISFIED_PART * each.demand or each.demand > SATISFIED_PART * cpus
                )
                (points if each.needy and waits else satisfied).append(point)
        if not points:
            return []
        # A satisfied class might have had more. It counts only if it got more than this rule
        # allows, and then for what the other rule would have allowed it.
        ours, other = (
            max([y - x * slope for x, y in points])
            for slope in (self.per_thread, not self.per_thread)
        )
        points += [
            (x, max(y, other + x * (not self.per_thread)))
            for x, y in satisfied
            if y - x * self.per_thread > ours + SURPLUS
        ]
        return points


def _adopted_points(readings: Mapping[str, ClassReading]) -> list[tuple[float, float]]:
    """The points to fit among adopted cgroups, where a class's threads say little.

    A hundred units of one thread weigh the same under both rules, and one unit of a hundred
    doesn't. So the factor that the new rule would give a class stands for its threads.
    """
    points, explained, unexplained = [], 0.0, 0.0
    for each in readings.values():
        if each.by_rule and each.usage and not each.throttled:
            (per_cgroup, per_thread), (low, high) = each.by_rule, sorted(each.by_rule)
            if not (low and low / MISFIT_MAX < each.usage < high * MISFIT_MAX):
                unexplained += each.usage
            elif each.needy or high > MISFIT_MAX * low:
                explained += each.usage
                points.append(
                    (math.log(per_thread / per_cgroup), math.log(each.usage / per_cgroup))
                )
    return points if explained > MISFIT_MAX * unexplained else []


def effective_weight(weight: float, runnable: float, *, per_thread: bool) -> float:
    """What a weight counts for among its siblings. Both are multiples of the default weight."""
    threads = max(1.0, runnable)
    return weight * threads if per_thread else max(weight, CPU_WEIGHT_MIN * threads)


def weighed_threads(runnable: float, cpus_due: float) -> float:
    """What to divide a cgroup's weight by, on a kernel that multiplies it by runnable threads.

    Work that is asleep may wake with any number of threads, so one thread's weight is bounded.
    """
    return max(1.0, runnable, cpus_due / THREAD_CPUS_MAX)
