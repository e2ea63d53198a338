"""`usage` against the kernel's counters through agent restarts, and the size of a full history.

    python -m benchmarks.history [--seconds 60] [--part 1] [--classes 10 2000]

The first needs root and cgroups. Each of two nodes has adopted work and work that `exec` started.
The second fills a member's files with a week of minutes, and 400 days of hours for itself and for
three others; `--part` shortens both, and lowers the limits on size to match. With 2,000 classes
the whole takes some twenty minutes.
"""

import argparse
import contextlib
import random
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from rackbank.agents.cgroups.cgroup_enforcer import class_cgroups
from rackbank.agents.cgroups.home import HomeCgroup, home_name
from rackbank.agents.dev.loads import DevLoads
from rackbank.agents.history import hours, minutes
from rackbank.agents.history.records import MEASURED, OTHER, UsageRecord
from rackbank.agents.state_folder import read_record
from rackbank.clients import Cluster
from tests.adoption.existing import trial_in
from tests.real import eventually

POLICY = """
[classes.web]
share = 60
match = { cgroups = ["*/web*"] }
[classes.batch]
share = 40
"""
_BEGAN = 1_800_000_000


def through_restarts(
    seconds: float, nodes: int = 2, endings: tuple[int, ...] = (signal.SIGTERM, signal.SIGKILL) * 2
) -> tuple[dict[str, float], dict[str, float], list[dict]]:
    """CPU-seconds by class, by the kernel and by `usage`; and the gaps."""
    step_s = seconds / (2 * len(endings) + 1)
    with tempfile.TemporaryDirectory() as folder, trial_in(folder) as trial:
        trial.init(POLICY)
        machines = {f"n{index + 1}": trial.machine(index) for index in range(nodes)}
        for name, machine in machines.items():
            trial.start(name, machine)
        _await_saves(trial.cluster, machines)
        loads, adopted = DevLoads(trial.folder), []
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(loads.stop)
            for name, machine in machines.items():
                loads.start("batch", name)
                adopted.append((machine, "web", machine.start("web")))
            loads.wait_until_running()
            for turn, ending in enumerate(endings):
                name, machine = list(machines.items())[turn % nodes]
                time.sleep(step_s)
                trial.agents[name].send_signal(ending)
                trial.agents[name].wait()
                # Work that begins while the agent is down must be counted in full.
                adopted.append((machine, f"web{turn}", machine.start(f"web{turn}")))
                time.sleep(step_s)
                trial.start(name, machine)
            time.sleep(step_s)
        for _, _, process in adopted:
            process.kill()
            process.wait()
        kernel = Counter({"web": sum(m.cgroup(path).usage_s() for m, path, _ in adopted)})
        for name in machines:
            record = read_record(trial.state(name))
            home = HomeCgroup.find(home_name(record.cluster_id, name), record.work)
            kernel["batch"] += class_cgroups(home)["batch"].usage_s()
        _await_saves(trial.cluster, machines)
        usage = trial.cluster.usage("2h")
        return (
            kernel,
            {row["name"]: row["cpu_hours"] * 3600 for row in usage["rows"]},
            usage["gaps"],
        )


def _await_saves(cluster: Cluster, nodes: Iterable[str]) -> None:
    """Until every node has saved a period that began after this call."""

    def progress(node: str) -> float:
        minute = cluster.explain_at("web", node, "now")
        return minute["at"] + minute["seconds"]

    for node in nodes:
        before = eventually(partial(progress, node))
        eventually(lambda node=node, before=before: progress(node) > before + 0.75)


def fill(folder: Path, classes: int, part: float) -> dict[str, tuple[int, int, int]]:
    """For each file: its bytes, its records, and the fewest classes that one of them names."""
    rng = random.Random(1)
    names = [f"dept{rng.randrange(40)}/{rng.randbytes(5).hex()}" for _ in range(classes)]

    def record(seconds: int, columns: int) -> UsageRecord:
        amounts = {name: [rng.random() * seconds for _ in range(columns)] for name in names}
        return UsageRecord("/dc1/r1", seconds, 64 * seconds, 60 * seconds, amounts)

    week = minutes.MinuteStore(folder, int(minutes.BYTES_MAX * part))
    minute, count = record(60, 8), int(minutes.MINUTES_KEPT * part)
    for first in range(0, count, 60):
        week.add({_BEGAN + 60 * index: minute for index in range(first, min(first + 60, count))})
    own = hours.HourStore(folder / "hours.db", int(hours.OWN_BYTES_MAX * part))
    copies = hours.HourReplicaStore(folder, int(hours.REPLICAS_BYTES_MAX * part))
    hour = record(3600, 2)
    hour.spans = [(0, 3600, MEASURED)]
    data = hour.encode()
    for store, wards in ((own, 1), (copies, hours.REPLICATED_NODES_MAX)):
        for day in range(int(hours.HOURS_KEPT * part) // 24):
            rows = (
                hours.HourRow(
                    _BEGAN + 3600 * (24 * day + index), f"node{ward:04}", f"{ward:016}", 1, data
                )
                for index in range(24)
                for ward in range(wards)
            )
            with store.database.transaction() as sql:
                store.put(sql, rows)
    found = {}
    for database in (week.database, own.database, copies.database):
        with database.transaction() as sql:
            stored = (
                UsageRecord.decode(data) for (data,) in sql.execute("SELECT data FROM records")
            )
            named = [len(each.classes.keys() - {OTHER}) for each in stored]
        found[database.path.name] = database.path.stat().st_size, len(named), min(named)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="0 leaves the first part out")
    parser.add_argument("--part", type=float, default=1)
    parser.add_argument("--classes", type=int, nargs="*", default=[10, 2000])
    options = parser.parse_args()
    if options.seconds:
        kernel, counted, gaps = through_restarts(options.seconds)
        for name, kernel_s in kernel.items():
            print(
                f"{name}: the kernel {kernel_s:.3f} CPU-seconds, usage {counted[name]:.3f}, "
                f"off by {abs(counted[name] / kernel_s - 1):.4%}"
            )
        print(f"{sum(gap['counted'] for gap in gaps)} gaps were counted from the counters")
    for classes in options.classes:
        with tempfile.TemporaryDirectory() as folder:
            found = fill(Path(folder), classes, options.part)
        print(f"{classes} classes, always busy: {sum(e[0] for e in found.values()) / 1e6:.1f} MB")
        for name, (size, count, named) in found.items():
            print(f"  {name}: {size / 1e6:.1f} MB, {count:,} records, each naming {named} or more")


if __name__ == "__main__":
    main()
