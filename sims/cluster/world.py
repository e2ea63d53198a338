"""A `World` is all the machines of one simulation, with their network and clock."""

import ipaddress
import random
from dataclasses import dataclass, field

from rackbank.sims.cluster.clock import SimClock
from rackbank.sims.cluster.machine import MachineErrors, SimMachine
from rackbank.sims.cluster.network import NetworkConditions, SimLink, SimNetwork
from rackbank.topology.address import DEFAULT_PORT, join_address

_FIRST_ADDRESS = ipaddress.IPv4Address("10.0.0.1")


@dataclass(slots=True, eq=False)
class SimHost:
    """One simulated host: its name and place, its CPUs, and its network link."""

    name: str
    location: str
    address: str
    machine: SimMachine
    manager_only: bool = False
    link: SimLink = field(default_factory=SimLink)


class World:
    """All the hosts of one simulation, with their clock, their network and the random seed."""

    def __init__(self, seed: int, conditions: NetworkConditions, flaws: MachineErrors) -> None:
        self.seed = seed
        self.clock = SimClock()
        self.network = SimNetwork(self.clock, conditions, self.rng("network"))
        self.hosts: dict[str, SimHost] = {}
        self._flaws = flaws
        self._machines_rng = self.rng("machines")

    def rng(self, purpose: str) -> random.Random:
        """A generator for one purpose, so that more draws for one purpose don't affect another."""
        return random.Random(f"{self.seed} {purpose}")

    def add(self, name: str, location: str, cpus: float, *, manager_only: bool = False) -> SimHost:
        address = join_address(str(_FIRST_ADDRESS + len(self.hosts)), DEFAULT_PORT)
        machine = SimMachine(0.0 if manager_only else cpus, self._flaws, self._machines_rng)
        host = self.hosts[name] = SimHost(name, location, address, machine, manager_only)
        return host

    def used(self) -> dict[str, float]:
        """Each class's CPU-seconds so far, over the cluster."""
        totals: dict[str, float] = {}
        for host in self.hosts.values():
            for name, seconds in host.machine.used(self.clock.now).items():
                totals[name] = totals.get(name, 0.0) + seconds
        return totals
