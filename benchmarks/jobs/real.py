"""On a dev cluster: the time to a first task, and the memory for 100,000."""

import contextlib
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from rackbank.agents.cluster_folder import EXAMPLE_POLICY
from rackbank.agents.dev.loads import scratch_cluster
from rackbank.agents.dev.plan import make_plan
from rackbank.clients import Cluster, Jobs

RACKBANK = str(Path(sys.executable).with_name("rackbank"))
STARTS = 30
# The command line's own path, with the time taken once it has been loaded.
TIMED_RUN = """
import sys, time
from rackbank.clients.cli import main
import rackbank.clients.cli.jobs
print(time.time_ns(), flush=True)
main()
"""


@contextlib.contextmanager
def two_slots() -> Iterator[Path]:
    """Two nodes of one CPU and a manager, so that a job has its three holders."""
    plan = make_plan(1, 2, 1.0, signals=False, pressure=True, managers=True, jobs=True)
    with scratch_cluster(plan, EXAMPLE_POLICY) as (dev, _):
        while {each["member"] for each in Cluster(dev.folder).status()["managers"]} != {"r1m"}:
            time.sleep(0.2)
        time.sleep(2)  # A new root waits for about a second, to hear from every node.
        yield dev.folder


def latency() -> None:
    def milliseconds(folder: Path) -> tuple[float, float]:
        flags = ["run", f"--cluster={folder}", "--class=web", "date", "+%s%N"]
        time.sleep(0.37)
        began = time.time_ns()
        printed = subprocess.check_output([sys.executable, "-c", TIMED_RUN, *flags])
        loaded, started = map(int, printed.split())
        return (loaded - began) / 1e6, (started - loaded) / 1e6

    with two_slots() as folder:
        loading, starting = zip(*(milliseconds(folder) for _ in range(STARTS)), strict=True)
        time.sleep(35)  # Until links that aren't in use have closed.
        cold = milliseconds(folder)[1]
    print(f"the client's own start-up: median {statistics.median(loading):.0f} ms")
    print(
        f"from then to the task's start: median {statistics.median(starting):.1f} ms, worst "
        f"{max(starting):.1f}; a new cluster's first {starting[0]:.1f}; after 35 idle s {cold:.1f}"
    )


def array() -> None:
    with two_slots() as folder:
        jobs = Jobs(folder)
        agents = {m["name"]: psutil.Process(m["pid"]) for m in Cluster(folder).status()["members"]}

        def resident() -> dict[str, float]:
            return {name: agent.memory_info().rss / 1e6 for name, agent in agents.items()}

        def measure(tasks: int) -> None:
            before, peak, began = resident(), resident(), time.monotonic()

            def note(_: object) -> None:
                peak.update({name: max(peak[name], now) for name, now in resident().items()})

            job = jobs.submit("batch", ["/bin/true"], tasks=tasks)["id"]
            ended = jobs.wait(job, progress=note)
            assert ended["succeeded"] == tasks
            growth = ", ".join(f"{name} {peak[name] - before[name]:+.2f}" for name in agents)
            print(
                f"{tasks:,} tasks in {time.monotonic() - began:.1f} s, mastered by "
                f"{ended['master']}; peak MB resident beyond {max(before.values()):.1f}: {growth}"
            )

        for tasks in (5000, 100_000):
            measure(tasks)
