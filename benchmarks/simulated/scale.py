"""From 100 to 100,000 nodes: settling, the busiest member, and the simulator's own cost."""

import multiprocessing
import random
import resource
import time
from collections import Counter

from benchmarks.common import print_header, print_row
from benchmarks.simulated.common import figure, run, settling
from rackbank.banking.budgets import node_shares
from rackbank.common.gc_tuning import infrequent_gc
from rackbank.policy.file import parse_policy
from rackbank.sims.baselines.reserves import divide_among_nodes
from rackbank.sims.ideal import solve_ideal
from rackbank.sims.run import Simulation, algorithm_factory, errors_by_change
from rackbank.sims.scenario.reader import parse_scenario

POLICY = "[classes.a]\nshare = 60\n[classes.b]\nshare = 30\n[classes.c]\nshare = 10\n"
SIZES = {
    100: [10],
    1_000: [10, 10],
    10_000: [40, 25],
    100_000: [40, 25, 10],
}
"""Nodes to a rack, racks to a row, rows to a hall. The root has ten children at every size."""


def second_test(nodes: int, fan_out: list[int], duration_s: float = 12) -> str:
    """The paper's test 2 at any size, on a 1 Gb/s network, from a cold start."""
    placed = {"a": nodes, "b": nodes, "c": nodes * 3 // 10}
    demand = "".join(
        f'[[demand]]\nat = 5.25\nclass = "{name}"\nnodes = "n[1-{count}]"\ncpus = 8\n'
        for name, count in placed.items()
    )
    layout = f'[[nodes]]\nnames = "n[1-{nodes}]"\nlocation = "/"\nfan_out = {fan_out}\ncpus = 8\n'
    network = '[network]\nrate = "1G"\njitter = 0.0001\n'
    return f"duration = {duration_s}\n{POLICY}{layout}{demand}{network}"


def measure(nodes: int, fan_out: list[int]) -> list[str]:
    began, formed = time.process_time(), None
    scenario = parse_scenario(second_test(nodes, fan_out), "benchmark")
    with infrequent_gc():
        simulation = Simulation(scenario, algorithm_factory("banking"))
        members = [agent.member for agent in simulation.algorithm.agents.values()]
        for period, _ in enumerate(simulation.periods(), 1):
            if formed is None and all(member.in_tree for member in members):
                seats = Counter(domain for member in members for domain in member.seats)
                formed = period if max(seats.values()) == 1 else None
    seconds, result = time.process_time() - began, simulation.result
    (errors,) = errors_by_change(result)
    busiest = simulation.algorithm.agents[result.busiest.member].member
    traffic = result.busiest
    return [
        f"{nodes:,}",
        str(formed),
        figure(settling(errors), 0),
        figure(errors[-1]),
        f"{busiest.children()}; {traffic.messages:,.0f}; {traffic.bytes / 1000:,.0f}",
        f"{seconds:,.1f}; {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:,.0f}",
    ]


def sizes() -> None:
    print_header(
        "nodes",
        "periods to form one tree",
        "periods to settle",
        "final error",
        "busiest member: children; messages/s; kB/s",
        "simulating 12 s: CPU seconds; MB",
    )
    for size in SIZES.items():
        with multiprocessing.get_context("spawn").Pool(1) as fresh:
            print_row(*fresh.apply(measure, size))


def solve_s(nodes: int) -> float:
    """One period's optimisation. Measured demand is never the same on two nodes."""
    rng, policy = random.Random(1), parse_policy(POLICY, "benchmark")
    reports = [
        (8.0, {name: rng.uniform(4, 8) for name in ("abc" if index < 0.3 * nodes else "ab")})
        for index in range(nodes)
    ]
    began = time.monotonic()
    divide_among_nodes(solve_ideal(policy, reports), node_shares(policy, 8.0 * nodes), reports)
    return time.monotonic() - began


def optimiser() -> None:
    """The simulator gives the optimiser no time to compute, so it is timed here."""
    print_header("nodes", "periods to settle", "manager: messages/s; kB/s", "seconds to solve")
    solve_s(10)  # Loads the solver.
    for nodes in (100, 1_000, 3_000, 10_000, 30_000, 100_000):
        result = run(second_test(nodes, [40], 7 if nodes > 10_000 else 12), "reserves")
        traffic = f"{result.busiest.messages:,.0f}; {result.busiest.bytes / 1000:,.0f}"
        settled = figure(settling(errors_by_change(result)[0]), 0)
        print_row(f"{nodes:,}", settled, traffic, figure(solve_s(nodes), 3))
