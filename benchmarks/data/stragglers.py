"""Speculative attempts by LATE, by Hadoop's original rule, and none.

The LATE paper's experiment: of 100 nodes, which differ up to 2.5 times, 8 are far slower. A job
fills half of the slots, most of them, or all twice over.
"""

import random
import statistics

from benchmarks.common import in_parallel, print_header, print_row
from benchmarks.data.baselines import hadoop_speculation
from benchmarks.data.common import Bench, draw_bars
from rackbank.scheduling.scheduler import Strategies
from tests.simulated import racks

RULES = {
    "none": None,
    "Hadoop": Strategies(choose_speculative=hadoop_speculation),
    "LATE": Strategies(),
}
SEEDS, TASK_S, SLOTS = range(6), 15, 2
SCENES = {"stragglers": (2.5, 8), "unlike nodes": (2.5, 0), "like nodes": (1, 0)}
TASK_COUNTS = (100, 180, 400)


def run(scene, tasks, rule, seed):
    (spread, stragglers), rng = SCENES[scene], random.Random(seed)
    bench = Bench(racks(5, 20), cpus=SLOTS, methods=RULES[rule] or Strategies(), seed=seed)
    bench.slowdown = {name: rng.uniform(1, spread) for name in bench.hosts}
    bench.slowdown |= dict.fromkeys(rng.sample([*bench.hosts], stragglers), 10)
    bench.seconds_of = lambda command: TASK_S * rng.uniform(0.9, 1.1)
    timed = bench.plan(0, TASK_S, tasks=tasks, speculate=rule != "none")
    bench.finish_all()
    return timed.seconds, len(bench.starts) - tasks


def compare():
    print_header("nodes", "tasks", *RULES, "Hadoop ÷ LATE", "backups: Hadoop", "LATE")
    panels = {}
    for scene in SCENES:
        for tasks in TASK_COUNTS:
            means = {}
            for rule in RULES:
                results = in_parallel(run, [(scene, tasks, rule, seed) for seed in SEEDS])
                means[rule] = [*map(statistics.mean, zip(*results, strict=True))]
                panel = panels.setdefault(f"a job's seconds, with {scene}", {})
                panel[f"{rule}, {tasks} tasks"] = means[rule][0]
            gain = means["Hadoop"][0] / means["LATE"][0]
            seconds = (f"{means[rule][0]:.1f} s" for rule in RULES)
            extra = (f"{means[rule][1]:.0f}" for rule in ("Hadoop", "LATE"))
            print_row(scene, tasks, *seconds, f"{gain:.2f}", *extra)
    draw_bars("stragglers", panels, "LATE")
