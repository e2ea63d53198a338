"""The JSON API's routes about the tree. Each answers as its command does with `--json`.

The JSON API's routes for the location services.
"""

from pathlib import Path

import trio
from starlette.responses import Response

from rackbank.agents.daemon.health import AgentHealth
from rackbank.agents.web.locations import LocationHandler, LocationHandlers
from rackbank.agents.web.queries import HttpError, QueryParameters
from rackbank.agents.web.routes import HttpRoute, LocalCaller, WorkQueue, json_response
from rackbank.common.errors import BadInput, Failure, quoted, suggestion
from rackbank.topology.location import parse_domain_or_member, parse_location

EVENTS_MAX = 1000
NODES_MAX = 1000
"""The most nodes in one breakdown. The agent's reports wait while its rows are computed."""
_UNIX_TIME_MAX = 1e11


class ClusterRoutes:
    """The health checks, and the API's routes about the cluster's members, shares, events and
    policy."""

    def __init__(self, call: LocalCaller, vitals: AgentHealth) -> None:
        self._call, self._vitals = call, vitals

    def routes(self) -> dict[str, HttpRoute]:
        return {
            "/health/live": HttpRoute(self._live, needs_token=False),
            "/health/ready": HttpRoute(self._ready, needs_token=False),
            "/api/v1/status": HttpRoute(self._status, (), "walks"),
            "/api/v1/shares": HttpRoute(self._shares, ("of",), _queue_for_shares),
            "/api/v1/breakdown": HttpRoute(self._breakdown, ("by", "of"), "walks"),
            "/api/v1/explain": HttpRoute(self._explain, ("class",), "sums"),
            "/api/v1/events": HttpRoute(self._events, ("since", "limit"), "sums"),
            "/api/v1/policy": HttpRoute(self._policy, (), "sums"),
        }

    async def _live(self, _: QueryParameters) -> Response:
        return _health(self._vitals.why_not_live())

    async def _ready(self, _: QueryParameters) -> Response:
        return _health(self._vitals.why_not_ready())

    async def _status(self, _: QueryParameters) -> Response:
        return json_response(await self._call("GetStatus"))

    async def _shares(self, query: QueryParameters) -> Response:
        return json_response(
            await self._call("GetShares", of=parse_domain_or_member(query.text("of", "/")))
        )

    async def _breakdown(self, query: QueryParameters) -> Response:
        if (by := query.text("by", "rack")) not in ("rack", "node"):
            raise BadInput(f"by: {quoted(by)} won't do; give rack or node")
        of = parse_location(query.text("of", "/"))
        racks = await self._call("GetBreakdown", by="rack", of=of)
        if by == "rack":
            return json_response(racks)
        if (nodes := sum(row["members"] for row in racks["rows"])) > NODES_MAX:
            raise BadInput(
                f"{quoted(of)} has {nodes:,} nodes, and the limit is {NODES_MAX:,}; "
                "name a smaller domain with ?of="
            )
        return json_response(await self._call("GetBreakdown", by="node", of=of))

    async def _explain(self, query: QueryParameters) -> Response:
        name, classes = query.text("class"), self._vitals.member.documents.policy.classes
        if name not in classes:
            raise HttpError(404, f"there is no class {quoted(name)}; {suggestion(name, classes)}")
        return json_response(await self._call("Explain", service_class=name))

    async def _events(self, query: QueryParameters) -> Response:
        since = query.number("since", 0, 0, _UNIX_TIME_MAX)
        limit = int(query.number("limit", 200, 1, EVENTS_MAX))
        return json_response(await self._call("GetEvents", since=since, limit=limit))

    async def _policy(self, _: QueryParameters) -> Response:
        document = (await self._call("GetDocuments"))["policy"]
        return json_response(
            {key: document[key] for key in ("version", "text", "author", "signed_at")}
        )


def _queue_for_shares(query: QueryParameters) -> WorkQueue:
    """The root already has the whole cluster's totals, but any other domain takes a walk of the
    tree."""
    return "sums" if query.text("of", "/") == "/" else "walks"


def _health(problem: str | None) -> Response:
    if problem:
        raise Failure(problem)
    return json_response({"ok": True})


class LocationRoutes:
    """The routes about distances and blocks. Their handlers block, so they run in one thread."""

    def __init__(self, folder: Path) -> None:
        self._handlers = LocationHandlers(folder)
        self._thread = trio.CapacityLimiter(1)

    def routes(self) -> dict[str, HttpRoute]:
        return {path: self._route(each) for path, each in self._handlers.by_path().items()}

    def _route(self, handler: LocationHandler) -> HttpRoute:
        async def respond(query: QueryParameters) -> Response:
            # An abandoned thread keeps the limiter, so there is never a second.
            return json_response(
                await trio.to_thread.run_sync(
                    handler.handle, query, limiter=self._thread, abandon_on_cancel=True
                )
            )

        return HttpRoute(respond, handler.parameters, "places")
