"""Tashi's model of a scan, and the time that one round of placement takes."""

import gc
import pickle
import random
import statistics
import time

from benchmarks.common import in_parallel, print_header, print_row
from benchmarks.data.common import Bench, draw_bars
from rackbank.scheduling.placement import solvers
from rackbank.scheduling.placement.problem import (
    CostModel,
    JobGroup,
    PlacementJob,
    PlacementNode,
    PlacementProblem,
    WaitingTasks,
)
from rackbank.scheduling.resources import Resources
from rackbank.sims.jobs.storage import StorageHardware
from tests.scheduling.cluster import G, M
from tests.simulated import racks

RACKS, NODES, DISKS, UPLINK = 20, 30, 2, 1250e6
BLOCKS_PER_NODE, BLOCK_BYTES = 8, G


def scan_rate(disk, placement):
    """Bytes a second, from submission to the last result. A node has a slot for each disk."""
    hardware = StorageHardware(disk=DISKS * disk, port=1250e6, uplink=UPLINK)
    jobs = f'placement = "{placement}"'
    bench = Bench(racks(RACKS, NODES), jobs=jobs, hardware=hardware, cpus=DISKS)
    inputs = bench.registered([*bench.hosts] * BLOCKS_PER_NODE, BLOCK_BYTES)
    timed = bench.plan(0, 0, inputs=inputs)
    bench.finish_all()
    return len(inputs) * BLOCK_BYTES / timed.seconds


def tashi():
    cases = [(disk, each) for disk in (80e6, 250e6) for each in ("random", "QF")]
    rates = dict(zip(cases, in_parallel(scan_rate, cases), strict=True))
    print_header("disks", "random", "QF", "gain", "the model's gain")
    panels = {}
    for disk in (80e6, 250e6):
        blind, aware = rates[disk, "random"] / 1e9, rates[disk, "QF"] / 1e9
        model = NODES * DISKS * disk / (UPLINK * RACKS / (RACKS - 1))
        cells = f"{blind:.1f} GB/s", f"{aware:.1f} GB/s", f"{aware / blind:.1f}×", f"{model:.1f}×"
        print_row(f"{disk / 1e6:.0f} MB/s", *cells)
        panels[f"GB/s scanned, with {disk / 1e6:.0f} MB/s disks"] = {"random": blind, "QF": aware}
    draw_bars("tashi", panels, "QF")


def problem_of(slots, rng):
    """2,000 empty nodes in 50 racks, and 100 jobs of 100 tasks with three copies of each block."""
    size, names = Resources(1000, G), [f"n{number}" for number in range(2000)]
    nodes = {
        name: PlacementNode(
            f"/r{number // 40}", Resources(1000 * slots, G * slots), rng.random() / 2
        )
        for number, name in enumerate(names)
    }
    admitted = min(10_000, slots * len(names))
    jobs = [
        PlacementJob(
            f"j{job}",
            admitted // 100,
            rng.uniform(0, 20),
            [WaitingTasks(each, 1, 128 * M, tuple(rng.sample(names, 3))) for each in range(100)],
            [],
        )
        for job in range(100)
    ]
    return PlacementProblem(
        nodes, [JobGroup(size, admitted, names, jobs)], CostModel(125e6, 12.5e6, 1.0)
    )


def one_round():
    """From the problem to the solution, with the copying to and from the solver's process."""

    def flow(problem):
        return pickle.loads(pickle.dumps(solvers.solve(pickle.loads(pickle.dumps(problem)))))

    flow(problem_of(1, random.Random(0)))
    print_header("slots", "method", "median", "worst of 9", "placed", "on a node with its block")
    panel = {}
    for slots in (1, 5, 8):
        for name, solve in (("flow", flow), ("greedy", solvers.greedy)):
            times = []
            for seed in range(9):
                problem = problem_of(slots, random.Random(seed))
                gc.collect()
                began = time.perf_counter()
                placed = solve(problem).placed
                times.append(1000 * (time.perf_counter() - began))
            tasks = {job.owner: job.tasks for job in problem.groups[0].jobs}
            local = sum(node in tasks[owner][number].places for owner, number, node in placed)
            cells = f"{statistics.median(times):.0f} ms", f"{max(times):.0f} ms"
            print_row(f"{2000 * slots:,}", name, *cells, f"{len(placed):,}", f"{local:,}")
            panel[f"{name}, {2000 * slots:,} slots"] = statistics.median(times)
    draw_bars("round", {"ms for 10,000 tasks": panel}, "flow")
