"""Synthetic workloads for the benchmarks to run in classes. `command` gives the argv of one."""

import hashlib
import random
import socket
import sys
import threading
import time

_BLOCK = bytes(1 << 16)


def burn(cpu_s: float) -> None:
    until = time.thread_time() + cpu_s
    while time.thread_time() < until:
        pass


def threads(count: str) -> None:
    """Keeps `count` threads busy. Hashing releases the GIL, so they run in parallel."""

    def hash_forever() -> None:
        block = _BLOCK * 1024
        while True:
            hashlib.sha256(block)

    for _ in range(int(count)):
        threading.Thread(target=hash_forever).start()


def naps(awake_s: str, asleep_s: str = "") -> None:
    """Alternates between running and sleeping, by the wall clock. The default is equal times."""
    while True:
        until = time.monotonic() + float(awake_s)
        while time.monotonic() < until:
            pass
        time.sleep(float(asleep_s or awake_s))


def paced(cpus: str) -> None:
    """Uses `cpus` CPUs on average: work arrives in pieces at a steady rate."""
    piece_s, due_at = 0.01, time.monotonic()
    while True:
        burn(piece_s)
        due_at = max(due_at + piece_s / float(cpus), time.monotonic() - 0.5)
        time.sleep(max(0.0, due_at - time.monotonic()))


def requests(cpus: str) -> None:
    """Uses `cpus` CPUs on average: work arrives at random, so that copies don't fall into step."""
    piece_s = 0.002
    while True:
        time.sleep(random.expovariate(float(cpus) / piece_s))
        burn(piece_s)


def pulses(cpus: str) -> None:
    """Uses `cpus` CPUs on average, in a piece every tenth of a second. All copies wake together."""
    every_s, until = 0.1, time.thread_time()
    while True:
        time.sleep(every_s - time.monotonic() % every_s)
        until += float(cpus) * every_s
        burn(until - time.thread_time())


def server(port: str, cpu_s: str) -> None:
    """Echoes each datagram on loopback, after using `cpu_s` of CPU time."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", int(port)))
        while True:
            request, sender = listener.recvfrom(64)
            burn(float(cpu_s))
            listener.sendto(request, sender)


def command(name: str, *arguments: object) -> list[str]:
    return [sys.executable, "-S", __file__, name, *map(str, arguments)]


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
