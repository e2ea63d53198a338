"""Starts a case's agents and work, measures what each class gets, and prints a row of the table."""

import contextlib
import os
import time
from collections import Counter
from statistics import fmean

from rackbank.banking.ideal import ideal_allocation
from rackbank.clients import Failure
from rackbank.policy.file import parse_policy
from tests.guest.many_cores.agents import Agents
from tests.guest.many_cores.machine import Threads, UsageMeter
from tests.guest.system import POLICY

SETTLING_PERIODS = 8
WINDOW_PERIODS = 12
PERIODS_PER_QUERY = 3
"""How often the agents are asked for their figures. Each answer costs them CPU time."""
NOISE_POINTS_MAX = 3
"""With more noise than this, a pass would say nothing."""
TOTAL_RANGE = 0.9, 1.03
"""Parts of the total could be right while CPUs stand idle, or while `--cpus` is overrun."""
CAPACITY_ERROR_MAX = 0.1

COLUMNS = "case", "CPUs", "got, %", "ideal, %", "off, points", "demand", "true demand", "result"


def print_row(*cells):
    print("|", " | ".join([*cells[:-1], *[""] * (len(COLUMNS) - len(cells)), cells[-1]]), "|")


def percentages(cpus):
    return {name: 100 * cpus.get(name, 0) / sum(cpus.values()) for name in POLICY}


def points_off(used, ideal):
    """The worst class's distance from its ideal. Both are taken as parts of their totals, since
    the emulated agents use a part of the CPUs."""
    got, due = percentages(used), percentages(ideal)
    return max(abs(got[name] - due[name]) for name in POLICY)


def by_class(amounts):
    return " / ".join(f"{amounts.get(name, 0):.1f}" for name in POLICY)


def share_cells(used, ideal):
    parts = [by_class(percentages(each)) for each in (used, ideal)]
    return f"{used.total():.1f}", *parts, f"{points_off(used, ideal):.2f}"


class Rig:
    """What a case works with. Agents go on running until a case asks for different ones."""

    def __init__(self, cpus, period_s, tolerance_points, tries):
        self.cpus, self.period_s = cpus, period_s
        self.tolerance_points, self._tries = tolerance_points, tries
        self.has_failed = False
        self.agents = None
        self._agents_cleanup = contextlib.ExitStack()
        self._work = {}

    def use_agents(self, flags, prefix=()):
        if not self.agents or (self.agents.flags, self.agents.prefix) != (flags, prefix):
            self.stop_agents()
            self.agents = Agents(self._agents_cleanup, self.period_s, flags, prefix)
            self.agents.wait_until_ready()

    def stop_agents(self):
        self._agents_cleanup.close()
        self.agents = None

    def start_work(self, cleanup, **nodes):
        """Each node has `Threads` by class."""
        work = [(name, node, each) for node in nodes for name, each in nodes[node].items()]
        # The largest comes first, while there are idle CPUs to start its threads on.
        work.sort(key=lambda each: -each[2].count)
        self._work = {self.agents.start_work(cleanup, *each): each for each in work}

    def measure_noise(self, windows):
        """Every CPU has one pinned thread of each class, under weights that systemd sets once.
        Neither rackbank nor the load balancer has a say, so all error is the rig's own."""
        for window, used in enumerate(self._under_fixed_weights("pinned", windows), 1):
            noise = points_off(used, POLICY)
            faults = ["too noisy"] if noise > NOISE_POINTS_MAX else []
            self.report(f"noise, window {window}", share_cells(used, POLICY), faults)
            self.tolerance_points = max(self.tolerance_points, min(noise, NOISE_POINTS_MAX))

    def measure_kernel(self, windows):
        """The same with threads that the load balancer moves: what the kernel alone achieves."""
        for window, used in enumerate(self._under_fixed_weights("busy", windows), 1):
            print_row(f"unpinned, window {window}", *share_cells(used, POLICY), "not judged")

    def _under_fixed_weights(self, pattern, windows):
        with contextlib.ExitStack() as cleanup:
            names = {}
            for name, share in POLICY.items():
                # The kernel divides a weight among CPUs and rounds each part down, so weights of
                # 60/30/10 would give 61.3/29.0/9.7 on 32 CPUs.
                weight = round(share * 10_000)
                scope = ["systemd-run", "--quiet", "--scope", f"--property=CPUWeight={weight}"]
                names[Threads(self.cpus, pattern).start(cleanup, prefix=scope)] = name
            time.sleep(SETTLING_PERIODS * self.period_s)
            for _ in range(windows):
                meter = UsageMeter(names)
                time.sleep(WINDOW_PERIODS * self.period_s)
                yield Counter({names[pid]: cpus for pid, cpus in meter.cpus().items()})

    def judge(self, label, node_cpus):
        """Measures the work that was started last, which must fill `node_cpus` on each node."""
        time.sleep(SETTLING_PERIODS * self.period_s)
        for tries_left in reversed(range(self._tries)):
            cells, faults = self._measure_window(node_cpus)
            if not (faults and tries_left):
                self.report(label, cells, faults)
                return
            print_row(label, *cells, f"again: {', '.join(faults)}")

    def report(self, label, cells, faults):
        print_row(label, *cells, f"FAILED: {', '.join(faults)}" if faults else "ok")
        self.has_failed |= bool(faults)

    def _measure_window(self, node_cpus):
        meter = UsageMeter([*self._work, os.getpid(), *(c.pid for c in self.agents.children)])
        reports = self._watch_window()
        cpus = meter.cpus()

        used, demand, nodes = Counter(), Counter(), {node: [0.0, {}] for node in self.agents.flags}
        for pid, (name, node, threads) in self._work.items():
            used[name] += cpus[pid]
            demand[name] += min(threads.demand, node_cpus)
            nodes[node][0] += cpus[pid]
            nodes[node][1][name] = threads.demand
        policy = parse_policy(self.agents.cluster.policy()["text"], "the policy")
        ideal = ideal_allocation(policy, nodes.values())

        rows = [row for report in reports for row in report["classes"]]
        seen = {name: fmean(r["demand"] for r in rows if r["name"] == name) for name in POLICY}
        capacity, total = fmean(each["capacity"] for each in reports), node_cpus * len(nodes)
        faults = {
            "shares": points_off(used, ideal) > self.tolerance_points,
            "idle CPUs": sum(cpus.values()) < TOTAL_RANGE[0] * total,
            "too many CPUs": used.total() > TOTAL_RANGE[1] * total,
            f"capacity of {capacity:.1f}": abs(capacity - used.total())
            > CAPACITY_ERROR_MAX * total,
        }
        cells = *share_cells(used, ideal), by_class(seen), by_class(demand)
        return cells, [fault for fault, is_found in faults.items() if is_found]

    def _watch_window(self):
        """Waits for one window, and returns what `rackbank shares` showed during it."""
        started_at, reports = time.monotonic(), []
        for periods in range(PERIODS_PER_QUERY, WINDOW_PERIODS + 1, PERIODS_PER_QUERY):
            with contextlib.suppress(Failure):  # A stalled root misses the query's deadline.
                reports.append(self.agents.cluster.shares())
            time.sleep(max(0, started_at + periods * self.period_s - time.monotonic()))
        assert reports, "the agents gave no figures"
        return reports
