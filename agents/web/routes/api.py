"""The JSON API's routes about the tree. Each answers as its command does with `--json`."""

from starlette.responses import Response

from rackbank.agents.daemon.vitals import Vitals
from rackbank.agents.web.queries import Query, Refusal
from rackbank.agents.web.replies import Ask, Lane, Route, as_json
from rackbank.topology.location import parse_location, parse_place
from rackbank.topology.text.inputs import BadInput, Failure, quoted, suggestion

EVENTS_MAX = 1000
NODES_MAX = 1000
"""The most nodes in one breakdown. The agent's reports wait while its rows are computed."""
_UNIX_TIME_MAX = 1e11


class Api:
    """The health checks, and the API's routes about the cluster's members, shares, events and
    policy."""

    def __init__(self, call: Ask, vitals: Vitals) -> None:
        self._call, self._vitals = call, vitals

    def routes(self) -> dict[str, Route]:
        return {
            "/health/live": Route(self._live, needs_token=False),
            "/health/ready": Route(self._ready, needs_token=False),
            "/api/v1/status": Route(self._status, (), "walks"),
            "/api/v1/shares": Route(self._shares, ("of",), _queue_for_shares),
            "/api/v1/breakdown": Route(self._breakdown, ("by", "of"), "walks"),
            "/api/v1/explain": Route(self._explain, ("class",), "sums"),
            "/api/v1/events": Route(self._events, ("since", "limit"), "sums"),
            "/api/v1/policy": Route(self._policy, (), "sums"),
        }

    async def _live(self, _: Query) -> Response:
        return _health(self._vitals.why_not_live())

    async def _ready(self, _: Query) -> Response:
        return _health(self._vitals.why_not_ready())

    async def _status(self, _: Query) -> Response:
        return as_json(await self._call("GetStatus"))

    async def _shares(self, query: Query) -> Response:
        return as_json(await self._call("GetShares", of=parse_place(query.text("of", "/"))))

    async def _breakdown(self, query: Query) -> Response:
        if (by := query.text("by", "rack")) not in ("rack", "node"):
            raise BadInput(f"by: {quoted(by)} won't do; give rack or node")
        of = parse_location(query.text("of", "/"))
        racks = await self._call("GetBreakdown", by="rack", of=of)
        if by == "rack":
            return as_json(racks)
        if (nodes := sum(row["members"] for row in racks["rows"])) > NODES_MAX:
            raise BadInput(
                f"{quoted(of)} has {nodes:,} nodes, and the limit is {NODES_MAX:,}; "
                "name a smaller domain with ?of="
            )
        return as_json(await self._call("GetBreakdown", by="node", of=of))

    async def _explain(self, query: Query) -> Response:
        name, classes = query.text("class"), self._vitals.member.shelf.policy.classes
        if name not in classes:
            raise Refusal(404, f"there is no class {quoted(name)}; {suggestion(name, classes)}")
        return as_json(await self._call("Explain", service_class=name))

    async def _events(self, query: Query) -> Response:
        since = query.number("since", 0, 0, _UNIX_TIME_MAX)
        limit = int(query.number("limit", 200, 1, EVENTS_MAX))
        return as_json(await self._call("GetEvents", since=since, limit=limit))

    async def _policy(self, _: Query) -> Response:
        document = (await self._call("GetDocuments"))["policy"]
        return as_json({key: document[key] for key in ("version", "text", "author", "signed_at")})


def _queue_for_shares(query: Query) -> Lane:
    """The root already has the whole cluster's totals, but any other domain takes a walk of the
    tree."""
    return "sums" if query.text("of", "/") == "/" else "walks"


def _health(problem: str | None) -> Response:
    if problem:
        raise Failure(problem)
    return as_json({"ok": True})
