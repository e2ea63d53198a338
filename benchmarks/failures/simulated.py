"""Failures in the simulator, at sizes and rates that one machine can't run for real."""

import random
from dataclasses import replace

from benchmarks.failures.figures import spread, within
from rackbank.common.gc_tuning import infrequent_gc
from rackbank.sims.cluster.network import NetworkConditions
from tests.simulated import PERIOD, Simulated, rows

LEVELS = {"root": 0, "row": 1, "rack": 2}


def network(loss: float) -> NetworkConditions:
    return NetworkConditions(loss=loss, delay_s=0.001, jitter_s=0.0005)


def loaded(layout: dict[str, str], seed: int, loss: float) -> Simulated:
    cluster = Simulated(layout, seed=seed, network=network(loss), encrypted=False)
    cluster.demand("a", 8)
    cluster.demand("b", 8)
    cluster.demand("c", 8, ",".join(list(cluster.hosts)[::3]))
    cluster.run(16)
    return cluster


def takeover(trials: int) -> None:
    """From the kill until every live member reports to a live manager again. 72 nodes."""
    for loss in (0, 0.1):
        for level, depth in LEVELS.items():
            taken, moved = [], []
            for seed in range(trials):
                rng, cluster = random.Random(seed), loaded(rows(3, 4, 6), seed, loss)
                cluster.run(rng.uniform(0.01, 1))
                tops = {
                    n: min(s.depth for s in cluster.seats(n).values()) for n in _managers(cluster)
                }
                cluster.members.kill(rng.choice([n for n, top in tops.items() if top == depth]))
                errors = []

                def is_whole(cluster: Simulated = cluster, errors: list[float] = errors) -> bool:
                    errors.append(cluster.error(0.05))
                    return cluster.is_one_tree()

                taken.append(cluster.periods_until(is_whole))
                moved.append(max(*errors, cluster.error(), cluster.error()))
            print(
                f"{level}, {loss:.0%} loss: {spread(taken, 'periods')}, {within(taken, 4)}; "
                f"off the ideal by {spread(moved, 'points')}",
                flush=True,
            )


def _managers(cluster: Simulated) -> list[str]:
    return [name for name in cluster.running() if cluster.seats(name)]


def partition(trials: int) -> None:
    """From the heal until there is one tree. It comes 1 to 20 s after the cut. 72 nodes."""
    sides = {
        "a rack": lambda names, rng: [n for n in names if n.startswith("w2r1")],
        "a row": lambda names, rng: [n for n in names if n.startswith("w1")],
        "a random half": lambda names, rng: rng.sample(names, len(names) // 2),
    }
    for label, side_of in sides.items():
        taken = []
        for seed in range(trials):
            rng, cluster = random.Random(seed), loaded(rows(3, 4, 6), seed, 0)
            cluster.partition(side_of(list(cluster.hosts), rng))
            cluster.run(rng.uniform(2, 40))
            cluster.heal()
            taken.append(cluster.periods_until(cluster.is_one_tree))
        print(f"{label}: {spread(taken, 'periods')}, {within(taken, 10)}", flush=True)


def lossy_hour(_: int) -> None:
    """1,000 nodes in 5 rows of 10 racks, with a tenth of all datagrams lost."""
    with infrequent_gc():
        cluster = loaded(rows(5, 10, 20), 1, 0.1)
        cluster.periods_until(cluster.is_one_tree)
        before = len(cluster.members.manager_changes)
        cluster.members.logged.clear()
        errors = [cluster.error(120) for _ in range(round(3600 / PERIOD / 120))]
    print(
        f"{len(cluster.members.manager_changes) - before} takeovers; all that was logged: "
        f"{dict(cluster.members.logged)}; the worst minute was {max(errors):.2f} points off"
    )


def slow_links(_: int) -> None:
    """160 nodes under one manager, on links that are slow from the start. Then the manager dies."""
    for rate in (5e6, 1e6, 500e3, 250e3, 100e3):
        conditions = replace(network(0), bits_per_s=rate)
        cluster = Simulated({"/": "n[001-160]"}, network=conditions, encrypted=False)
        cluster.demand("a", 8)
        cluster.demand("c", 8, "n[001-060]")
        cluster.periods_until(cluster.is_one_tree, 400)
        formed_at, forming = cluster.now, len(cluster.members.manager_changes)
        errors = [cluster.error(2) for _ in range(120)]
        settled_s = max((s for s, error in enumerate(errors, 1) if error > 1), default=0)
        later = len(cluster.members.manager_changes) - forming
        every_s = cluster.status()["managers"][0].get("slowed", {}).get("every_s", PERIOD)
        cluster.members.kill(cluster.manager("/"))
        replaced_s = cluster.periods_until(cluster.is_one_tree, 400) * PERIOD
        print(
            f"{rate / 1e3:,.0f} kbit/s: formed in {formed_at:.1f} s with {forming} seats taken, "
            f"and {later} in the next 120 s; a report every {every_s:g} s; within a point "
            f"{settled_s} s after forming, and {errors[-1]:.2f} off at the end; "
            f"the manager replaced in {replaced_s:.1f} s",
            flush=True,
        )
