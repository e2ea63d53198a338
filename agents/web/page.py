"""The status page's static files, and the route for its live charts."""

from functools import partial
from importlib import resources
from pathlib import PurePath

from starlette.responses import Response

from rackbank.agents.web.queries import QueryParameters
from rackbank.agents.web.routes import HttpRoute
from rackbank.agents.web.sampling import UsageSeries
from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput

CHARTS_MAX = 6
_MEDIA_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}


def page_routes(series: UsageSeries) -> dict[str, HttpRoute]:
    async def charts(query: QueryParameters) -> Json:
        if len(names := query.get_all("class")) > CHARTS_MAX:
            raise BadInput(f"class: the limit is {CHARTS_MAX} at a time; name fewer")
        return series.read(names)

    async def static(response: Response, _: QueryParameters) -> Response:
        return response

    routes = {"/page/series": HttpRoute(charts, ("class",), "table")}
    for file in (resources.files("rackbank.agents.web") / "static").iterdir():
        if media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix):
            path = "/" if file.name == "index.html" else f"/page/{file.name}"
            response = Response(file.read_bytes(), media_type=media_type)
            routes[path] = HttpRoute(partial(static, response), is_counted=False)
    return routes
