"""What long queues and long lists of blocks cost real agents, and how long they hold one up.

python -m benchmarks.stalls [blocks] [queue] [--scale 0.1] [--submitted 1]

Run it as root, since the jobs are several users'. It exits with 1 if a mark is missed.
Submitting 20,000 jobs takes many minutes, so by default a tenth are submitted, and the rest are
written to the members' disks as variations of those.
An agent answers pings from its main loop, so the longest wait for an answer is, to within
`PING_S`, also the most by which a report can have been delayed.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import random
import signal
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import msgpack
import psutil

from benchmarks.common import accept_any_of, print_header, print_row
from rackbank.agents.dev.cluster import DevCluster
from rackbank.agents.dev.loads import scratch_cluster
from rackbank.agents.dev.plan import make_plan
from rackbank.agents.folders import DEFAULT_PERIOD_S
from rackbank.agents.network.local_client import ask, ask_about_jobs
from rackbank.agents.state_folder import JOBS
from rackbank.clients import Cluster, Jobs, Locations
from rackbank.common.errors import Failure
from rackbank.scheduling.limits import INPUTS_MAX, UNFINISHED_JOBS_MAX
from rackbank.topology.inventory import BLOCKS_MAX

CPU_MARK, GROWTH_MARK_MB, DELAY_MARK_MS = 10, 60, 500 * DEFAULT_PERIOD_S
NODES, CPUS, UIDS = ("r1n1", "r1n2", "r1n3"), 0.25, range(61001, 61006)
POLICY = "[classes.batch]\n[jobs]\nenabled = true\nroot = true\n"
PING_S, SETTLE_S, WATCH_S, TIMEOUT_S = 0.05, 10, 10, 120
WAITING_S = 30
"""The root reviews every job once in this time."""
FORK = multiprocessing.get_context("fork")


def ping_forever(folder: Path, node: str, longest_s: Any) -> None:
    while True:
        began = time.monotonic()
        with contextlib.suppress(Failure):  # It is down on purpose.
            ask(folder, "Ping", member=node)
            longest_s.value = max(longest_s.value, time.monotonic() - began)
        time.sleep(PING_S)


class Meter:
    """Measures a cluster's agents through each step, and prints the worst beside each mark."""

    def __init__(self, dev: DevCluster, title: str) -> None:
        self._dev, self.misses = dev, 0
        self._idle_mb = max(agent.memory_info().rss for agent in self._agents().values()) / 1e6
        memory = "memory, MB", "growth, MB"
        print_header(title, "seconds", "CPU, %", *memory, "longest delay, ms", "false deaths")

    @contextlib.contextmanager
    def step(self, label: str, *, is_steady: bool = False, killed: str = "") -> Iterator[None]:
        agents, longest_s = self._agents(), FORK.Value("d", 0.0, lock=False)
        folder, began_at = self._dev.folder, time.time()
        pinged = () if is_steady else agents  # Answering would count as the queue's cost.
        pingers = [FORK.Process(target=ping_forever, args=(folder, n, longest_s)) for n in pinged]
        before = {agent: sum(agent.cpu_times()[:2]) for agent in agents.values()}
        try:
            for pinger in pingers:
                pinger.start()
            yield
            seconds = time.time() - began_at
            cpu_s = max(sum(agent.cpu_times()[:2]) - used for agent, used in before.items())
            time.sleep(4 * DEFAULT_PERIOD_S)  # A death is declared a few periods after its cause.
        finally:
            for pinger in pingers:
                pinger.kill()
                pinger.join()
        memory_mb = max(agent.memory_info().rss for agent in before) / 1e6
        events = Cluster(folder).events(began_at)["events"]
        dead = [each["subject"] for each in events if each["kind"] == "dead"]
        assert killed in ("", *dead), "a real death went unseen"
        deaths = sum(name != killed for name in dead)
        print_row(
            label,
            f"{seconds:.1f}",
            self._judge(100 * cpu_s / seconds, CPU_MARK if is_steady else None),
            f"{memory_mb:.0f}",
            self._judge(memory_mb - self._idle_mb, GROWTH_MARK_MB if is_steady else None),
            self._judge(1000 * longest_s.value, DELAY_MARK_MS) if pingers else "",
            self._judge(deaths, 0),
        )

    def _agents(self) -> dict[str, psutil.Process]:
        return {node: psutil.Process(pid) for node in NODES if (pid := self._dev.pid(node))}

    def _judge(self, value: float, mark: float | None) -> str:
        if mark is None:
            return f"{value:.0f}"
        self.misses += value > mark
        return f"{round(value, 1):g} ({'MISSES' if value > mark else 'mark'} {mark:g})"


@contextlib.contextmanager
def cluster() -> Iterator[DevCluster]:
    plan = make_plan(1, len(NODES), CPUS, signals=False, pressure=True, jobs=True)
    with scratch_cluster(plan, POLICY) as (dev, _):
        yield dev


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT_S
    while time.monotonic() < deadline:
        with contextlib.suppress(Failure):
            if condition():
                return
        time.sleep(0.5)
    raise TimeoutError("the cluster didn't get there")


def blocks(scale: float) -> int:
    count, inputs = round(scale * BLOCKS_MAX), round(scale * INPUTS_MAX)
    with cluster() as dev:
        meter, locations = Meter(dev, f"{count:,} blocks"), Locations(dev.folder)
        with (file := dev.folder / "images").open("wb") as sparse:
            sparse.truncate(count << 10)
        with meter.step("`blocks add`"):
            locations.add_blocks(file, name="/sets/images", block_size=1 << 10, node=NODES[0])
        with meter.step("`locate`"):
            assert len(locations.get_block_info("/sets/images")) == count
        with meter.step("`watch`, and `blocks remove`"):
            watcher, end = locations.watch("/sets/images"), time.monotonic() + WATCH_S
            while time.monotonic() < end:
                assert not watcher.poll()
                time.sleep(0.25)
            locations.remove_blocks("/sets/images", node=NODES[0])
            wait_until(watcher.poll)
        os.truncate(file, inputs << 10)
        locations.add_blocks(file, name="/sets/images", block_size=1 << 10, node=NODES[0])
        jobs = Jobs(dev.folder)
        with meter.step(f"a job over {inputs:,} blocks: submit, start and cancel"):
            job = jobs.submit("batch", ["sleep", "600"], inputs="/sets/images", exact_blocks=True)
            assert job["tasks"] == inputs
            wait_until(lambda: jobs.status(job["id"])["running"])
            jobs.cancel(job["id"])
    return meter.misses


def submit_as(uid: int, folder: Path, count: int) -> None:
    """Every job has its own name, command and 4 kB of environment. Half differ in more."""
    os.setgroups([])
    os.setgid(uid)
    os.setuid(uid)
    jobs, rng, last = Jobs(folder), random.Random(uid), ""
    shell = {f"SETTING_{n}": rng.randbytes(40).hex() for n in range(40)}
    kinds: list[Callable[[], dict[str, Any]]] = [
        *[dict] * 5,
        lambda: {"memory": f"{rng.randrange(64, 400)}M", "cpus": CPUS / 2},
        lambda: {"after": last},
        lambda: {"inputs": "/etc/hostname"},
        lambda: {"together": True, "tasks": 2},
        lambda: {"each": [rng.randbytes(16).hex() for _ in range(100)]},
    ]
    for number in range(count):
        sample = f"sample-{rng.randbytes(6).hex()}"
        command = ["sh", "-c", f"echo align --seed {number} /data/{sample}.fq; sleep 600", "{}"]
        keywords = {"name": sample, "environment": shell | {"SAMPLE": sample}, "directory": "/"}
        last = jobs.submit("batch", command, **keywords, **kinds[number % len(kinds)]())["id"]


def write_variations(folder: Path, originals: list[str], count: int) -> None:
    """Puts more jobs on every member's disk. Each is like an original, but for its own command."""
    folders = [folder / "members" / node / JOBS for node in NODES]
    renamed: dict[str, str] = {}
    for number, original in zip(range(count), itertools.cycle(originals)):
        content = msgpack.unpackb((folders[0] / f"{original}.job").read_bytes())
        journal = (folders[0] / f"{original}.journal").read_bytes()
        job, sample = content["record"]["job"], f"sample-{number:012}"
        job["id"] = renamed[original] = f"{number:010x}"
        job["submitted_at"], spec = time.time(), job["plan"]
        spec["name"], spec["after"] = sample, [renamed[each] for each in spec["after"]]
        spec["command"][0].append(sample.encode())
        for each in folders:
            (each / f"{job['id']}.journal").write_bytes(journal)
            (each / f"{job['id']}.job").write_bytes(msgpack.packb(content))


def queue(scale: float, submitted: float) -> int:
    count = round(scale * UNFINISHED_JOBS_MAX) - 1
    each = max(1, int(submitted * count / len(UIDS)))
    with cluster() as dev:
        dev.folder.chmod(0o755)
        jobs = Jobs(dev.folder)
        filler = jobs.submit("batch", ["sleep", "9000"], tasks=len(NODES))["id"]
        wait_until(lambda: jobs.status(filler)["running"] == len(NODES))
        jobs.cancel(jobs.submit("batch", ["true"], inputs="/etc/hostname")["id"])
        meter = Meter(dev, f"{count:,} waiting jobs")

        def unfinished() -> list[dict[str, Any]]:
            found = jobs.latest(UNFINISHED_JOBS_MAX)
            return [job for job in found if job["state"] in ("waiting", "running")]

        with meter.step(f"submit {each * len(UIDS):,}"), contextlib.ExitStack() as users:
            pools = [users.enter_context(ProcessPoolExecutor(1, FORK)) for _ in UIDS]
            pairs = zip(pools, UIDS, strict=True)
            for future in [pool.submit(submit_as, uid, dev.folder, each) for pool, uid in pairs]:
                future.result()
        if (rest := count - each * len(UIDS)) >= len(UIDS):
            write_variations(dev.folder, [job["id"] for job in unfinished()[1:]], rest)
            dev.end(list(NODES), signal.SIGTERM)
            for node in NODES:
                dev.start(node)
            with meter.step(f"start with {rest:,} more on the disks, and list all"):
                wait_until(lambda: len(unfinished()) == count + 1)
        else:
            count -= rest
        time.sleep(SETTLE_S)
        with meter.step("wait", is_steady=True):
            time.sleep(WAITING_S)
        with meter.step("list all, and cancel the last"):
            assert len(listed := unfinished()) == count + 1
            assert jobs.cancel(listed[-1]["id"])["state"] == "cancelled"
        root = {m["domain"]: m["member"] for m in Cluster(dev.folder).status()["managers"]}["/"]
        dev.end([root], signal.SIGKILL)
        with meter.step("kill the root, and list all", killed=root):
            wait_until(lambda: len(unfinished()) == count)
        dev.start(root)
        with meter.step("restart it"):
            wait_until(lambda: ask_about_jobs(dev.folder, "ListJobs", root, limit=1))
            time.sleep(2 * SETTLE_S)  # It lists its jobs to the root, which reviews them all.
        with meter.step("wait again", is_steady=True):
            time.sleep(WAITING_S)
        with meter.step("make room, until a waiting job runs"):
            jobs.cancel(filler)
            wait_until(lambda: any(job["running"] for job in unfinished()))
    return meter.misses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    accept_any_of(parser, "part", ["blocks", "queue"])
    parser.add_argument("--scale", type=float, default=1.0, help="a part of the full size")
    parser.add_argument("--submitted", type=float, default=0.1, help="the part that users submit")
    arguments = parser.parse_args()
    parts = {"blocks": blocks, "queue": partial(queue, submitted=arguments.submitted)}
    sys.exit(sum(parts[name](arguments.scale) for name in arguments.chosen) > 0)
