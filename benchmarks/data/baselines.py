"""Baselines for the job scheduler: Hadoop's speculation rule of 2008, and random staging."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence

from rackbank.scheduling.allocator.pool import PoolNode
from rackbank.scheduling.jobs.speculation import RUN_S_MIN, SpeculationAdvice, SpeculationSnapshot

PROGRESS_GAP = 0.2


def hadoop_speculation(snapshot: SpeculationSnapshot) -> SpeculationAdvice:
    """Speculates on every task whose progress is `PROGRESS_GAP` below the mean, in task order.

    Any node will do, and there is no overall limit. A task has one speculative attempt at a time.
    """
    best: dict[int, float] = {}
    for each in snapshot.running:
        best[each.task] = max(best.get(each.task, 0.0), each.progress or 0.0)
    mean = (snapshot.finished + sum(best.values())) / (snapshot.finished + len(best))
    attempts = Counter(each.task for each in snapshot.running)
    alone = (each for each in snapshot.running if attempts[each.task] == 1)
    eligible = (each for each in alone if each.may_speculate and each.elapsed_s >= RUN_S_MIN)
    return SpeculationAdvice(
        sorted(each.task for each in eligible if best[each.task] < mean - PROGRESS_GAP)
    )


def random_cache(nodes: Sequence[PoolNode], _: Mapping[str, float], rng: random.Random) -> PoolNode:
    """Stages a file to a random node."""
    return rng.choice(nodes)
