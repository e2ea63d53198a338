"""Seeded random cases: 100 mixed nodes, 3 to 6 classes placed at random, then a total shift.

Nothing was tuned on these seeds; `tuning` uses others.
"""

import random
import statistics
from dataclasses import dataclass

from benchmarks.common import in_parallel, print_header, print_row
from benchmarks.simulated.common import run, settling, spread
from rackbank.banking.budgets import node_shares
from rackbank.sims.algorithm import ALGORITHMS
from rackbank.sims.run import AlgorithmFactory, RunResult, errors_by_change, summarise
from rackbank.sims.scenario.reader import parse_scenario

CASES = 200
FEWER = 40
NODES = 100
SHIFT_AT_S, END_S = 5, 17
FINAL_PERIODS = 4
VARIANTS = {
    "nested classes": {"nested": True},
    "5% measuring noise": {"more": "[machines]\nnoise = 0.05"},
    "a kernel 20% off": {"more": "[machines]\ninexactness = 0.2"},
    "10% loss": {"more": "[network]\nloss = 0.1"},
    "every class on every node": {"everywhere": True},
    "`node_min = 0`": {"every_class": "node_min = 0"},
}


def case(
    seed: int,
    *,
    nested: bool = False,
    everywhere: bool = False,
    first_class: str = "",
    every_class: str = "",
    more: str = "",
    bursts_s: float = 0,
) -> str:
    """The text of a random scenario. With `bursts_s`, load comes in bursts of about that length."""
    rng = random.Random(seed)
    parents = ["", "p/", "q/"] if nested else [""]
    leaves = [f"{rng.choice(parents)}c{index}" for index in range(rng.randint(3, 6))]
    lines = [f"duration = {30 if bursts_s else END_S}", f"seed = {seed}", more]
    for name in sorted({leaf[0] for leaf in leaves if "/" in leaf}):
        lines += [f"[classes.{name}]", f"share = {rng.randint(1, 10)}"]
    for name in leaves:
        lines += [f'[classes."{name}"]', f"share = {rng.randint(1, 10)}", every_class]
        lines += [first_class] if name == leaves[0] else []
    sizes = [rng.choice([2, 4, 8, 16, 32, 64]) for _ in range(NODES)]
    for index, cpus in enumerate(sizes):
        lines += [
            "[[nodes]]",
            f'names = "n{index}"',
            f'location = "/r{index // 10}"',
            f"cpus = {cpus}",
        ]
    # The shift comes at any moment of a period.
    for at in (1,) if bursts_s else (1, SHIFT_AT_S + round(rng.uniform(0, 0.5), 3)):
        for name in leaves:
            load = [f"at = {at}", f'class = "{name}"']
            lines += [] if bursts_s else ["[[demand]]", *load, "cpus = 0"]
            for index in rng.sample(range(NODES), NODES if everywhere else rng.randint(5, NODES)):
                cpus = sizes[index] * rng.choice([rng.uniform(0.05, 1), 1, 1])
                lines += ["[[bursts]]" if bursts_s else "[[demand]]", *load]
                lines += [f'nodes = "n{index}"', f"cpus = {cpus:.3f}"]
                lines += [f"busy = {bursts_s}", f"idle = {bursts_s}"] if bursts_s else []
    return "\n".join(lines)


@dataclass(frozen=True)
class Score:
    """How one run did after its last change of load. Errors are in points."""

    settling: float
    final: float
    """The worst error of the last periods."""
    swing: float
    """The most that any class's usage varied in the last periods."""
    mean: float


def score(text: str, algorithm: str | AlgorithmFactory = "banking") -> Score:
    return score_of(run(text, algorithm))


def score_of(result: RunResult) -> Score:
    errors, last = errors_by_change(result)[-1], result.samples[-FINAL_PERIODS:]
    usages = [[sample.usage[name] for sample in last] for name in last[0].usage]
    swing = max(max(usage) - min(usage) for usage in usages) / result.capacity * 100
    return Score(settling(errors), max(errors[-FINAL_PERIODS:]), swing, statistics.fmean(errors))


def print_scores(title: str, scores: list[Score]) -> None:
    print_row(
        title,
        len(scores),
        spread((each.settling for each in scores), 0),
        spread(each.final for each in scores),
        spread(each.swing for each in scores),
    )


def print_titles() -> None:
    print_header("median / 90% / worst", "cases", "periods to settle", "final error", "final swing")


def banking() -> None:
    print_titles()
    print_scores("banking", in_parallel(score, [(case(seed),) for seed in range(CASES)]))
    for title, variant in VARIANTS.items():
        print_scores(title, in_parallel(score, [(case(seed, **variant),) for seed in range(FEWER)]))


def baselines() -> None:
    print_titles()
    for algorithm in ALGORITHMS:
        print_scores(algorithm, in_parallel(score, [(case(s), algorithm) for s in range(FEWER)]))


def first_class_after_shift(result: RunResult) -> tuple[list[float], float]:
    """The first class's usage in each period after the shift, and its ideal, in points."""
    samples, points = result.samples[-len(errors_by_change(result)[-1]) :], 100 / result.capacity
    return [sample.usage["c0"] * points for sample in samples], samples[-1].ideal["c0"] * points


def floor_case(seed: int) -> tuple[Score, float | None]:
    """A case with a `min`: its score, and the periods until a binding `min` is within ¼ point."""
    floor = 15 + seed % 20
    result = run(case(seed, first_class=f'min = "{floor}%"'))
    usage, ideal = first_class_after_shift(result)
    matters = abs(ideal - floor) < 1e-6
    return score_of(result), settling([4 * (floor - each) for each in usage]) if matters else None


def cap_case(seed: int) -> tuple[Score, float | None, float, float | None]:
    """A case with a `max`: its score, and three figures in points.

    They are the shortfall from a binding `max`, the excess over it, and the change that a loose
    `max` makes.
    """
    cap = 5 + seed % 20
    result = run(case(seed, first_class=f'max = "{cap}%"'))
    usage, ideal = first_class_after_shift(result)
    short = cap - min(usage[-FINAL_PERIODS:]) if abs(ideal - cap) < 1e-6 else None
    free = run(case(seed))
    # Above its fraction too, since a lower `max` changes every default `node_min`.
    fraction = node_shares(parse_scenario(case(seed), "benchmark").policy, 1.0)["c0"].fraction
    loose = 1.5 * max(first_class_after_shift(free)[1], 100 * fraction)
    change = None
    if loose < 100:
        capped = run(case(seed, first_class=f'max = "{loose:.3f}%"')).samples[-1].usage
        change = max(abs(capped[n] - cpus) for n, cpus in free.samples[-1].usage.items())
        change *= 100 / free.capacity
    return score_of(result), short, max(0.0, max(usage) - cap), change


def floors_and_caps() -> None:
    seeds = [(seed,) for seed in range(FEWER)]
    floor_scores, met = zip(*in_parallel(floor_case, seeds), strict=True)
    cap_scores, short, over, change = zip(*in_parallel(cap_case, seeds), strict=True)
    print_titles()
    print_scores("a `min` of 15 to 34%", list(floor_scores))
    print_scores("a `max` of 5 to 24%", list(cap_scores))
    print_header("", "cases", "median / 90% / worst")
    for title, values, digits in (
        ("periods until a `min` that matters is met", met, 0),
        ("points short of a binding `max`, at the end", short, 2),
        ("points past a `max`, in the worst period", over, 2),
        ("points changed by a `max` that doesn't bind", change, 2),
    ):
        known = [value for value in values if value is not None]
        print_row(title, len(known), spread(known, digits))


def long_run_error(text: str, algorithm: str) -> float:
    return summarise(run(text, algorithm)).long_run_error


def bursty() -> None:
    compared = "banking", "static", "stride", "reserves"
    print_header("mean long-run error; bursts of", *compared, "banking ÷ static")
    for seconds in (5, 2, 0.5):
        texts = [case(seed, bursts_s=seconds) for seed in range(6)]
        errors = [
            statistics.fmean(in_parallel(long_run_error, [(text, algorithm) for text in texts]))
            for algorithm in compared
        ]
        print_row(f"{seconds} s", *(f"{error:.2f}" for error in [*errors, errors[0] / errors[1]]))
