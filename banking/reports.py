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

from rackbank.policy.file import CLASSES_MAX
from rackbank.policy.templates import INSTANCES_MAX

ROWS_MAX = CLASSES_MAX + INSTANCES_MAX
"""The most classes in a sum of reports. Those that want least are left out, and get no grant: they
keep their local plain weights, and count as unmanaged work under the name `BEYOND_LIMIT`."""
BEYOND_LIMIT = "instances beyond the limit"
UNMANAGED_NAMES_MAX = 5
"""How many unmanaged cgroups a report names. The rest are summed under `OTHER_WORK`."""
NAME_CHARS_MAX = 48
OTHER_WORK = "other"

ClassLoad = tuple[float, float, float]
"""A class's (usage, demand, ask), in CPUs. Tickets are divided in proportion to the asks."""

StepSums = tuple[float, float, float, float]
"""What the root needs to size a class's next step (see `node_plan`): (the CPUs that the step starts
from, Σ ask², Σ ask where usage matched the node's last plan, Σ ask × level there)."""

QuotaClaim = tuple[float, float, float, float]
"""For a class under a `max`: (the CPUs that it claims of the cap, the time that it was throttled,
its ask for quota, that ask × the node's cost). See `quotas`."""

Contention = tuple[float, float, float, float]
"""For a class, summed over the nodes where it is needy or wants nearly every CPU: (the number of
those nodes, its demand on the ones that it could fill, the CPUs that unmanaged work takes, the CPUs
that other classes' `node_min` denies it).

Each leaf counts on all the CPUs that no `node_min` keeps. So where a parent's leaves crowd a node,
the parent has a row with what theirs count too often: (0, the demand beyond the node's capacity, 0,
the CPUs that several count on)."""

QuotaGrant = tuple[float, float]
"""For a class whose `max` binds: (the CPUs that it may use, the mean cost of its nodes)."""

QuotaTerms = tuple[float, float, float]
"""For the same class: (the CPUs that its quota gains for each unit of cost below the mean, a part
of its quota in proportion to the asks, the seconds that its debt would take to pay)."""

Row = TypeVar("Row", bound=tuple[float, ...])


@dataclass(slots=True)
class UsageReport:
    """The content of a report: one node's figures for one period, or their sum over a domain.

    The tables are by class name, and an idle class has no entry.
    """

    capacity: float = 0.0
    loads: dict[str, ClassLoad] = field(default_factory=dict)
    quota_claims: dict[str, QuotaClaim] = field(default_factory=dict)
    unmanaged: dict[str, float] = field(default_factory=dict)
    """The usage of the few busiest cgroups that are in no class, by name."""
    contention: dict[str, Contention] = field(default_factory=dict)
    """Only explanations read this table. It has no effect on any weight."""
    steps: dict[str, StepSums] = field(default_factory=dict)
    unenforced_usage: dict[str, float] = field(default_factory=dict)
    """What capped classes used on nodes that weren't enforcing their `max`, which is no debt."""
    own_cores: dict[str, float] = field(default_factory=dict)
    """What classes used in Slurm jobs with cores to themselves. Only explanations read it."""
    requests: dict[str, float] = field(default_factory=dict)
    """`ClassReading.requested`, which is a floor beneath each class's share and its `max`."""

    @property
    def takes_offsets(self) -> bool:
        """False if a member of an earlier release, which knows only tickets, has work in here."""
        return bool(self.steps or not self.loads)


@dataclass(slots=True)
class Allocation:
    """The content of a grant: the tickets and quotas of one node or domain, by class, in CPUs."""

    cluster_capacity: float
    tickets: dict[str, float] = field(default_factory=dict)
    quotas: dict[str, QuotaGrant] = field(default_factory=dict)
    offsets: dict[str, float] = field(default_factory=dict)
    """The CPUs that each class has before its tickets count, which may be negative."""
    quota_terms: dict[str, QuotaTerms] = field(default_factory=dict)
    shares: dict[str, tuple[float, float]] = field(default_factory=dict)
    """Each class's fraction and `node_min`, under a policy in which those follow who is busy."""


def largest_unmanaged(usage: Mapping[str, float]) -> dict[str, float]:
    """Keeps the few largest entries, and sums the rest under one name, to keep reports small."""
    if not usage:
        return {}
    names = sorted(usage.keys() - {OTHER_WORK})
    named = heapq.nlargest(UNMANAGED_NAMES_MAX, names, key=usage.__getitem__)
    few: defaultdict[str, float] = defaultdict(float)
    for name, cpus in usage.items():
        few[name[:NAME_CHARS_MAX] if name in named else OTHER_WORK] += cpus
    return dict(few)


def sum_reports(reports: Sequence[UsageReport]) -> UsageReport:
    """The report of a domain, given the reports of its children."""
    take_offsets = all(report.takes_offsets for report in reports)
    total = UsageReport(
        math.fsum([report.capacity for report in reports]),
        _sum_rows([report.loads for report in reports]),
        _sum_rows([report.quota_claims for report in reports]),
        largest_unmanaged(_sum_amounts([report.unmanaged for report in reports])),
        _sum_rows([report.contention for report in reports]),
        _sum_rows([report.steps for report in reports]) if take_offsets else {},
        _sum_amounts([report.unenforced_usage for report in reports]),
        _sum_amounts([report.own_cores for report in reports]),
        _sum_amounts([report.requests for report in reports]),
    )
    if len(total.loads) > ROWS_MAX:
        _keep_busiest(total)
    return total


def _keep_busiest(report: UsageReport) -> None:
    left_out = sorted(report.loads, key=lambda name: (-report.loads[name][1], name))[ROWS_MAX:]
    cpus = math.fsum([report.loads[name][0] for name in left_out])
    report.capacity = max(0.0, report.capacity - cpus)
    report.unmanaged = largest_unmanaged(_sum_amounts([report.unmanaged, {BEYOND_LIMIT: cpus}]))
    tables = report.loads, report.quota_claims, report.contention, report.steps
    for name in left_out:
        for table in (*tables, report.unenforced_usage, report.own_cores, report.requests):
            table.pop(name, None)


def _sum_amounts(tables: Sequence[Mapping[str, float]]) -> dict[str, float]:
    totals: defaultdict[str, float] = defaultdict(float)
    for table in filter(None, tables):
        for name, cpus in table.items():
            totals[name] += cpus
    return dict(totals)


def _sum_rows(tables: Sequence[Mapping[str, Row]]) -> dict[str, Row]:
    if len(tables) == 1:  # As at every level of a small cluster's tree.
        return dict(tables[0])
    rows: defaultdict[str, list[Row]] = defaultdict(list)
    for table in filter(None, tables):
        for name, row in table.items():
            rows[name].append(row)
    return {n: cast(Row, tuple(map(math.fsum, zip(*rows[n], strict=True)))) for n in rows}
