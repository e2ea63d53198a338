"""Many tenants, small caps, and kernels that weigh by threads.

Errors are of each class's own due. The rule was tuned on seeds from 1,000.
"""

import random
import statistics

from benchmarks.common import in_parallel, print_header, print_row
from benchmarks.simulated.common import run, spread
from rackbank.sims.run import error_of, relative_error_of

SEEDS = 20
LEAVES, PARENTS, BUSY = 400, 12, 60
BEGINS_AT_S, LASTS_S = 3, 20
ALLOWED_PERIODS, FINAL_PERIODS = 8, 4
CLUSTERS = {
    "6 × 64 CPUs, flat": (6, 64, False),
    "6 × 64, in parents": (6, 64, True),
    "16 × 32, in parents": (16, 32, True),
}
THREADS = 2, 3, 8, 16, 40, 128, 500, 2000


def case(seed: int, nodes: int, cpus: int, nested: bool, every_class: str = "") -> str:
    """At one instant 60 of 400 classes become busy, each on one to three nodes."""
    rng = random.Random(seed)
    lines = [f"duration = {BEGINS_AT_S + LASTS_S}", f"seed = {seed}"]
    parents = [f"p{index}" for index in range(PARENTS)] if nested else []
    for name in parents:
        lines += [f"[classes.{name}]", f"share = {rng.randint(1, 9)}"]
    leaves = [f"{rng.choice(parents)}/u{n}" if nested else f"u{n}" for n in range(LEAVES)]
    for name in leaves:
        lines += [f'[classes."{name}"]', every_class]
    lines += ["[[nodes]]", f'names = "n[1-{nodes}]"', f"cpus = {cpus}"]
    for name in rng.sample(leaves, BUSY):
        for node in rng.sample(range(1, nodes + 1), rng.randint(1, 3)):
            lines += ["[[demand]]", f"at = {BEGINS_AT_S}", f'class = "{name}"']
            lines += [f'nodes = "n{node}"', f"cpus = {rng.choice([1, 2, 4, 16, cpus])}"]
    return "\n".join(lines)


def errors_of(text: str) -> tuple[float, float, float]:
    """The worst class's error: in the first period, from the ninth on, and in the last four."""
    errors = [relative_error_of(each) for each in run(text).samples if each.t > BEGINS_AT_S]
    return errors[0], max(errors[ALLOWED_PERIODS:]), max(errors[-FINAL_PERIODS:])


def many_tenants() -> None:
    print_header("% of own due", "first period", "after 8 periods", "at the end")
    for cap in ("", "max = 8"):
        for title, cluster in CLUSTERS.items():
            runs = in_parallel(errors_of, [(case(seed, *cluster, cap),) for seed in range(SEEDS)])
            cells = (spread(column, 1) for column in zip(*runs, strict=True))
            print_row(f"{title}, each with `{cap}`" if cap else title, *cells)


def small_cap(cap: float, nodes: int, seconds: float = 40) -> str:
    """A class with a `max` wants the whole of every node."""
    return f"""
        duration = {seconds}
        classes.scan.max = {cap}
        nodes = [{{ names = "n[1-{nodes}]", fan_out = [35], cpus = 4 }}]
        demand = [{{ at = {BEGINS_AT_S}, class = "scan", cpus = 4 }}]
    """


def usage_of(cap: float, nodes: int) -> tuple[float, float, float]:
    """In percent of the `max`: the means of the first and last 30 s, and the latter's peak."""
    samples = run(small_cap(cap, nodes)).samples
    used = [100 * each.usage["scan"] / cap for each in samples if each.t > BEGINS_AT_S]
    return statistics.fmean(used[:60]), statistics.fmean(used[-60:]), max(used[-60:])


def binding_caps() -> None:
    sizes = [(1, 1), (8, 4), (100, 100), (2, 700), (1, 500)]
    print_header("`max`", "nodes of 4 CPUs", "first 30 s", "30 s from the 7th", "peak in those")
    for size, figures in zip(sizes, in_parallel(usage_of, sizes), strict=True):
        print_row(*size, *(f"{each:,.1f}%" for each in figures))


def threads_case(seed: int, weights: str) -> str:
    """Classes of 2 to 2,000 threads on four nodes of 128 CPUs. Some classes' threads sleep."""
    rng = random.Random(seed)
    lines = ["duration = 15", f"seed = {seed}", f'machines.weights = "{weights}"']
    lines += ["[[nodes]]", 'names = "n[1-4]"', "cpus = 128"]
    for index in range(rng.randint(3, 8)):
        lines += [f"[classes.c{index}]", f"share = {rng.choice([1, 3, 10, 30, 60])}"]
        threads = rng.choice(THREADS) if index > 1 else THREADS[-index]
        for node in rng.sample(range(1, 5), rng.randint(1, 4) if index != 1 else 4):
            lines += ["[[demand]]", f"at = {BEGINS_AT_S}", f'class = "c{index}"']
            cpus = threads * rng.choice([1, 1, 1, 0.5, 0.1])
            lines += [f'nodes = "n{node}"', f"threads = {threads}", f"cpus = {cpus}"]
    return "\n".join(lines)


def points_of(text: str, algorithm: str = "banking") -> tuple[float, float]:
    """The worst error in points: from the ninth period on, and in the last four."""
    result = run(text, algorithm)
    errors = [error_of(each, result.capacity) for each in result.samples if each.t > BEGINS_AT_S]
    return max(errors[ALLOWED_PERIODS:]), max(errors[-FINAL_PERIODS:])


def kernels() -> None:
    print_header("points", "after 8 periods", "at the end")
    for algorithm in ("banking", "static"):
        for weights in ("per-cgroup", "per-thread"):
            texts = [(threads_case(seed, weights), algorithm) for seed in range(2 * SEEDS)]
            columns = zip(*in_parallel(points_of, texts), strict=True)
            print_row(f"{algorithm}, weights {weights}", *map(spread, columns))
