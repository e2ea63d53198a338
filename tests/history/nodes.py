"""Nodes whose clocks and counters the test moves, with real files."""

from rackbank.agents.cgroups.counters import CgroupCounter, CpuCounters, used_between
from rackbank.agents.history.billing import BilledClass
from rackbank.agents.history.recorder import CounterSnapshot, HourWriter, UsageInterval
from rackbank.clients.history.totals import UsageTotals
from rackbank.hierarchy.wire.messages import MemberInfo

NOON = 1_800_014_400
"""2027-01-15 12:00 UTC."""
FRACTIONS = {"web": 0.75, "batch": 0.25}


def classify(name):
    return BilledClass(name, FRACTIONS.get(name, 0.0))


class Node:
    def __init__(self, folder, name="n1", location="/r1", cpus=4):
        self.folder, self.info = folder / name, MemberInfo(name, "127.0.0.1:1", location, cpus)
        self.at, self.uptime_s, self.boot = float(NOON), 1000.0, "first"
        self.cgroups, self._newest = {}, 0
        self.start()

    def start(self):
        """The agent starts. Whatever an earlier one hadn't saved is gone."""
        self._last, self._serial = self._snapshot(), 0
        self.writer = HourWriter(self.folder, self.info, self._last)

    def run(self, seconds, **cpus):
        self.at += seconds
        self.uptime_s += seconds
        for name, amount in cpus.items():
            if name not in self.cgroups:
                self._newest += 1
                self.cgroups[name] = [self._newest, 0.0]
            self.cgroups[name][1] += amount * seconds

    def save(self):
        before, self._last = self._last, self._snapshot()
        self._serial += 1
        capacity_s = self.info.cpus * (self._last.uptime_s - before.uptime_s)
        interval = UsageInterval(self._serial, before.uptime_s, self._last, capacity_s)
        interval.add(used_between(before.counters, self._last.counters), classify)
        self.writer.write(interval, classify)

    def work(self, seconds, **cpus):
        for _ in range(seconds // 200):
            self.run(200, **cpus)
            self.save()

    def reboot(self, off_s):
        self.at += off_s
        self.uptime_s, self.boot, self.cgroups, self._newest = 0.0, f"{self.at}", {}, 0

    def rows(self):
        return self.writer.hours.between(0, 2**40, None)[0]

    def _snapshot(self):
        totals = {inode: CgroupCounter(name, s) for name, (inode, s) in self.cgroups.items()}
        counters = {"own": CpuCounters(totals, self._newest)}
        return CounterSnapshot(self.at, self.uptime_s, self.boot, counters)


def accounts_of(rows, by="class"):
    accounts = UsageTotals(by)
    accounts.add(rows)
    return accounts


def seconds_in(rows):
    return {row["name"]: round(row["cpu_hours"] * 3600, 1) for row in accounts_of(rows).rows()}


def gaps_of(node, rows=None):
    """From and to, in seconds after noon, and whether the usage is counted all the same."""
    gaps = accounts_of(rows or node.rows()).gaps(node.info.name, NOON, node.at)
    return [(round(g["since"] - NOON), round(g["until"] - NOON), g["counted"]) for g in gaps]
