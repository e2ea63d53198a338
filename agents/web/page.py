"""The status page's static files, and the route for its live charts."""

import re
from collections.abc import Mapping
from functools import partial
from graphlib import TopologicalSorter
from importlib import resources

from starlette.responses import Response

from rackbank.agents.web.queries import QueryParameters
from rackbank.agents.web.routes import HttpRoute
from rackbank.agents.web.sampling import UsageSeries
from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput

CHARTS_MAX = 6
_IMPORT = re.compile(r'^import (\{[^}]*\}) from "\./(\w+)\.js";$', re.MULTILINE)
_EXPORT = re.compile(r"^export (?=(?:const|function) (\w+))", re.MULTILINE)


def page_routes(series: UsageSeries) -> dict[str, HttpRoute]:
    async def charts(query: QueryParameters) -> Json:
        if len(names := query.get_all("class")) > CHARTS_MAX:
            raise BadInput(f"class: the limit is {CHARTS_MAX} at a time; name fewer")
        return series.read(names)

    async def static(response: Response, _: QueryParameters) -> Response:
        return response

    folder = resources.files("rackbank.agents.web") / "static"
    files = {each.name: each.read_text("utf-8") for each in folder.iterdir() if each.is_file()}
    modules = {name[:-3]: text for name, text in files.items() if name.endswith(".js")}
    responses = {
        "/": Response(files["index.html"], media_type="text/html"),
        "/page/style.css": Response(files["frame.css"] + files["views.css"], media_type="text/css"),
        "/page/script.js": Response(bundle(modules), media_type="text/javascript"),
        "/page/icon.svg": Response(files["icon.svg"], media_type="image/svg+xml"),
    }
    return {"/page/series": HttpRoute(charts, ("class",), "table")} | {
        path: HttpRoute(partial(static, each), is_counted=False) for path, each in responses.items()
    }


def bundle(modules: Mapping[str, str]) -> str:
    """Joins JavaScript modules into one, since each file would cost a connection.

    They may use only `import { … } from "./name.js"`, `export const` and `export function`.
    """
    needs = {name: [each for _, each in _IMPORT.findall(text)] for name, text in modules.items()}
    parts = []
    for name in TopologicalSorter(needs).static_order():
        exports = ", ".join(_EXPORT.findall(modules[name]))
        body = _EXPORT.sub("", _IMPORT.sub(r"const \1 = $\2;", modules[name]))
        parts.append(f"const ${name} = (() => {{\n{body}return {{ {exports} }};\n}})();\n")
    return "".join(parts)
