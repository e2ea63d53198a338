"""A light server's latency on a node that a small class crowds, under plain weights and banking.

    python -m benchmarks.latency [--repeats N] [--no-floor]

One real node has a whole CPU, and runs the server (class web) and a busy process of research. The
other 99 CPUs of the cluster, where web and batch are busy, are a simulated machine behind a real
agent. So research is far below its share and web above its own, and banking gives research all of
the real node that it can. The client sends at random moments whatever the replies do, so a stall
counts in full.
"""

import argparse
import contextlib
import multiprocessing
import os
import random
import select
import socket
import statistics
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import structlog

from benchmarks import workloads
from rackbank.agents.cluster_folder import EXAMPLE_POLICY
from rackbank.agents.daemon import startup
from rackbank.agents.daemon.options import AgentOptions
from rackbank.agents.dev.loads import scratch_cluster
from rackbank.agents.dev.plan import make_plan
from rackbank.banking.measure import Measurement
from rackbank.banking.weights import Controls
from rackbank.clients import Cluster
from rackbank.sims.cluster.world import MachineErrors, SimMachine
from rackbank.topology.address import split_address

REQUEST_CPU_S = 0.0005
PHASES = {"steady": (50, 10.0), "tenfold burst": (500, 3.0)}
"""Requests a second, and seconds. The burst needs 25% of the node; web's node_min is 30%."""


def latencies(port: int, rate: float, seconds: float, rng: random.Random) -> list[float]:
    """A request that is never answered counts as having taken until the end."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as client:
        client.connect(("127.0.0.1", port))
        due_at = time.monotonic()
        last_at, waiting, taken = due_at + seconds, set(), []
        while (now := time.monotonic()) < last_at or (waiting and now < last_at + 5):
            if due_at <= now < last_at:
                client.send(struct.pack("d", now))
                waiting.add(now)
                due_at += rng.expovariate(rate)
            elif select.select([client], [], [], due_at - now if now < last_at else 0.1)[0]:
                (sent_at,) = struct.unpack("d", client.recv(8))
                waiting.remove(sent_at)
                taken.append(time.monotonic() - sent_at)
        return taken + [now - sent_at for sent_at in waiting]


class RestOfCluster:
    """An enforcer whose machine is simulated."""

    cpus = 99.0

    def __init__(self) -> None:
        self._machine = SimMachine(self.cpus, MachineErrors(), random.Random(0))
        for name in ("web", "batch"):
            self._machine.set_demand(time.monotonic(), name, self.cpus)

    def measure(self) -> Measurement:
        return self._machine.measure(time.monotonic())

    def counters(self) -> dict[str, object]:
        return {}

    def enforce(self, controls: Controls) -> None:
        self._machine.enforce(time.monotonic(), controls)

    async def run(self) -> None:
        pass

    def close(self) -> None:
        pass


def run_rest(folder: Path, address: str) -> None:
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    with mock.patch.object(startup, "open_enforcer", return_value=(RestOfCluster(), None)):
        startup.run_agent(AgentOptions(folder, folder / "rest", "rest", "/rest", address))


@contextlib.contextmanager
def rest_of_cluster(folder: Path, beside: str) -> Iterator[None]:
    host, port = split_address(beside)
    agent = multiprocessing.Process(target=run_rest, args=(folder, f"{host}:{port + 1}"))
    agent.start()
    try:
        while Cluster(folder).shares()["capacity"] < RestOfCluster.cpus:
            assert agent.is_alive(), "the agent for the rest of the cluster has stopped"
            time.sleep(0.1)
        yield
    finally:
        agent.terminate()
        agent.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=4)
    parser.add_argument("--no-floor", action="store_true", help="give web node_min = 0")
    flags = parser.parse_args()
    policy = EXAMPLE_POLICY.replace("= 60", "= 60\nnode_min = 0" if flags.no_floor else "= 60")
    plan = make_plan(1, 1, 1.0, signals=False, pressure=True)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    taken: dict[tuple[str, str], list[float]] = {}
    with (
        scratch_cluster(plan, policy) as (dev, loads),
        rest_of_cluster(dev.folder, plan.members[0].address),
    ):
        loads.start("web", "r1n1", workloads.command("server", port, REQUEST_CPU_S))
        loads.start("research", "r1n1")
        loads.wait_until_running()
        time.sleep(2)  # For the server to start listening.
        os.sched_setaffinity(0, os.sched_getaffinity(0) - {*plan.members[0].pinned})
        for repeat in range(flags.repeats):
            for mode in ("static", "banking"):
                Cluster(dev.folder).set_mode(mode)
                rng = random.Random(repeat)
                latencies(port, PHASES["steady"][0], 4, rng)
                for phase, (rate, seconds) in PHASES.items():
                    taken.setdefault((phase, mode), []).extend(latencies(port, rate, seconds, rng))
    print(f"{'':14} p99 with plain weights  with banking  ratio")
    for phase in PHASES:
        plain, banked = (
            statistics.quantiles(taken[phase, mode], n=100)[98] for mode in ("static", "banking")
        )
        print(f"{phase:14} {plain * 1e3:19.2f} ms {banked * 1e3:10.2f} ms {banked / plain:6.2f}")


if __name__ == "__main__":
    main()
