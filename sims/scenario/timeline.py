"""What happens to a scenario's cluster over time: its changes of demand, and its faults.

`[[demand]]` tables replace each other. Shifts, bursts and traces add to that demand, and to each
other. Their changes fall on a grid of a quarter period, because the ideal is recomputed for each.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from operator import attrgetter
from random import Random
from typing import NamedTuple

from rackbank.sims.algorithm import Algorithm
from rackbank.sims.cluster.world import World
from rackbank.sims.scenario import tables
from rackbank.sims.scenario.reader import STEPS_PER_PERIOD, Scenario
from rackbank.topology.hostlist import target_members


class DemandChange(NamedTuple):
    """A change in one class's demand on some nodes, at a simulated time."""

    at: float
    service_class: str
    nodes: Sequence[str]
    cpus: float
    """Added to the demand on each of the nodes."""
    threads: float = 0.0
    """Likewise. A class has at least as many threads as it wants CPUs."""


def demand_changes(scenario: Scenario, rng_for: Callable[[str], Random]) -> Iterator[DemandChange]:
    """All the scenario's changes of demand, lazily and in order of time. They may never end."""
    file, streams = scenario.file, [_demand(scenario)]
    for index, shifts in enumerate(file.shifts):
        streams.append(_shifts(scenario, shifts, rng_for(f"shifts {index}")))
    for index, bursts in enumerate(file.bursts):
        streams.append(_bursts(scenario, bursts, rng_for(f"bursts {index}")))
    for index in range(len(file.traces)):
        streams.append(_trace(scenario, index, rng_for(f"traces {index}")))
    return heapq.merge(*streams, key=attrgetter("at"))


def _on_grid(scenario: Scenario, at: float) -> float:
    step_s = scenario.timing.period_s / STEPS_PER_PERIOD
    return round(at / step_s) * step_s


def _demand(scenario: Scenario) -> Iterator[DemandChange]:
    levels: dict[str, dict[str, tuple[float, float]]] = {}
    for table in sorted(scenario.file.demand, key=attrgetter("at")):
        level = levels.setdefault(table.service_class, {})
        by_step: dict[tuple[float, float], list[str]] = {}
        for name in scenario.nodes_of(table):
            cpus = min(table.cpus, scenario.hosts[name].cpus)
            threads, before = table.threads or cpus, level.get(name, (0.0, 0.0))
            by_step.setdefault((cpus - before[0], threads - before[1]), []).append(name)
            level[name] = cpus, threads
        for step, names in by_step.items():
            if any(step):
                yield DemandChange(table.at, table.service_class, names, *step)


def _turn(at: float, table: tables.DemandTable, nodes: Sequence[str], sign: int) -> DemandChange:
    """Turns a table's load on, with a sign of 1, or off."""
    threads = table.threads or table.cpus
    return DemandChange(at, table.service_class, nodes, sign * table.cpus, sign * threads)


def _shifts(scenario: Scenario, table: tables.ShiftsTable, rng: Random) -> Iterator[DemandChange]:
    nodes, busy_nodes = scenario.nodes_of(table), list[str]()
    for turn in itertools.count():
        at = _on_grid(scenario, table.at + turn * table.every)
        yield _turn(at, table, busy_nodes, -1)
        busy_nodes = rng.sample(nodes, round(table.part * len(nodes)))
        yield _turn(at, table, busy_nodes, 1)


def _bursts(scenario: Scenario, table: tables.BurstsTable, rng: Random) -> Iterator[DemandChange]:
    """The class is busy and idle by turns, for exponentially distributed times."""
    nodes = scenario.nodes_of(table)
    groups = [nodes] if table.together else [[name] for name in nodes]

    def after(at: float, mean_s: float) -> float:
        return at + rng.expovariate(1 / mean_s)

    start, busy_part = table.at, table.busy / (table.busy + table.idle)
    due = [
        (start if rng.random() < busy_part else after(start, table.idle), index, True)
        for index in range(len(groups))
    ]
    heapq.heapify(due)
    while due:
        at, index, begins = due[0]
        yield _turn(_on_grid(scenario, at), table, groups[index], 1 if begins else -1)
        heapq.heapreplace(due, (after(at, table.busy if begins else table.idle), index, not begins))


def _trace(scenario: Scenario, number: int, rng: Random) -> Iterator[DemandChange]:
    """Each job is busy from its start to its end, on a run of neighbouring nodes."""
    trace, jobs = scenario.file.traces[number], scenario.traced_jobs[number]
    classes, nodes = scenario.traced_classes[number], scenario.nodes_of(trace)
    if not nodes:
        return
    mean_cpus = sum(scenario.hosts[name].cpus for name in nodes) / len(nodes)
    ends: list[tuple[float, int, DemandChange]] = []
    for index, (job, service_class) in enumerate(zip(jobs, classes, strict=True)):
        start, end = (_on_grid(scenario, at) for at in trace.span_of(job))
        if end <= start or not job.cpus:
            continue
        while ends and ends[0][0] <= start:
            yield heapq.heappop(ends)[2]
        cpus = job.cpus * trace.scale
        width, first = min(len(nodes), math.ceil(cpus / mean_cpus)), rng.randrange(len(nodes))
        placed = [nodes[(first + offset) % len(nodes)] for offset in range(width)]
        each = min(cpus / width, 1e6)  # More would only cost the sums their precision.
        yield DemandChange(start, service_class, placed, each, each)
        heapq.heappush(ends, (end, index, DemandChange(end, service_class, placed, -each, -each)))
    yield from (change for _, _, change in sorted(ends))


def inject_fault(
    world: World, algorithm: Algorithm, fault: tables.FaultTable, number: int, usual_loss: float
) -> list[str]:
    """Applies a `[[faults]]` table to the world, and returns the members that it hit.

    `number` tells one partition from another. `usual_loss` is the loss that `heal` restores.
    """
    (action,), hosts, network = fault.actions(), world.hosts, world.network
    if fault.heal or fault.loss is not None:
        loss = usual_loss if fault.loss is None else fault.loss
        network.conditions = replace(network.conditions, loss=loss)
        return _heal(world) if fault.heal else []
    locations = {name: host.location for name, host in hosts.items()}
    managers_of = algorithm.managers_of
    names = target_members(getattr(fault, action), locations, managers_of)
    if action == "cut":
        far = target_members(fault.to, locations, managers_of) if fault.to else hosts.keys() - names
        links = frozenset(hosts[name].link for name in far)
        for link in (hosts[name].link for name in names):
            link.cut_from = link.cut_from | links if link.cut_from else links
        return names
    for name in names:
        if action == "partition":
            hosts[name].link.side = number
        elif action == "pause":
            algorithm.pause(name, fault.seconds or 0.0)
        else:
            {"stop": algorithm.stop, "wipe": algorithm.wipe}.get(action, algorithm.kill)(name)
        if action in ("restart", "wipe"):
            hosts[name].location = fault.location or hosts[name].location
            algorithm.start(name)
    return names


def _heal(world: World) -> list[str]:
    broken = [host for host in world.hosts.values() if host.link.side or host.link.cut_from]
    for host in broken:
        host.link.side, host.link.cut_from = 0, frozenset()
    return [host.name for host in broken]
