"""How far real shares stray from the policy across a takeover, and across an agent's restart.

Four nodes share one CPU equally, by weight. Quotas would add a point of noise, and on CPUs of their
own, whatever else runs would slow one node and not the others. Research runs on only two nodes, so
plain weights would leave it 5 points short.
"""

import contextlib
import random
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from benchmarks.failures.figures import spread, within
from benchmarks.failures.real import await_whole_tree
from rackbank.agents.cgroups.cgroup import find_cgroup
from rackbank.agents.cgroups.home import HomeCgroup, home_name
from rackbank.agents.cluster_folder import EXAMPLE_POLICY
from rackbank.agents.dev.cluster import DevCluster
from rackbank.agents.dev.loads import DevLoads, scratch_cluster
from rackbank.agents.dev.plan import make_plan
from rackbank.agents.folders import DEFAULT_PERIOD_S, DEV_MEMBERS
from rackbank.agents.state_folder import read_record

POINTS = {"web": 60, "batch": 30, "research": 10}
WINDOW_S = 4 * DEFAULT_PERIOD_S


@contextlib.contextmanager
def four_nodes() -> Iterator[tuple[DevCluster, DevLoads]]:
    plan = make_plan(2, 2, 1, signals=False, pressure=True)
    members = tuple(replace(each, pinned=plan.members[0].pinned) for each in plan.members)
    with scratch_cluster(replace(plan, members=members), EXAMPLE_POLICY) as (dev, loads):
        homes = []
        for place, member in enumerate(members):
            for name in list(POINTS)[: 2 if place % 2 else 3]:
                loads.start(name, member.name)
            loads.wait_until_running()
            record = read_record(dev.folder / DEV_MEMBERS / member.name)
            home = record and HomeCgroup.from_record(record.work, home_name(record.cluster_id, ""))
            assert home, "this needs cgroups"
            homes.append(home)
        with agents_outside(homes):
            time.sleep(5)
            yield dev, loads
        assert loads.all_running()


@contextlib.contextmanager
def agents_outside(homes: list[HomeCgroup]) -> Iterator[None]:
    """Moves each agent out of its home, whose weight the kernel would divide between two CPUs."""
    done, outside = threading.Event(), find_cgroup()

    def move_out() -> None:
        while not done.wait(0.02):
            for home in homes:
                with contextlib.suppress(OSError):
                    for pid in home.agent.pids():
                        outside.add(pid)

    for home in homes:  # So that an agent takes little until it has been moved.
        home.work.set_weight(home.work.weight_range[1])
    with ThreadPoolExecutor(1) as pool:
        pool.submit(move_out)
        try:
            yield
        finally:
            done.set()


def error_in_next_window(loads: DevLoads) -> float:
    """The worst class's distance from the policy, in points."""
    before = loads.used_s()
    time.sleep(WINDOW_S)
    used = {name: seconds - before[name] for name, seconds in loads.used_s().items()}
    return max(abs(100 * used[name] / sum(used.values()) - POINTS[name]) for name in POINTS)


def errors_across(loads: DevLoads, fault: Callable[[], None]) -> list[float]:
    """The errors of successive windows, from the fault's start until a whole one after its end."""
    with ThreadPoolExecutor(1) as pool:
        outcome, errors = pool.submit(fault), [error_in_next_window(loads)]
        while not outcome.done():
            errors.append(error_in_next_window(loads))
        outcome.result()
    return [*errors, error_in_next_window(loads)]


def run(trials: int, fault: Callable[[DevCluster, dict[str, str], int], None]) -> None:
    calm, worst = [], []
    with four_nodes() as (dev, loads):
        for trial in range(trials):
            seats = await_whole_tree(dev)
            time.sleep(random.uniform(0, DEFAULT_PERIOD_S))
            calm.append(error_in_next_window(loads))
            errors = errors_across(loads, partial(fault, dev, seats, trial))
            worst.append(max(errors))
            print(f"calm {calm[-1]:.2f}, then", *(f"{each:.2f}" for each in errors), flush=True)
    print(f"the worst window of each run: {spread(worst, 'points')}, {within(worst, 1)}")
    print(f"windows with no fault: {spread(calm, 'points')}, {within(calm, 1)}")


def takeover(trials: int) -> None:
    """Kills the root and a rack's manager in turn. Each is started again 6 periods later."""

    def fault(dev: DevCluster, seats: dict[str, str], trial: int) -> None:
        victim = min(set(seats.values()) - {seats["/"]}) if trial % 2 else seats["/"]
        dev.end([victim], signal.SIGKILL)
        time.sleep(6 * DEFAULT_PERIOD_S)
        dev.start(victim)

    run(trials, fault)


def restart(trials: int) -> None:
    """Stops each agent in turn with SIGTERM, whatever it manages, and starts it again."""

    def fault(dev: DevCluster, _: dict[str, str], trial: int) -> None:
        members = dev.plan().members
        victim = members[trial % len(members)].name
        dev.end([victim], signal.SIGTERM)
        dev.start(victim)

    run(trials, fault)
