"""What staging and backups are measured against: chance, and Hadoop's rule as it was in 2008."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence

from rackbank.scheduling.allocator.pool import Node
from rackbank.scheduling.jobs.late import RUN_S_MIN, Advice, Race

BEHIND = 0.2


def behind_the_mean(race: Race) -> Advice:
    """Any task whose progress is that far below the mean, in their order, on any node, uncapped.

    A task has one backup at a time.
    """
    best: dict[int, float] = {}
    for each in race.running:
        best[each.task] = max(best.get(each.task, 0.0), each.progress or 0.0)
    mean = (race.finished + sum(best.values())) / (race.finished + len(best))
    attempts = Counter(each.task for each in race.running)
    alone = (each for each in race.running if attempts[each.task] == 1)
    open_to_it = (each for each in alone if each.may_be_backed_up and each.elapsed_s >= RUN_S_MIN)
    return Advice(sorted(each.task for each in open_to_it if best[each.task] < mean - BEHIND))


def any_cache(nodes: Sequence[Node], _: Mapping[str, float], rng: random.Random) -> Node:
    return rng.choice(nodes)
