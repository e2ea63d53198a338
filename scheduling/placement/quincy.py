"""Placement as a minimum-cost flow, after Quincy (Isard et al., SOSP 2009). It needs OR-Tools.

    source ─► job ─► task ─► cluster ─► … ─► rack ─► node ─► sink
       │               └───────────────────────┴──────┘       ▲
       └───────────────────────► unscheduled ─────────────────┘

One unit of flow is one lease, and costs are in milliseconds. A task has an arc to each node that
has its input, and to each domain above those nodes. The arc costs the time to read the input there.
The paper charges a task for staying unscheduled. Here the job's arc instead rewards each placed
task by the same amount, which lets that arc's capacity hold the job to its fair share.
"""

from collections import Counter
from itertools import pairwise

import numpy
from ortools.graph.python.min_cost_flow import SimpleMinCostFlow

from rackbank.common.gc_tuning import infrequent_gc
from rackbank.scheduling.placement import problem as model
from rackbank.scheduling.placement.problem import JobGroup, PlacementJob, PlacementProblem
from rackbank.topology.location import ROOT, domains

PRICE_MS = 200
"""The cost of running on a node whose price is the highest."""
FLEXIBILITY_MS = 40
"""The most that a task is charged for having other chances to run where its input is."""
START_REWARD_MS = PRICE_MS + FLEXIBILITY_MS + 10
"""The reward for starting any task. It exceeds those two costs, so neither keeps a task waiting."""
HOP_MS = 10
"""The cost of each level that a transfer crosses, however short the file is."""
STAY_MS = 1000
"""A running task is displaced only for a gain of this much, plus twice the time that it has run."""
_COST_MAX = 10**10

_SOURCE, _SINK, _UNSCHEDULED = range(3)


@infrequent_gc()
def solve(problem: PlacementProblem) -> model.PlacementSolution:
    return model.solve_by_group(problem, lambda *each: _FlowNetwork(*each).solve())


class _FlowNetwork:
    """The flow network of one group of jobs."""

    def __init__(self, problem: PlacementProblem, group: JobGroup, slots: dict[str, int]) -> None:
        self._nodes, self._rates, self._slots = problem.nodes, problem.costs, slots
        self._arcs: list[tuple[int, int, int]] = []
        self._costs_ms: list[float] = []
        self._vertices = _UNSCHEDULED + 1
        self._places: dict[str, int] = {}
        """The vertex of each node and domain that has room."""
        self._downward: list[tuple[int, str, str]] = []
        self._task_arcs: list[tuple[int, str, int, str]] = []
        """The arcs from waiting tasks, as (arc, owner, input, the place that the arc leads to)."""
        self._stays: list[tuple[int, str, str]] = []
        self._moves: list[tuple[int, str, str]] = []
        """The arcs by which running tasks stay, and move, as (arc, lease, node)."""
        self._paths = {node.location: domains(node.location) for node in problem.nodes.values()}
        running = Counter(each.node for job in group.jobs for each in job.running)
        self._supply = group.admitted + running.total()
        self._add_nodes(Counter(slots) + running)
        self._add_arc(_SOURCE, _UNSCHEDULED, self._supply, 0)
        self._add_arc(_UNSCHEDULED, _SINK, self._supply, 0)
        popularity = self._popularity(group.jobs)
        for rank, job in enumerate(group.jobs):
            self._add_job(job, rank / len(group.jobs), popularity)

    def solve(self) -> model.PlacementSolution:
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
        return self._decode(solver.flows(arcs).tolist())

    def _add_arc(self, tail: int, head: int, capacity: int, cost_ms: float) -> int:
        self._arcs.append((tail, head, capacity))
        self._costs_ms.append(cost_ms)
        return len(self._arcs) - 1

    def _add_vertex(self) -> int:
        self._vertices += 1
        return self._vertices - 1

    def _add_nodes(self, room: Counter[str]) -> None:
        places = self._places
        places[ROOT] = self._add_vertex()
        for name, count in room.items():
            node = self._nodes[name]
            for above, beneath in pairwise((*self._paths[node.location], name)):
                if beneath not in places:
                    places[beneath] = self._add_vertex()
                    arc = self._add_arc(places[above], places[beneath], self._supply, 0)
                    self._downward.append((arc, above, beneath))
            self._add_arc(places[name], _SINK, count, PRICE_MS * node.price)

    def _popularity(self, jobs: list[PlacementJob]) -> dict[str, float]:
        """How many waiting tasks have their input on each node, scaled so that the highest is 1."""
        popularity: dict[str, float] = {}
        for tasks in (each for job in jobs for each in job.tasks):
            for name in tasks.places:
                popularity[name] = popularity.get(name, 0.0) + tasks.number / len(tasks.places)
        highest = max(popularity.values(), default=1.0)
        return {name: count / highest for name, count in popularity.items()}

    def _add_job(self, job: PlacementJob, age_rank: float, popularity: dict[str, float]) -> None:
        """`age_rank` runs from 0 for the oldest job towards 1, and breaks ties between jobs."""
        start_ms = 5 * age_rank - START_REWARD_MS - 1000 * job.waited_s
        self._add_arc(_SOURCE, vertex := self._add_vertex(), job.limit, start_ms)
        for tasks in job.tasks:
            task = self._add_vertex()
            flexibility = 1 - min(map(popularity.__getitem__, tasks.places), default=0.0)
            self._add_arc(vertex, task, tasks.number, FLEXIBILITY_MS * flexibility)
            for place, cost_ms in self._read_costs(tasks).items():
                if place in self._places:
                    arc = self._add_arc(task, self._places[place], tasks.number, cost_ms)
                    self._task_arcs.append((arc, job.owner, tasks.input, place))
        for each in job.running:
            self._add_arc(vertex, task := self._add_vertex(), 1, 0)
            self._add_running(task, each)

    def _add_running(self, task: int, running: model.RunningTask) -> None:
        costs = self._read_costs(model.WaitingTasks(0, 1, running.length, running.places))
        path = (*self._paths[self._nodes[running.node].location], running.node)
        # The part of the input that the task has had time to read is free.
        unread_ms = max(0.0, min(costs[p] for p in path if p in costs) - 1000 * running.ran_s)
        cost_ms = unread_ms - STAY_MS - 2000 * running.ran_s
        arc = self._add_arc(task, self._places[running.node], 1, cost_ms)
        self._stays.append((arc, running.lease, running.node))
        for name in filter(self._slots.__contains__, running.places) if cost_ms > 0 else ():
            self._moves.append((self._add_arc(task, self._places[name], 1, 0), running.lease, name))

    def _read_costs(self, tasks: model.WaitingTasks) -> dict[str, float]:
        """The longest that reading the input from its nearest copy would take, in each place."""
        costs = {} if tasks.places else {ROOT: 0.0}
        rack_ms, core_ms = (HOP_MS + 1000 * tasks.length / rate for rate in self._rates[:2])
        for name in tasks.places:
            node, costs[name] = self._nodes[name], 0.0
            cost_ms = rack_ms * (1 + node.price)
            for domain in reversed(self._paths[node.location]):
                if cost_ms < costs.get(domain, cost_ms + 1):
                    costs[domain] = cost_ms
                cost_ms += core_ms
        return costs

    def _decode(self, flows: list[int]) -> model.PlacementSolution:
        """Follows the units of flow down to nodes. All that enter a domain are interchangeable."""
        units: dict[str, list[tuple[str, int]]] = {place: [] for place in self._places}
        for arc, owner, number, place in self._task_arcs:
            units[place] += [(owner, number)] * flows[arc]
        for arc, above, beneath in self._downward:  # Parents come before their children.
            units[beneath] += [units[above].pop() for _ in range(flows[arc])]
        placed, shortfall = [], {}
        for name, arrived in units.items():
            room = self._slots.get(name, 0)
            placed += [(owner, number, name) for owner, number in arrived[:room]]
            shortfall[name] = len(arrived) - room
        preempted = []
        for arc, lease, name in self._moves:  # A moved task restarts in a later round.
            if flows[arc]:
                shortfall[name] += 1
                preempted.append(lease)
        for arc, lease, name in self._stays:  # Preempt only where the slot is needed.
            if not flows[arc] and shortfall[name] > 0 and lease not in preempted:
                shortfall[name] -= 1
                preempted.append(lease)
        return model.PlacementSolution(placed, preempted)
