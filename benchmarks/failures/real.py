"""Failures of real agents, under real load."""

import contextlib
import os
import random
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.failures.figures import spread, within
from rackbank.agents.cluster_folder import EXAMPLE_POLICY
from rackbank.agents.dev.cluster import DevCluster, FaultInjector
from rackbank.agents.dev.loads import SPIN, DevLoads, scratch_cluster
from rackbank.agents.dev.plan import make_plan
from rackbank.clients import Cluster, Failure
from rackbank.topology.location import domains

LEVELS = {"root": 0, "row": 1, "rack": 2}
SETTLE_S = 1.5
SATURATED_S = 300


@contextlib.contextmanager
def two_rows(cpus: float | None = None) -> Iterator[tuple[DevCluster, DevLoads]]:
    """Two rows of two racks of three nodes. Research runs on every third, and the rest on all."""
    plan = make_plan(4, 3, cpus, signals=False, pressure=True)
    members = tuple(
        replace(member, location=f"/w{place // 6 + 1}{member.location}")
        for place, member in enumerate(plan.members)
    )
    with scratch_cluster(replace(plan, members=members), EXAMPLE_POLICY) as (dev, loads):
        for place, member in enumerate(members):
            for name in ("web", "batch", "research")[: 2 if place % 3 else 3]:
                loads.start(name, member.name)
            loads.wait_until_running()
        time.sleep(5)
        yield dev, loads
        print(f"all work is still running: {loads.all_running()}")


def seats_of_whole_tree(dev: DevCluster, but_for: str = "") -> dict[str, str]:
    """Who manages each domain, if every other member is alive and each has a manager."""
    members = [member for member in dev.plan().members if member.name != but_for]
    try:
        status = Cluster(dev.folder).status()
    except Failure:
        return {}
    seats = {each["domain"]: each["member"] for each in status["managers"]}
    alive = {each["name"] for each in status["members"] if each["state"] == "alive"}
    is_whole = seats.keys() == {domain for each in members for domain in domains(each.location)}
    return seats if is_whole and alive >= {member.name for member in members} else {}


def await_whole_tree(dev: DevCluster, but_for: str = "") -> dict[str, str]:
    deadline = time.monotonic() + 30
    while not (seats := seats_of_whole_tree(dev, but_for)):
        assert time.monotonic() < deadline, "the tree never recovered"
        time.sleep(0.04)
    return seats


def takeover(trials: int) -> None:
    """From kill -9 until `status` shows a whole tree."""
    with two_rows() as (dev, _):
        for level, depth in LEVELS.items():
            taken = []
            for _trial in range(trials):
                seats = await_whole_tree(dev)
                tops = {
                    name: len(domains(d)) - 1 for d, name in sorted(seats.items(), reverse=True)
                }
                victim = random.choice([name for name, top in tops.items() if top == depth])
                time.sleep(2 * SETTLE_S + random.random() / 2)
                killed_at = time.monotonic()
                dev.signal([victim], signal.SIGKILL)
                time.sleep(0.9)  # No child can have noticed, and asking costs CPU.
                await_whole_tree(dev, victim)
                taken.append(time.monotonic() - killed_at)
                dev.start(victim)
            print(f"{level}: {spread(taken, 's')}, {within(taken, 2)}", flush=True)


def partition(trials: int) -> None:
    """From the heal until `status` shows a whole tree, after 3 to 8 s apart."""
    taken = []
    with two_rows() as (dev, _):
        faults = FaultInjector(dev)
        for trial in range(max(3, trials // 5)):
            names = [member.name for member in dev.plan().members]
            side = ["/w1", "/w2/r3", ",".join(random.sample(names, 6))][trial % 3]
            faults.cut(side, both_ways=True)
            time.sleep(random.uniform(3, 8))
            healed_at = time.monotonic()
            faults.heal()
            await_whole_tree(dev)
            taken.append(time.monotonic() - healed_at)
            time.sleep(SETTLE_S)
    print(f"{spread(taken, 's')}, {within(taken, 5)}")


def saturated(_: int) -> None:
    """Work with no quota on every node, and eight more busy processes a CPU outside any class."""

    def events() -> Counter[str]:
        logs = (path.read_text() for path in dev.folder.glob("members/*/agent.log"))
        return Counter(w for log in logs for w in log.split() if w.startswith("event="))

    with two_rows(cpus=1) as (dev, _), contextlib.ExitStack() as cleanup:
        await_whole_tree(dev)
        before = events()
        for _ in range(8 * (os.cpu_count() or 1)):
            cleanup.callback(cleanup.enter_context(subprocess.Popen(SPIN)).kill)
        time.sleep(SATURATED_S)
        logged = events() - before
        print(
            f"{logged['event=seat_taken']} takeovers in {SATURATED_S} s, at a load average of "
            f"{os.getloadavg()[0]:.0f}; all that was logged: {dict(logged)}"
        )
