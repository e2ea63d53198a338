"""Estimates a cgroup's demand from a sample of its threads.

A thread that ran for `r` of a period and waited for `w` wants about `r / (1 - w)`: with no waiting,
it would run and sleep in the same proportion as now. So a thread that never sleeps wants one CPU,
and light threads that wake together want little more than they use, however long their queue.

That misses work that passes from thread to thread, as in a build or a pipeline, where each thread
mostly sleeps or soon exits. Such work shows as a *standing queue*: threads that are runnable
whenever the agent looks.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rackbank.banking.measure import wanted_cpus

BURST_FACTOR = 2.5
"""A queue that is this many times its mean is a burst that the agent happened to look at."""
EXPLAINED_MIN = 0.75
"""If the known threads used less than this part of the usage, short-lived ones used the rest."""
REPRESENTATIVE_MIN = 0.1
"""A sample that used less than this part of the usage has missed the busy threads."""
UNSEEN_DEMAND_FACTOR = 2.0
"""Demand as a multiple of usage, where the sample can't tell. Too high a guess costs other classes
less than too low a guess would cost a starved class."""


class ThreadUse(NamedTuple):
    """The parts of a period in which one thread ran, and waited for a CPU."""

    ran: float
    waited: float


@dataclass(frozen=True, slots=True)
class ThreadSample:
    """What one period showed of a cgroup's threads."""

    busiest: Sequence[ThreadUse] = ()
    """Threads that were chosen because they were busy. Each stands for itself."""
    others: Sequence[ThreadUse] = ()
    """Threads that were chosen in turn. They stand for the unread threads too."""
    unread: float = 0.0
    """How many threads weren't read. It is infinite until all of the cgroup has been listed."""
    queue: float = 0.0
    """How many threads were runnable at the end of the period."""
    queue_before: float = 0.0
    """The same at its start."""


class ThreadEstimate(NamedTuple):
    """The CPUs that a cgroup's threads want, and the mean number that were running or waiting."""

    demand: float
    runnable: float
    is_guess: bool = False
    """Whether a larger sample is needed."""


def demand_from_pressure(usage: float, denied: float, node_paused: float = 0.0) -> float:
    """The least demand of a cgroup that was kept off its CPUs for `denied` of the time."""
    lacking = min(max(0.0, denied - node_paused), 1.0) * max(1.0, usage)
    return min(wanted_cpus(usage, denied, node_paused), usage + lacking)


def estimate_demand(usage: float, sample: ThreadSample, node_paused: float = 0.0) -> ThreadEstimate:
    """`usage` is the cgroup's own count, which is exact. The sample says what to add to it."""
    ran, lacking, waiting = _totals(sample.busiest, node_paused)
    others_ran, others_lacking, others_waiting = _totals(sample.others, node_paused)
    stands_for = 1.0 + min(sample.unread, 1e6) / max(len(sample.others), 1)
    scale = stands_for if sample.unread < math.inf else 1.0
    if others_ran:  # One busy thread that fell into the sample must not stand for hundreds.
        scale = max(1.0, min(scale, (usage - ran) / others_ran))
    ran += scale * others_ran
    lacking += scale * others_lacking
    waiting += scale * others_waiting

    is_representative = ran >= REPRESENTATIVE_MIN * usage
    if sample.unread and is_representative and usage > ran:
        # The unread threads that used the rest fared as the sampled ones did.
        lacking += min(lacking * (usage / ran - 1), sample.unread)
        waiting += min(waiting * (usage / ran - 1), sample.unread)
    demand, runnable = usage + lacking, usage + waiting

    available = 1.0 - node_paused
    standing = min(sample.queue, sample.queue_before) * available
    if ran < EXPLAINED_MIN * usage or not (sample.busiest or sample.others):
        demand = max(demand, standing)
    elif max(sample.queue, sample.queue_before) * available <= BURST_FACTOR * runnable:
        demand = max(demand, runnable if standing > runnable / BURST_FACTOR else 0.0)

    is_guess = bool(sample.unread) and not is_representative and standing < usage
    if is_guess:
        demand = max(demand, UNSEEN_DEMAND_FACTOR * usage)
    elif sample.unread and runnable - sum(map(sum, sample.busiest)) < stands_for:
        # Too few of the threads were read for a standing queue to show among them.
        demand = max(demand, min(runnable, UNSEEN_DEMAND_FACTOR * usage))
    return ThreadEstimate(demand, max(runnable, demand), is_guess)


def _totals(threads: Sequence[ThreadUse], node_paused: float) -> tuple[float, float, float]:
    """The CPUs that these threads used, the CPUs that they lacked, and their summed waiting."""
    used = lacking = waiting = 0.0
    for ran, waited in threads:
        used += ran
        if waited > node_paused:
            lacking += max(0.0, min(wanted_cpus(ran, waited, node_paused), 1 - node_paused) - ran)
            waiting += waited - node_paused
    return used, lacking, waiting
