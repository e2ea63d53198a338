"""Ten thousand users from one template, of whom a thousand are busy. Errors are of own due."""

import random
import time

from benchmarks.common import in_parallel, print_header, print_row
from benchmarks.simulated.common import spread
from benchmarks.simulated.tenants import ALLOWED_PERIODS, BEGINS_AT_S, FINAL_PERIODS, LASTS_S
from rackbank.sims.run import Simulation, algorithm_factory, relative_error_of
from rackbank.sims.scenario.reader import parse_scenario

SEEDS = 5
KNOWN, BUSY, NODES, CPUS, LABS = 10_000, 1_000, 100, 64, 12
VISIT_S = 1
POLICIES = {"in labs": "", "in labs, each with `max = 8`": "max = 8"}


def case(seed: int, every_user: str = "", scale: float = 1.0) -> tuple[str, float]:
    """A scenario, and the time from which its load is steady.

    The known users come and go, a thousand at a time, each on one node. As the last of them leave,
    a thousand become busy, each on one to three nodes.
    """
    rng = random.Random(seed)
    known, busy, nodes = (round(scale * count) for count in (KNOWN, BUSY, NODES))
    users = [f"lab{rng.randrange(LABS)}/u{number}" for number in range(known)]
    steady_at = BEGINS_AT_S + known // busy * VISIT_S
    loads = []
    for number, name in enumerate(users):
        at, node = BEGINS_AT_S + number // busy * VISIT_S, rng.randint(1, nodes)
        loads += [(at, name, node, 2), (at + VISIT_S, name, node, 0)]
    for name in rng.sample(users, busy):
        for node in rng.sample(range(1, nodes + 1), rng.randint(1, 3)):
            loads.append((steady_at, name, node, rng.choice([1, 2, 4, 16, CPUS])))
    lines = [f"duration = {steady_at + LASTS_S}", f"seed = {seed}", "demand = ["]
    lines += ['{{ at = {}, class = "{}", nodes = "n{}", cpus = {} }},'.format(*e) for e in loads]
    lines += ["]", f'nodes = [{{ names = "n[1-{nodes}]", fan_out = [20], cpus = {CPUS} }}]']
    for lab in range(LABS):
        lines += [f"[classes.lab{lab}]", f"share = {rng.randint(1, 9)}"]
        lines += [f'[classes."lab{lab}/{{user}}"]', every_user]
    return "\n".join(lines), steady_at


def figures_of(text: str, steady_at: float) -> tuple[float, ...]:
    """The worst class's error in the first period, from the ninth on, and in the last four; then
    the busiest member's kB/s, and the CPU time of one simulated period in ms."""
    run = Simulation(parse_scenario(text, "benchmark"), algorithm_factory("banking"))
    steady = [
        (relative_error_of(sample), time.process_time())
        for sample in run.periods()
        if sample.t > steady_at
    ]
    errors, times = zip(*steady, strict=True)
    worst = errors[0], max(errors[ALLOWED_PERIODS:]), max(errors[-FINAL_PERIODS:])
    return *worst, run.result.busiest.bytes / 1000, 1000 * (times[-1] - times[0]) / (len(times) - 1)


def main() -> None:
    errors = "first period", "after 8 periods", "at the end"
    print_header("% of own due", *errors, "busiest member, kB/s", "all members, ms a period")
    for title, every_user in POLICIES.items():
        runs = in_parallel(figures_of, [case(seed, every_user) for seed in range(SEEDS)])
        print_row(title, *(spread(column, 1) for column in zip(*runs, strict=True)))
