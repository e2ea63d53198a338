"""Helpers that the sections share: running a scenario, and formatting figures."""

import math
from collections.abc import Iterable, Sequence

from rackbank.sims.run import (
    AlgorithmFactory,
    RunResult,
    algorithm_factory,
    periods_to_settle,
    simulate,
)
from rackbank.sims.scenario.reader import parse_scenario


def run(text: str, algorithm: str | AlgorithmFactory = "banking") -> RunResult:
    build = algorithm_factory(algorithm) if isinstance(algorithm, str) else algorithm
    return simulate(parse_scenario(text, "benchmark"), build)


def settling(errors: Sequence[float]) -> float:
    """The periods to settle, counting that of the change. Infinite if the run never settles."""
    periods = periods_to_settle(errors)
    return math.inf if periods is None else periods


def spread(values: Iterable[float], digits: int = 2) -> str:
    """Median / 90th percentile / worst."""
    ranked = sorted(values)
    picks = (ranked[math.ceil(part * len(ranked)) - 1] for part in (0.5, 0.9, 1.0))
    return " / ".join(figure(value, digits) for value in picks)


def figure(value: float, digits: int = 2) -> str:
    return "never" if value == math.inf else f"{value:,.{digits}f}"
