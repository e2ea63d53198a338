"""The paper's tests, under every algorithm."""

from benchmarks.common import CHARTS, in_parallel, print_header, print_row
from benchmarks.simulated.common import figure, settling
from rackbank.sims.algorithm import ALGORITHMS
from rackbank.sims.plots import plot_shares
from rackbank.sims.run import RunResult, algorithm_factory, errors_by_change, simulate, summarise
from rackbank.sims.scenario.reader import load_scenario

TESTS = ["paper-example", *(f"paper-{number}" for number in range(1, 6))]
ALLOWED_PERIODS = 5


def result_of(name: str, algorithm: str) -> RunResult:
    return simulate(load_scenario(name), algorithm_factory(algorithm))


def main() -> None:
    keys = [(name, algorithm) for name in (*TESTS, "bursty") for algorithm in ALGORITHMS]
    results = dict(zip(keys, in_parallel(result_of, keys), strict=True))

    print_header(
        "banking, after each change", "periods to settle", "worst error after 5", "final error"
    )
    for name in TESTS:
        allowed = ALLOWED_PERIODS * load_scenario(name).timing.manager_rounds
        after = errors_by_change(results[name, "banking"])
        print_row(
            name,
            ", ".join(figure(settling(errors), 0) for errors in after),
            ", ".join(figure(max(errors[allowed:])) for errors in after),
            ", ".join(figure(errors[-1]) for errors in after),
        )

    print_header("periods to settle; final error", *ALGORITHMS)
    for name in TESTS:
        runs = [errors_by_change(results[name, algorithm]) for algorithm in ALGORITHMS]
        cells = [f"{figure(max(map(settling, r)), 0)}; {max(e[-1] for e in r):.2f}" for r in runs]
        print_row(name, *cells)
    bursty = [summarise(results["bursty", algorithm]) for algorithm in ALGORITHMS]
    print_row("bursty: long-run error", *(figure(each.long_run_error) for each in bursty))
    busiest = [results["paper-5", algorithm].busiest for algorithm in ALGORITHMS]
    print_row("paper-5: kB/s at the busiest", *(figure(each.bytes / 1000, 0) for each in busiest))

    CHARTS.mkdir(exist_ok=True)
    titles = {"static": "The same weights on every node", "banking": "With banking"}
    plot_shares({t: results["paper-2", a] for a, t in titles.items()}, CHARTS / "paper-2.png")
    plot_shares({a: results["paper-3", a] for a in ALGORITHMS}, CHARTS / "paper-3.png")
