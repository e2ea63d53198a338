"""What an idle agent costs, and how soon `status` answers.

    python -m benchmarks.idle [tree] [server] [floor] [status] [--seconds 30]

The policy has templates and past use, and jobs are off in one way and then in the other.
In `tree`, four agents form a tree as `dev up` starts them, and three classes sleep on each.
In `server`, one agent is the whole cluster, and has adopted three users' sleeping logins.
The `floor` is a Trio program that only wakes in each period, and reads the machine's CPU time.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import psutil

from benchmarks.common import accept_any_of, print_header, print_row
from benchmarks.logins import BRIEF_WORK, FIRST_UID, log_in
from rackbank.agents.cgroups.signal_enforcer import cpu_time_s
from rackbank.agents.dev.cluster import interruptible
from rackbank.agents.dev.loads import scratch_cluster
from rackbank.agents.dev.plan import make_plan
from rackbank.clients import Cluster
from tests.adoption.existing import trial_in

POLICY = """\
half_life = "7d"
[classes.web]
[classes.lab]
half_life = "1d"
[classes."lab/{user}"]
match.groups = ["lab"]
"""
JOBS_OFF = {"no `[jobs]`": "", "`enabled = false`": "[jobs]\nenabled = false\n"}
USERS = "ana", "bo", "cy"
WORK_THEN_SLEEP = *BRIEF_WORK[:-1], f"{BRIEF_WORK[-1]}00"
FLOOR = """\
import pathlib, trio
async def main():
    while True:
        await trio.sleep(0.5)
        pathlib.Path("/proc/stat").read_text()
trio.run(main)
"""
SETTLE_S = 10
RUNS = 20


def median_s(command: list[str]) -> float:
    taken = []
    for _ in range(RUNS):
        began = time.monotonic()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        taken.append(time.monotonic() - began)
    return statistics.median(taken)


def costs(pids: list[int], seconds: float) -> list[tuple[str, str]]:
    """Each process's resident memory, and its use of a core."""
    processes = [psutil.Process(pid) for pid in pids]
    time.sleep(SETTLE_S)
    before = [cpu_time_s(each) for each in processes]
    time.sleep(seconds)
    return [
        (f"{each.memory_info().rss / 1e6:.1f}", f"{(cpu_time_s(each) - used_s) / seconds:.2%}")
        for each, used_s in zip(processes, before, strict=True)
    ]


def watch(cluster: Cluster, case: str, seconds: float) -> None:
    status = cluster.status()
    pids = {member["name"]: member["pid"] for member in status["members"]}
    for name, cost in zip(pids, costs([*pids.values()], seconds), strict=True):
        seats = [each["domain"] for each in status["managers"] if each["member"] == name]
        print_row(case, name, " ".join(seats), *cost)


def watch_floor(seconds: float) -> None:
    with subprocess.Popen([sys.executable, "-c", FLOOR]) as floor:
        try:
            print_row("", "the floor", "", *costs([floor.pid], seconds)[0])
        finally:
            floor.kill()


def tree(case: str, seconds: float) -> None:
    # Jobs are on in a dev cluster, unless its policy turns them off.
    plan = replace(make_plan(2, 2, None, signals=False, pressure=True), jobs=bool(JOBS_OFF[case]))
    with scratch_cluster(plan, POLICY + JOBS_OFF[case]) as (dev, loads):
        for member in plan.members:
            for name in ("web", "lab/ana", "lab/bo"):
                loads.start(name, member.name, WORK_THEN_SLEEP)
        loads.wait_until_running()
        watch(Cluster(dev.folder), case, seconds)


def server(case: str, seconds: float) -> None:
    with interruptible(), tempfile.TemporaryDirectory() as folder, trial_in(folder) as trial:
        machine = trial.machine(-1)
        trial.set_users({FIRST_UID + number: (name, "lab") for number, name in enumerate(USERS)})
        trial.init(POLICY + JOBS_OFF[case], "--mode=banking")
        trial.start("server", machine)
        for number in range(len(USERS)):
            log_in(machine, number, WORK_THEN_SLEEP)
        watch(trial.cluster, case, seconds)


def time_status() -> None:
    with scratch_cluster(make_plan(2, 2, None, signals=False, pressure=True), POLICY) as (dev, _):
        rackbank = str(Path(sys.executable).with_name("rackbank"))
        status_s = median_s([rackbank, "status", f"--cluster={dev.folder}"])
    python_s = median_s([sys.executable, "-c", "pass"])
    print(f"\nrackbank status: {status_s:.3f} s; starting Python alone: {python_s:.3f} s")


def main() -> None:
    sections = {"tree": tree, "server": server}
    parser = argparse.ArgumentParser(description=__doc__)
    accept_any_of(parser, "SECTION", [*sections, "floor", "status"])
    parser.add_argument("--seconds", type=float, default=30)
    arguments = parser.parse_args()
    print_header("jobs", "agent", "manages", "MB resident", "of a core")
    for name, section in sections.items():
        for case in JOBS_OFF if name in arguments.chosen else ():
            section(case, arguments.seconds)
    if "floor" in arguments.chosen:
        watch_floor(arguments.seconds)
    if "status" in arguments.chosen:
        time_status()


if __name__ == "__main__":
    main()
