"""A SWIM trace's map tasks, under each method of placement.

The trace is of 3,000 machines. Its sizes are scaled down to this cluster, as SWIM itself does, and
its time is compressed until the cluster is busy. Jobs with one input path read the same blocks.
"""

import math
import random
import statistics
from pathlib import Path

from benchmarks.common import in_parallel, print_header, print_row
from benchmarks.data.common import Bench, draw_bars
from rackbank.sims.jobs.storage import StorageHardware
from rackbank.sims.jobs.workload import ReplicaPlacer, add_node_file
from tests.scheduling.cluster import M
from tests.simulated import racks

RACKS, NODES, SLOTS = 10, 8, 2
SCALE, SPEED_UP = RACKS * NODES / 3000, 5
BLOCK_BYTES, CPU_RATE, LEAST_S = 128 * M, 16 * M, 1.0
HARDWARE = StorageHardware(port=125e6, uplink=125e6)
METHODS = {
    **{
        f"greedy, {wait:g} s": f'placement = "greedy"\nlocality_wait = {wait}'
        for wait in (0.5, 1, 3, 6)
    },
    **{name: f'placement = "{name}"' for name in ("Q", "QF", "QP", "QFP")},
}


def replay(trace, rules):
    bench = Bench(racks(RACKS, NODES), jobs=rules, hardware=HARDWARE, cpus=SLOTS)
    scatter, files, ideal_s = ReplicaPlacer(bench.schedulers, random.Random(1)), {}, []
    rng = random.Random(2)
    bench.seconds_of = lambda command: float(command.argv[-1]) * rng.uniform(0.8, 1.2)
    for name, at, _, length, _, _, *more in map(str.split, Path(trace).read_text().splitlines()):
        length = max(1, round(SCALE * int(length)))
        count, key = math.ceil(length / BLOCK_BYTES), (*more, name)[0]
        if (key, length) not in files:
            paths = (f"/{len(files)}/{block}" for block in range(count))
            files[key, length] = tuple(
                add_node_file(bench.schedulers, path, length // count, scatter.homes(3))
                for path in paths
            )
        seconds = max(LEAST_S, length / count / CPU_RATE)
        bench.plan(int(at) / SPEED_UP, seconds, inputs=files[key, length])
        waves = math.ceil(count / (RACKS * NODES * SLOTS))
        ideal_s.append(waves * (seconds + length / count / HARDWARE.disk))
    bench.finish_all()
    speeds = [ideal / job.seconds for ideal, job in zip(ideal_s, bench.timed, strict=True)]
    fairness = sum(speeds) ** 2 / (len(speeds) * sum(speed**2 for speed in speeds))
    mean_s = statistics.mean(job.seconds for job in bench.timed)
    return bench.storage.cross_rack_bytes / 1e9, fairness, mean_s, len(bench.reads)


def compare(trace):
    results = in_parallel(replay, [(trace, rules) for rules in METHODS.values()])
    titles = "GB across racks", "fairness (Jain's index)", "a job's mean seconds"
    print_header("method", *titles, "attempts")
    for name, (moved, fairness, mean_s, attempts) in zip(METHODS, results, strict=True):
        print_row(name, f"{moved:.1f}", f"{fairness:.3f}", f"{mean_s:.2f}", f"{attempts:,}")
    columns = (dict(zip(METHODS, column, strict=True)) for column in zip(*results, strict=True))
    draw_bars("swim", dict(zip(titles, columns, strict=False)), "Q")
