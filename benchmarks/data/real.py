"""Real agents in network namespaces, whose racks have slow uplinks. Files are in the page cache."""

import contextlib
import itertools
import os
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.common import print_header, print_row
from benchmarks.data.common import draw_bars
from rackbank.clients import Cluster, Jobs, Locations, Output
from tests.failures.namespaces import Racks
from tests.real import eventually

M = 1 << 20
ROUNDS = 3


class Rig:
    """A cluster of real agents, in racks with uplinks of the given speed."""

    def __init__(self, cleanup, racks, nodes, uplink):
        self.path = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        places = itertools.product(range(1, racks + 1), range(1, nodes + 1))
        self.nodes = {f"r{rack}n{node}": f"/r{rack}" for rack, node in places}
        self._racks = Racks(self.path, self.nodes, cleanup, uplink)
        self._racks.start(*self.nodes)
        self._racks.steady_seats()
        folder = self._racks.folder.path
        self.jobs, self._locations, self._cluster = Jobs(folder), Locations(folder), Cluster(folder)

    def set_rules(self, rules):
        (self.path / "policy.toml").write_text(Racks.policy + rules)
        self._cluster.apply(self.path / "policy.toml")
        time.sleep(2)

    def make_file(self, node, name, length):
        (path := self.path / "disks" / node / name.replace("/", "-")).parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_bytes(os.urandom(length))
        self.register(path, node, name)
        return path

    def register(self, path, node, name):
        """Under a name that no path has, so that other nodes must ask for it."""
        self._locations.add_blocks(path, name=name, node=node)
        eventually(lambda: self._locations.get_block_info(name))

    def count_lines(self, inputs, **options):
        """Runs `wc -l` as a job. Returns the count, and the seconds until the last result."""
        began = time.monotonic()
        command = ["sh", "-c", 'wc -l <"$RACKBANK_INPUT"']
        job = self.jobs.submit("batch", command, inputs=inputs, memory="256M", **options)["id"]
        assert (ended := self.jobs.wait(job))["state"] == "succeeded", ended
        seconds = time.monotonic() - began
        outputs = (each for each in self.jobs.logs(job) if isinstance(each, Output))
        return sum(int(each.data) for each in outputs), seconds


def scan():
    """Four racks of two nodes, with uplinks of 100 Mbit/s. Each node has four files of 32M."""
    with contextlib.ExitStack() as cleanup:
        rig = Rig(cleanup, 4, 2, 100e6)
        homes = [*rig.nodes] * 4
        files = [rig.make_file(node, f"/first/{n}", 32 * M) for n, node in enumerate(homes)]
        began = time.monotonic()
        counted = subprocess.run(["wc", "-l", *files], capture_output=True, check=True)
        times = {"wc alone": [time.monotonic() - began]}
        methods = ("random", "greedy", "QF")
        for number, method in enumerate(methods * ROUNDS):
            rig.set_rules(f'placement = "{method}"\n')
            for place, (path, node) in enumerate(zip(files, homes, strict=True)):
                rig.register(path, node, f"/scan{number}/{place}")  # So that no cache has it.
            lines, seconds = rig.count_lines(f"/scan{number}")
            assert lines == int(counted.stdout.split()[-2])
            times.setdefault(method, []).append(seconds)
    medians = {name: statistics.median(each) for name, each in times.items()}
    print_header("placement", "median seconds", "each", "against random")
    for name, median in medians.items():
        each = ", ".join(f"{seconds:.2f}" for seconds in times[name])
        print_row(name, f"{median:.2f}", each, f"{medians['random'] / median:.1f}×")
    draw_bars("scan", {"seconds to scan 1G": {name: medians[name] for name in methods}}, "QF")


def read_times(setting, hot_files, seed):
    """Two racks of two nodes, with uplinks of 200 Mbit/s. Tasks in one read 16M from the other."""
    with contextlib.ExitStack() as cleanup:
        rig, rng, times = Rig(cleanup, 2, 2, 200e6), random.Random(seed), []
        rig.set_rules(f"prices = {setting}\n")
        for number in range(16):
            rig.make_file(rng.choice(["r1n1", "r1n2"]), f"/read/{number}", 16 * M)
        for number in range(hot_files):
            rig.make_file(f"r1n{1 + number % 2}", f"/hot/{number}", 128 * M)
        if hot_files:
            hot = {"tasks": 100, "parallel": 1, "cpus": 0.1}
            rig.jobs.submit("batch", ["sleep", "1000"], inputs="/hot", **hot)
            time.sleep(5)
        for number in range(16):
            reader = rng.choice(["r2n1", "r2n2"])
            times.append(rig.count_lines(f"/read/{number}", only=reader, cpus=0.5)[1])
            time.sleep(rng.uniform(0.5, 1.5))
        for job in rig.jobs.latest():
            rig.jobs.cancel(job["id"])
    return times


def prices():
    cases = {"no replication": ("true", 0), "no prices": ("false", 8), "prices": ("true", 8)}
    rounds = [{n: read_times(*case, seed) for n, case in cases.items()} for seed in range(ROUNDS)]
    print_header("", "a read's mean seconds", "in each round", "worst")
    means = {}
    for name in cases:
        times = [seconds for each in rounds for seconds in each[name]]
        means[name] = statistics.mean(times)
        by_round = ", ".join(f"{statistics.mean(each[name]):.2f}" for each in rounds)
        print_row(name, f"{means[name]:.2f}", by_round, f"{max(times):.2f}")
    draw_bars("real-prices", {"a read's mean seconds": means}, "prices")
