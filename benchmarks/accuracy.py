"""How close real processes come to the ideal, over the 10 s that start 5 s after the load does.

    python -m benchmarks.accuracy [--no-pressure | --signals] [--static] [CASE…]

Usage is each process's CPU clock, which the agents don't read. The ideal is worked out from the
demand that the case states, and from the CPU that each node really had to offer.
"""

import argparse
import contextlib
import dataclasses
import os
import subprocess
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benchmarks import workloads
from benchmarks.common import accept_any_of
from rackbank.agents.cgroups.meters import idle_s
from rackbank.agents.dev.loads import SPIN, DevLoads, scratch_cluster
from rackbank.agents.dev.plan import DevPlan, make_plan
from rackbank.banking.ideal import ideal_allocation
from rackbank.clients import Cluster
from rackbank.policy.file import parse_policy

SETTLE_S, AVERAGE_S, LATE_S = 5, 10, 6
ABC = "[classes.a]\nshare = 60\n[classes.b]\nshare = 30\n[classes.c]\nshare = 10\n"


@dataclass(frozen=True)
class Load:
    """One process of a class, on each of some nodes."""

    service_class: str
    nodes: str
    """A digit for each node, which is its index in the dev cluster."""
    command: Sequence[str] = SPIN
    demand: float = 1.0
    late: bool = False


@dataclass(frozen=True)
class Case:
    """One benchmark case: a policy, a dev cluster, and the loads to run on it."""

    policy: str
    loads: list[Load]
    nodes: int = 4
    cpus: float | None = None
    spread: bool = False
    """Whether every node runs on every CPU."""
    hog: bool = False
    """Whether an unmanaged process takes half of the first node."""


CASES = {
    "paper-1": Case(ABC, [Load("a", "0123"), Load("b", "0123"), Load("c", "3")]),
    "four-classes": Case(
        "[classes.a]\nshare = 40\n[classes.b]\nshare = 30\n"
        "[classes.c]\nshare = 20\n[classes.d]\nshare = 10\n",
        [Load("a", "012"), Load("b", "123"), Load("c", "03"), Load("d", "2")],
    ),
    "placement-bound": Case(ABC, [Load("a", "0"), Load("b", "0123"), Load("c", "0123")]),
    "nested": Case(
        '[classes.a]\nshare = 1\n[classes.b]\nshare = 1\n[classes."b/x"]\nshare = 2\n'
        '[classes."b/y"]\nshare = 1\n[classes."b/idle"]\nshare = 5\n',
        [Load("a", "0123"), Load("b/x", "01"), Load("b/y", "123")],
    ),
    "crowded-min": Case(
        ABC + 'min = "25%"\n', [Load("a", "0123"), Load("b", "23"), Load("c", "23")]
    ),
    "max": Case(
        ABC.replace("share = 60", 'share = 60\nmax = "40%"'),
        [Load("a", "0123"), Load("b", "0123"), Load("c", "3")],
    ),
    "max-alone": Case(ABC.replace("share = 60", 'share = 60\nmax = "40%"'), [Load("a", "012")]),
    "share-of-zero": Case(
        ABC.replace("share = 10", "share = 0"), [Load("a", "01"), Load("b", "12"), Load("c", "23")]
    ),
    "late": Case(ABC, [Load("a", "0123"), Load("b", "0123"), Load("c", "3", late=True)]),
    "late-and-large": Case(ABC, [Load("a", "012", late=True), Load("b", "0123"), Load("c", "23")]),
    "threads-two-cpus": Case(
        ABC,
        [
            Load("a", "0", workloads.command("threads", 2), 2),
            Load("b", "0", workloads.command("threads", 8), 8),
            Load("c", "0", workloads.command("threads", 3), 3),
        ],
        nodes=1,
        cpus=2,
    ),
    "threads-two-nodes": Case(
        ABC,
        [
            Load("a", "01", workloads.command("threads", 4), 4),
            Load("b", "01", workloads.command("threads", 2), 2),
            Load("c", "1", workloads.command("threads", 8), 8),
        ],
        nodes=2,
        spread=True,
    ),
    "one-thread-two-cpus": Case(
        ABC,
        [Load("a", "0"), Load("b", "0", workloads.command("threads", 4), 4), Load("c", "0")],
        nodes=1,
        cpus=2,
    ),
    "sleeps-half": Case(
        ABC,
        [Load("a", "01"), Load("b", "01", workloads.command("naps", 0.035), 0.5), Load("c", "1")],
        nodes=2,
        cpus=1,
    ),
    "sleeps-half-small-nodes": Case(
        ABC,
        [
            Load("a", "0123"),
            Load("b", "0123", workloads.command("naps", 0.035), 0.2),
            Load("c", "3"),
        ],
    ),
    "wants-half": Case(
        ABC,
        [Load("a", "01", workloads.command("paced", 0.5), 0.5), Load("b", "01"), Load("c", "1")],
        nodes=2,
        cpus=1,
    ),
    "wake-together": Case(
        ABC,
        [
            *[Load("a", "0", workloads.command("pulses", 0.005), 0.08)] * 16,
            Load("b", "01"),
            Load("c", "0"),
        ],
    ),
    "quota-on-more-cpus": Case(
        ABC,
        [Load("a", "0"), Load("b", "0", workloads.command("threads", 4), 4), Load("c", "0")],
        nodes=1,
        cpus=0.8,
        spread=True,
    ),
    "unmanaged-load": Case(
        ABC, [Load("a", "01"), Load("b", "01"), Load("c", "0")], nodes=2, cpus=1, hog=True
    ),
}


@contextlib.contextmanager
def hog_on(cpu_ids: Sequence[int]) -> Iterator[None]:
    with subprocess.Popen(SPIN) as hog:
        os.sched_setaffinity(hog.pid, cpu_ids)
        try:
            yield
        finally:
            hog.kill()


def counters(plan: DevPlan, loads: DevLoads) -> list[tuple[dict[str, float], float]]:
    return [(loads.used_s(m.name), idle_s(frozenset(m.pinned))) for m in plan.members]


def run(case: Case, flags: argparse.Namespace) -> tuple[float, float, str]:
    """The worst class's error in points, the part of the ideal total in use, and the detail."""
    racks = min(2, case.nodes)
    plan = make_plan(
        racks, case.nodes // racks, case.cpus, signals=flags.signals, pressure=not flags.no_pressure
    )
    if case.spread:
        everywhere = tuple(os.sched_getaffinity(0))
        members = tuple(dataclasses.replace(m, pinned=everywhere) for m in plan.members)
        plan = dataclasses.replace(plan, members=members)
    hog = hog_on(plan.members[0].pinned) if case.hog else contextlib.nullcontext()
    with scratch_cluster(plan, case.policy) as (dev, loads), hog:
        if dev.uses_signals() and not flags.signals:
            raise SystemExit("cgroups can't be written here; run as root, or pass --signals")
        Cluster(dev.folder).set_mode("static" if flags.static else "banking")
        for late in sorted({load.late for load in case.loads}):
            time.sleep(LATE_S * late)
            for load in case.loads:
                for place in load.nodes if load.late == late else "":
                    loads.start(load.service_class, plan.members[int(place)].name, load.command)
            loads.wait_until_running()
        time.sleep(SETTLE_S)
        began, before = time.monotonic(), counters(plan, loads)
        time.sleep(AVERAGE_S)
        elapsed_s, after = time.monotonic() - began, counters(plan, loads)

    policy = parse_policy(case.policy, "case")
    usage = dict.fromkeys(policy.leaves, 0.0)
    nodes = []
    for place, ((used, idle), (used_later, idle_later)) in enumerate(
        zip(before, after, strict=True)
    ):
        here = {name: (used_later[name] - used[name]) / elapsed_s for name in used}
        usage |= {name: usage[name] + cpus for name, cpus in here.items()}
        offered = min(plan.cpus, sum(here.values()) + (idle_later - idle) / elapsed_s)
        demand = {
            load.service_class: load.demand for load in case.loads if str(place) in load.nodes
        }
        nodes.append((offered, demand))
    ideal, capacity = ideal_allocation(policy, nodes), sum(cpus for cpus, _ in nodes)
    error = max(abs(usage[name] - ideal[name]) for name in usage) / capacity * 100
    # Against the nodes' nominal size, so that the agents' own CPU counts as lost.
    nominal = plan.cpus * (case.nodes - 0.5 * case.hog)
    in_use = sum(usage.values()) / (sum(ideal.values()) / capacity * nominal)
    detail = "  ".join(f"{n} {usage[n] / capacity:.1%} of {ideal[n] / capacity:.1%}" for n in usage)
    return error, in_use, detail


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    accept_any_of(parser, "CASE", CASES)
    for flag in ("--signals", "--no-pressure", "--static"):
        parser.add_argument(flag, action="store_true")
    flags = parser.parse_args()
    print(f"{'case':24} points off  in use  each class's usage, of its ideal")
    for name in flags.chosen:
        error, in_use, detail = run(CASES[name], flags)
        print(f"{name:24} {error:10.2f}  {in_use:6.1%}  {detail}", flush=True)


if __name__ == "__main__":
    main()
