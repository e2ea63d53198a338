"""Measures what HTTP costs an agent, and how soon the page is drawn.

    python -m benchmarks.web [SECONDS]           # idle, and under a flood of requests
    python -m benchmarks.web --page [SECONDS]    # with ten pages open; needs chromium

For the flood, the agent is the root of a dev cluster of two. The clients use eight loopback
addresses, and vary each request so that no reply is cached. Some never finish their requests.

For the page, the agent's HTTP service and queries run in a process of their own, on made-up replies
from 5,000 nodes with 1,000 busy classes. So the network and the other members cost nothing.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import socket
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from multiprocessing.connection import Connection

import psutil

from rackbank.agents.cgroups.signal_enforcer import cpu_time_s
from rackbank.agents.cluster_folder import EXAMPLE_POLICY
from rackbank.agents.dev.loads import scratch_cluster
from rackbank.agents.dev.plan import make_plan
from rackbank.clients import Cluster
from rackbank.topology.address import split_address
from tests.web.browser import DESKTOP, chromium
from tests.web.harness import running, service_for
from tests.web.many_tenants import ManyTenants

CLIENTS, SILENT_CLIENTS = 16, 8
PATHS = [
    "/api/v1/events?since={}",
    "/api/v1/shares?of=n{}",
    "/api/v1/locate?path=/&range=0:{}",
    "/api/v1/distance?from=r1n1&to=r1n2&metric=m{}",
    "/metrics",
    "/",
]

FIRST_SCREEN_S_MAX, CORE_PART_MAX = 1.0, 0.05
OPEN_PAGES = {
    "the first screen": [""] * 10,
    "different views": [
        *("", "state=short", "view=users", "filter=lab7", "view=nodes", "rack=/r7", "view=events"),
        *("user=user3x0", "user=user4x1", "class=lab0"),
    ],
}
TIME_FIRST_SCREEN = """
window.firstScreenMs = new Promise((resolve) => {
  const stop = () => resolve(performance.now());
  const afterPaint = () => requestAnimationFrame(() => setTimeout(stop));
  const check = () => document.querySelector("#classes tbody tr") && afterPaint();
  new MutationObserver(check).observe(document, { subtree: true, childList: true });
});
"""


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


def measure_flood(seconds: float) -> None:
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


def serve_many_tenants(parent: Connection) -> None:
    with running(*service_for(ManyTenants())) as server:
        parent.send(server.url)
        parent.recv()


def measure_page(seconds: float) -> None:
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.Process(target=serve_many_tenants, args=[theirs], daemon=True)
    child.start()
    url, agent = ours.recv(), psutil.Process(child.pid)

    def part_of_core() -> float:
        spent_s, began = cpu_time_s(agent), time.monotonic()
        time.sleep(seconds)
        return (cpu_time_s(agent) - spent_s) / (time.monotonic() - began)

    print(f"no page open: {part_of_core():.2%} of a core")
    with chromium() as browser:
        pages, waits_s = [browser.new_page(viewport=DESKTOP) for _ in range(10)], []
        for page in pages:
            page.add_init_script(TIME_FIRST_SCREEN)
            page.goto(url)
            waits_s.append(page.evaluate("firstScreenMs") / 1000)
        print(
            f"the first screen: {statistics.median(waits_s):.2f} s at the median of ten, "
            f"{max(waits_s):.2f} s at worst (mark {FIRST_SCREEN_S_MAX:.0f} s)"
        )
        for name, views in OPEN_PAGES.items():
            for page, choices in zip(pages, views, strict=True):
                page.goto(f"{url}#{choices}")
            for page in pages:
                page.locator("main[aria-busy=false]").wait_for()
            part = part_of_core()
            live = sum(page.text_content("#freshness") == "Live" for page in pages)
            print(
                f"ten pages on {name}: {part:.2%} of a core (mark {CORE_PART_MAX:.0%}); "
                f"{live} are live"
            )
    ours.send("stop")
    child.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", nargs="?", type=float)
    parser.add_argument("--page", action="store_true")
    arguments = parser.parse_args()
    if arguments.page:
        measure_page(arguments.seconds or 120)  # Costly answers are cached for up to a minute.
    else:
        measure_flood(arguments.seconds or 30)


if __name__ == "__main__":
    main()
