"""Searches the baselines' settings, on seeds that no result uses. The best of each is shipped."""

import itertools
import statistics

from benchmarks.common import in_parallel, print_header, print_row
from benchmarks.simulated.random_cases import case, score
from rackbank.sims.baselines.reserves import ReservesBaseline
from rackbank.sims.baselines.stride import StrideBaseline, StrideTuning

SEEDS = range(1000, 1006)


def stride_error(seed: int, tuning: StrideTuning) -> float:
    return score(
        case(seed), lambda world, s: StrideBaseline(world, s.policy, s.timing, tuning)
    ).mean


def second_version_error(seed: int, power: float) -> float:
    return score(
        case(seed),
        lambda world, s: ReservesBaseline(world, s.policy, s.timing, "reserves-tree-2", power),
    ).mean


def main() -> None:
    print_header("stride: probes", "gain", "bound", "mean error after the shift")
    for setting in itertools.product((16,), (0.7, 1.2, 2.0), (1.5, 3.0, 5.0)):
        errors = in_parallel(stride_error, [(seed, StrideTuning(*setting)) for seed in SEEDS])
        print_row(*setting, f"{statistics.fmean(errors):.2f}")
    for probes in (4, 32):
        tuning = StrideTuning(probes)
        errors = in_parallel(stride_error, [(seed, tuning) for seed in SEEDS])
        print_row(probes, tuning.gain, tuning.lag_max, f"{statistics.fmean(errors):.2f}")
    print_header("reserves-tree-2: exaggeration", "mean error after the shift")
    for power in (1.0, 1.3, 1.6, 2.0):
        errors = in_parallel(second_version_error, [(seed, power) for seed in SEEDS])
        print_row(power, f"{statistics.fmean(errors):.2f}")
