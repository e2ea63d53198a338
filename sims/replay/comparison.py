"""Replays a recording under two policies, and sums up which classes gain and which lose.

Arrays are indexed by recorded class, minute and node, as in `vectorized`.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rackbank.banking.measure import IDLE_CPUS
from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput
from rackbank.policy.classes import Policy, ancestry, effective_leaf
from rackbank.sims.replay.past_use import ReplayedPastUse
from rackbank.sims.replay.recording import OTHER_CLASSES, NodeMinutes, Recording, classes_in
from rackbank.sims.replay.vectorized import CpuArray, settled_usage
from rackbank.sims.replay.workers import map_in_order

CELLS_MAX = 1_000_000_000
"""The limit on classes × minutes × nodes, which takes some hours of one core."""
BATCH_CELLS = 75_000
"""Array cells settled together. More overflow the CPU's cache; fewer spend the time in Python."""
BATCH_MINUTES_MAX = 60
BLOCK_CELLS = 4_000_000
"""Cells copied out of the recording together."""
POOL_MINUTES_MIN = 200
"""A small cluster replays fewer minutes than this before worker processes would have started."""
LOSS_MIN = 0.01
"""The part of a node that a class must lose for the minute to count."""


@dataclass
class _Side:
    """One of the two policies under comparison."""

    policy: Policy
    leaves: list[str]
    """The leaf that each recorded class counts as under this policy."""

    def __post_init__(self) -> None:
        remembers = self.policy.has_half_life or self.policy.has_max_over
        self.past_use = ReplayedPastUse(self.policy) if remembers else None

    def usage(self, batch: "_Batch") -> CpuArray:
        """The settled usage. Classes that count as one leaf share it by demand, as on a node."""
        capacity, demand = batch.capacity, batch.demand
        busy = np.flatnonzero(demand.any((1, 2))).tolist()
        usage = np.zeros_like(demand)
        if names := list(dict.fromkeys(self.leaves[row] for row in busy)):
            place_of = {name: place for place, name in enumerate(names)}
            places = [place_of[self.leaves[row]] for row in busy]
            by_leaf = np.zeros((len(names), *capacity.shape), np.float32)
            for row, place in zip(busy, places, strict=True):
                by_leaf[place] += demand[row]
            if self.past_use:
                settled = self.past_use.usage(batch.minutes, names, capacity, by_leaf)
            else:
                settled = settled_usage(self.policy, names, capacity, by_leaf)
            part_met = settled / np.maximum(by_leaf, IDLE_CPUS)
            usage[busy] = demand[busy] * part_met[places]
        return usage

    def rows(self) -> dict[str, list[int]]:
        """The recorded classes that count towards each class, listed or with work."""
        tree = self.policy.with_instances(self.leaves)
        rows: dict[str, list[int]] = {name: [] for name in tree.classes}
        for row, leaf in enumerate(self.leaves):
            for name in ancestry(leaf):
                rows.setdefault(name, []).append(row)
        return rows


class _Batch(NamedTuple):
    """Some minutes of the recording, as arrays."""

    minutes: list[int]
    """Counted from the recording's first. Minutes that no node recorded are left out."""
    capacity: CpuArray
    demand: CpuArray
    usage: CpuArray


class _BatchResult(NamedTuple):
    """The result of replaying one batch. `loss` is the usage before less the usage after."""

    minutes: list[int]
    capacity: CpuArray
    loss: CpuArray
    totals: NDArray[np.float64]
    """CPU-minutes by class: wanted, recorded, before and after."""


def compare_policies(
    recording: Recording,
    before: Policy,
    after: Policy,
    leaf_after: Mapping[str, str],
    progress: Callable[[int, int], None] = lambda done, total: None,
    processes: int = 1,
) -> Json:
    """Replays a recording, and returns the `replay` object of `rackbank policy plan --json`.

    `leaf_after` says which leaf each recorded class counts as under `after`. Shares are parts of
    the recorded capacity, which must not be zero.
    """
    names = classes_in(recording)
    cells = len(names) * recording.minutes * len(recording.nodes)
    if cells > CELLS_MAX:
        limit = f"the limit of {CELLS_MAX:,}"
        raise BadInput(f"classes × minutes × nodes pass {limit}; replay a shorter time")
    old = _Side(before, [effective_leaf(before, name) for name in names])
    new = _Side(after, [leaf_after[name] for name in names])
    old_rows, new_rows = old.rows(), new.rows()
    shown = after.with_instances(new.leaves).classes | before.with_instances(old.leaves).classes
    losses = _Losses({name: new_rows.get(name, []) for name in shown}, len(recording.nodes))
    totals, capacity, node_minutes, minutes = np.zeros((4, len(names))), 0.0, 0, []
    is_small = recording.minutes < POOL_MINUTES_MIN and cells < 10 * BATCH_CELLS
    # With past use, each minute follows from the last.
    if is_small or old.past_use or new.past_use:
        processes = 1
    replay = functools.partial(_replay_batch, old, new)
    for result in map_in_order(replay, _batches(recording, names), processes):
        totals += result.totals
        capacity += float(result.capacity.sum(dtype=np.float64))
        node_minutes += int(np.count_nonzero(result.capacity))
        minutes += result.minutes
        losses.add(result)
        progress(minutes[-1] + 1, recording.minutes)

    listed = before.outline.classes | after.outline.classes

    def row(name: str) -> Json:
        keys, sides = ("demand", "recorded", "before", "after"), (*[old_rows] * 3, new_rows)
        shares = {
            key: round(float(amounts[rows[name]].sum()) / capacity, 6) if name in rows else None
            for key, rows, amounts in zip(keys, sides, totals, strict=True)
        }
        kind = {} if name in listed else {"instance": True}
        return {"name": name, **shares, "worst": losses.worst(name, recording), **kind}

    return {
        "since": recording.first_minute + 60 * minutes[0],
        "until": recording.first_minute + 60 * (minutes[-1] + 1),
        "minutes": len(minutes),
        "nodes": len(recording.nodes),
        "coverage": round(node_minutes / len(recording.nodes) / (minutes[-1] + 1 - minutes[0]), 6),
        "capacity": round(capacity / len(minutes), 6),
        "classes": [row(name) for name in shown],
    }


def _replay_batch(old: _Side, new: _Side, batch: _Batch) -> _BatchResult:
    before = old.usage(batch)
    after = before if new == old else new.usage(batch)
    amounts = batch.demand, batch.usage, before, after
    totals = np.array([each.sum((1, 2), dtype=np.float64) for each in amounts])
    return _BatchResult(batch.minutes, batch.capacity, before - after, totals)


def _batches(recording: Recording, names: Sequence[str]) -> Iterator[_Batch]:
    cells_a_minute = max(1, len(names)) * len(recording.nodes)
    block = max(1, BLOCK_CELLS // cells_a_minute)
    for first in range(0, recording.minutes, block):
        span = range(first, min(first + block, recording.minutes))
        capacity, demand, usage = _copy_out(recording.nodes, names, span)
        recorded = np.flatnonzero(capacity.any(1))
        # Idle classes are left out of the work, and most users are idle at any time.
        busy = max(1, int(demand.any(2).sum(0).max(initial=0)))
        batch = min(max(1, BATCH_CELLS // (busy * len(recording.nodes))), BATCH_MINUTES_MAX)
        for start in range(0, len(recorded), batch):
            some = recorded[start : start + batch]
            minutes = (first + some).tolist()
            yield _Batch(minutes, capacity[some], demand.take(some, 1), usage.take(some, 1))


def _copy_out(
    nodes: Sequence[NodeMinutes], names: Sequence[str], span: range
) -> tuple[CpuArray, CpuArray, CpuArray]:
    """Capacity, demand and usage. All are 0 for a minute that a node didn't record."""
    rows, part = {name: row for row, name in enumerate(names)}, slice(span.start, span.stop)
    capacity = np.zeros((len(span), len(nodes)), np.float32)
    demand, usage = np.zeros((2, len(names), *capacity.shape), np.float32)
    for column, node in enumerate(nodes):
        capacity[:, column] = node.capacity[part]
        if OTHER_CLASSES in node.usage:
            capacity[:, column] -= node.usage[OTHER_CLASSES][part]
        for amounts, series in ((demand, node.demand), (usage, node.usage)):
            for name in series.keys() & rows.keys():
                amounts[rows[name], :, column] = series[name][part]
    capacity = np.where(np.isnan(capacity), np.float32(0), np.maximum(capacity, IDLE_CPUS))
    # Unlike `minimum`, this drops a NaN.
    return capacity, np.fmin(demand, capacity), np.fmin(usage, capacity)


class _Losses:
    """Tracks, for each class and node, the minutes in which the new policy gives it less CPU."""

    def __init__(self, rows_of: Mapping[str, list[int]], nodes: int) -> None:
        self._rows = {name: rows for name, rows in rows_of.items() if rows}
        self._places = {name: place for place, name in enumerate(self._rows)}
        shape = len(self._rows), nodes
        self._lost, self._peak = np.zeros((2, *shape))
        self._minutes, self._streak, self._longest, self._ended = np.zeros((4, *shape), np.int64)
        self._last = -1

    def add(self, result: _BatchResult) -> None:
        if not self._rows:
            return
        by_class = np.array([result.loss[rows].sum(0) for rows in self._rows.values()])
        for index, minute in enumerate(result.minutes):
            losing = by_class[:, index] > LOSS_MIN * result.capacity[index]
            loss = by_class[:, index] * losing
            self._lost += loss
            self._peak = np.maximum(self._peak, loss)
            self._minutes += losing
            self._streak = (self._streak * (minute == self._last + 1) + 1) * losing
            self._ended[self._streak > self._longest] = minute + 1
            self._longest = np.maximum(self._longest, self._streak)
            self._last = minute

    def worst(self, name: str, recording: Recording) -> Json | None:
        """The node on which the class loses the most CPU time, if it loses any."""
        if name not in self._rows:
            return None
        row = self._places[name]
        at = row, int(self._lost[row].argmax())
        if not (minutes := int(self._minutes[at])):
            return None
        return {
            "node": recording.nodes[at[1]].name,
            "loss": round(float(self._lost[at]) / minutes, 4),
            "peak_loss": round(float(self._peak[at]), 4),
            "seconds": 60 * minutes,
            "longest_seconds": 60 * int(self._longest[at]),
            "longest_since": recording.first_minute + 60 * int(self._ended[at] - self._longest[at]),
        }
