"""Writes a recording of real demand as a scenario file, for `rackbank history export`.

A week by the minute is far beyond a scenario's limits, so time is compressed: each step of `STEP_S`
holds the mean demand of one or more recorded minutes, as few as the limits allow.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from rackbank.common.errors import BadInput
from rackbank.common.text import FILE_BYTES_MAX
from rackbank.policy.classes import Policy, effective_leaf
from rackbank.policy.file import CLASSES_MAX, shares_as_toml
from rackbank.sims.replay.recording import OTHER_CLASSES, NodeMinutes, Recording, classes_in
from rackbank.sims.scenario.reader import FIGURES_MAX, PLACEMENTS_MAX
from rackbank.topology.hostlist import compress_hostlist

PERIOD_S, STEP_S = 0.5, 10
"""Shares settle in the first quarter of a step."""
NODE_PERIODS_MAX = 300_000
"""Nodes × periods that take some minutes to simulate. A scenario's own limit takes hours."""
LEVELS = 50
"""Demand is rounded to about this many levels of a node, so that one line can name many nodes."""


@dataclass(frozen=True)
class ExportedScenario:
    """A scenario's text, and what it covers. Each of its `steps` stands for `step_minutes`."""

    text: str
    since: int
    until: int
    steps: int
    step_minutes: int
    left_out: list[str]
    """Recorded classes that no class of the policy inherits."""


def export_scenario(recording: Recording, policy: Policy) -> ExportedScenario:
    """Makes a scenario of a recording, in which every node must have recorded some minute."""
    nodes = [_Node(node, policy) for node in recording.nodes]
    minutes = sorted(set().union(*(node.minutes() for node in nodes)))
    span = range(minutes[0], minutes[-1] + 1)
    since, until = (recording.first_minute + 60 * minute for minute in (span.start, span.stop))
    leaves = {name: effective_leaf(policy, name) for name in classes_in(recording)}
    classes = len(policy.classes) + min(len({*leaves.values()} - policy.leaves.keys()), CLASSES_MAX)
    periods_max = min(NODE_PERIODS_MAX // len(nodes), FIGURES_MAX // classes)
    step_minutes = math.ceil(len(span) / max(1, periods_max * PERIOD_S // STEP_S))
    left_out = [name for name, leaf in leaves.items() if not policy.is_leaf(leaf)]
    while True:
        starts = sorted({minute - (minute - span.start) % step_minutes for minute in minutes})
        changes = list(_changes(nodes, [slice(start, start + step_minutes) for start in starts]))
        scale = f"each {STEP_S} s is {step_minutes} min"
        text = "\n".join(
            [
                f'description = "Recorded from {_utc(since)} to {_utc(until)}; {scale}"',
                f"duration = {STEP_S * len(starts)}\nperiod = {PERIOD_S}\n",
                *("nodes = [", *_node_lines(nodes), "]\n"),
                *("demand = [", *(line for line, _ in changes), "]\n"),
                shares_as_toml(policy, speed=60 * step_minutes / STEP_S),
            ]
        )
        placements = sum(count for _, count in changes)
        excess = max(len(text.encode()) / FILE_BYTES_MAX, placements / PLACEMENTS_MAX)
        if excess < 1:
            return ExportedScenario(text, since, until, len(starts), step_minutes, left_out)
        if len(starts) == 1:
            raise BadInput(
                "even one step of so many nodes is too large for a scenario; name some with --nodes"
            )
        step_minutes = math.ceil(step_minutes * excess * 1.1)


class _Node:
    """One node's recording, with its classes mapped to the policy's leaves and amounts rounded."""

    def __init__(self, recorded: NodeMinutes, policy: Policy) -> None:
        self.recorded = recorded
        leaves = {
            name: effective_leaf(policy, name) for name in recorded.demand if name != OTHER_CLASSES
        }
        self._leaves = {name: leaf for name, leaf in leaves.items() if policy.is_leaf(leaf)}
        capacities = [cpus for cpus in recorded.capacity if not math.isnan(cpus)]
        self._level = float(f"{max(recorded.cpus, 0.05) / LEVELS:.1g}")
        self.cpus = max(self._rounded(math.fsum(capacities) / len(capacities)), self._level)

    def minutes(self) -> list[int]:
        return [at for at, cpus in enumerate(self.recorded.capacity) if not math.isnan(cpus)]

    def demand(self, step: slice) -> dict[str, float]:
        """Each leaf's mean demand in a step, over the minutes that the node recorded."""
        capacities = self.recorded.capacity[step]
        count = len(capacities) - sum(map(math.isnan, capacities))
        total: defaultdict[str, float] = defaultdict(float)
        for name, leaf in self._leaves.items() if count else ():
            total[leaf] += sum(self.recorded.demand[name][step]) / count
        return {name: self._rounded(cpus) for name, cpus in total.items()}

    def _rounded(self, cpus: float) -> float:
        if cpus < self._level:  # A small class must not vanish.
            return float(f"{round(cpus, 3):.1g}")
        return round(round(cpus / self._level) * self._level, 6)


def _node_lines(nodes: list[_Node]) -> Iterator[str]:
    groups: defaultdict[tuple[str, float], list[str]] = defaultdict(list)
    for node in nodes:
        groups[node.recorded.location, node.cpus].append(node.recorded.name)
    for (location, cpus), names in groups.items():
        hostlist = _string(compress_hostlist(names))
        yield f"  {{ names = {hostlist}, location = {_string(location)}, cpus = {cpus:g} }},"


def _changes(nodes: list[_Node], steps: list[slice]) -> Iterator[tuple[str, int]]:
    """A line for each amount that a class's demand changes to, and how many nodes it names."""
    latest: list[dict[str, float]] = [{} for _ in nodes]
    for number, step in enumerate(steps):
        changed: defaultdict[tuple[str, float], list[str]] = defaultdict(list)
        for index, node in enumerate(nodes):
            before, latest[index] = latest[index], node.demand(step)
            for name in before | latest[index]:
                if (cpus := latest[index].get(name, 0.0)) != before.get(name, 0.0):
                    changed[name, cpus].append(node.recorded.name)
        for (name, cpus), names in sorted(changed.items()):
            keys = f"at = {number * STEP_S}, class = {_string(name)}, cpus = {cpus:g}"
            yield f"  {{ {keys}, nodes = {_string(compress_hostlist(names))} }},", len(names)


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _utc(seconds: int) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%MZ")
