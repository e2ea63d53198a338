"""How soon a change is in force on every node, and what adopting 200 units costs.

python -m benchmarks.rollout [changes] [units]

Both go by the kernel's own files, and not by what the agents say.
"""

import argparse
import contextlib
import ctypes
import itertools
import os
import signal
import statistics
import struct
import tempfile
import time
from collections.abc import Callable, Sequence

import psutil

from benchmarks import workloads
from benchmarks.common import accept_any_of
from rackbank.agents.cgroups.cgroup_enforcer import class_cgroups
from rackbank.agents.cgroups.home import HomeCgroup
from rackbank.agents.cluster_folder import EXAMPLE_POLICY
from rackbank.agents.dev.cluster import interruptible
from rackbank.agents.dev.loads import SPIN, scratch_cluster
from rackbank.agents.dev.plan import make_plan
from rackbank.agents.state_folder import read_record
from rackbank.clients import Cluster
from tests.adoption.existing import SLEEP, trial_in, used
from tests.real import rackbank

ROUNDS = 5
UNITS = {"web": 100, "batch": 70, "research": 30}
SHARES = {"web": 0.6, "batch": 0.3, "research": 0.1}
CASES = [
    ("all busy", [UNITS], SPIN, ""),
    ("all busy, on two nodes", [UNITS, {"web": 120, "batch": 80}], SPIN, ""),
    ("a tenth busy, the rest light", [UNITS], workloads.command("requests", 0.002), ""),
    ("a tenth busy, the rest idle", [UNITS], SLEEP, ""),
    ("a tenth busy, the rest idle", [UNITS], SLEEP, 'max = "5%"'),
]
SETTLE_S, WATCH_S = 15, 60


def seconds_until(began_at: float, conditions: Sequence[Callable[[], bool]]) -> float:
    while conditions := [each for each in conditions if not each()]:
        if time.monotonic() - began_at > 30:
            raise SystemExit(f"{len(conditions)} never changed")
        time.sleep(0.02)
    return time.monotonic() - began_at


def changes() -> None:
    """From before the command starts until the last node's weights are the new ones."""
    plan = make_plan(5, 10, None, signals=False, pressure=True)
    with scratch_cluster(plan, EXAMPLE_POLICY) as (dev, loads):
        nodes = []
        for member in plan.members:
            for name in ("web", "batch"):
                loads.start(name, member.name, SLEEP)
            loads.wait_until_running()
            record = read_record(dev.folder / "members" / member.name)
            nodes.append(class_cgroups(HomeCgroup.from_record(record.work, "rackbank-")))

        def timed(ratio: float, *command: object) -> float:
            began_at = time.monotonic()
            rackbank(*command, "--cluster", dev.folder)
            in_force = [
                lambda node=node: abs(node["web"].weight() / node["batch"].weight() - ratio) < 0.05
                for node in nodes
            ]
            taken = seconds_until(began_at, in_force)
            time.sleep(1.3)
            return taken

        taken: dict[str, list[float]] = {}
        for _ in range(ROUNDS):
            for what, ratio, command in [
                ("policy", 3, ("policy", "set", "web", "--share=90")),
                ("mode", 1, ("mode", "observe")),
                ("mode", 3, ("mode", "banking")),
                ("policy", 2, ("policy", "set", "web", "--share=60")),
            ]:
                taken.setdefault(what, []).append(timed(ratio, *command))
        assert len(Cluster(dev.folder).status()["members"]) == 50
    for what, seconds in taken.items():
        print(f"{what}: median {statistics.median(seconds):.2f} s, worst {max(seconds):.2f} s")


def start_units(machine, counts: dict[str, int], rest: Sequence[str]) -> dict[str, list]:
    """Each stops itself, as the rest would start slowly on a CPU that is busy."""
    machine.start("system.slice/ssh.service", SLEEP)
    cgroups: dict[str, list] = {}
    for name, count in counts.items():
        for index in range(count):
            path, command = f"system.slice/{name}@{index}.service", rest if index % 10 else SPIN
            machine.start(path, ["sh", "-c", 'kill -STOP $$; exec "$@"', "-", *command])
            os.waitpid(machine.processes[-1].pid, os.WUNTRACED)
            cgroups.setdefault(name, []).append(machine.cgroup(path))
    return cgroups


def units() -> None:
    """Writes are those of the node that makes the most."""
    policy = "".join(
        f'[classes.{name}]\nshare = {share}\nmatch.units = ["{name}@*"]\n'
        for name, share in SHARES.items()
    )
    print("load | max | writes a second | worst error, points | agent, % of a core | new unit, s")
    for title, places, rest, cap in CASES:
        with interruptible(), tempfile.TemporaryDirectory() as folder, trial_in(folder) as trial:
            machines = [trial.machine(-1 - index) for index in range(len(places))]
            first = machines[0]
            if len(machines) == 1:  # The CPU is to be theirs, as the agent has another.
                first.root.set_weight(first.root.weight_range[1])
            nodes = [start_units(m, each, rest) for m, each in zip(machines, places, strict=True)]
            trial.init(policy + cap, "--mode=banking")
            for process in (each for machine in machines for each in machine.processes):
                process.send_signal(signal.SIGCONT)
            for number, machine in enumerate(machines, 1):
                trial.start(f"n{number}", machine)
            agent = psutil.Process(trial.agents["n1"].pid)
            time.sleep(SETTLE_S)
            cgroups = {name: [c for node in nodes for c in node.get(name, [])] for name in SHARES}
            with contextlib.ExitStack() as cleanup:
                writes = [
                    cleanup.enter_context(contextlib.closing(Writes(itertools.chain(*n.values()))))
                    for n in nodes
                ]
                agent.cpu_percent()
                cpus = used(cgroups, WATCH_S)
                rate, cost = max(each.count() for each in writes) / WATCH_S, agent.cpu_percent()
                cgroups["web"][0].set_weight(cgroups["web"][0].weight())
                assert writes[0].count(), "inotify doesn't see writes here"
            due = {"web": 0.95 * 2 / 3, "batch": 0.95 / 3, "research": 0.05} if cap else SHARES
            error = max(abs(cpus[name] / sum(cpus.values()) - due[name]) for name in due)
            began_at, late = time.monotonic(), first.cgroup("system.slice/web@late.service")
            late_s = seconds_until(began_at, [lambda c=late: c.weight() != c.default_weight])
            print(f"{title} | {cap} | {rate:.2f} | {100 * error:.2f} | {cost:.1f} | {late_s:.2f}")


class Writes:
    """Counts writes to cgroups' files, by inotify."""

    _MODIFIED, _CLOSED_AFTER_WRITING = 0x2, 0x8

    def __init__(self, cgroups) -> None:
        libc = ctypes.CDLL(None)
        self._events = libc.inotify_init1(os.O_NONBLOCK)
        for cgroup in cgroups:
            # With both, the kernel never merges the events of two writes to one file.
            mask = self._MODIFIED | self._CLOSED_AFTER_WRITING
            assert libc.inotify_add_watch(self._events, os.fsencode(cgroup.cpu), mask) > 0

    def count(self) -> int:
        data, writes = b"", 0
        with contextlib.suppress(BlockingIOError):
            while True:
                data += os.read(self._events, 1 << 16)
        offset = 0
        while offset < len(data):
            _, mask, _, length = struct.unpack_from("iIII", data, offset)
            writes += mask == self._CLOSED_AFTER_WRITING
            offset += 16 + length
        return writes

    def close(self) -> None:
        os.close(self._events)


if __name__ == "__main__":
    sections = {"changes": changes, "units": units}
    parser = argparse.ArgumentParser(description=__doc__)
    accept_any_of(parser, "SECTION", sections)
    for name in parser.parse_args().chosen:
        sections[name]()
