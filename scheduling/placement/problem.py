"""One round of placement, as plain values, so that another process can solve it."""

from collections.abc import Callable
from typing import NamedTuple

from rackbank.scheduling.resources import Resources


class PlacementNode(NamedTuple):
    location: str
    free: Resources
    price: float


class WaitingTasks(NamedTuple):
    """Those of one job that wait, and read one input."""

    input: int
    number: int
    length: int
    places: tuple[str, ...]
    """The nodes that have it. With none, it costs the same anywhere."""


class RunningTask(NamedTuple):
    lease: str
    node: str
    length: int
    places: tuple[str, ...]
    ran_s: float


class PlacementJob(NamedTuple):
    owner: str
    limit: int
    """How many of its tasks may be placed, with those in `running` that stay."""
    waited_s: float
    tasks: list[WaitingTasks]
    running: list[RunningTask]
    """Those that may be preempted."""


class JobGroup(NamedTuple):
    """Jobs of one class that want the same leases on the same nodes."""

    size: Resources
    admitted: int
    """How many more leases DRF lets them have between them."""
    nodes: list[str]
    jobs: list[PlacementJob]


class CostModel(NamedTuple):
    rack_rate: float
    core_rate: float
    """Both in bytes a second."""
    delay_s: float


class PlacementProblem(NamedTuple):
    nodes: dict[str, PlacementNode]
    groups: list[JobGroup]
    costs: CostModel


class PlacementSolution(NamedTuple):
    placed: list[tuple[str, int, str]]
    """Each an owner, an input and a node."""
    preempted: list[str]


GroupSolver = Callable[[PlacementProblem, JobGroup, dict[str, int]], PlacementSolution]
"""It is given each node's free slots."""


def solve_by_group(puzzle: PlacementProblem, solve_group: GroupSolver) -> PlacementSolution:
    """Leases of several sizes aren't one flow, so each group has what those before it have left."""
    free = {name: site.free for name, site in puzzle.nodes.items()}
    whole = PlacementSolution([], [])
    for group in puzzle.groups:
        slots = {name: count for name in group.nodes if (count := group.size.count_in(free[name]))}
        placed, preempted = solve_group(puzzle, group, slots)
        for _, _, node in placed:
            free[node] = free[node].minus(group.size)
        whole.placed.extend(placed)
        whole.preempted.extend(preempted)
    return whole
