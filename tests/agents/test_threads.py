"""Demand from a cgroup's counters and threads, on a fake /proc and a fake cgroup tree."""

import os
import shutil

import pytest
from pytest import approx  # noqa: PT013

from rackbank.agents.cgroups import threads
from rackbank.agents.cgroups.cgroup import Cgroup
from rackbank.agents.cgroups.meters import QUIET_PERIODS, CgroupMeter, MeterContext
from rackbank.banking.measure import CpuRates, NodeUse, reading_of

FIRST_TID = 5_000_000  # Above any real thread's, whose affinity would count.


class Work:
    """A cgroup on a node of 128 CPUs. Each `period` is a second in which some threads were busy."""

    def __init__(self, path, kernel, context=None):
        self.proc, self.folder, self.kernel = path / "proc", path / "cgroup", kernel
        self.folder.mkdir(parents=True)
        self.counts, self.used, self.pressure = {}, 0.0, 0.0
        self.list([])
        self.write_cgroup()
        self.context = context or MeterContext(frozenset(range(128)), proc=str(self.proc))
        self.meter = CgroupMeter(Cgroup(2, *[str(self.folder)] * 3), self.context)

    def list(self, numbers, beneath=""):
        (self.folder / beneath).mkdir(exist_ok=True)
        listed = "\n".join(str(FIRST_TID + number) for number in numbers)
        (self.folder / beneath / "cgroup.threads").write_text(listed)
        for number in set(numbers) - self.counts.keys():
            self.advance(number, 0, 0, "S")

    def advance(self, number, ran, waited, state, *, booked=True):
        total_ran, total_waited, sleeps = self.counts.get(number, (0, 0, 0))
        counts = total_ran + ran, total_waited + waited * booked, sleeps + (ran + waited < 1)
        ran, waited, sleeps = self.counts[number] = counts
        task = self.proc / "{0}/task/{0}".format(FIRST_TID + number)
        task.mkdir(parents=True, exist_ok=True)
        status = f"\nState:\t{state} (x)\nvoluntary_ctxt_switches:\t{sleeps}\nnonvoluntary: 9\n"
        (task / "status").write_bytes(b"Name:\t\xff" + status.encode())
        if self.kernel == "no schedstat":
            (task / "stat").write_text(f"1 (a) b) {state} {'0 ' * 10}{ran * 100:.0f} 0 0")
        else:
            (task / "schedstat").write_text(f"{ran * 1e9:.0f} {waited * 1e9:.0f} 1\n")

    def write_cgroup(self):
        (self.folder / "cpu.stat").write_text(f"usage_usec {self.used * 1e6:.0f}\n")
        if self.kernel == "pressure":
            total = f"total={self.pressure * 1e6:.0f}"
            (self.folder / "cpu.pressure").write_text(f"some {total}\nfull {total}\n")

    def period(self, busy, ran, waited, state="R", *, pressure=0.01, unseen=0, throttled=0, **how):
        """The default pressure is low, as the kernel's is for threads that move among CPUs."""
        for number in busy:
            self.advance(number, ran, waited, state, **how)
        self.used += ran * len(busy) + unseen
        self.pressure += pressure
        self.write_cgroup()
        self.context.budget.start_period(len(self.context.cpu_ids))
        return self.meter.rates(1.0, throttled)

    def periods(self, count, *arguments, **options):
        return [self.period(*arguments, **options) for _ in range(count)]


@pytest.fixture(params=["pressure", "no pressure", "no schedstat"])
def work(request, tmp_path):
    return Work(tmp_path, request.param)


@pytest.fixture
def reads(monkeypatch):
    paths, read = [], threads._read_bytes
    monkeypatch.setattr(threads, "_read_bytes", lambda path: paths.append(path) or read(path))
    return paths


def on_a_full_node(rates):
    return reading_of(rates, NodeUse(capacity=128, used=128, busy=128))


@pytest.mark.parametrize(("count", "ran"), [(1, 0.5), (3, 0.92), (32, 0.4), (100, 0.1)])
def test_threads_that_never_sleep_want_a_cpu_each_from_the_first_period(work, count, ran):
    work.list(range(count))
    for rates in work.periods(3, range(count), ran, 1 - ran):
        assert (rates.demand, rates.runnable) == approx((count, count), rel=0.04)
        assert on_a_full_node(rates).needy


def test_threads_that_get_all_that_they_can_use_are_content(work):
    work.list(range(5))
    reading = on_a_full_node(work.periods(3, range(3), 1, 0, pressure=0)[-1])
    assert (reading.demand, reading.runnable, reading.needy) == (3, 3, False)


def test_many_threads_that_seldom_run_are_starved_before_any_wait_is_booked(work):
    work.list(range(150))
    for rates in work.periods(2, range(150), 0, 1, unseen=0.01, pressure=1, booked=False):
        reading = on_a_full_node(rates)
        assert (reading.demand, reading.runnable, reading.starved) == (approx(128), 128, True)


def test_a_class_that_gets_no_cpu_at_all_is_found_starved(work):
    work.list([0])
    work.context.is_busy = True
    rates = work.periods(QUIET_PERIODS + 1, [0], 0, 1, pressure=1, booked=False)[-1]
    assert (rates.demand, on_a_full_node(rates).starved) == (1, True)


@pytest.mark.parametrize("state", ["S", "R"], ids=["seen asleep", "always seen awake"])
@pytest.mark.parametrize("kernel", ["pressure", "no pressure"])
def test_light_threads_that_wake_together_want_little_more_than_they_use(tmp_path, kernel, state):
    work = Work(tmp_path, kernel)
    work.list(range(16))
    for rates in work.periods(4, range(16), 0.005, 0.07, state, pressure=0.06)[1:]:
        assert rates.demand == approx(0.086, abs=0.002)
        assert not on_a_full_node(rates).starved


def test_work_that_passes_from_thread_to_thread_wants_a_whole_cpu(tmp_path):
    work = Work(tmp_path, "no pressure")
    work.list(range(20))
    for turn in range(3):
        work.advance(turn, 0.025, 0.025, "R")
        rates = work.period(set(range(20)) - {turn}, 0.025, 0.025, "S", unseen=0.025)
        assert rates.demand == approx(1)


def test_short_lived_processes_want_as_many_cpus_as_are_runnable(work):
    for first in range(1, 25, 8):
        work.list([0, *range(first, first + 8)])
        assert work.period(range(first, first + 8), 0.001, 0.003, unseen=2).demand == approx(8)
        for number in range(first, first + 8):
            shutil.rmtree(work.proc / str(FIRST_TID + number))


def test_a_few_busy_threads_among_many_are_found_and_never_look_content(work, reads):
    work.list(range(500))
    busy = [101, 302, 403]
    seen = work.periods(8, busy, 0.25, 0.75)
    assert all(on_a_full_node(rates).starved for rates in seen)
    assert seen[-1].demand == approx(3, rel=0.05)
    reads.clear()
    work.period(busy, 0.25, 0.75)
    assert len([path for path in reads if path.endswith("status")]) <= 2 * threads.SAMPLE_SIZE


def test_threads_are_read_from_every_cgroup_beneath(work):
    for number in range(100):
        work.list([number], beneath=f"lease-{number}")
    seen = work.periods(4, range(100), 0.2, 0.8)
    assert all(on_a_full_node(rates).starved for rates in seen)
    assert seen[-1].demand == approx(100, rel=0.05)


def test_a_throttled_class_wants_what_its_threads_could_use(work):
    work.list(range(4))
    for rates in work.periods(3, range(4), 0.25, 0.75, throttled=3, pressure=0.75):
        assert rates.demand == approx(4)


def test_an_affinity_bounds_demand(work, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda tid: {4, 5})
    work.list(range(8))
    reading = on_a_full_node(work.periods(2, range(8), 0.25, 0.75)[-1])
    assert (reading.demand, reading.runnable, reading.needy) == (2, 2, False)


def test_an_idle_cgroups_threads_are_never_read(work, reads):
    work.list(range(10))
    work.periods(2 * QUIET_PERIODS, [], 0, 0, pressure=0)
    assert not reads


def test_many_busy_cgroups_take_turns_within_the_nodes_budget(tmp_path, reads):
    context = MeterContext(frozenset(range(2)), proc=str(tmp_path / "proc"))
    works = [Work(tmp_path / str(index), "no pressure", context) for index in range(40)]
    for index, work in enumerate(works):
        work.proc = tmp_path / "proc"
        work.list(range(4 * index, 4 * index + 4))
    for _ in range(4):
        reads.clear()
        context.budget.start_period(2)
        demands = []
        for work in works:
            for number in work.counts:
                work.advance(number, 0.005, 0.995, "R")
            work.used += 0.02
            work.write_cgroup()
            demands.append(work.meter.rates(1.0).demand)
        assert len(reads) <= 2 * threads.NODE_THREADS_RANGE[0]
    assert demands == approx([4] * 40)


def test_threads_that_wait_only_for_each_other_are_not_short_of_cpu():
    reading = reading_of(CpuRates(0.4, 0.6, 1), NodeUse(capacity=1, used=0.4, busy=0.4))
    assert (reading.demand, reading.needy) == (0.4, False)


def test_a_class_that_has_nearly_all_of_a_node_is_needy_only_beside_a_rival():
    rates = CpuRates(126, 500, 128)
    assert reading_of(rates, NodeUse(capacity=128, used=128, busy=128)).needy
    assert not reading_of(rates, NodeUse(capacity=126.5, used=126, busy=127.5)).needy
