"""One round of placement, as plain values, so that another process can solve it."""

from collections.abc import Callable
from typing import NamedTuple

from rackbank.scheduling.resources import Size


class Site(NamedTuple):
    location: str
    free: Size
    price: float


class Tasks(NamedTuple):
    """Those of one job that wait, and read one input."""

    input: int
    number: int
    length: int
    places: tuple[str, ...]
    """The nodes that have it. With none, it costs the same anywhere."""


class Running(NamedTuple):
    lease: str
    node: str
    length: int
    places: tuple[str, ...]
    ran_s: float


class Job(NamedTuple):
    owner: str
    most: int
    """How many of its tasks may be placed, with those in `running` that stay."""
    waited_s: float
    tasks: list[Tasks]
    running: list[Running]
    """Those that may be preempted."""


class Group(NamedTuple):
    """Jobs of one class that want the same leases on the same nodes."""

    size: Size
    admitted: int
    """How many more leases DRF lets them have between them."""
    nodes: list[str]
    jobs: list[Job]


class Terms(NamedTuple):
    rack_rate: float
    core_rate: float
    """Both in bytes a second."""
    delay_s: float


class Puzzle(NamedTuple):
    sites: dict[str, Site]
    groups: list[Group]
    terms: Terms


class Solution(NamedTuple):
    placed: list[tuple[str, int, str]]
    """Each an owner, an input and a node."""
    preempted: list[str]


GroupSolver = Callable[[Puzzle, Group, dict[str, int]], Solution]
"""It is given each node's free slots."""


def solve_in_turn(puzzle: Puzzle, solve_group: GroupSolver) -> Solution:
    """Leases of several sizes aren't one flow, so each group has what those before it have left."""
    free = {name: site.free for name, site in puzzle.sites.items()}
    whole = Solution([], [])
    for group in puzzle.groups:
        slots = {name: count for name in group.nodes if (count := group.size.times_in(free[name]))}
        placed, preempted = solve_group(puzzle, group, slots)
        for _, _, node in placed:
            free[node] = free[node].minus(group.size)
        whole.placed.extend(placed)
        whole.preempted.extend(preempted)
    return whole
