"""How long a replay takes, and how near a prediction comes to what applying the policy gives.

    python -m benchmarks.what_if replay [--nodes 300] [--minutes 1440] [--processes N]
    python -m benchmarks.what_if predict [--cpus X] [POLICY…]

The replay is of a made-up recording of ten classes, so the time to fetch one is not in it. The
prediction is made on a dev cluster, and held against each process's CPU clock.
"""

import argparse
import time
from array import array

import numpy as np

from benchmarks.accuracy import ABC, AVERAGE_S, SETTLE_S
from benchmarks.common import accept_any_of
from rackbank.agents.dev.loads import scratch_cluster
from rackbank.agents.dev.plan import make_plan
from rackbank.clients import Cluster
from rackbank.policy.classes import Policy
from rackbank.policy.file import parse_policy
from rackbank.sims.replay.comparison import compare_policies
from rackbank.sims.replay.recording import NodeMinutes, Recording
from rackbank.sims.replay.workers import usable_cores

CPUS = 16
LEAVES = [f"team{number // 2}/{'ab'[number % 2]}" for number in range(10)]
BOUNDS = {"team0/b": 'min = "12%"', "team2": 'max = "10%"', "team4/a": 'max = "8%"'}

PLACEMENT = {"a": "0123", "b": "123", "c": "3"}
"""A digit for each node on which the class is busy."""
POLICIES = {
    "shares": "[classes.a]\nshare = 30\n[classes.b]\nshare = 55\n[classes.c]\nshare = 15\n",
    "placement-bound": "[classes.a]\n[classes.b]\nshare = 2\n[classes.c]\nshare = 7\n",
    "min": ABC + 'min = "15%"\nnode_min = 0\n',
    "max": ABC.replace("share = 60", 'share = 60\nmax = "35%"'),
    "node_min": ABC.replace("share = 30", 'share = 30\nnode_min = "60%"'),
    "split": ABC + '[classes."b/x"]\nmax = "20%"\n[classes."b/y"]\n',
    "removed": "[classes.a]\n[classes.b]\n",
}


def synthetic_recording(nodes: int, minutes: int, *, restless: bool) -> Recording:
    """Each class runs on most nodes. Calm demand follows the day; restless is new every minute."""
    rng = np.random.default_rng(1)
    recorded = []
    for number in range(nodes):
        day = 1 + 0.4 * np.sin(np.arange(minutes) / 1440 * 2 * np.pi)
        demand = rng.random((len(LEAVES), minutes if restless else 1)) ** 2 * 0.6 * CPUS * day
        demand *= rng.random((len(LEAVES), 1)) < 0.7
        usage = demand * np.minimum(1, CPUS / np.maximum(demand.sum(0), 1))
        series = (
            {name: array("f", row) for name, row in zip(LEAVES, each, strict=True) if row.any()}
            for each in (usage, demand)
        )
        capacity = array("f", CPUS - 0.2 * rng.random(minutes))
        recorded.append(NodeMinutes(f"n{number}", f"/r{number // 30}", CPUS, capacity, *series))
    return Recording(0, minutes, recorded, [])


def policy_of(shares: range, bounds: dict[str, str]) -> Policy:
    names = [*dict.fromkeys(leaf.partition("/")[0] for leaf in LEAVES), *LEAVES]
    tables = (
        f'[classes."{name}"]\nshare = {share}\n{bounds.get(name, "")}\n'
        for name, share in zip(names, shares, strict=True)
    )
    return parse_policy("".join(tables), "policy")


def replay(flags: argparse.Namespace) -> None:
    print(f"{flags.nodes} nodes, {flags.minutes} minutes, {flags.processes} processes")
    print(f"{'demand':10} {'policies':16} seconds  largest change, points")
    for demand in ("calm", "restless"):
        recording = synthetic_recording(flags.nodes, flags.minutes, restless=demand == "restless")
        for kind, bounds in (("shares alone", {}), ("with min and max", BOUNDS)):
            policies = policy_of(range(1, 16), bounds), policy_of(range(15, 0, -1), bounds)
            began, leaf_after = time.monotonic(), {name: name for name in LEAVES}
            result = compare_policies(recording, *policies, leaf_after, processes=flags.processes)
            change = max(abs(each["after"] - each["before"]) for each in result["classes"]) * 100
            print(
                f"{demand:10} {kind:16} {time.monotonic() - began:7.1f}  {change:.1f}", flush=True
            )


def predict(flags: argparse.Namespace) -> None:
    plan = make_plan(2, 2, flags.cpus, signals=False, pressure=True)
    print(f"{'policy':16} points off  each class today, predicted, and once applied")
    with scratch_cluster(plan, ABC) as (dev, loads):
        cluster, file = Cluster(dev.folder), dev.folder / "tried.toml"
        for name, places in PLACEMENT.items():
            for place in places:
                loads.start(name, plan.members[int(place)].name)
        loads.wait_until_running()
        for name in flags.chosen:
            time.sleep(SETTLE_S)
            file.write_text(POLICIES[name])
            planned = cluster.plan(file)
            cluster.apply(file)
            time.sleep(2 * SETTLE_S)
            before = loads.used_s()
            time.sleep(AVERAGE_S)
            used = {each: seconds - before[each] for each, seconds in loads.used_s().items()}
            cluster.rollback(1)
            # Every node is full, so each side is taken as parts of its own total.
            rows = [each for each in planned["classes"] if each["name"] in PLACEMENT]
            columns = [{row["name"]: row[key] for row in rows} for key in ("usage", "predicted")]
            parts = {c: [by[c] / sum(by.values()) for by in (*columns, used)] for c in PLACEMENT}
            error = max(abs(predicted - found) for _, predicted, found in parts.values()) * 100
            detail = "   ".join(f"{c} {' '.join(f'{p:.1%}' for p in parts[c])}" for c in parts)
            print(f"{name:16} {error:10.2f}  {detail}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    replaying, predicting = commands.add_parser("replay"), commands.add_parser("predict")
    for flag, default in (("--nodes", 300), ("--minutes", 1440), ("--processes", usable_cores())):
        replaying.add_argument(flag, type=int, default=default)
    accept_any_of(predicting, "POLICY", POLICIES)
    predicting.add_argument("--cpus", type=float, help="of each node, as for `dev up`")
    replaying.set_defaults(run=replay)
    predicting.set_defaults(run=predict)
    flags = parser.parse_args()
    flags.run(flags)


if __name__ == "__main__":
    main()
