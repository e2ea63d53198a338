"""The paper's test 1 on real cgroups and in the simulator: plain weights, then banking."""

import statistics
import time
from itertools import pairwise

from matplotlib.figure import Figure

from benchmarks.common import CHARTS, print_header, print_row
from rackbank.agents.cluster_folder import EXAMPLE_POLICY
from rackbank.agents.dev.loads import scratch_cluster
from rackbank.agents.dev.plan import DevPlan, make_plan
from rackbank.clients import Cluster
from rackbank.hierarchy.documents.modes import Modes
from rackbank.hierarchy.wire.local import Publish
from rackbank.sims.run import Simulation, algorithm_factory
from rackbank.sims.scenario.reader import parse_scenario

PERIOD_S = 0.5
WARM, STATIC, BANKING = 6, 8, 20
"""The length of each phase, in periods."""
PLACED = {"web": "r1n1,r1n2,r2n1,r2n2", "batch": "r1n1,r1n2,r2n1,r2n2", "research": "r2n2"}

Curve = list[dict[str, float]]
"""Each class's points, period by period."""


def real(plan: DevPlan) -> Curve:
    with scratch_cluster(plan, EXAMPLE_POLICY, PERIOD_S) as (dev, loads):
        if dev.uses_signals():
            raise SystemExit("cgroups can't be written here; run as root")
        cluster = Cluster(dev.folder)
        cluster.set_mode("static")
        for name, nodes in PLACED.items():
            for node in nodes.split(","):
                loads.start(name, node)
        loads.wait_until_running()
        time.sleep(WARM * PERIOD_S)
        began, counts = time.monotonic(), [loads.used_s()]
        for period in range(STATIC + BANKING):
            if period == STATIC:
                cluster.set_mode("banking")
            time.sleep(max(0.0, began + (period + 1) * PERIOD_S - time.monotonic()))
            counts.append(loads.used_s())
    points = 100 / (PERIOD_S * plan.cpus * len(plan.members))
    return [
        {n: (after[n] - before[n]) * points for n in PLACED} for before, after in pairwise(counts)
    ]


def simulated(plan: DevPlan) -> Curve:
    text = f"duration = {(WARM + STATIC + BANKING) * PERIOD_S}\n{EXAMPLE_POLICY}"
    for member in plan.members:
        text += f'[[nodes]]\nnames = "{member.name}"\nlocation = "{member.location}"\n'
        text += f"cpus = {plan.cpus}\n"
    for name, nodes in PLACED.items():
        text += f'[[demand]]\nat = 2\nclass = "{name}"\nnodes = "{nodes}"\ncpus = 1\n'
    simulation = Simulation(parse_scenario(text, "benchmark"), algorithm_factory("banking"))
    members = simulation.algorithm
    # A real switch falls anywhere in the tree's period; the middle is the fair guess.
    for version, (at, mode) in enumerate(
        [(1.5, "static"), ((WARM + STATIC - 0.5) * PERIOD_S, "banking")], 1
    ):
        request = Publish(members.sign("mode", version, Modes(mode).text()))
        simulation.world.clock.at(at, members.request, "r1n1", request, lambda _: None)
    points = 100 / simulation.result.capacity
    return [{n: cpus * points for n, cpus in each.usage.items()} for each in simulation.periods()][
        WARM:
    ]


def main() -> None:
    plan = make_plan(2, 2, None, signals=False, pressure=True)
    curves = {"real cgroups": real(plan), "simulated": simulated(plan)}
    print_header("mean points", *(f"{name}: plain, banking" for name in PLACED))
    for title, curve in curves.items():
        phases = curve[:STATIC], curve[STATIC + 4 :]
        means = [[statistics.fmean(each[name] for each in p) for p in phases] for name in PLACED]
        print_row(title, *(f"{plain:.1f}, {banked:.1f}" for plain, banked in means))

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    edges = [period * PERIOD_S for period in range(STATIC + BANKING + 1)]
    for index, name in enumerate(PLACED):
        for (title, curve), style in zip(curves.items(), ("-", ":"), strict=True):
            colour = f"C{index}" if style == "-" else "black"
            label = name if style == "-" else title if index == len(PLACED) - 1 else None
            values = [each[name] for each in curve]
            axes.stairs(
                values,
                edges,
                baseline=None,
                color=colour,
                linestyle=style,
                linewidth=1.6,
                label=label,
            )
    axes.axvline(STATIC * PERIOD_S, color="0.6", linewidth=0.8)
    axes.set(xlabel="seconds", ylabel="% of the cluster", ylim=(0, 72), xlim=(0, edges[-1]))
    axes.set_title("Test 1 on real cgroups and simulated; banking begins at 4 s")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(CHARTS / "reality.png", dpi=110)
