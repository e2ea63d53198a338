"""Samples the root's figures, for the page's table of classes and for its charts."""

import math
import random
import sys
import time
from array import array
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import trio

from rackbank.agents.daemon.health import AgentHealth
from rackbank.agents.web.class_history import ClassHistory
from rackbank.agents.web.class_table import ClassListing
from rackbank.agents.web.routes import LocalCaller, logging_faults
from rackbank.common.aliases import Json

STEP_S = 2.0
SAMPLES_MAX = 900
SPAN_S = STEP_S * SAMPLES_MAX
WATCHED_S = 3600.0
"""How long a member goes on sampling at every step after the page was last open."""
ROOT_REQUESTS_PER_S = 5
"""The total rate for all members whose page isn't open, if every node served HTTP."""
CLASSES_PER_STEP = 500
"""With more classes than this, each sample costs more, so steps are longer in proportion."""
LATE_S = 10.0
"""A sample is good until the next one is this late."""
SAVE_S, CLOSING_S = 60.0, 2.0
SAMPLED_INSTANCES_MAX = 100
"""A sample has only the busiest instances, and those whose charts were last looked at."""


class UsageSeries:
    """Samples each class's target and usage, and keeps half an hour for the page's charts."""

    def __init__(self, call: LocalCaller, health: AgentHealth, history: ClassHistory) -> None:
        self._call, self._member, self._history = call, health.member, history
        self._samples: deque[_Sample] = deque(maxlen=SAMPLES_MAX)
        self._unwatched_at = self._sampled_at = -math.inf
        self._nodes, self._classes = 1.0, 0
        self._charted: set[str] = set()
        self._table: ClassListing | None = None
        self._lock = trio.Lock()

    async def run(self) -> None:
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._sample_forever)
                while True:
                    await trio.sleep(SAVE_S)
                    await self._history.save()
        finally:
            with trio.CancelScope(deadline=trio.current_time() + CLOSING_S, shield=True):
                await self._history.save()

    async def _sample_forever(self) -> None:
        tried_at = -math.inf
        while True:
            # At random, so that agents that start together don't ask together.
            await trio.sleep(STEP_S * random.uniform(0.9, 1.1))
            if trio.current_time() - max(tried_at, self._sampled_at) < self._pause_s() - STEP_S / 2:
                continue
            tried_at = trio.current_time()
            with logging_faults():  # The chart shows a gap.
                await self._sample()

    async def _sample(self) -> ClassListing:
        shares = await self._call("GetShares")
        self._sampled_at = trio.current_time()
        self.add(at := time.time(), shares)
        self._table = ClassListing(at, self._member.documents.policy, shares)
        return self._table

    def watch(self) -> None:
        """Notes that the page is open."""
        self._unwatched_at = time.monotonic() + WATCHED_S

    async def table(self) -> ClassListing:
        """The latest sample. It outlasts a change of root, which takes a few seconds."""
        self.watch()
        async with self._lock:
            if self._table and trio.current_time() - self._sampled_at < self._pause_s() + LATE_S:
                return self._table
            return await self._sample()

    def add(self, at: float, shares: Json) -> None:
        samples, classes, info = self._samples, self._sampled(shares["classes"]), self._member.info
        self._classes = len(shares["classes"])
        # No member knows the number of nodes, so assume that all are the size of this one.
        self._nodes = shares["capacity"] / info.cpus if info.cpus else 1.0
        indexes = {sys.intern(each["name"]): index for index, each in enumerate(classes)}
        if samples and samples[-1].indexes == indexes:
            indexes = samples[-1].indexes
        while samples and samples[-1].time >= at:  # The clock was set back.
            samples.pop()
        # A sample stands for the time since the last, unless samples have been missed.
        is_on_time = samples and at - samples[-1].time <= samples[-1].pause_s + LATE_S
        self._history.add(samples[-1].time if is_on_time else at - STEP_S, at, shares["classes"])
        target, usage = (array("f", (each[key] for each in classes)) for key in ("target", "usage"))
        samples.append(_Sample(at, self._pause_s(), indexes, target, usage))
        while samples[0].time < at - SPAN_S:
            samples.popleft()

    def _sampled(self, classes: Sequence[Json]) -> list[Json]:
        instances = [each for each in classes if each.get("template")]
        instances.sort(key=lambda each: -max(each["target"], each["usage"]))
        left_out = {each["name"] for each in instances[SAMPLED_INSTANCES_MAX:]} - self._charted
        return [each for each in classes if each["name"] not in left_out]

    def read(self, names: Sequence[str]) -> Json:
        """The charts' data. A null means that the class didn't exist, or that sampling failed."""
        self.watch()
        self._charted = set(names)
        points: list[tuple[float, _Sample | None]] = []
        due_at = math.inf
        for sample in self._samples:
            if sample.time > due_at + 2 * STEP_S:
                points.append((due_at, None))
            points.append((sample.time, sample))
            due_at = sample.time + sample.pause_s

        def column(name: str, key: str) -> list[float | None]:
            return [
                round(getattr(each, key)[each.indexes[name]], 4)
                if each and name in each.indexes
                else None
                for _, each in points
            ]

        return {
            "times": [round(at, 1) for at, _ in points],
            "classes": [
                {"name": name, "target": column(name, "target"), "usage": column(name, "usage")}
                for name in names
            ],
        }

    def _pause_s(self) -> float:
        step_s = STEP_S * max(1.0, self._classes / CLASSES_PER_STEP)
        if "/" in self._member.seats or time.monotonic() < self._unwatched_at:
            return step_s
        return max(step_s, self._nodes / ROOT_REQUESTS_PER_S)


@dataclass(frozen=True, slots=True)
class _Sample:
    """Every class's target and usage, in CPUs, at one time."""

    time: float
    pause_s: float
    """The time until the next sample is due. If that comes much later, the chart has a gap."""
    indexes: dict[str, int]
    """Each class's index in the arrays. Samples of the same classes share this dict."""
    target: "array[float]"
    usage: "array[float]"
