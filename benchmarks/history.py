"""`usage` against the kernel's counters through agent restarts, and the size of a full history.

    python -m benchmarks.history [--seconds 60] [--part 1] [--classes 10/10 300/300] [--servers 50]

The first needs root and cgroups. Each of two nodes has adopted work and work that `exec` started.
The second fills a member's files with a week of minutes, and 430 days of hours for itself and for
three others; `--part` shortens both, and lowers the limits on size to match. 1000/10000 means that
1,000 users are busy on the node in each hour, of 10,000 in all; a tenth of the busy ones change
every hour. Each month's bills by user, in three time zones, are then read from the replicas alone.
"""

import argparse
import contextlib
import itertools
import math
import random
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path

from rackbank.agents.cgroups.cgroup_enforcer import class_cgroups
from rackbank.agents.cgroups.home import HomeCgroup, home_name
from rackbank.agents.dev.loads import DevLoads
from rackbank.agents.history import hours, minutes
from rackbank.agents.history.coarsening import SHARDS_MAX
from rackbank.agents.history.database import HistoryDatabase
from rackbank.agents.history.records import MEASURED, OTHER, UsageRecord
from rackbank.agents.state_folder import read_record
from rackbank.clients import Cluster
from rackbank.clients.history.totals import UsageTotals
from tests.adoption.existing import trial_in
from tests.real import eventually

POLICY = """
[classes.web]
share = 60
match = { cgroups = ["*/web*"] }
[classes.batch]
share = 40
"""
BEGAN = 1_800_000_000
_DIFFERENT_HOURS = 499
_SUMMED_FROM_CLASSES = 200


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
    """The worst relative error in any class's total."""


def busy_hours(busy: int, known: int, count: int) -> Iterator[tuple[int, UsageRecord]]:
    """Hours of users in 12 labs. They repeat, so that each needs to be made only once."""
    rng, made = random.Random(1), []
    names = [f"lab{rng.randrange(12)}/{rng.randbytes(5).hex()}" for _ in range(known)]
    for _ in range(min(count, _DIFFERENT_HOURS)):
        for _ in range(busy // 10):
            one, other = rng.randrange(busy), rng.randrange(known)
            names[one], names[other] = names[other], names[one]
        amounts = {name: [(s := rng.random() * 3600), s * rng.random()] for name in names[:busy]}
        record = UsageRecord("/dc1/r1", 3600, 64 * 3600, 3600 * rng.uniform(60, 64), amounts)
        record.spans = [(0, 3600, MEASURED)]
        record.owned = {"*/{user}": {name: each[0] for name, each in amounts.items()}}
        made.append(record)
    return zip(range(BEGAN, BEGAN + 3600 * count, 3600), itertools.cycle(made))


def usage_in(source: Iterable[tuple[int, UsageRecord]]) -> Counter[str]:
    """CPU-seconds by class, in some of `busy_hours`."""
    records, used_s = [record for _, record in source], Counter[str]()
    repeats = Counter(map(id, records))
    for record in {id(each): each for each in records}.values():
        for name, amounts in record.classes.items():
            used_s[name] += amounts[0] * repeats[id(record)]
    return used_s


def fill(folder: Path, busy: int, known: int, part: float) -> dict[str, FileContents]:
    """Fills a member's three files. The replicas follow the node's own file day by day."""
    week = minutes.MinuteStore(folder, int(minutes.BYTES_MAX * part))
    minute_s = _fill_minutes(week, busy, known, int(minutes.MINUTES_KEPT * part))
    own = hours.OwnHourStore(folder, part)
    copies = hours.HourReplicaStore(folder, int(hours.REPLICAS_BYTES_MAX * part))
    wards, serial = hours.REPLICATED_NODES_MAX, 0
    source = [*busy_hours(busy, known, _hours_in(part))]
    encoded = {id(record): record.encode() for _, record in source[:_DIFFERENT_HOURS]}
    for first in range(0, len(source), 24):
        with own.database.transaction() as sql:
            for hour, record in source[first : first + 24]:
                own.put(sql, [hours.HourRow(hour, "node0000", "0" * 16, hour, encoded[id(record)])])
        while (page := own.changed_after(serial))[0]:
            rows, serial = page
            with copies.database.transaction() as sql:
                copies.put(
                    sql, (r._replace(node=f"node{w:04}") for w in range(wards) for r in rows)
                )
    used_s = usage_in(source)
    return {
        "minutes.db": _contents(week.database, minute_s),
        "hours.db": _contents(own.database, used_s),
        "copies.db": _contents(copies.database, {n: s * wards for n, s in used_s.items()}),
    }


def _fill_minutes(week: minutes.MinuteStore, busy: int, known: int, count: int) -> Counter[str]:
    """Returns the usage by class. To save time, minutes that can't stay apart come as sums."""
    rng, used_s = random.Random(1), Counter[str]()
    for hour, record in busy_hours(busy, known, math.ceil(count / 60)):
        left = count - (hour - BEGAN) // 60
        length = 5 if busy >= _SUMMED_FROM_CLASSES and left > 120 else 1
        minute = UsageRecord("/dc1/r1", *(each * 60 * length for each in (1, 64, 60)))
        minute.classes = {name: [rng.random() * 60 for _ in range(8)] for name in record.classes}
        minute.summed_minutes = length if length > 1 else 0
        starts = range(hour, hour + 60 * min(60, left), 60 * length)
        week.add(dict.fromkeys(starts, minute))
        used_s.update({name: each[0] * len(starts) for name, each in minute.classes.items()})
    return used_s


def _hours_in(part: float) -> int:
    return int(hours.HOURS_KEPT * part) // 24 * 24


def _contents(database: HistoryDatabase, used_s: dict[str, float]) -> FileContents:
    found, kept_s = FileContents(database.path.stat().st_size), Counter[str]()
    with database.transaction() as sql:
        for (data,) in sql.execute("SELECT data FROM records"):
            record = UsageRecord.decode(data)
            kept_s.update({name: amounts[0] for name, amounts in record.classes.items()})
            found.records += 1
            found.unsummed += not (record.summed_in or record.summed_since or record.summed_minutes)
    found.other = kept_s[OTHER] / kept_s.total()
    found.error = max((abs(kept_s[name] / s - 1) for name, s in used_s.items()), default=0.0)
    return found


def bills(folder: Path, since: int, until: int, servers: int) -> dict[str, float]:
    """CPU-seconds by user, for so many lost nodes that each had the hours of one replica."""
    copies, rows, start = hours.HourReplicaStore(folder), [], since - 3600 * SHARDS_MAX
    while start < until:
        page, start = copies.between(start, until, "node0000")
        rows += page
    totals = UsageTotals("user", since)
    totals.add(row._replace(node=f"n{index}") for row in rows for index in range(servers))
    return {row["name"]: row["cpu_hours"] * 3600 for row in totals.rows()}


def print_bills(folder: Path, busy: int, known: int, part: float, servers: int) -> None:
    """Compares every whole month's bills with the usage that `fill` recorded."""
    source, errors, spans = [*busy_hours(busy, known, _hours_in(part))], [], []
    for zone in ("+14:00", "-08:00", "+01:00"):
        firsts = (f"{2027 + month // 12}-{month % 12 + 1:02}-01T00:00{zone}" for month in range(24))
        starts = (int(datetime.fromisoformat(each).timestamp()) for each in firsts)
        spans = [*itertools.pairwise(each for each in starts if BEGAN <= each <= source[-1][0])]
        for since, until in spans:
            billed_s = bills(folder, since, until, 1)
            used_s = usage_in(each for each in source if since <= each[0] < until)
            errors += (abs(billed_s.get(n.split("/")[1], 0) / s - 1) for n, s in used_s.items())
    if spans:
        began_s = time.process_time()
        users = len(bills(folder, *spans[0], servers))
        print(
            f"  {len(spans)} months' bills: worst user off by {max(errors):.1e}; one month of "
            f"{users:,} users on {servers} servers takes {time.process_time() - began_s:.1f} s"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="0 leaves the first part out")
    parser.add_argument("--part", type=float, default=1)
    parser.add_argument("--classes", nargs="*", default=["10/10", "300/300", "1000/10000"])
    parser.add_argument("--servers", type=int, default=50)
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
            size = sum(each.size for each in found.values())
            print(f"{busy} users busy of {known}: {size / 1e6:.1f} MB")
            for name, each in found.items():
                print(
                    f"  {name}: {each.size / 1e6:.1f} MB, {each.records:,} records, "
                    f"{each.unsummed:,} not summed, {each.other:.1%} as {OTHER}, "
                    f"worst class off by {each.error:.1e}"
                )
            print_bills(Path(folder), busy, known, options.part, options.servers)


if __name__ == "__main__":
    main()
