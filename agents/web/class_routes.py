"""The page's routes about classes: the table, and one class's or one owner's own view."""

import time

import trio

from rackbank.agents.computing import compute_in_thread
from rackbank.agents.daemon.health import AgentHealth
from rackbank.agents.web.api import class_named
from rackbank.agents.web.backfill import backfill
from rackbank.agents.web.class_history import SPANS, ClassHistory
from rackbank.agents.web.class_table import ASCENDING_SORTS, SORTS, STATES, class_row
from rackbank.agents.web.listing import LISTING_PARAMETERS
from rackbank.agents.web.node_routes import NodeRoutes
from rackbank.agents.web.queries import QueryParameters
from rackbank.agents.web.routes import HttpRoute, LocalCaller, logging_faults
from rackbank.agents.web.sampling import UsageSeries
from rackbank.common.aliases import Json
from rackbank.policy.owners import VARIABLES, encode_part

ROWS_DEFAULT, ROWS_MAX = 50, 500
OWNED_CLASSES_MAX = 20
IDLE_CLASSES_MAX = 3
"""Of an owner's classes that have no work. Each costs a request to the root."""
BACKFILL_PAUSE_S = 3600.0
OWNER_CHARS_MAX = 1000
OWNER_KINDS = [each.strip("{}") for each in VARIABLES]


class ClassRoutes:
    """The routes about classes. The table is from the agent's last sample, to spare the root."""

    def __init__(
        self,
        call: LocalCaller,
        health: AgentHealth,
        series: UsageSeries,
        history: ClassHistory,
        nodes: NodeRoutes,
    ) -> None:
        self._call, self._member, self._series = call, health.member, series
        self._history, self._nodes = history, nodes
        self._charted = trio.Event()

    def routes(self) -> dict[str, HttpRoute]:
        filters = "state", "under", "kind", *LISTING_PARAMETERS
        return {
            "/page/classes": HttpRoute(self._classes, filters, "table"),
            "/page/class": HttpRoute(self._class, ("name",), "totals"),
            "/page/owner": HttpRoute(self._owner, ("kind", "name"), "totals"),
            "/page/history": HttpRoute(self._chart, ("class", "span"), "history"),
            "/page/work": HttpRoute(self._work, ("class",), "walks"),
        }

    async def backfill_when_charted(self) -> None:
        """Runs `backfill` after a chart has been requested, at most once in each pause."""
        while True:
            await self._charted.wait()
            with logging_faults():
                await backfill(self._call, self._history, time.time())
            await trio.sleep(BACKFILL_PAUSE_S)
            self._charted = trio.Event()

    async def _classes(self, query: QueryParameters) -> Json:
        sort, state = query.choice("sort", SORTS, "worst"), query.choice("state", STATES, "")
        order = query.choice("order", ("asc", "desc"), "asc" if sort in ASCENDING_SORTS else "desc")
        page, kind = query.page(ROWS_DEFAULT, ROWS_MAX), query.choice("kind", OWNER_KINDS, "")
        filters = query.filter("q"), state, query.filter("under"), kind
        table = await self._series.table()

        def select() -> Json:
            found = table.select(sort, order == "desc", *filters)
            rows = [*map(table.row, found[page])]
            return table.overview | {"total": len(found), "offset": page.start, "classes": rows}

        return await compute_in_thread(select) | {
            "members": self._nodes.member_counts(),
            "policy": self._member.documents.in_force["policy"].version,
            "asked": self._member.info.name,
        }

    async def _class(self, query: QueryParameters) -> Json:
        policy = self._member.documents.policy
        found = class_named(policy, query.text("name"))
        explained = await self._call("Explain", service_class=found.name)
        row = class_row(policy, explained, explained["capacity"])
        is_averaged = row["max"] is not None and found.max_over
        return (
            row
            | {key: explained[key] for key in ("text", "limit", "notes")}
            | {
                "max_over_s": found.max_over,
                "allowance_full_s": row["max"] * found.max_over if is_averaged else None,
                "node_memory_max": found.node_memory_max and str(found.node_memory_max),
            }
        )

    async def _owner(self, query: QueryParameters) -> Json:
        """An owner's classes that had work this week, or else the one that they would have."""
        kind = query.choice("kind", OWNER_KINDS, "user")
        owner, variable, policy = query.text("name"), f"{{{kind}}}", self._member.documents.policy
        table, part = await self._series.table(), encode_part(owner[:OWNER_CHARS_MAX])
        parts = {part, owner}  # A name such as `uid~1234` is already spelt.

        def is_owned(name: str) -> bool:
            found = policy.find(name) if name.rpartition("/")[2].rstrip("~") in parts else None
            return bool(found and found.template and found.template.endswith(variable))

        live = {e["name"]: table.row(e) for e in table.shares["classes"] if is_owned(e["name"])}
        names = {*live, *filter(is_owned, await self._history.names(time.time()))}
        if not names:
            templates = (n for n in policy.outline.classes if n.count("{") == 1)
            possible = set(filter(is_owned, (n.replace(variable, part) for n in templates)))
            names = possible if len(possible) == 1 else names  # Which lab is theirs isn't known.
        rows = [live[name] for name in sorted(live)[:OWNED_CLASSES_MAX]]
        for name in sorted(names - live.keys())[:IDLE_CLASSES_MAX]:
            explained = await self._call("Explain", service_class=name)
            rows.append(class_row(policy, explained, explained["capacity"]))
        return {"kind": kind, "name": owner, "classes": rows}

    async def _chart(self, query: QueryParameters) -> Json:
        found = class_named(self._member.documents.policy, query.text("class"))
        span = query.choice("span", [*SPANS], "hour")
        self._series.watch()
        self._charted.set()
        return await self._history.read(found.name, span, time.time())

    async def _work(self, query: QueryParameters) -> Json:
        found = class_named(self._member.documents.policy, query.text("class"))
        return await self._call("GetClassWork", service_class=found.name)
