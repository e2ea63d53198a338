"""Files of skewed popularity in remote storage, and caches with room for them."""

import random
import statistics
from collections import Counter

from benchmarks.common import in_parallel, print_header, print_row
from benchmarks.data.baselines import random_cache
from benchmarks.data.common import Bench, draw_bars
from rackbank.scheduling.scheduler import Strategies
from rackbank.sims.jobs.storage import StorageHardware
from tests.scheduling.cluster import M
from tests.simulated import racks

RACKS, NODES, SLOTS = 4, 8, 2
FILES, FILE_BYTES, JOBS, DRAWS, TASK_S = 200, 256 * M, 10, 100, 10
SEEDS = range(4)
METHODS = {
    "least popular cache": (Strategies(), "QF"),
    "random cache": (Strategies(choose_cache=random_cache), "QF"),
    "random cache and node": (Strategies(choose_cache=random_cache), "random"),
}


def run(method, seed):
    """Each job's tasks read files drawn by Zipf's law."""
    (methods, placement), rng = METHODS[method], random.Random(seed)
    jobs, hardware = f'placement = "{placement}"', StorageHardware(remote=250e6, uplink=250e6)
    options = {"hardware": hardware, "methods": methods, "cpus": SLOTS, "seed": seed}
    bench = Bench(racks(RACKS, NODES), jobs=jobs, **options)
    files, weights = bench.archived(FILES, FILE_BYTES), [1 / (1 + n) for n in range(FILES)]
    wanted, began_at = set(), bench.now
    for job in range(JOBS):
        inputs = tuple(rng.choices(files, weights, k=DRAWS))
        bench.plan(5 * job, TASK_S, inputs=inputs)
        wanted |= set(inputs)
    bench.finish_all()
    submitted_at = {job.id: job.submitted_at for job in bench.timed}
    busy = JOBS * DRAWS * TASK_S / ((bench.now - began_at) * RACKS * NODES * SLOTS)
    wait_s = statistics.mean(start.at - submitted_at[start.owner] for start in bench.starts)
    reads = Counter(bench.storage.remote_reads).total() / len(wanted)
    return reads, 100 * busy, wait_s, bench.storage.cross_rack_bytes / 1e9


def compare():
    titles = "archive reads a file", "% of slots busy", "a task's wait, s", "GB across racks"
    print_header("staged to", *titles)
    panels = {title: {} for title in titles[:3]}
    for method in METHODS:
        results = in_parallel(run, [(method, seed) for seed in SEEDS])
        means = [*map(statistics.mean, zip(*results, strict=True))]
        print_row(method, f"{means[0]:.2f}", *(f"{mean:.1f}" for mean in means[1:]))
        for panel, mean in zip(panels.values(), means, strict=False):
            panel[method] = mean
    draw_bars("staging", panels, "least")
