"""What a `max` costs a short command, and how closely a binding `max` is met, on real agents.

    python -m benchmarks.caps [short] [binding]

Times are the processes' own clocks, which the agents don't read.
"""

import argparse
import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import psutil

from benchmarks import short_command
from benchmarks.common import accept_any_of, print_header, print_row
from rackbank.agents.cgroups.cgroup import Cgroup
from rackbank.agents.cgroups.signal_enforcer import cpu_time_s
from rackbank.agents.dev.cluster import interruptible
from rackbank.agents.dev.loads import SPIN
from tests.adoption.existing import SLEEP, Machine, Trial, trial_in
from tests.real import COMMAND

COMMAND_S, ROUNDS = 0.12, 7
SHORT_CASES = [(0.5, 1), (1.0, 2)]
"""A `max`, and the command's threads."""
SHORT_WAYS = ["exec", "a running unit", "a new unit"]

NODES, WINDOW_S, SETTLE_S = 4, 30, 4
BINDING_CPUS = [0.008, 0.1, 0.5]
BINDING_WAYS = ["exec", "adopted"]


def exec_in(trial: Trial, node: str, name: str, command: Sequence[str]) -> list[str]:
    flags = [f"--cluster={trial.folder}", f"--node={node}", f"--class={name}"]
    return [*COMMAND, "exec", *flags, "--", *command]


def class_table(name: str, cpus: float | None, machines: Sequence[Machine]) -> str:
    cgroups = [f"{machine.path}/{name}-*" for machine in machines]
    return f"[classes.{name}]\nmatch.cgroups = {cgroups}\n" + (f"max = {cpus}\n" if cpus else "")


def timed_in(cgroup: Cgroup | None, command: Sequence[str]) -> float:
    move_in = (lambda: cgroup.add(os.getpid())) if cgroup else None
    return float(subprocess.check_output(command, preexec_fn=move_in))


def short(trial: Trial) -> None:
    """Runs each command with and without a `max` in turn, so both meet the same noise."""
    machine, capped = trial.machine(), {f"capped{i}": case for i, case in enumerate(SHORT_CASES)}
    caps = {"free": None} | {name: cpus for name, (cpus, _) in capped.items()}
    trial.init("".join(class_table(*each, [machine]) for each in caps.items()), "--mode=banking")
    for name in caps:
        machine.start(f"{name}-running", SLEEP)
    trial.start("n1", machine, f"--pin={','.join(map(str, os.sched_getaffinity(0)))}")
    time.sleep(SETTLE_S)
    taken_s, numbers = defaultdict(list), itertools.count()
    for _, way, case in itertools.product(range(ROUNDS), SHORT_WAYS, capped):
        command = [
            sys.executable,
            "-S",
            short_command.__file__,
            str(COMMAND_S),
            str(capped[case][1]),
        ]
        for name in ("free", case):
            if way == "exec":
                seconds = timed_in(None, exec_in(trial, "n1", name, command))
            else:
                unit = "running" if way == "a running unit" else next(numbers)
                seconds = timed_in(machine.cgroup(f"{name}-{unit}"), command)
            taken_s[way, case, name].append(seconds)
        time.sleep(0.2)  # Keeps each class under its `max`.
    print_header("in", "`max`", "threads", "no `max`: median / worst", "with it", "ratio")
    for way, case in itertools.product(SHORT_WAYS, capped):
        both = taken_s[way, case, "free"], taken_s[way, case, case]
        cells = [f"{statistics.median(each):.3f} / {max(each):.3f} s" for each in both]
        ratio = statistics.median(both[1]) / statistics.median(both[0])
        print_row(way, *capped[case], *cells, f"{ratio:.2f}")


def binding(trial: Trial) -> None:
    """Every class gets two busy processes on each node at the same instant."""
    machines = {f"n{index}": trial.machine(index) for index in range(NODES)}
    cases = {f"c{i}": c for i, c in enumerate(itertools.product(BINDING_WAYS, BINDING_CPUS))}
    tables = (class_table(name, cpus, [*machines.values()]) for name, (_, cpus) in cases.items())
    trial.init("".join(tables), "--mode=banking")
    for node, machine in machines.items():
        trial.start(node, machine)
    os.mkfifo(gate := Path(trial.folder, "gate"))
    command = [*SPIN[:2], f"read _ <{gate}; {SPIN[2]}"]
    processes = defaultdict(list)
    with gate.open("r+b", buffering=0):  # They start when this closes.
        for (name, (way, _)), (node, machine) in itertools.product(cases.items(), machines.items()):
            for unit in (f"{name}-1", f"{name}-2"):
                if way == "exec":
                    machine.processes.append(subprocess.Popen(exec_in(trial, node, name, command)))
                else:
                    machine.start(unit, command)
                processes[name].append(psutil.Process(machine.processes[-1].pid))
        while any(each.name() != "sh" for each in itertools.chain(*processes.values())):
            time.sleep(0.1)
        time.sleep(SETTLE_S)
        used_s = [{name: sum(map(cpu_time_s, each)) for name, each in processes.items()}]
    for _ in range(3):
        time.sleep(WINDOW_S)
        used_s.append({name: sum(map(cpu_time_s, each)) for name, each in processes.items()})
    print_header("work", f"`max`, on {NODES} nodes", "off by, in the first 30 s", "second", "third")
    for name, (way, cpus) in cases.items():
        parts = [(b[name] - a[name]) / (cpus * WINDOW_S) for a, b in itertools.pairwise(used_s)]
        print_row(way, cpus, *(f"{part - 1:+.1%}" for part in parts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {"short": short, "binding": binding}
    accept_any_of(parser, "PART", parts)
    for name in parser.parse_args().chosen:
        with interruptible(), contextlib.ExitStack() as cleanup:
            folder = cleanup.enter_context(tempfile.TemporaryDirectory())
            parts[name](cleanup.enter_context(trial_in(folder)))


if __name__ == "__main__":
    main()
