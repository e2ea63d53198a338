"""Each class's target and usage over the last half hour, so that the page opens with a past."""

import math
import random
import time
import traceback
from array import array
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import trio

from rackbank.agents.daemon.logs import log
from rackbank.agents.daemon.vitals import Vitals
from rackbank.agents.web.replies import Ask
from rackbank.common.aliases import Json
from rackbank.topology.text.inputs import Failure

STEP_S = 2.0
SAMPLES_MAX = 900
SPAN_S = STEP_S * SAMPLES_MAX
WATCHED_S = 3600.0
"""How long a member goes on sampling at every step after the page was last open."""
ROOT_REQUESTS_PER_S = 5
"""The total rate for all members whose page isn't open, if every node served HTTP."""
CLASSES_PER_STEP = 500
"""With more classes than this, each sample costs more, so steps are longer in proportion."""


@dataclass(frozen=True, slots=True)
class _Sample:
    """Every class's target and usage, in CPUs, at one time."""

    time: float
    pause_s: float
    """The time until the next sample is due. If that comes much later, the chart has a gap."""
    indexes: dict[str, int]
    """Each class's index in the arrays. Samples taken under one policy share this dict."""
    target: "array[float]"
    usage: "array[float]"


class Series:
    """Samples each class's target and usage, and keeps half an hour for the page's charts."""

    def __init__(self, call: Ask, vitals: Vitals) -> None:
        self._call, self._member = call, vitals.member
        self._samples: deque[_Sample] = deque(maxlen=SAMPLES_MAX)
        self._unwatched_at = -math.inf
        self._nodes = 1.0

    async def run(self) -> None:
        sampled_at = -math.inf
        while True:
            # At random, so that agents that start together don't ask together.
            await trio.sleep(STEP_S * random.uniform(0.9, 1.1))
            if trio.current_time() - sampled_at < self._pause_s() - STEP_S / 2:
                continue
            sampled_at = trio.current_time()
            try:
                self.add(time.time(), await self._call("GetShares"))
            except Failure:
                continue  # The chart shows a gap.
            except Exception:
                log.warning("http_failed", fault=traceback.format_exc())

    def add(self, at: float, shares: Json) -> None:
        samples, classes, card = self._samples, shares["classes"], self._member.card
        # No member knows the number of nodes, so assume that all are the size of this one.
        self._nodes = shares["capacity"] / card.cpus if card.cpus else 1.0
        indexes = {each["name"]: index for index, each in enumerate(classes)}
        if samples and samples[-1].indexes == indexes:
            indexes = samples[-1].indexes
        while samples and samples[-1].time >= at:  # The clock was set back.
            samples.pop()
        target, usage = (array("f", (each[key] for each in classes)) for key in ("target", "usage"))
        samples.append(_Sample(at, self._pause_s(), indexes, target, usage))
        while samples[0].time < at - SPAN_S:
            samples.popleft()

    def read(self, names: Sequence[str]) -> Json:
        """The charts' data for these classes. Null means that the class didn't exist, or sampling
        failed."""
        self._unwatched_at = time.monotonic() + WATCHED_S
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
        step_s = STEP_S * max(1.0, len(self._member.shelf.policy.classes) / CLASSES_PER_STEP)
        if "/" in self._member.seats or time.monotonic() < self._unwatched_at:
            return step_s
        return max(step_s, self._nodes / ROOT_REQUESTS_PER_S)
