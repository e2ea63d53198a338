"""Reads that tasks wait for, while large hot files are being replicated among the same nodes."""

import random
import statistics

from benchmarks.common import in_parallel, print_header, print_row
from benchmarks.data.common import Bench, draw_bars
from tests.scheduling.cluster import G, M, need
from tests.simulated import racks

SEEDS, READS, READ_BYTES, GAP_S = range(6), 60, 256 * M, 2.0


def run(setting, hot_files, seed):
    """The hot job runs one task at a time, so its copies are all for tasks to come."""
    bench = Bench(racks(2, 4), jobs=f"prices = {setting}", cpus=4, seed=seed)
    rng, names, reads = random.Random(seed), [*bench.hosts], []
    if hot_files:
        hot = bench.registered(names[:hot_files], 4 * G, "/hot")
        bench.submit(need("b"), 200, 1000, inputs=hot, parallel=1)
    moved = sum(host.inward.moved for host in bench.storage.by_host.values())
    began_at = bench.now
    for number in range(READS):
        home, reader = rng.sample(names, 2)
        inputs = bench.registered([home], READ_BYTES, f"/read{number}")
        there = need(places=(reader,), strict=True)
        reads.append(bench.plan(number * GAP_S + rng.random(), 0, inputs=inputs, wanted=there))
    bench.finish_all(reads)
    moved = sum(host.inward.moved for host in bench.storage.by_host.values()) - moved
    replicated = (moved - READS * READ_BYTES) / (bench.now - began_at)
    return statistics.mean(read.seconds for read in reads), max(0.0, replicated / 1e6)


def compare():
    titles = "a read's mean seconds", "MB/s replicated meanwhile"
    print_header("", *titles)
    panels = {title: {} for title in titles}
    cases = {"no replication": ("true", 0), "no prices": ("false", 8), "prices": ("true", 8)}
    for name, case in cases.items():
        results = in_parallel(run, [(*case, seed) for seed in SEEDS])
        means = [*map(statistics.mean, zip(*results, strict=True))]
        print_row(name, f"{means[0]:.2f}", f"{means[1]:.0f}")
        for panel, mean in zip(panels.values(), means, strict=True):
            panel[name] = mean
    draw_bars("prices", panels, "prices")
