"""`usage` against the kernel's counters through agent restarts, and the size of a full history.

    python -m benchmarks.history [--seconds 60] [--part 1] [--classes 10/10 300/5000]

The first needs root and cgroups. Each of two nodes has adopted work and work that `exec` started.
The second fills a member's files with a week of minutes, and 400 days of hours for itself and for
three others; `--part` shortens both, and lowers the limits on size to match. 300/5000 means that
300 classes are busy in each hour, of 5,000 in all; a tenth of the busy ones change every hour.
"""

import argparse
import contextlib
import itertools
import random
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rackbank.agents.cgroups.cgroup_enforcer import class_cgroups
from rackbank.agents.cgroups.home import HomeCgroup, home_name
from rackbank.agents.dev.loads import DevLoads
from rackbank.agents.history import hours, minutes
from rackbank.agents.history.database import HistoryDatabase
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


@dataclass
class FileContents:
    """What one history file holds."""

    size: int
    records: int = 0
    unsummed: int = 0
    """The records that have their own minute's or hour's classes, and no other's."""
    other: float = 0.0
    """The part of all usage that is summed as (other)."""
    error: float = 0.0
    """For hours, the worst relative error in any class's total."""


def busy_hours(busy: int, known: int, count: int) -> Iterator[tuple[int, UsageRecord]]:
    rng = random.Random(1)
    names = [f"dept{rng.randrange(40)}/{rng.randbytes(5).hex()}" for _ in range(known)]
    for index in range(count):
        for _ in range(busy // 10):
            one, other = rng.randrange(busy), rng.randrange(known)
            names[one], names[other] = names[other], names[one]
        amounts = {name: [(s := rng.random() * 3600), s * rng.random()] for name in names[:busy]}
        record = UsageRecord("/dc1/r1", 3600, 64 * 3600, 3600 * rng.uniform(60, 64), amounts)
        record.spans = [(0, 3600, MEASURED)]
        yield _BEGAN + 3600 * index, record


def fill(folder: Path, busy: int, known: int, part: float) -> dict[str, FileContents]:
    """Fills a member's three files. The replicas follow the node's own file day by day."""
    rng = random.Random(1)
    names = next(busy_hours(busy, known, 1))[1].classes
    minute = UsageRecord("/dc1/r1", 60, 64 * 60, 60 * 60)
    minute.classes = {name: [rng.random() * 60 for _ in range(8)] for name in names}
    week = minutes.MinuteStore(folder, int(minutes.BYTES_MAX * part))
    count = int(minutes.MINUTES_KEPT * part)
    for first in range(0, count, 60):
        week.add({_BEGAN + 60 * index: minute for index in range(first, min(first + 60, count))})
    own = hours.OwnHourStore(folder, part)
    copies = hours.HourReplicaStore(folder, int(hours.REPLICAS_BYTES_MAX * part))
    days, wards = int(hours.HOURS_KEPT * part) // 24, hours.REPLICATED_NODES_MAX
    source, used_s, serial = busy_hours(busy, known, 24 * days), Counter[str](), 0
    for _ in range(days):
        with own.database.transaction() as sql:
            for hour, record in itertools.islice(source, 24):
                used_s.update({name: amounts[0] for name, amounts in record.classes.items()})
                own.put(sql, [hours.HourRow(hour, "node0000", "0" * 16, hour, record.encode())])
        while (page := own.changed_after(serial))[0]:
            rows, serial = page
            with copies.database.transaction() as sql:
                copies.put(
                    sql, (r._replace(node=f"node{w:04}") for w in range(wards) for r in rows)
                )
    return {
        "minutes.db": _contents(week.database, {}),
        "hours.db": _contents(own.database, used_s),
        "copies.db": _contents(copies.database, {n: s * wards for n, s in used_s.items()}),
    }


def _contents(database: HistoryDatabase, used_s: dict[str, float]) -> FileContents:
    found, kept_s = FileContents(database.path.stat().st_size), Counter[str]()
    with database.transaction() as sql:
        for (data,) in sql.execute("SELECT data FROM records"):
            record = UsageRecord.decode(data)
            kept_s.update({name: amounts[0] for name, amounts in record.classes.items()})
            found.records += 1
            found.unsummed += not (record.summed_in or record.summed_since)
    found.other = kept_s[OTHER] / kept_s.total()
    found.error = max((abs(kept_s[name] / s - 1) for name, s in used_s.items()), default=0.0)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="0 leaves the first part out")
    parser.add_argument("--part", type=float, default=1)
    parser.add_argument("--classes", nargs="*", default=["10/10", "300/5000"])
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
        busy, known = map(int, classes.split("/"))
        with tempfile.TemporaryDirectory() as folder:
            found = fill(Path(folder), busy, known, options.part)
        print(f"{busy} classes busy of {known}: {sum(e.size for e in found.values()) / 1e6:.1f} MB")
        for name, each in found.items():
            error = "" if name == "minutes.db" else f", worst class off by {each.error:.1e}"
            print(
                f"  {name}: {each.size / 1e6:.1f} MB, {each.records:,} records, "
                f"{each.unsummed:,} not summed, {each.other:.1%} as {OTHER}{error}"
            )


if __name__ == "__main__":
    main()
