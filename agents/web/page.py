"""The status page's routes: its static files, its summary of the tree, and its charts' samples."""

import math
import random
import sys
import time
import traceback
from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib import resources
from pathlib import PurePath

import trio
from starlette.responses import Response

from rackbank.agents.daemon.health import AgentHealth
from rackbank.agents.logs import log
from rackbank.agents.web.queries import QueryParameters
from rackbank.agents.web.routes import HttpRoute, LocalCaller
from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput, Failure
from rackbank.topology.location import domains, natural_sort_key

CHARTS_MAX = 6
NAMED_MAX = 20
"""How many of a rack's members that aren't alive are named. The rest are only counted."""
_MEDIA_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}

STEP_S = 2.0
SAMPLES_MAX = 900
SPAN_S = STEP_S * SAMPLES_MAX
WATCHED_S = 3600.0
"""How long a member goes on sampling at every step after the page was last open."""
ROOT_REQUESTS_PER_S = 5
"""The total rate for all members whose page isn't open, if every node served HTTP."""
CLASSES_PER_STEP = 500
"""With more classes than this, each sample costs more, so steps are longer in proportion."""
SAMPLED_INSTANCES_MAX = 100
"""A sample has only the busiest instances, and those whose charts were last looked at."""


class UsageSeries:
    """Samples each class's target and usage, and keeps half an hour for the page's charts."""

    def __init__(self, call: LocalCaller, health: AgentHealth) -> None:
        self._call, self._member = call, health.member
        self._samples: deque[_Sample] = deque(maxlen=SAMPLES_MAX)
        self._unwatched_at = -math.inf
        self._nodes, self._classes = 1.0, 0
        self._charted: set[str] = set()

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
        samples, classes, info = self._samples, self._sampled(shares["classes"]), self._member.info
        self._classes = len(shares["classes"])
        # No member knows the number of nodes, so assume that all are the size of this one.
        self._nodes = shares["capacity"] / info.cpus if info.cpus else 1.0
        indexes = {sys.intern(each["name"]): index for index, each in enumerate(classes)}
        if samples and samples[-1].indexes == indexes:
            indexes = samples[-1].indexes
        while samples and samples[-1].time >= at:  # The clock was set back.
            samples.pop()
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
        self._unwatched_at = time.monotonic() + WATCHED_S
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


def page_routes(call: LocalCaller, series: UsageSeries) -> dict[str, HttpRoute]:
    """The page's static files, and the summaries that it reads instead of a row for every node."""

    async def charts(query: QueryParameters) -> Json:
        if len(names := query.get_all("class")) > CHARTS_MAX:
            raise BadInput(f"class: the limit is {CHARTS_MAX} at a time; name fewer")
        return series.read(names)

    async def tree(_: QueryParameters) -> Json:
        return _by_domain(await call("GetStatus"))

    async def static(response: Response, _: QueryParameters) -> Response:
        return response

    routes = {
        "/page/series": HttpRoute(charts, ("class",), "totals"),
        "/page/tree": HttpRoute(tree, (), "walks"),
    }
    for file in (resources.files("rackbank.agents.web") / "static").iterdir():
        if media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix):
            path = "/" if file.name == "index.html" else f"/page/{file.name}"
            response = Response(file.read_bytes(), media_type=media_type)
            routes[path] = HttpRoute(partial(static, response))
    return routes


def _by_domain(status: Json) -> Json:
    """Summarizes the cluster's status: each domain's manager, and its members counted by state."""
    states: defaultdict[str, Counter[str]] = defaultdict(Counter)
    absent: defaultdict[str, list[Json]] = defaultdict(list)
    for member in status["members"]:
        location, state = member["location"], member["state"]
        for domain in domains(location):
            states[domain][state] += 1
        if state != "alive" and len(absent[location]) < NAMED_MAX:
            absent[location].append({"name": member["name"], "state": state})
    seats = {each["domain"]: each for each in status["managers"]}
    rows = [
        {
            "domain": domain,
            "manager": seats.get(domain, {}).get("member"),
            "term": seats.get(domain, {}).get("term"),
            "states": states[domain],
            "absent": absent[domain],
        }
        for domain in sorted(states, key=natural_sort_key)
    ]
    return {
        "domains": rows,
        "unlisted": status["unlisted"],
        "policy": status["policy"]["version"],
        "asked": status["asked"]["name"],
    }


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
