"""What one real manager spends on 2,000 children with 5 classes, beside the floor.

    python -m benchmarks.manager [--children N]

The children are sockets in this process, each with its own address and boot id. They join, and
report when their grants tell them to. The floor is a process that does only what no manager can
avoid (receive, decrypt, unpack, pack, encrypt, send) on datagrams of the same size and rate.
"""

import argparse
import contextlib
import heapq
import multiprocessing
import os
import random
import resource
import selectors
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgpack
import psutil
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from rackbank.agents.cgroups.signal_enforcer import cpu_time_s
from rackbank.agents.cluster_folder import ClusterFolder, create_cluster_folder
from rackbank.agents.network.endpoint import DropCounter, UdpTransport
from rackbank.clients import Cluster
from rackbank.hierarchy.tree.view import AncestorTable
from rackbank.hierarchy.wire.codec import DATAGRAMS
from rackbank.hierarchy.wire.encryption import ClusterKey, DatagramCipher
from rackbank.hierarchy.wire.messages import (
    AncestorManagers,
    Candidacy,
    Grant,
    Join,
    JoinAccepted,
    MemberInfo,
    Report,
)

PERIOD_S = 0.5
WARM_S, MEASURED_S = 6, 20
CLASSES = ["web", "batch", "research", "analytics", "builds"]
MANAGER = "127.99.0.1:7440"
FLOOR = "127.99.0.2", 7440
HEADER = bytes(45)
NONCE = bytes(12)


@dataclass
class Child:
    """One fake child: its socket, and the little protocol state that it needs."""

    member: MemberInfo
    link: UdpTransport
    report: Report
    joined: bool = False
    due_at: float = 0.0


def report(serial: int, ancestors_digest: int, versions: tuple[int, ...]) -> Report:
    usage = {name: random.uniform(1, 2) for name in CLASSES}
    loads = {name: (cpus, 8.0, cpus + 0.008) for name, cpus in usage.items()}
    return Report(
        1,
        serial,
        0,
        1,
        ancestors_digest,
        versions,
        8.0,
        loads,
        contention=dict.fromkeys(loads, (1.0, 0.0, 0.1, 0.0)),
        steps={name: (cpus, ask * ask, ask, ask) for name, (cpus, _, ask) in loads.items()},
    )


class FakeChildren:
    """Children that do as little as the protocol allows."""

    def __init__(self, folder: ClusterFolder, count: int) -> None:
        versions = folder.load_documents().versions
        self._selector = selectors.DefaultSelector()
        self._children = []
        for index in range(count):
            address = f"127.99.{1 + index // 250}.{1 + index % 250}:7440"
            link = UdpTransport(
                address, DatagramCipher([folder.cluster_key()], os.urandom(16)), DropCounter()
            )
            child = Child(
                MemberInfo(f"n{index}", address, "/rack", 8.0), link, report(0, 0, versions)
            )
            self._selector.register(link.socket, selectors.EVENT_READ, index)
            self._children.append(child)
        self._timers = [(0.0, index) for index in range(count)]
        self.reports = self.grants = 0

    def run(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while (now := time.monotonic()) < until:
            for key, _ in self._selector.select(max(0.0, self._timers[0][0] - now)):
                self._receive(key.data)
            while self._timers[0][0] <= now:
                due_at, index = heapq.heappop(self._timers)
                if due_at == self._children[index].due_at:
                    self._send(index)

    def _send(self, index: int) -> None:
        child = self._children[index]
        if child.joined:
            child.report.serial += 1
            self.reports += 1
            child.link.send(MANAGER, child.report)
        else:
            child.link.send(MANAGER, Join(Candidacy(child.member, 0, 1), 2, 0))
        self._schedule(index, PERIOD_S)

    def _receive(self, index: int) -> None:
        child = self._children[index]
        for received in child.link.receive():
            match received.message:
                case JoinAccepted():
                    child.joined = True
                case Grant(wait_s=wait_s, tickets=tickets):
                    self.grants += len(tickets) == len(CLASSES)
                    self._schedule(index, wait_s)
                case AncestorManagers(managers=managers):
                    known = AncestorTable([0] * len(managers))
                    for depth, each in enumerate(managers):
                        known.set(depth, each)
                    child.report.ancestors_digest = known.digest(1)

    def _schedule(self, index: int, wait_s: float) -> None:
        self._children[index].due_at = time.monotonic() + wait_s
        heapq.heappush(self._timers, (self._children[index].due_at, index))


@contextlib.contextmanager
def manager() -> Iterator[tuple[ClusterFolder, int]]:
    policy = "".join(f"[classes.{name}]\n" for name in CLASSES)
    with tempfile.TemporaryDirectory() as scratch:
        folder = create_cluster_folder(Path(scratch, "cluster"), policy, [], PERIOD_S)
        command = [sys.executable, "-m", "rackbank", "agent", f"--cluster={folder.path}"]
        command += [f"--state={scratch}/state", f"--address={MANAGER}", "--name=manager"]
        command += ["--location=/rack", "--manager-only"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as agent:
            try:
                yield folder, agent.pid
            finally:
                agent.terminate()


def cpu_over(pid: int, action: Callable[[], None]) -> float:
    process = psutil.Process(pid)
    before = cpu_time_s(process)
    action()
    return cpu_time_s(process) - before


def floor_server(key: bytes, listener: socket.socket) -> None:
    cipher = ChaCha20Poly1305(key)
    tickets = dict.fromkeys(CLASSES, 1.5)
    grant = msgpack.unpackb(DATAGRAMS.encode(Grant(1, 1, 9, 0.4, (1, 2**62, 0, 0), 16e3, tickets)))
    packer = msgpack.Packer(use_single_float=True)
    while True:
        datagram, sender = listener.recvfrom(1200)
        msgpack.unpackb(cipher.decrypt(NONCE, datagram[len(HEADER) :], HEADER), use_list=False)
        listener.sendto(HEADER + cipher.encrypt(NONCE, packer.pack(grant), HEADER), sender)


def floor_us(count: int) -> float:
    key = os.urandom(32)
    payload = DATAGRAMS.encode(report(9, 2**31, (1, 2**62, 0, 0)))
    datagram = HEADER + ChaCha20Poly1305(key).encrypt(NONCE, payload, HEADER)
    listener, client = (
        UdpTransport(f"{FLOOR[0]}:{port}", ClusterKey("floor", key), DropCounter()).socket
        for port in (FLOOR[1], FLOOR[1] + 1)
    )
    listener.setblocking(True)
    client.settimeout(2)
    rounds = int(MEASURED_S / PERIOD_S / 2)

    def drive() -> None:
        for _ in range(rounds):
            for _ in range(count):
                client.sendto(datagram, FLOOR)
            for _ in range(count):
                client.recv(1200)
            time.sleep(PERIOD_S)

    server = multiprocessing.get_context("fork").Process(target=floor_server, args=(key, listener))
    server.start()
    try:
        return cpu_over(server.pid or 0, drive) / (rounds * count) * 1e6
    finally:
        server.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--children", type=int, default=2000)
    count = parser.parse_args().children
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with manager() as (folder, pid):
        children = FakeChildren(folder, count)
        children.run(WARM_S)
        children.reports = children.grants = 0
        cpu_s = cpu_over(pid, lambda: children.run(MEASURED_S))
        members = Cluster(folder.path).status()["members"]
        resident = psutil.Process(pid).memory_info().rss
    alive = sum(member["state"] == "alive" for member in members) - 1
    print(
        f"{alive:,} children alive; {children.reports:,} reports, {children.grants:,} full grants"
    )
    print(f"manager: {cpu_s / MEASURED_S:.1%} of a core, {resident / 1e6:.0f} MB resident")
    print(f"per report: {cpu_s / children.reports * 1e6:.1f} µs")
    print(f"floor:      {floor_us(count):.1f} µs")


if __name__ == "__main__":
    main()
