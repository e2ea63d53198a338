"""The page's routes about members: the tree of managers, and the load on racks and nodes."""

from collections import Counter, defaultdict
from functools import partial

import trio

from rackbank.agents.computing import compute_in_thread
from rackbank.agents.daemon.health import AgentHealth
from rackbank.agents.web.api import class_named
from rackbank.agents.web.queries import HttpError, QueryParameters
from rackbank.agents.web.routes import HttpRoute, LocalCaller, SharedResult, logging_faults
from rackbank.common.aliases import Json
from rackbank.common.errors import quoted
from rackbank.topology.location import ROOT, domains, natural_sort_key, parse_location

NAMED_MAX = 20
"""How many of a rack's members that aren't alive are named. The rest are only counted."""
TILES_MAX = 2000
"""The most racks or nodes in one answer. Those in trouble are kept first, then the busiest."""
_NO_LOAD: Json = {"capacity": 0.0, "usage": 0.0, "demand": 0.0, "busiest": []}


class NodeRoutes:
    """The routes for the tree and the racks. They share one `status`, which lists dead members."""

    def __init__(self, call: LocalCaller, health: AgentHealth) -> None:
        self._call, self._member = call, health.member
        self._members = SharedResult(self._walk)
        self._counts: Json | None = None
        self._recount = trio.Event()

    def routes(self) -> dict[str, HttpRoute]:
        return {
            "/page/tree": HttpRoute(self._tree, (), "walks"),
            "/page/racks": HttpRoute(self._racks, ("of", "class"), "walks"),
        }

    def member_counts(self) -> Json | None:
        """The members by state, as last counted. It never waits for the next count."""
        self._recount.set()
        return self._counts

    async def count_when_asked(self) -> None:
        while True:
            await self._recount.wait()
            with logging_faults():
                await self._members.get()
            self._recount = trio.Event()

    async def _walk(self) -> tuple[Json, dict[str, list[Json]]]:
        """The summary of the tree, and the nodes at each location."""
        status = await self._call("GetStatus")
        states = Counter(member["state"] for member in status["members"])
        self._counts = {state: states[state] for state in ("alive", "suspect", "dead", "left")}
        self._counts["unlisted"] = status["unlisted"]
        return await compute_in_thread(lambda: (_by_domain(status), _by_location(status)))

    async def _tree(self, _: QueryParameters) -> Json:
        return (await self._members.get())[0]

    async def _racks(self, query: QueryParameters) -> Json:
        of, name = query.filter("of"), query.filter("class")
        name = name and class_named(self._member.documents.policy, name).name
        _, nodes = await self._members.get()
        ask = partial(self._call, "GetLoads", service_class=name)
        if of:
            of = parse_location(of)
            if not (racks := [rack for rack in nodes if of in domains(rack)]):
                raise HttpError(404, f"there is no rack {quoted(of)}; see `rackbank status`")
            racks = [of] if of in nodes else racks
            if sum(len(nodes[rack]) for rack in racks) > TILES_MAX and racks[1:]:
                raise HttpError(400, f"{quoted(of)} has over {TILES_MAX:,} nodes; name a rack")
            loads = {row["name"]: row for row in (await ask(by="node", of=of))["rows"]}
            rows = [_tile(e["name"], rack, [e], loads) for rack in racks for e in nodes[rack]]
        else:
            loads = {row["name"]: row for row in (await ask(by="rack", of=ROOT))["rows"]}
            rows = [_tile(rack, rack, members, loads) for rack, members in nodes.items()]
        kept = sorted(rows, key=lambda row: (not row["absent"], -row["usage"]))[:TILES_MAX]
        kept.sort(key=lambda row: natural_sort_key(row["name"]))
        return {"by": "node" if of else "rack", "total": len(rows), "rows": kept}


def _tile(name: str, location: str, members: list[Json], loads: dict[str, Json]) -> Json:
    """A rack or a node. A dead node's last report counts for a few seconds, and isn't shown."""
    states = Counter(each["state"] for each in members)
    state = next(each for each in ("alive", "suspect", "dead", "left") if states[each])
    load = loads.get(name) if state in ("alive", "suspect") else _NO_LOAD
    return (load or _NO_LOAD) | {
        "name": name,
        "location": location,
        "state": state if load else "silent",
        "members": len(members),
        "absent": len(members) - states["alive"],
    }


def _by_location(status: Json) -> dict[str, list[Json]]:
    nodes = defaultdict[str, list[Json]](list)
    for each in status["members"]:
        if not each["manager_only"]:
            nodes[each["location"]].append({"name": each["name"], "state": each["state"]})
    return dict(nodes)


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
