"""The figures that travel through the tree: usage reports go up, and allocations come down.

A manager sums its children's reports into one, so a report's size depends on the number of active
classes and not on the number of nodes.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar, cast

from rackbank.banking.steps import bank

NAMED_MAX = 5
"""How many units of unmanaged work a report names. The rest are summed under `OTHER_WORK`."""
NAME_CHARS_MAX = 48
OTHER_WORK = "other"

Load = tuple[float, float, float]
"""A class's (usage, demand, ask), in CPUs. Tickets are divided in proportion to the asks."""

CapLoad = tuple[float, float, float, float]
"""For a class under a `max`: (the CPUs that it claims of the cap, the time that it was throttled,
the CPUs of the claim that could move to other nodes, those CPUs × their cost). See `quotas`."""

Squeeze = tuple[float, float, float, float]
"""For a class, summed over the nodes where it is needy or wants nearly every CPU: (the number of
those nodes, its demand on the ones that it could fill, the CPUs that unmanaged work takes, the CPUs
that other classes' `node_min` denies it)."""

Quota = tuple[float, float]
"""For a class under a `max`: (the CPUs that it may use, the cluster's mean cost of its movable
claims)."""

Row = TypeVar("Row", bound=tuple[float, ...])


@dataclass(slots=True)
class Tally:
    """The content of a report: one node's figures for one period, or their sum over a domain.

    The tables are by class name, and an idle class has no entry.
    """

    capacity: float = 0.0
    loads: dict[str, Load] = field(default_factory=dict)
    capped: dict[str, CapLoad] = field(default_factory=dict)
    unmanaged: dict[str, float] = field(default_factory=dict)
    """The usage of the few largest units of work that are in no class, by name."""
    squeezed: dict[str, Squeeze] = field(default_factory=dict)
    """Only explanations read this table. It has no effect on any weight."""


@dataclass(slots=True)
class Allotment:
    """The content of a grant: the tickets and quotas of one node or domain, by class, in CPUs."""

    cluster_capacity: float
    tickets: dict[str, float] = field(default_factory=dict)
    quotas: dict[str, Quota] = field(default_factory=dict)


def largest_few(usage: Mapping[str, float]) -> dict[str, float]:
    """Keeps the few largest entries and sums the rest under one name, so that reports stay
    small."""
    if not usage:
        return {}
    named = heapq.nlargest(NAMED_MAX, sorted(usage.keys() - {OTHER_WORK}), key=usage.__getitem__)
    few: defaultdict[str, float] = defaultdict(float)
    for name, cpus in usage.items():
        few[name[:NAME_CHARS_MAX] if name in named else OTHER_WORK] += cpus
    return dict(few)


def add_up(reports: Sequence[Tally]) -> Tally:
    """The report of a domain, given the reports of its children."""
    unmanaged: defaultdict[str, float] = defaultdict(float)
    for report in reports:
        for name, cpus in report.unmanaged.items():
            unmanaged[name] += cpus
    return Tally(
        math.fsum([report.capacity for report in reports]),
        _add_rows([report.loads for report in reports]),
        _add_rows([report.capped for report in reports]),
        largest_few(unmanaged),
        _add_rows([report.squeezed for report in reports]),
    )


def _add_rows(tables: Sequence[Mapping[str, Row]]) -> dict[str, Row]:
    rows: defaultdict[str, list[Row]] = defaultdict(list)
    for table in tables:
        for name, row in table.items():
            rows[name].append(row)
    return {
        name: cast(Row, tuple(map(math.fsum, zip(*each, strict=True))))
        for name, each in rows.items()
    }


def divide_down(
    granted: Allotment, reports: Sequence[Tally], held: Sequence[Allotment | None]
) -> list[Allotment]:
    """Divides a manager's allocation among its children, and returns their parts in order.

    `held` has the allocation that each child was last given, if any.
    """
    allocations = [Allotment(granted.cluster_capacity) for _ in reports]
    held_tickets = [allocation.tickets if allocation else {} for allocation in held]
    # Each class is banked among the children where it is active, so the cost follows the
    # reports' size, and not classes × children.
    active: defaultdict[str, list[int]] = defaultdict(list)
    claiming: defaultdict[str, list[int]] = defaultdict(list)
    for child, report in enumerate(reports):
        for name in report.loads:
            active[name].append(child)
        for name in report.capped:
            claiming[name].append(child)

    for name, total in granted.tickets.items():
        children = active.get(name) or range(len(reports))
        loads = [reports[child].loads.get(name, (0.0, 0.0, 0.0)) for child in children]
        tickets = bank(
            total,
            held=[held_tickets[child].get(name, 0.0) for child in children],
            usage=[load[0] for load in loads],
            asks=[load[2] for load in loads],
            capacities=[reports[child].capacity for child in children],
        )
        for child, amount in zip(children, tickets, strict=True):
            allocations[child].tickets[name] = amount

    for name, (quota, mean_cost) in granted.quotas.items():
        claims = {child: reports[child].capped[name][0] for child in claiming[name]}
        if claimed := math.fsum(claims.values()):
            for child, claim in claims.items():
                allocations[child].quotas[name] = quota * (claim / claimed), mean_cost
    return allocations
