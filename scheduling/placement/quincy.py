"""Placement as a flow of least cost, after Quincy (Isard et al., SOSP 2009). It needs OR-Tools.

    source ─► job ─► task ─► cluster ─► … ─► rack ─► node ─► sink
       │               └───────────────────────┴──────┘       ▲
       └───────────────────────► unscheduled ─────────────────┘

One unit of flow is one lease, and costs are in milliseconds. A task has an arc to each node that
has its input, and to each domain above those, at the time that the bytes would take from there.
The paper charges a task for being unscheduled; here its job's arc gives the same back for being
placed, and so can also hold the job to its fair share.
"""

from collections import Counter
from itertools import pairwise

import numpy
from ortools.graph.python.min_cost_flow import SimpleMinCostFlow

from rackbank.common.gc_tuning import infrequent_gc
from rackbank.scheduling.placement.problem import (
    JobGroup,
    PlacementJob,
    PlacementProblem,
    PlacementSolution,
    RunningTask,
    WaitingTasks,
    solve_by_group,
)
from rackbank.topology.location import ROOT, domains

PRICE_MS = 200
"""For a node at the highest price."""
FLEXIBILITY_MS = 40
"""Up to this much, for a task that will have other chances to run where its input is."""
START_REWARD_MS = PRICE_MS + FLEXIBILITY_MS + 10
"""Of any task's start, so that neither of those keeps one waiting."""
HOP_MS = 10
"""For each level that a transfer crosses, however short the file."""
STAY_MS = 1000
"""A running task stays unless another is this much better, plus twice the time that it has run."""
_COST_MAX = 10**10

_SOURCE, _SINK, _UNSCHEDULED = range(3)


@infrequent_gc()
def solve(puzzle: PlacementProblem) -> PlacementSolution:
    return solve_by_group(puzzle, lambda *each: _FlowNetwork(*each).solve())


class _FlowNetwork:
    def __init__(self, puzzle: PlacementProblem, group: JobGroup, slots: dict[str, int]) -> None:
        self._sites, self._terms, self._slots = puzzle.nodes, puzzle.costs, slots
        self._arcs: list[tuple[int, int, int]] = []
        self._costs_ms: list[float] = []
        self._vertices = _UNSCHEDULED + 1
        self._places: dict[str, int] = {}
        """The vertex of each node and domain that has room."""
        self._downward: list[tuple[int, str, str]] = []
        self._entries: list[tuple[int, str, int, str]] = []
        """The arcs from tasks: each with its owner, its input and the place that it leads to."""
        self._stays: list[tuple[int, str, str]] = []
        self._moves: list[tuple[int, str, str]] = []
        """The arcs of running tasks: each with its lease and the node that it leads to."""
        self._paths = {site.location: domains(site.location) for site in puzzle.nodes.values()}
        running = Counter(each.node for job in group.jobs for each in job.running)
        self._supply = group.admitted + running.total()
        self._add_nodes(Counter(slots) + running)
        self._add(_SOURCE, _UNSCHEDULED, self._supply, 0)
        self._add(_UNSCHEDULED, _SINK, self._supply, 0)
        queues = self._queues(group.jobs)
        for rank, job in enumerate(group.jobs):
            self._add_job(job, rank / len(group.jobs), queues)

    def solve(self) -> PlacementSolution:
        solver = SimpleMinCostFlow()
        tails, heads, capacities = numpy.array(self._arcs, dtype=numpy.int64).T
        costs = numpy.clip(self._costs_ms, -_COST_MAX, _COST_MAX).astype(numpy.int64)
        arcs = solver.add_arcs_with_capacity_and_unit_cost(
            tails.astype(numpy.int32), heads.astype(numpy.int32), capacities, costs
        )
        solver.set_node_supply(_SOURCE, self._supply)
        solver.set_node_supply(_SINK, -self._supply)
        if (status := solver.solve()) != solver.OPTIMAL:
            raise ArithmeticError(f"the solver ended with {status}")
        return self._read(solver.flows(arcs).tolist())

    def _add(self, tail: int, head: int, capacity: int, cost_ms: float) -> int:
        self._arcs.append((tail, head, capacity))
        self._costs_ms.append(cost_ms)
        return len(self._arcs) - 1

    def _vertex(self) -> int:
        self._vertices += 1
        return self._vertices - 1

    def _add_nodes(self, room: Counter[str]) -> None:
        places = self._places
        places[ROOT] = self._vertex()
        for name, count in room.items():
            site = self._sites[name]
            for above, beneath in pairwise((*self._paths[site.location], name)):
                if beneath not in places:
                    places[beneath] = self._vertex()
                    arc = self._add(places[above], places[beneath], self._supply, 0)
                    self._downward.append((arc, above, beneath))
            self._add(places[name], _SINK, count, PRICE_MS * site.price)

    def _queues(self, jobs: list[PlacementJob]) -> dict[str, float]:
        """For each node, its part of the tasks that would like to run there, the most being 1."""
        queues: dict[str, float] = {}
        for tasks in (each for job in jobs for each in job.tasks):
            for name in tasks.places:
                queues[name] = queues.get(name, 0.0) + tasks.number / len(tasks.places)
        longest = max(queues.values(), default=1.0)
        return {name: length / longest for name, length in queues.items()}

    def _add_job(self, job: PlacementJob, youth: float, queues: dict[str, float]) -> None:
        vertex = self._vertex()
        self._add(_SOURCE, vertex, job.limit, 5 * youth - START_REWARD_MS - 1000 * job.waited_s)
        for tasks in job.tasks:
            task = self._vertex()
            ease = 1 - min(map(queues.__getitem__, tasks.places), default=0.0)
            self._add(vertex, task, tasks.number, FLEXIBILITY_MS * ease)
            for place, cost_ms in self._costs(tasks).items():
                if place in self._places:
                    arc = self._add(task, self._places[place], tasks.number, cost_ms)
                    self._entries.append((arc, job.owner, tasks.input, place))
        for each in job.running:
            self._add(vertex, task := self._vertex(), 1, 0)
            self._add_running(task, each)

    def _add_running(self, task: int, running: RunningTask) -> None:
        costs = self._costs(WaitingTasks(0, 1, running.length, running.places))
        path = (*self._paths[self._sites[running.node].location], running.node)
        # What it has had time to read costs no more.
        unread_ms = max(0.0, min(costs[p] for p in path if p in costs) - 1000 * running.ran_s)
        cost_ms = unread_ms - STAY_MS - 2000 * running.ran_s
        arc = self._add(task, self._places[running.node], 1, cost_ms)
        self._stays.append((arc, running.lease, running.node))
        for name in filter(self._slots.__contains__, running.places) if cost_ms > 0 else ():
            self._moves.append((self._add(task, self._places[name], 1, 0), running.lease, name))

    def _costs(self, tasks: WaitingTasks) -> dict[str, float]:
        """The most that reading the input would take in each place, from its nearest copy."""
        costs = {} if tasks.places else {ROOT: 0.0}
        rack_ms, core_ms = (HOP_MS + 1000 * tasks.length / rate for rate in self._terms[:2])
        for name in tasks.places:
            site, costs[name] = self._sites[name], 0.0
            cost_ms = rack_ms * (1 + site.price)
            for domain in reversed(self._paths[site.location]):
                if cost_ms < costs.get(domain, cost_ms + 1):
                    costs[domain] = cost_ms
                cost_ms += core_ms
        return costs

    def _read(self, flows: list[int]) -> PlacementSolution:
        """Follows the units down from each domain. All that enter one are alike from there on."""
        units: dict[str, list[tuple[str, int]]] = {place: [] for place in self._places}
        for arc, owner, number, place in self._entries:
            units[place] += [(owner, number)] * flows[arc]
        for arc, above, beneath in self._downward:  # A domain's own arc was made before these.
            units[beneath] += [units[above].pop() for _ in range(flows[arc])]
        placed, short = [], {}
        for name, arrived in units.items():
            room = self._slots.get(name, 0)
            placed += [(owner, number, name) for owner, number in arrived[:room]]
            short[name] = len(arrived) - room
        preempted = []
        for arc, lease, name in self._moves:  # They start again in a later round.
            if flows[arc]:
                short[name] += 1
                preempted.append(lease)
        for arc, lease, name in self._stays:  # Only those whose slots are needed.
            if not flows[arc] and short[name] > 0 and lease not in preempted:
                short[name] -= 1
                preempted.append(lease)
        return PlacementSolution(placed, preempted)
