"""The placement methods: the entry point to Quincy, and the greedy and random methods."""

import random
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial

from rackbank.scheduling.placement import problem as model
from rackbank.scheduling.placement.problem import JobGroup, PlacementProblem, PlacementSolution

NO_SOLVER = "OR-Tools isn't installed; it comes with `pip install 'rackbank[data]'`"


def solve(problem: PlacementProblem) -> PlacementSolution | str:
    """Solves a problem with Quincy, or returns the reason why it can't.

    This may take a second, so the agent calls it in another process.
    """
    try:
        from rackbank.scheduling.placement import quincy
    except ImportError:
        return NO_SOLVER
    try:
        return quincy.solve(problem)
    except ArithmeticError as error:
        return str(error)


def greedy(problem: PlacementProblem) -> PlacementSolution:
    """Places each task on a node with its input; after one delay, in that rack; then anywhere."""
    return model.solve_by_group(problem, _greedy)


def at_random(problem: PlacementProblem, rng: random.Random) -> PlacementSolution:
    """Ignores where the data is. This is a baseline for comparisons."""
    return model.solve_by_group(problem, partial(_at_random, rng))


def _greedy(problem: PlacementProblem, group: JobGroup, slots: dict[str, int]) -> PlacementSolution:
    nodes, solution = problem.nodes, PlacementSolution([], [])
    racks: dict[str, dict[str, None]] = {}
    for node in slots:
        racks.setdefault(nodes[node].location, {})[node] = None
    left, taken = {job.owner: job.limit for job in group.jobs}, Counter[tuple[str, int]]()

    def on_node(tasks: model.WaitingTasks) -> Iterable[str]:
        own = sorted(filter(slots.__contains__, tasks.places), key=lambda name: nodes[name].price)
        return own if tasks.places else slots

    def in_rack(tasks: model.WaitingTasks) -> Iterable[str]:
        return (name for place in tasks.places for name in racks.get(nodes[place].location, ()))

    tiers: list[Callable[[model.WaitingTasks], Iterable[str]]] = [on_node, in_rack, lambda _: slots]
    for delays, nodes_for in enumerate(tiers):
        for job in (each for each in group.jobs if each.waited_s >= delays * problem.costs.delay_s):
            for tasks in job.tasks:
                while left[job.owner] and taken[job.owner, tasks.input] < tasks.number:
                    if (name := next(iter(nodes_for(tasks)), None)) is None:
                        break
                    solution.placed.append((job.owner, tasks.input, name))
                    taken[job.owner, tasks.input] += 1
                    left[job.owner] -= 1
                    slots[name] -= 1
                    if not slots[name]:
                        del slots[name], racks[nodes[name].location][name]
    return solution


def _at_random(
    rng: random.Random, _: PlacementProblem, group: JobGroup, slots: dict[str, int]
) -> PlacementSolution:
    free = [name for name, count in slots.items() for _ in range(min(count, group.admitted))]
    rng.shuffle(free)
    placed = []
    for job in group.jobs:
        inputs = [tasks.input for tasks in job.tasks for _ in range(min(tasks.number, job.limit))]
        chosen = rng.sample(inputs, min(job.limit, len(inputs), len(free)))
        placed += [(job.owner, number, free.pop()) for number in chosen]
    return PlacementSolution(placed, [])
