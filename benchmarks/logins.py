"""What hundreds of logins cost a real agent, and whether a rush of them leaves anything behind.

python -m benchmarks.logins [steady] [rush] [--seconds 60]

Each login is a slice with two cgroups in it, as under systemd. The users exist only in the agent's
own mount namespace.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Iterator

import psutil

from benchmarks.common import accept_any_of
from benchmarks.rollout import Writes, seconds_until
from rackbank.agents.adoption.settings import ORIGINALS
from rackbank.agents.dev.cluster import interruptible
from rackbank.agents.dev.loads import SPIN
from tests.adoption.existing import SLEEP, Machine, Trial, trial_in, used

LOGINS, BUSY, LOGINS_PER_S = 300, 30, 20
FIRST_UID, USERS = 20_000, 3000
SHARES = {"bio": 60, "chem": 30, "math": 10}
POLICY = "".join(
    f'[classes.{lab}]\nshare = {share}\n[classes."{lab}/{{user}}"]\nmatch.groups = ["{lab}"]\n'
    for lab, share in SHARES.items()
)
SETTLE_S = 15
STOPPED = "sh", "-c", 'kill -STOP $$; exec "$@"', "-"
BRIEF_WORK = "sh", "-c", "i=0; while [ $i -lt 3000 ]; do i=$((i+1)); done; exec sleep 60"


def lab_of(number: int) -> str:
    return [*SHARES][number % len(SHARES)]


def slice_of(number: int) -> str:
    return f"user.slice/user-{FIRST_UID + number}.slice"


def log_in(machine: Machine, number: int, command) -> subprocess.Popen:
    """The process moves itself into the login, as waiting for each move would slow a rush."""
    machine.cgroup(f"{slice_of(number)}/user@{FIRST_UID + number}.service")
    session = machine.cgroup(f"{slice_of(number)}/session-{number}.scope")
    moves = "".join(f"echo $$ > '{folder}/cgroup.procs'; " for folder in session.folders)
    script = f'{moves}exec taskset --cpu-list {machine.cpu} "$@"'
    machine.processes.append(subprocess.Popen(["sh", "-c", script, "-", *command]))
    return machine.processes[-1]


def log_out(machine: Machine, number: int, process: subprocess.Popen) -> float:
    """Returns the CPU time that the login used."""
    process.kill()
    process.wait()
    login = machine.cgroup(slice_of(number))
    used_s = login.usage_s()
    for name in login.children():
        login.child(name).remove()
    assert login.remove()
    return used_s


@contextlib.contextmanager
def server(busy: int) -> Iterator[tuple[Trial, Machine, psutil.Process]]:
    with interruptible(), tempfile.TemporaryDirectory() as folder, trial_in(folder) as trial:
        machine = trial.machine(-1)
        machine.start("user.slice/user-0.slice/session-root.scope", SLEEP)
        trial.set_users({FIRST_UID + n: (f"user{n}", lab_of(n)) for n in range(USERS)})
        commands = (SPIN if number < busy else SLEEP for number in range(LOGINS))
        for process in [log_in(machine, n, [*STOPPED, *each]) for n, each in enumerate(commands)]:
            os.waitpid(process.pid, os.WUNTRACED)
        trial.init(POLICY, "--mode=banking")
        for process in machine.processes:
            process.send_signal(signal.SIGCONT)
        trial.start("n1", machine)
        time.sleep(SETTLE_S)
        yield trial, machine, psutil.Process(trial.agents["n1"].pid)


def steady(seconds: float) -> None:
    with server(BUSY) as (_, machine, agent):
        logins = [machine.cgroup(slice_of(number)) for number in range(LOGINS)]
        with (
            contextlib.closing(Writes(logins[:BUSY])) as to_busy,
            contextlib.closing(Writes(logins[BUSY:])) as to_idle,
        ):
            agent.cpu_percent()
            cpus = used({number: [logins[number]] for number in range(BUSY)}, seconds)
            cost, megabytes = agent.cpu_percent(), agent.memory_info().rss / 1e6
            writes = f"{to_busy.count() / seconds:.2f} a second, and {to_idle.count()} to the idle"
        per_share = sum(cpus.values()) / sum(SHARES.values()) / (BUSY / len(SHARES))
        error = max(abs(each / (per_share * SHARES[lab_of(n)]) - 1) for n, each in cpus.items())
        machine.start(f"{slice_of(BUSY)}/session-{BUSY}.scope", SPIN)
        woken = logins[BUSY]
        waking_s = seconds_until(time.monotonic(), [lambda: woken.weight() != woken.default_weight])
    print(f"{LOGINS} logins, {BUSY} busy: {cost:.2f}% of a core, {megabytes:.1f} MB")
    print(f"worst error: {error:.1%} of a user's own due; writes: {writes}")
    print(f"an idle user who starts work has a weight after {waking_s:.2f} s")


def traces(trial: Trial, agent: psutil.Process) -> dict[str, float]:
    """What a login could leave behind."""
    originals, process = trial.state("n1") / ORIGINALS, f"/proc/{agent.pid}"
    watches = 0
    for info in os.scandir(f"{process}/fdinfo"):
        with contextlib.suppress(FileNotFoundError), open(info) as lines:  # noqa: PTH123
            watches += sum(line.startswith("inotify") for line in lines)
    saved = json.loads(originals.read_text())["originals"] if originals.exists() else []
    return {
        "MB": round(agent.memory_info().rss / 1e6, 1),
        "open files": agent.num_fds(),
        "inotify watches": watches,
        "saved originals": len(saved),
        "classes": len(trial.cluster.shares()["classes"]),
    }


def rush(seconds: float) -> None:
    """Each new user works briefly, and logs out after two seconds."""
    with server(len(SHARES)) as (trial, machine, agent):
        before, began_at, present, used_s = traces(trial, agent), time.monotonic(), deque(), {}
        agent.cpu_percent()
        for count in range(min(round(seconds * LOGINS_PER_S), USERS - LOGINS)):
            time.sleep(max(0.0, began_at + count / LOGINS_PER_S - time.monotonic()))
            present.append((LOGINS + count, log_in(machine, LOGINS + count, BRIEF_WORK)))
            if len(present) > 2 * LOGINS_PER_S:
                number, process = present.popleft()
                used_s[number] = log_out(machine, number, process)
        cost, rate = agent.cpu_percent(), (count + 1) / (time.monotonic() - began_at)
        time.sleep(2)
        used_s |= {number: log_out(machine, number, process) for number, process in present}
        time.sleep(2 * SETTLE_S)
        after = traces(trial, agent)
        rows = json.loads(trial.run("usage", "--json").stdout)["rows"]
    billed_s = {row["name"]: 3600 * row["cpu_hours"] for row in rows}
    own_s = sum(min(s, billed_s.get(f"{lab_of(n)}/user{n}", 0.0)) for n, s in used_s.items())
    print(f"{len(used_s)} logins at {rate:.1f} a second: {cost:.1f}% of a core meanwhile")
    print(f"billed to the user who used it: {own_s:.3f} of {sum(used_s.values()):.3f} CPU-seconds")
    for name, amount in before.items():
        print(f"{name}: {amount} before, {after[name]} after")


if __name__ == "__main__":
    sections = {"steady": steady, "rush": rush}
    parser = argparse.ArgumentParser(description=__doc__)
    accept_any_of(parser, "SECTION", sections)
    parser.add_argument("--seconds", type=float, default=60)
    arguments = parser.parse_args()
    for name in arguments.chosen:
        sections[name](arguments.seconds)
