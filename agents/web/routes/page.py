"""The page's files, and the digests that it reads in place of a row for every node."""

from collections import Counter, defaultdict
from functools import partial
from importlib import resources
from pathlib import PurePath

from starlette.responses import Response

from rackbank.agents.web.queries import Query
from rackbank.agents.web.replies import Ask, Route, as_json
from rackbank.agents.web.routes.series import Series
from rackbank.common.aliases import Json
from rackbank.topology.location import domains, natural_order
from rackbank.topology.text.inputs import BadInput

CHARTS_MAX = 6
NAMED_MAX = 20
"""How many of a rack's members that aren't alive are named. The rest are only counted."""
_MEDIA_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}


class Page:
    """The status page's static files, and the summaries that it reads instead of a row for every
    node."""

    def __init__(self, call: Ask, series: Series) -> None:
        self._call, self._series = call, series

    def routes(self) -> dict[str, Route]:
        routes = {
            "/page/series": Route(self._recent, ("class",), "sums"),
            "/page/tree": Route(self._tree, (), "walks"),
        }
        for file in (resources.files("rackbank.agents.web") / "static").iterdir():
            if media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix):
                path = "/" if file.name == "index.html" else f"/page/{file.name}"
                response = Response(file.read_bytes(), media_type=media_type)
                routes[path] = Route(partial(_static, response))
        return routes

    async def _recent(self, query: Query) -> Response:
        if len(names := query.every("class")) > CHARTS_MAX:
            raise BadInput(f"class: the limit is {CHARTS_MAX} at a time; name fewer")
        return as_json(self._series.read(names))

    async def _tree(self, _: Query) -> Response:
        return as_json(_by_domain(await self._call("GetStatus")))


async def _static(response: Response, _: Query) -> Response:
    return response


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
        for domain in sorted(states, key=natural_order)
    ]
    return {
        "domains": rows,
        "unlisted": status["unlisted"],
        "policy": status["policy"]["version"],
        "asked": status["asked"]["name"],
    }
