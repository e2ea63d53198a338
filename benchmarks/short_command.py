"""The command that `benchmarks.caps` times: `short_command.py CPU_S THREADS`.

Each thread uses so much CPU time, and the seconds that they took together are printed.
"""

import hashlib
import sys
import threading
import time


def hash_for(cpu_s: float) -> None:
    block = bytes(1 << 16)  # Hashing releases the GIL, so the threads run in parallel.
    while time.thread_time() < cpu_s:
        hashlib.sha256(block)


def main(cpu_s: str, count: str) -> None:
    threads = [threading.Thread(target=hash_for, args=[float(cpu_s)]) for _ in range(int(count))]
    began_at = time.monotonic()
    for each in threads:
        each.start()
    for each in threads:
        each.join()
    print(time.monotonic() - began_at)


if __name__ == "__main__":
    main(*sys.argv[1:])
