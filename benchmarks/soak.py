"""Twenty minutes of shifting load, users, jobs, policy changes and kills: does anything pile up?

    python -m benchmarks.soak     # as root

After each round the cluster is let come to rest, and is measured. One member is never killed,
since a restart would hide a leak. Seats drift to it, so it soon does the most. Jobs come fast
enough to fill each holder's store of finished ones in the first half. The second half is judged.
"""

import contextlib
import itertools
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.common import print_header, print_row
from benchmarks.failures.real import await_whole_tree
from rackbank.agents.cluster_folder import EXAMPLE_POLICY, ClusterFolder
from rackbank.agents.dev.cluster import DevCluster
from rackbank.agents.dev.loads import DevLoads, scratch_cluster
from rackbank.agents.dev.plan import make_plan
from rackbank.clients import Cluster, Failure, Jobs
from rackbank.clients.work.jobs import FINAL_STATES
from tests.real import COMMAND, cgroups_of

ROUNDS, ROUND_S = 10, 120
REST_S, LAST_REST_S = 8, 70
"""A user's empty cgroup stays for a minute, so those are counted only after the last rest."""
CLASSES = ("web", "batch", "research")
POLICY = f"""half_life = "1m"
{EXAMPLE_POLICY}
[classes.people]
[classes."people/{{user}}"]
"""
VISIT = ["timeout", "0.3", "sha256sum", "/dev/zero"]
TIMED_OUT = 124
SPARED = "r2n2"
FOREVER = f"86400.{os.getpid()}"
"""A sleep that outlasts the soak, and that can be told from any other process."""
JOBS: list[tuple[list[str], dict[str, Any], str]] = [
    (["true"], {}, "succeeded"),
    (["true"], {"tasks": 20, "parallel": 1}, "succeeded"),
    (["seq", "300"], {"tasks": 2}, "succeeded"),
    (["sh", "-c", f"sleep {FOREVER} &"], {}, "succeeded"),
    (["sleep", "0.1"], {"tasks": 2, "together": True}, "succeeded"),
    (["true"], {"inputs": [__file__]}, "succeeded"),
    (["false"], {"retries": 1}, "failed"),
    (["sleep", FOREVER], {"time_limit": 0.1}, "failed"),
    (["sleep", FOREVER], {}, "cancelled"),
]


class Sample(NamedTuple):
    agent_mb: float
    helpers_mb: float
    open_files: int
    """Those three are of the spared agent. Its helpers are its spawner and its solver."""
    cgroups: int
    strays: int
    """Tasks, and leases' files and cgroups, of which a cluster at rest has none."""
    jobs_kb: int
    other_kb: int
    archive_kb: int
    """Policies, usage, events and logs, which are meant to grow."""


MARGINS = {
    "agent_mb": 2.0,
    "helpers_mb": 2.0,
    "open_files": 4,
    "cgroups": 0,
    "jobs_kb": 500,
    "other_kb": 100,
    "archive_kb": 1000,
}
"""By how much the second half's peak may pass the first's."""
REFUSED_PART_MAX = 0.2
ARCHIVES = {"history", "documents", "events.json", "agent.log"}


class Soak:
    def __init__(self, dev: DevCluster, loads: DevLoads) -> None:
        self.dev, self.loads = dev, loads
        self.cluster, self.jobs = Cluster(dev.folder), Jobs(dev.folder)
        self.names = [member.name for member in dev.plan().members]
        self.expected: dict[str, str] = {}
        self.user_numbers = itertools.count()
        self.done: Counter[str] = Counter()
        self.refused: Counter[str] = Counter()

    def play_round(self) -> None:
        until = time.monotonic() + ROUND_S
        pauses_s = {
            self.shift_load: 8.0,
            self.submit_job: 0.15,
            self.visit: 1.0,
            self.change_policy: 10.0,
            self.kill_agent: 15.0,
            self.look: 2.0,
        }
        with ThreadPoolExecutor(len(pauses_s)) as pool:
            for each in [pool.submit(self.repeat, *step, until) for step in pauses_s.items()]:
                each.result()
        self.loads.stop()
        await_whole_tree(self.dev)
        while self.expected:
            job, state = self.expected.popitem()
            ended = self.jobs.wait(job, timeout=120)
            assert ended["state"] == state, ended
        for unacknowledged in self.jobs.latest():  # Its member died between storing and answering.
            if unacknowledged["state"] not in FINAL_STATES:
                self.jobs.cancel(unacknowledged["id"])
        time.sleep(REST_S)

    def repeat(self, step: Callable[[], None], pause_s: float, until: float) -> None:
        while time.monotonic() < until:
            try:
                step()
                self.done[step.__name__] += 1
            except Failure:  # The member that was asked has just been killed, or the root has.
                self.refused[step.__name__] += 1
            time.sleep(max(0.0, min(random.uniform(0, 2 * pause_s), until - time.monotonic())))

    def shift_load(self) -> None:
        self.loads.stop()
        for node in filter(self.dev.pid, random.sample(self.names, 2)):
            for name in random.sample(CLASSES, 2):
                self.loads.start(name, node)

    def submit_job(self) -> None:
        command, flags, state = random.choice(JOBS)
        job = self.jobs.submit(random.choice(CLASSES), command, cpus=0.03, **flags)["id"]
        self.expected[job] = state
        while state == "cancelled":
            try:
                self.jobs.cancel(job)
                return
            except Failure:
                time.sleep(0.5)

    def visit(self) -> None:
        """A user who has never been seen runs a command and a job, and never returns."""
        name = f"people/u{next(self.user_numbers)}"
        node = random.choice([*filter(self.dev.pid, self.names)])
        flags = [f"--cluster={self.dev.folder}", f"--class={name}", f"--node={node}"]
        done = subprocess.run([*COMMAND, "exec", *flags, "--", *VISIT], capture_output=True)
        if done.returncode != TIMED_OUT:
            raise Failure(done.stderr.decode())
        self.expected[self.jobs.submit(name, ["true"], cpus=0.03)["id"]] = "succeeded"

    def change_policy(self) -> None:
        keys = {"share": random.randint(5, 80), "max": random.choice([None, "70%"])}
        self.cluster.set_keys(random.choice(CLASSES), keys)

    def kill_agent(self) -> None:
        victim = random.choice([name for name in self.names if name != SPARED])
        self.dev.end([victim], random.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]))
        time.sleep(random.uniform(0, 5))
        self.dev.start(victim)

    def look(self) -> None:
        self.cluster.status()
        self.cluster.explain(random.choice(CLASSES))
        self.cluster.usage("1h")
        self.jobs.latest()

    def cgroups(self) -> list[Path]:
        homes = cgroups_of(ClusterFolder.open(self.dev.folder).configuration.id)
        return [each.parent for home in homes for each in home.glob("**/cgroup.procs")]

    def sample(self) -> Sample:
        agent = psutil.Process(self.dev.pid(SPARED))
        helpers = agent.children()
        cgroups = self.cgroups()
        strays = [
            *(each for each in cgroups if "lease-" in each.name),
            *self.dev.folder.glob("members/*/leases/*"),
            *(p for p in psutil.process_iter(["cmdline"]) if FOREVER in (p.info["cmdline"] or ())),
        ]
        for stray in strays:
            print(f"left behind: {stray}", file=sys.stderr)
        kb: Counter[str] = Counter()
        for entry in self.dev.folder.glob("members/*/*"):
            kind = "archive" if entry.name in ARCHIVES else entry.name
            for each in [entry, *entry.rglob("*")]:
                with contextlib.suppress(FileNotFoundError):
                    kb[kind] += each.stat().st_size
        return Sample(
            round(private_mb(agent), 1),
            round(sum(map(private_mb, helpers)), 1),
            sum(each.num_fds() for each in (agent, *helpers)),
            sum("people" not in str(each) for each in cgroups),
            len(strays),
            kb.pop("jobs", 0) // 1000,
            (kb.total() - kb["archive"]) // 1000,
            kb["archive"] // 1000,
        )

    def faults(self) -> Iterator[str]:
        if left := [each for each in self.cgroups() if "people" in str(each)]:
            yield f"{len(left)} cgroups of users were left behind, such as {left[0]}"
        for log in self.dev.folder.glob("members/*/agent.log"):
            if "Traceback" in (text := log.read_text()):
                yield f"{log.parent.name} crashed: {text[text.index('Traceback') :][:2000]}"
        for step, count in self.refused.items():
            if count > REFUSED_PART_MAX * self.done[step]:
                yield f"{step} was refused {count} times"


def private_mb(process: psutil.Process) -> float:
    """Without libraries' pages, whose eviction would hide a leak."""
    memory = process.memory_info()
    return (memory.rss - memory.shared) / 1e6


def growth(samples: list[Sample]) -> Iterator[str]:
    half = len(samples) // 2
    for key, margin in MARGINS.items():
        figures = [getattr(each, key) for each in samples]
        if max(figures[half:]) > max(figures[:half]) + margin:
            yield f"{key} grew"
    if any(each.strays for each in samples):
        yield "a task or a lease was left behind"


def main() -> None:
    plan = make_plan(2, 2, None, signals=False, pressure=True, jobs=True)
    samples = []
    with scratch_cluster(plan, POLICY) as (dev, loads):
        if dev.uses_signals():
            sys.exit("the soak counts cgroups, so run it as root")
        soak = Soak(dev, loads)
        print_header("minutes", "jobs", "users", *Sample._fields)
        for count in range(1, ROUNDS + 1):
            soak.play_round()
            samples.append(soak.sample())
            counts = soak.done["submit_job"], soak.done["visit"]
            print_row(count * ROUND_S // 60, *counts, *samples[-1])
        print(f"\ndone: {dict(soak.done)}\nrefused: {dict(soak.refused)}")
        time.sleep(LAST_REST_S)
        faults = [*soak.faults(), *growth(samples)]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
