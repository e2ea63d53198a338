"""The health checks and the JSON API. An API route returns what its command prints as JSON."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import trio

from rackbank.agents.daemon.health import AgentHealth
from rackbank.agents.web.locations import LocationHandlers
from rackbank.agents.web.queries import HttpError, QueryParameters
from rackbank.agents.web.routes import HttpRoute, LocalCaller, WorkQueue
from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput, Failure, quoted, suggestion
from rackbank.policy.classes import Policy, ServiceClass
from rackbank.topology.location import parse_domain_or_member, parse_location

EVENTS_MAX = 1000
NODES_MAX = 1000
"""The most nodes in one breakdown. The agent's reports wait while its rows are computed."""
_UNIX_TIME_MAX = 1e11


class ClusterRoutes:
    """The health checks, and the routes about the cluster's members, shares, events and policy."""

    def __init__(self, call: LocalCaller, health: AgentHealth) -> None:
        self._call, self._health = call, health

    def routes(self) -> dict[str, HttpRoute]:
        return {
            "/health/live": _health_route(self._health.why_not_live),
            "/health/ready": _health_route(self._health.why_not_ready),
            "/api/v1/status": HttpRoute(lambda _: self._call("GetStatus"), (), "walks"),
            "/api/v1/shares": HttpRoute(self._shares, ("of",), _queue_for_shares),
            "/api/v1/breakdown": HttpRoute(self._breakdown, ("by", "of"), "walks"),
            "/api/v1/explain": HttpRoute(self._explain, ("class",), "totals"),
            "/api/v1/events": HttpRoute(self._events, ("since", "limit"), "totals"),
            "/api/v1/policy": HttpRoute(self._policy, (), "totals"),
        }

    async def _shares(self, query: QueryParameters) -> Json:
        return await self._call("GetShares", of=parse_domain_or_member(query.text("of", "/")))

    async def _breakdown(self, query: QueryParameters) -> Json:
        if (by := query.text("by", "rack")) not in ("rack", "node"):
            raise BadInput(f"by: {quoted(by)} won't do; give rack or node")
        of = parse_location(query.text("of", "/"))
        racks = await self._call("GetBreakdown", by="rack", of=of)
        if by == "rack":
            return racks
        if (nodes := sum(row["members"] for row in racks["rows"])) > NODES_MAX:
            raise BadInput(
                f"{quoted(of)} has {nodes:,} nodes, and the limit is {NODES_MAX:,}; "
                "name a smaller domain with ?of="
            )
        return await self._call("GetBreakdown", by="node", of=of)

    async def _explain(self, query: QueryParameters) -> Json:
        found = class_named(self._health.member.documents.policy, query.text("class"))
        return await self._call("Explain", service_class=found.name)

    async def _events(self, query: QueryParameters) -> Json:
        since = query.number("since", 0, 0, _UNIX_TIME_MAX)
        limit = int(query.number("limit", 200, 1, EVENTS_MAX))
        return await self._call("GetEvents", since=since, limit=limit)

    async def _policy(self, _: QueryParameters) -> Json:
        document = (await self._call("GetDocuments"))["policy"]
        return {key: document[key] for key in ("version", "text", "author", "signed_at")}


def class_named(policy: Policy, typed: str) -> ServiceClass:
    """A class, an instance or a template, by its name as a user typed it."""
    if found := policy.find(name := policy.canonical_name(typed)):
        return found
    remedy = suggestion(name, policy.outline.classes)
    raise HttpError(404, f"there is no class {quoted(name)}; {remedy}")


def _queue_for_shares(query: QueryParameters) -> WorkQueue:
    """The root has the whole cluster's totals, but any other domain takes a walk of the tree."""
    return "totals" if query.text("of", "/") == "/" else "walks"


def _health_route(find_problem: Callable[[], str | None]) -> HttpRoute:
    async def check(_: QueryParameters) -> Json:
        if problem := find_problem():
            raise Failure(problem)
        return {"ok": True}

    return HttpRoute(check, needs_token=False)


def location_routes(folder: Path) -> dict[str, HttpRoute]:
    """The routes about distances and blocks. Their handlers block, so they run in one thread."""
    limiter = trio.CapacityLimiter(1)  # An abandoned thread keeps it, so there is never a second.
    in_thread = partial(trio.to_thread.run_sync, limiter=limiter, abandon_on_cancel=True)
    return {
        path: HttpRoute(partial(in_thread, handler.handle), handler.parameters, "locations")
        for path, handler in LocationHandlers(folder).by_path().items()
    }
