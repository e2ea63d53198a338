"""The input and output of one round of placement, as plain values for another process to solve.

A *slot* is room on a node for one lease.
"""

from collections.abc import Callable
from typing import NamedTuple

from rackbank.scheduling.resources import Resources


class PlacementNode(NamedTuple):
    """A node, with its congestion price from 0 to 1."""

    location: str
    free: Resources
    price: float


class WaitingTasks(NamedTuple):
    """The `number` waiting tasks of one job that read the same input, of `length` bytes."""

    input: int
    number: int
    length: int
    places: tuple[str, ...]
    """The nodes that have the input. If there are none, reading costs the same everywhere."""


class RunningTask(NamedTuple):
    """A task that may be preempted, with the length and places of its input."""

    lease: str
    node: str
    length: int
    places: tuple[str, ...]
    ran_s: float


class PlacementJob(NamedTuple):
    """One job's waiting tasks, and its running tasks that may be preempted."""

    owner: str
    limit: int
    """How many tasks may be placed, counting those in `running` that stay."""
    waited_s: float
    tasks: list[WaitingTasks]
    running: list[RunningTask]


class JobGroup(NamedTuple):
    """Jobs of one class that want leases of the same size on the same nodes."""

    size: Resources
    admitted: int
    """How many more leases DRF allows these jobs in all."""
    nodes: list[str]
    jobs: list[PlacementJob]


class CostModel(NamedTuple):
    """The policy's transfer rates, in bytes a second, and its `locality_wait`."""

    rack_rate: float
    core_rate: float
    delay_s: float


class PlacementProblem(NamedTuple):
    """All that a solver needs for one round."""

    nodes: dict[str, PlacementNode]
    groups: list[JobGroup]
    costs: CostModel


class PlacementSolution(NamedTuple):
    """The tasks to start, each as (owner, input, node), and the leases to preempt."""

    placed: list[tuple[str, int, str]]
    preempted: list[str]


GroupSolver = Callable[[PlacementProblem, JobGroup, dict[str, int]], PlacementSolution]
"""Places one group, given each node's free slots."""


def solve_by_group(problem: PlacementProblem, solve_group: GroupSolver) -> PlacementSolution:
    """One flow can't hold leases of several sizes, so each group gets what earlier groups left."""
    free = {name: node.free for name, node in problem.nodes.items()}
    solution = PlacementSolution([], [])
    for group in problem.groups:
        slots = {name: count for name in group.nodes if (count := group.size.count_in(free[name]))}
        placed, preempted = solve_group(problem, group, slots)
        for _, _, name in placed:
            free[name] = free[name].minus(group.size)
        solution.placed.extend(placed)
        solution.preempted.extend(preempted)
    return solution
