"""CPU time and memory at the usual size and at ten times that, which should take ten times as much.

    python -m benchmarks.growth [users] [classes] [logins] [pods] [units] [days] [billed] [--part 1]

The clusters are real members in the simulator. A node's cgroups are ordinary folders, which the
real scanner, meters and planner work on. Memory is the peak of what Python allocates in a step,
and is measured in a second run, since tracing slows the code.
"""

import argparse
import contextlib
import gc
import random
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import pytest

from benchmarks import history
from benchmarks.common import accept_any_of, print_header, print_row
from rackbank.agents.adoption.workloads import PodWatch
from rackbank.agents.descriptors import raise_limit
from rackbank.agents.history.hours import HOURS_KEPT
from rackbank.banking.weights import Controls
from rackbank.common.gc_tuning import infrequent_gc
from rackbank.hierarchy.wire.local import Explain, GetShares
from rackbank.policy.classes import Policy
from rackbank.policy.file import parse_policy
from tests.adoption.test_logins import log_in
from tests.adoption.test_pods import Kubelet
from tests.history.test_changes import Node
from tests.simulated import Simulated, racks

PERIODS = 3
LABS = 10
WORST_GROWTH = 15
"""Sorting, and data that outgrows the CPU's caches, add something to a factor of ten."""

Steps = Iterator[str | None]
"""A case yields each step's name when the step ends, or None after work that isn't measured."""


def in_cluster(policy: str, leaves: Sequence[str]) -> Steps:
    """Every leaf is busy on one of eight nodes. In each period, one in a hundred stops."""
    parse_policy(policy, "the policy")
    yield "reading the policy"
    rng, cluster = random.Random(1), Simulated(racks(2, 4), policy, cpus=64, encrypted=False)
    cluster.run(8)
    nodes = {name: rng.choice([*cluster.hosts]) for name in leaves}
    for name, node in nodes.items():
        cluster.hosts[node].machine.set_demand(cluster.now, name, rng.choice([0.1, 2, 16]))
    yield None
    for period in range(PERIODS):
        for name in leaves[period::100]:
            cluster.hosts[nodes[name]].machine.set_demand(cluster.now, name, 0)
        cluster.run(1)
    yield f"{PERIODS} periods"
    assert len(cluster.ask("r2n4", GetShares()).data["classes"]) > len(leaves) / 2
    assert cluster.ask("r2n4", Explain(leaves[-1])).data
    yield "`shares` and `explain`"


def users(count: int) -> Steps:
    tables = (f'[classes."lab{lab}/{{user}}"]\nmax = 8\nmax_over = "1s"\n' for lab in range(LABS))
    labs = (f'[classes.lab{lab}]\nhalf_life = "1h"\n' for lab in range(LABS))
    leaves = [f"lab{number % LABS}/u{number}" for number in range(count)]
    return in_cluster("".join([*labs, *tables]), leaves)


def classes(count: int) -> Steps:
    keys = "share = 2", "max = 1", "min = 0.01", 'node_min = "0.01%"'
    leaves = [f"c{number}" for number in range(count)]
    tables = (f"[classes.{name}]\n{keys[index % 4]}\n" for index, name in enumerate(leaves))
    return in_cluster("".join(tables), leaves)


@contextlib.contextmanager
def machine() -> Iterator[Kubelet]:
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        (logs := Path(folder, "logs")).mkdir()
        kubelet = Kubelet(Node(Path(folder), patch), logs)
        patch.setattr(PodWatch, "watched", lambda _: kubelet.pods)
        yield kubelet
        kubelet.node.stop()


def on_node(kubelet: Kubelet, policy: Policy, paths: Sequence[str]) -> Steps:
    """A tenth of the cgroups are busy. In each period, one in a hundred goes."""
    node, busy = kubelet.node, paths[::10]
    yield None
    node.start(policy)
    yield "finding them"
    units = (node.subtree.units[f"/test/{path}"].unit for path in paths)
    controls = Controls(dict.fromkeys((unit.service_class for unit in units), 1 / len(paths)), {})
    assert None not in controls.weights
    for period in range(1, PERIODS + 1):
        for path in paths[period::100]:
            node.kernel.remove(path)
        kubelet.steer(policy, controls, busy)
    yield f"{PERIODS} periods"


def logins(count: int) -> Steps:
    policy = parse_policy('[classes."{user}"]\nmatch.users = ["*"]', "the policy")
    with machine() as kubelet:
        sessions = [log_in(kubelet.node, 20_000 + number) for number in range(count)]
        yield from on_node(kubelet, policy, [path.rpartition("/")[0] for path in sessions])


def pods(count: int) -> Steps:
    policy = parse_policy('[classes."{namespace}"]\nmatch.namespaces = ["*"]', "the policy")
    with machine() as kubelet:
        paths = []
        for number in range(count):
            uid = f"{number:08x}-0000-4000-8000-{0:012}"
            (kubelet.logs / f"team{number // 5}_p{number}_{uid}").mkdir()
            namespace = None if number < count - 1 else "last"  # A name has all the logs read.
            paths.append(kubelet.start(namespace, "burstable", 0.5 / count, uid=uid))
        yield from on_node(kubelet, policy, paths)


def units(count: int) -> Steps:
    """Each class also has a rule that finds nothing, as if that work were on other nodes."""
    table = '[classes.c{0}]\nmatch.units = ["s{0}.*"]\nmatch.cgroups = ["*/t{0}-*"]\n'
    tables = map(table.format, range(count))
    with machine() as kubelet:
        paths = [kubelet.create(f"system.slice/s{number}.service") for number in range(count)]
        yield from on_node(kubelet, parse_policy("".join(tables), "the policy"), paths)


def in_history(days: int, busy: int) -> Steps:
    with tempfile.TemporaryDirectory() as folder:
        history.fill(Path(folder), busy, busy, min(1.0, 24 * days / HOURS_KEPT))
        yield "storing and copying"
        assert history.bills(Path(folder), history.BEGAN, history.BEGAN + days * 86400, 2)
        yield "`usage` of it all"


CASES: dict[str, tuple[str, int, Callable[[int], Steps]]] = {
    "users": ("busy users in a cluster", 300, users),
    "classes": ("busy classes in a cluster", 200, classes),
    "logins": ("logins on a node", 300, logins),
    "pods": ("pods on a node", 250, pods),
    "units": ("units on a node, with a class each", 200, units),
    "days": ("days of history, of 10 users", 40, lambda days: in_history(days, 10)),
    "billed": ("users in 5 days of history", 100, lambda busy: in_history(5, busy)),
}


def cpu_ms(steps: Steps) -> dict[str | None, float]:
    taken, began_at = {}, time.process_time()
    for name in steps:
        taken[name] = 1000 * (time.process_time() - began_at)
        began_at = time.process_time()
    return taken


def peak_mb(steps: Steps) -> dict[str | None, float]:
    peaks = {}
    tracemalloc.start()
    for name in steps:
        peaks[name] = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.reset_peak()
    tracemalloc.stop()
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    accept_any_of(parser, "CASE", CASES)
    parser.add_argument("--part", type=float, default=1, help="scales both sizes")
    arguments, too_fast = parser.parse_args(), []
    raise_limit()
    print_header("size", "step", "CPU, ms", "growth", "memory, MB", "growth")
    for title, usual, case in map(CASES.get, arguments.chosen):
        size, figures = round(usual * arguments.part), []
        cpu_ms(case(size))  # Modules and validators are loaded on first use.
        for measure in (cpu_ms, peak_mb):
            gc.collect()
            with infrequent_gc():  # As in an agent.
                figures.append((measure(case(size)), measure(case(10 * size))))
        for step in filter(None, figures[0][0]):
            cells = []
            for small, large in figures:
                growth = large[step] / small[step]
                cells += [f"{small[step]:,.1f}; {large[step]:,.1f}", f"{growth:.1f}"]
                too_fast += [f"{title}: {step}"] * (growth > WORST_GROWTH)
            print_row(f"{size:,} and {10 * size:,} {title}", step, *cells)
    if too_fast:
        raise SystemExit(f"grew over {WORST_GROWTH} times: {'; '.join(too_fast)}")


if __name__ == "__main__":
    main()
