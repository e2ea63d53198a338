"""Measures what HTTP costs an agent: idle, and under a flood of requests.

    python -m benchmarks.web [SECONDS]

The agent is the root of a dev cluster of two. The clients use eight loopback addresses, and vary
each request so that no reply is cached. Some clients never finish their requests.
"""

import argparse
import contextlib
import itertools
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil

from rackbank.agents.cgroups.signal_enforcer import cpu_time_s
from rackbank.agents.cluster_folder import EXAMPLE_POLICY
from rackbank.agents.dev.loads import scratch_cluster
from rackbank.agents.dev.plan import make_plan
from rackbank.clients import Cluster
from rackbank.topology.address import split_address

CLIENTS, SILENT_CLIENTS = 16, 8
PATHS = [
    "/api/v1/events?since={}",
    "/api/v1/shares?of=n{}",
    "/api/v1/locate?path=/&range=0:{}",
    "/api/v1/distance?from=r1n1&to=r1n2&metric=m{}",
    "/metrics",
    "/",
]


def flood(address: str, client: int, until: float) -> Counter[str]:
    """Sends requests until the deadline, and counts the replies by status."""
    statuses: Counter[str] = Counter()
    source = f"127.0.0.{2 + client % 8}", 0
    for number, path in enumerate(itertools.cycle(PATHS), client * 10**6 + 1):
        if time.monotonic() > until:
            break
        request = f"GET {path.format(number)} HTTP/1.1\r\nHost: localhost\r\n"
        with (
            contextlib.suppress(OSError),
            socket.create_connection(split_address(address), 20, source) as connection,
        ):
            connection.sendall((request + "\r\n" * (client >= SILENT_CLIENTS)).encode())
            statuses[connection.makefile("rb").read()[9:12].decode() or "closed"] += 1
    return statuses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", nargs="?", type=float, default=30.0)
    seconds = parser.parse_args().seconds
    plan = make_plan(1, 2, None, signals=False, pressure=True, http_port=0)
    first, last = plan.members
    assert last.http
    plan = replace(plan, members=(replace(first, http=last.http), replace(last, http=None)))
    with scratch_cluster(plan, EXAMPLE_POLICY) as (dev, _):
        cluster = Cluster(dev.folder)
        before = cluster.status()
        agent = psutil.Process(before["members"][0]["pid"])

        def report(state: str, spent_s: float, began: float) -> None:
            part = (cpu_time_s(agent) - spent_s) / (time.monotonic() - began)
            print(f"{state}: {agent.memory_info().rss / 1e6:.1f} MB resident, {part:.2%} of a core")

        start = cpu_time_s(agent), time.monotonic()
        time.sleep(seconds)
        report("idle", *start)

        start, waits = (cpu_time_s(agent), time.monotonic()), []
        with ThreadPoolExecutor(CLIENTS + SILENT_CLIENTS) as pool:
            clients = [
                pool.submit(flood, last.http, client, start[1] + seconds)
                for client in range(CLIENTS + SILENT_CLIENTS)
            ]
            while (asked_at := time.monotonic()) < start[1] + seconds:
                cluster.shares()
                waits.append(time.monotonic() - asked_at)
                time.sleep(0.1)
            report("flooded", *start)
        print("replies:", dict(sum((each.result() for each in clients), Counter[str]())))
        print(f"the slowest `shares` meanwhile: {max(waits) * 1000:.0f} ms")
        print("managers changed:", cluster.status()["managers"] != before["managers"])


if __name__ == "__main__":
    main()
