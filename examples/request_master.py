"""A master in YARN's style: it asks for leases, and feeds them until the primes are counted.

rackbank dev up && python examples/request_master.py
"""

import sys
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import suppress

from rackbank.clients import Lease, Request, Task

COUNT = """
import math, sys
numbers = range(max(2, int(sys.argv[1])), int(sys.argv[1]) + 10_000)
print(sum(all(n % d for d in range(2, math.isqrt(n) + 1)) for n in numbers))
"""

todo = list(range(0, 100_000, 10_000))
running: dict[Task, int] = {}
primes = 0


def feed(lease: Lease) -> None:
    if not todo:
        lease.release()
    elif lease.is_recalled or request.surplus:  # Others wait for their share: queue again.
        lease.release(replace=True)
    else:
        start = todo.pop()
        running[lease.run([sys.executable, "-c", COUNT, str(start)])] = start


with Request("batch", count=3, memory="128M") as request:
    while todo or running:
        request.scale(min(3, len(todo) + len(running)))
        with suppress(TimeoutError):
            feed(request.take(timeout=0 if running else None))
        for task in wait(running, timeout=0.05, return_when=FIRST_COMPLETED).done:
            start, result = running.pop(task), task.result()
            if result.outcome in ("lost", "preempted"):
                todo.append(start)
            elif result.succeeded:
                primes += int(task.stdout)
                feed(task.lease)
            else:
                sys.exit(f"a task {result.text}")

print(f"{primes} primes below 100,000")
