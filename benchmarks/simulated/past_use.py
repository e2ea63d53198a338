"""Past use and caps on the average, undisturbed and through failures."""

from typing import NamedTuple

from benchmarks.common import print_header, print_row
from benchmarks.simulated.common import figure, run
from rackbank.sims.run import RunResult

CPUS = 8
FAULTS = ("none", "the root is killed", "every member restarts")
HISTORY_S = 150
"""How long the classes with a past have run. A week's `half_life` forgets none of it."""
RECOVERY_S = 10


class Case(NamedTuple):
    """Classes with these shares, of which the last may be new, and the percentages they are due."""

    shares: tuple[int, ...]
    has_newcomer: bool
    expected: tuple[int, ...]


CASES = {
    "60/30/10, all busy for long": Case((60, 30, 10), False, (60, 30, 10)),
    "60/30/10, the third returns": Case((60, 30, 10), True, (54, 27, 19)),
    "equal shares, a hog and a newcomer": Case((1, 1), True, (20, 80)),
}


def scenario(
    policy: str, starts: dict[str, float], fault: str, at: float, duration: float, nodes: int
) -> RunResult:
    """Two racks of `nodes` each, on which each class is busy from its start."""
    names = f"n[1-{2 * nodes}]"
    lines = [f"duration = {duration}", policy]
    lines.append(f'[[nodes]]\nnames = "{names}"\nfan_out = [{nodes}]\ncpus = {CPUS}')
    lines += [f'[[demand]]\nclass = "{n}"\ncpus = {CPUS}\nat = {t}' for n, t in starts.items()]
    if fault == "the root is killed":
        lines.append(f'[[faults]]\nat = {at}\nkill = "manager:/"')
        # That is n1. Its agent comes back after the takeover, or nothing would govern its work.
        lines.append(f'[[faults]]\nat = {at + 5}\nrestart = "n1"')
    elif fault == "every member restarts":
        lines.append(f'[[faults]]\nat = {at}\nkill = "{names}"')
        lines.append(f'[[faults]]\nat = {at + 2}\nrestart = "{names}"')
    return run("\n".join(lines))


def shares(case: str, fault: str, nodes: int) -> tuple[float, ...]:
    """Each class's percentage, two seconds after the newcomer has started."""
    weights, has_newcomer, _ = CASES[case]
    policy = 'half_life = "7d"\n' + "".join(
        f"classes.c{n}.share = {share}\n" for n, share in enumerate(weights)
    )
    starts = {f"c{n}": 0.0 for n in range(len(weights))}
    if has_newcomer:
        starts[f"c{len(weights) - 1}"] = HISTORY_S
    result = scenario(policy, starts, fault, HISTORY_S - RECOVERY_S, HISTORY_S + 2.5, nodes)
    return tuple(100 * result.samples[-1].usage[name] / result.capacity for name in starts)


def burst(fault: str, max_cpus: float, over_s: float, nodes: int) -> tuple[float, list[float]]:
    """For a user who wants every CPU: how long they get that, and their usage in each later period.

    The fault comes halfway through the burst.
    """
    policy = f'classes."{{user}}" = {{ max = {max_cpus}, max_over = {over_s} }}'
    lasts_s = max_cpus * over_s / (2 * nodes * CPUS - max_cpus)
    result = scenario(policy, {"ana": 5}, fault, 5 + lasts_s / 2, lasts_s + 35, nodes)
    used = [each.usage.get("ana", 0.0) for each in result.samples if each.t > 5]
    periods = sum(cpus > 0.9 * result.capacity for cpus in used)
    return periods * result.period_s, used[periods + 1 :]


def main() -> None:
    print_header("past use, on 20 nodes", "due", *FAULTS)
    for case, (_, _, expected) in CASES.items():
        got = ("/".join(figure(each, 1) for each in shares(case, fault, 10)) for fault in FAULTS)
        print_row(case, "/".join(map(str, expected)), *got)
    print_header("max_over", "fault", "bucket lasts, s", "burst, s", "then CPUs, least to most")
    for label, cpus, over_s, nodes in (
        ("8 over 10m, on 32 CPUs", 8, 600, 2),
        ("0.6 over 7d, on 160 CPUs", 0.6, 7 * 86400, 10),
    ):
        for fault in FAULTS:
            seconds, held = burst(fault, cpus, over_s, nodes)
            due_s = cpus * over_s / (2 * nodes * CPUS - cpus)
            spread = f"{figure(min(held), 3)} to {figure(max(held), 3)}"
            print_row(label, fault, figure(due_s, 1), figure(seconds, 1), spread)
