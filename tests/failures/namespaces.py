"""Real agents, each in a network namespace of its own, joined by veth to one that routes.

All traffic crosses the router, so one nftables chain there makes any loss or partition. Nothing
touches this machine's own network.
"""

import contextlib
import os
import secrets
import shutil
import subprocess
import time

from rackbank.agents.cgroups.home import HomeCgroup, home_name
from rackbank.agents.cluster_folder import EXAMPLE_POLICY, create_cluster_folder
from rackbank.agents.folders import socket_folders
from rackbank.agents.network.local_client import ask
from rackbank.agents.state_folder import read_record
from rackbank.clients import RackbankError
from rackbank.topology.location import domains
from tests.real import COMMAND, eventually

GATEWAY = "10.200.255.254"


def _run(*command, script=None):
    subprocess.run(command, input=script, text=True, check=True)


class Namespaces:
    """A cluster of real agents, whose traffic a test can drop."""

    policy, flags = EXAMPLE_POLICY, ("--cpus=0.03",)

    def __init__(self, path, locations, cleanup):
        """`locations` is by member. Whatever is made is undone by the `ExitStack`."""
        self._path, self.locations = path, locations
        self._prefix = f"rackbank-{secrets.token_hex(3)}"
        self.ips = {name: f"10.200.0.{place}" for place, name in enumerate(locations, 1)}
        self._agents = {}
        seeds = list(self.ips.values())[:3]
        self.folder = create_cluster_folder(path / "cluster", self.policy, seeds, 0.5)
        routers = dict.fromkeys(["router", *map(self._router_of, locations)])
        for name in (*routers, *locations):
            _run("ip", "netns", "add", self._namespace(name))
            cleanup.callback(_run, "ip", "netns", "delete", self._namespace(name))
        cleanup.callback(self._stop_all)
        for name in routers:
            _run(*self._inside(name), "sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward")
        for place, name in enumerate(locations):
            self._wire(name, f"to{place}")

    def start(self, *names):
        """A few at a time, as starting takes all of a core."""
        for first in range(0, len(names), os.cpu_count()):
            batch = names[first : first + os.cpu_count()]
            for name in batch:
                flags = [f"--cluster={self.folder.path}", f"--state={self._path / name}"]
                flags += [f"--name={name}", f"--location={self.locations[name]}", *self.flags]
                with (self._path / f"{name}.log").open("a") as log:
                    command = [*self._inside(name), *COMMAND, "agent", *flags]
                    self._agents[name] = subprocess.Popen(command, stderr=log)
            eventually(lambda batch=batch: all(map(self._answers, batch)))

    def kill(self, *names):
        for name in names:
            self._agents[name].kill()
        for name in names:
            self._agents.pop(name).wait()

    def running(self):
        return set(self._agents)

    def drop(self, *rules):
        """From now on, just what these nftables matches select."""
        lines = "".join(f"{rule} drop\n" for rule in rules)
        chain = f"chain faults {{\ntype filter hook forward priority 0\n{lines}}}"
        script = f"flush ruleset\ntable ip rackbank {{\n{chain}\n}}\n"
        _run(*self._inside("router"), "nft", "--file", "-", script=script)

    def limit_rate(self, name, bits_per_s):
        """Both ways on one member's link, with a queue that drops what it can't send in time."""
        shaping = f"root tbf rate {bits_per_s:.0f} burst {600 + bits_per_s / 1000:.0f}".split()
        port = f"to{list(self.locations).index(name)}"
        for where, device in ((self._router_of(name), port), (name, "eth0")):
            # The filter drops any packet that is larger than its bucket.
            self._configure(where, f"link set {device} mtu 576")
            qdisc = ["tc", "qdisc", "replace", "dev", device, *shaping, "latency", "400ms"]
            _run(*self._inside(where), *qdisc)

    def traffic(self, sources, targets):
        saddr, daddr = (", ".join(self.ips[name] for name in side) for side in (sources, targets))
        return f"ip saddr {{ {saddr} }} ip daddr {{ {daddr} }}"

    def partition(self, side):
        rest = self.ips.keys() - set(side)
        self.drop(self.traffic(side, rest), self.traffic(rest, side))

    def ask(self, name, request, **fields):
        return ask(self.folder.path, request, member=name, **fields)

    def seats(self, among=None, asked=None):
        """Each domain's manager and term, if these members are one whole tree; else nothing."""
        among = set(among or self._agents)
        status = self.ask(asked or min(among), "GetStatus")
        alive = {each["name"] for each in status["members"] if each["state"] == "alive"}
        seats = {each["domain"]: (each["member"], each["term"]) for each in status["managers"]}
        wanted = {domain for name in among for domain in domains(self.locations[name])}
        return seats if (alive, seats.keys()) == (among, wanted) else {}

    def steady_seats(self):
        """Once they have stayed the same for three periods. A merge takes several steps."""

        def unchanged():
            seats = self.seats()
            time.sleep(1.5)
            return seats == self.seats() and seats

        return eventually(unchanged)

    def _answers(self, name):
        assert self._agents[name].poll() is None, (self._path / f"{name}.log").read_text()
        with contextlib.suppress(RackbankError):
            return self.ask(name, "Ping")
        return False

    def _namespace(self, name):
        return f"{self._prefix}-{name}"

    def _inside(self, name):
        # `ip netns exec` would mount a new /sys, without the cgroups.
        return ["nsenter", f"--net=/run/netns/{self._namespace(name)}"]

    def _wire(self, name, port):
        ip = self.ips[name]
        at_router = f"""
            link add {port} type veth peer name eth0 netns {self._namespace(name)}
            address add {GATEWAY} peer {ip} dev {port}
            link set {port} up"""
        at_host = f"""
            address add {ip} peer {GATEWAY} dev eth0
            link set lo up
            link set eth0 up
            route add default via {GATEWAY}"""
        self._configure(self._router_of(name), at_router)
        self._configure(name, at_host)

    def _router_of(self, name):
        return "router"

    def _configure(self, where, script):
        _run("ip", "-netns", self._namespace(where), "-batch", "-", script=script + "\n")

    def _stop_all(self):
        self.kill(*self._agents)
        cluster_id = self.folder.configuration.id
        for name in self.locations:
            record = read_record(self._path / name)
            if home := HomeCgroup.find(home_name(cluster_id, name), record.work if record else {}):
                home.destroy()
        shutil.rmtree(socket_folders(self.folder.path)[0], ignore_errors=True)


class Racks(Namespaces):
    """Each rack has a router of its own, with an uplink of so many bits a second each way."""

    policy = "[classes.batch]\n[jobs]\nenabled = true\nroot = true\n"
    flags = ("--cpus=1", "--no-adopt")

    def __init__(self, path, locations, cleanup, uplink):
        super().__init__(path, locations, cleanup)
        shaping = f"root tbf rate {uplink:.0f} burst 64k latency 50ms".split()
        for number, rack in enumerate(dict.fromkeys(map(self._router_of, locations))):
            top, low, port = f"10.201.{number}.1", f"10.201.{number}.2", f"down{number}"
            routes = "".join(
                f"\nroute add {ip} via {low}"
                for name, ip in self.ips.items()
                if self._router_of(name) == rack
            )
            at_top = f"""
                link add {port} type veth peer name up0 netns {self._namespace(rack)}
                address add {top} peer {low} dev {port}
                link set {port} up"""
            at_rack = f"""
                address add {low} peer {top} dev up0
                link set up0 up
                route add default via {top}"""
            self._configure("router", at_top + routes)
            self._configure(rack, at_rack)
            for where, device in (("router", port), (rack, "up0")):
                _run(*self._inside(where), "tc", "qdisc", "add", "dev", device, *shaping)

    def _router_of(self, name):
        return "rack" + self.locations[name].replace("/", "-")
