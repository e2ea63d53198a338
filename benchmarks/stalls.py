"""What long queues and long lists of blocks cost real agents, and how long they hold one up.

python -m benchmarks.stalls [blocks] [queue] [--scale 0.1]

An agent greets each local caller from its main loop, so the longest wait for a reply to a ping is
also the most by which a report can have been delayed.
"""

import argparse
import contextlib
import multiprocessing
import signal
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.common import accept_any_of, print_header, print_row
from rackbank.agents.cluster_folder import EXAMPLE_POLICY
from rackbank.agents.dev.cluster import DevCluster
from rackbank.agents.dev.loads import scratch_cluster
from rackbank.agents.dev.plan import make_plan
from rackbank.agents.network.local_client import ask
from rackbank.clients import Cluster, Jobs, Locations
from rackbank.common.errors import Failure
from rackbank.scheduling.limits import UNFINISHED_JOBS_MAX, UNFINISHED_JOBS_PER_USER_MAX
from rackbank.topology.inventory import BLOCKS_MAX

NODE, IDLE_S = "r1n1", 10
COLUMNS = "seconds", "agent's CPU", "memory, MB", "longest wait, ms"


def ping_forever(folder: Path, longest_s) -> None:
    while True:
        began = time.monotonic()
        with contextlib.suppress(Failure):
            ask(folder, "Ping", member=NODE)
            longest_s.value = max(longest_s.value, time.monotonic() - began)
        time.sleep(0.1)


@contextlib.contextmanager
def measured(dev: DevCluster, label: str) -> Iterator[None]:
    agent, longest_s = psutil.Process(dev.pid(NODE)), multiprocessing.Value("d", 0.0)
    pinger = multiprocessing.Process(target=ping_forever, args=(dev.folder, longest_s))
    pinger.start()
    began, used_s = time.monotonic(), sum(agent.cpu_times()[:2])
    try:
        yield
    finally:
        waited_s = longest_s.value
        pinger.kill()
        pinger.join()
    seconds, used_s = time.monotonic() - began, sum(agent.cpu_times()[:2]) - used_s
    memory = agent.memory_info().rss >> 20
    print_row(label, f"{seconds:.1f}", f"{used_s / seconds:.0%}", memory, f"{waited_s * 1e3:.0f}")


def blocks(scale: float) -> None:
    count, plan = round(scale * BLOCKS_MAX), make_plan(1, 3, 0.25, signals=False, pressure=True)
    print_header(f"{count:,} blocks", *COLUMNS)
    with scratch_cluster(plan, EXAMPLE_POLICY) as (dev, _):
        with (file := dev.folder / "images").open("wb") as sparse:
            sparse.truncate(count << 10)
        locations = Locations(dev.folder)
        with measured(dev, "blocks add"):
            locations.add_blocks(file, name="/sets/images", block_size=1 << 10, node=NODE)
        with measured(dev, "locate"):
            assert len(locations.get_block_info("/sets/images")) == count
        with measured(dev, "watch"):
            watcher, end = locations.watch("/sets/images"), time.monotonic() + IDLE_S
            while time.monotonic() < end:
                assert not watcher.poll()
                time.sleep(0.25)
        with measured(dev, "blocks remove"):
            locations.remove_blocks("/sets/images", node=NODE)
        kinds = [each["kind"] for each in Cluster(dev.folder).events()["events"]]
        print(f"\nevents: {', '.join(sorted(set(kinds)))}")


def queue(scale: float) -> None:
    """One user may have only a part of the jobs that a cluster may, so this submits that many."""
    count = min(round(scale * UNFINISHED_JOBS_MAX), UNFINISHED_JOBS_PER_USER_MAX - 1)
    plan = make_plan(1, 1, 1.0, signals=False, pressure=True, jobs=True)
    print_header(f"{count:,} waiting jobs", *COLUMNS)
    with scratch_cluster(plan, EXAMPLE_POLICY) as (dev, _):
        jobs = Jobs(dev.folder)
        jobs.submit("batch", ["sleep", "9000"])
        with measured(dev, "before"):
            time.sleep(IDLE_S / 2)
        with measured(dev, "submit"), ThreadPoolExecutor(4) as pool:
            ids = list(
                pool.map(lambda n: jobs.submit("batch", ["true", str(n)])["id"], range(count))
            )
        time.sleep(2)
        with measured(dev, "waiting"):
            time.sleep(IDLE_S)
        with measured(dev, "list and cancel"):
            jobs.latest()
            assert jobs.cancel(ids[-1])["state"] == "cancelled"
        dev.end([NODE], signal.SIGTERM)
        dev.start(NODE)
        for label in ("just restarted", "then"):
            with measured(dev, label):
                time.sleep(IDLE_S)


if __name__ == "__main__":
    parts = {"blocks": blocks, "queue": queue}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    accept_any_of(parser, "part", parts)
    parser.add_argument("--scale", type=float, default=1.0, help="a part of the full size")
    arguments = parser.parse_args()
    for name in arguments.chosen:
        parts[name](arguments.scale)
