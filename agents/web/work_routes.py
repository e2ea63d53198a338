"""The lists of jobs, leases, VMs, users and events, filtered and sorted before they are paged.

Each list is asked for as a user who owns nothing would ask, so it shows no more than the command
line shows to any other user. Jobs are too many to fetch, so the root searches them. For each other
list, all filters and pages share one answer.
"""

from functools import lru_cache, partial
from operator import itemgetter

from rackbank.agents.computing import compute_in_thread
from rackbank.agents.web.listing import (
    LISTING_PARAMETERS,
    SortKey,
    by_text,
    is_descending,
    mentions,
    page_of,
)
from rackbank.agents.web.queries import HttpError, QueryParameters
from rackbank.agents.web.routes import HttpRoute, LocalCaller, SharedResult
from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput, Failure, quoted
from rackbank.scheduling import JOB_SORTS, JOBS_ARE_OFF
from rackbank.topology.location import parse_domain_or_member

ROWS_DEFAULT, ROWS_MAX = 100, 1000
LEASES_MAX = 20_000
USERS_MAX = 10_000
EVENTS_MAX = 4000
FILTER_CHARS_MAX = 255
SHARED_LISTS_MAX = 16
JOB_STATES = "waiting", "running", "succeeded", "failed", "cancelled", "unfinished"
_FILTERS = "id", "user", "class", "state"
_SEARCHED_KEYS = "id", "name", "user", "class", "node"
_SORTS: dict[str, dict[str, SortKey]] = {
    "leases": {
        "name": by_text("name", "id"),
        **{key: by_text(key) for key in ("user", "class", "reason")},
        **{key: itemgetter(key) for key in ("leases", "waiting", "cpus", "memory")},
        "age": lambda row: -row["submitted_at"],
    },
    "vms": {
        **{key: by_text(key) for key in ("name", "state", "user", "class", "node", "reason")},
        **{key: itemgetter(key) for key in ("cores", "memory")},
        "age": lambda row: -row["created_at"],
    },
    "users": {
        **{key: by_text(key) for key in ("name", "class")},
        **{key: itemgetter(key) for key in ("usage", "memory", "processes")},
        "nodes": lambda row: len(row["nodes"]),
        "commands": lambda row: [each["command"] for each in row["programs"]] or None,
    },
    "events": {"time": itemgetter("time"), **{key: by_text(key) for key in ("kind", "text", "by")}},
}


class WorkRoutes:
    """The routes that list jobs, leases, VMs, users and events."""

    def __init__(self, call: LocalCaller) -> None:
        self._call = call
        self._shared = {
            "leases": SharedResult(self._fetch_leases),
            "vms": SharedResult(self._fetch_vms),
        }
        self._listing = lru_cache(SHARED_LISTS_MAX)(self._share)

    def routes(self) -> dict[str, HttpRoute]:
        parameters = *_FILTERS, *LISTING_PARAMETERS
        lists = {
            f"/api/v1/{kind}": HttpRoute(partial(self._list, kind), parameters, "work")
            for kind in ("jobs", "leases", "vms")
        }
        return lists | {
            "/api/v1/users": HttpRoute(self._users, ("of", "name", *LISTING_PARAMETERS), "walks"),
            "/page/events": HttpRoute(self._events, LISTING_PARAMETERS, "totals"),
        }

    def _share(self, request: str, **fields: object) -> SharedResult[Json]:
        return SharedResult(partial(self._call, request, **fields))

    async def _users(self, query: QueryParameters) -> Json:
        of, page = parse_domain_or_member(query.text("of", "/")), query.page(USERS_MAX, USERS_MAX)
        reply = await self._listing("GetUsers", of=of).get()
        name, text = query.filter("name"), query.filter("q")

        def select() -> Json:
            named = (each for each in reply["users"] if name in ("", each["name"]))
            found = [each for each in named if _mentions(each, text)]
            return page_of("users", found, _SORTS["users"], query, page)

        return reply | await compute_in_thread(select)

    async def _events(self, query: QueryParameters) -> Json:
        page, text = query.page(ROWS_DEFAULT, ROWS_MAX), query.filter("q")
        reply = await self._listing("GetEvents", limit=EVENTS_MAX).get()

        def select() -> Json:
            latest = reply["events"][::-1]
            found = [e for e in latest if mentions([e["kind"], e["text"], e["by"]], text)]
            return page_of("events", found, _SORTS["events"], query, page)

        return reply | await compute_in_thread(select)

    async def _list(self, kind: str, query: QueryParameters) -> Json:
        page, wanted = query.page(ROWS_DEFAULT, ROWS_MAX), query.filter("id")
        try:
            listed = {"enabled": True} | await self._page(kind, query, page)
        except Failure as error:
            if str(error) != JOBS_ARE_OFF:
                raise
            listed = {"enabled": False, "total": 0, "offset": page.start, kind: []}
        if wanted and not listed["total"]:
            thing = {"jobs": "job", "leases": "lease", "vms": "VM"}[kind]
            raise HttpError(404, f"there is no {thing} {quoted(wanted)}; list them without ?id=")
        return {"is_partial": False} | listed

    async def _page(self, kind: str, query: QueryParameters, page: slice) -> Json:
        if kind != "jobs":
            rows, sorts = await self._shared[kind].get(), _SORTS[kind]
            return await compute_in_thread(
                lambda: page_of(kind, _filtered(rows, query), sorts, query, page)
            )
        search = {
            "state": query.choice("state", JOB_STATES, ""),
            "sort": query.choice("sort", JOB_SORTS, ""),
            "is_descending": is_descending(query),
            "text": _short(query, "q"),
            "service_class": _short(query, "class"),
            "offset": page.start,
            "count": page.stop - page.start,
        }
        if wanted := query.filter("id"):
            found = _filtered(await self._fetch_job(wanted), query)
            return {"total": len(found), "offset": page.start, kind: found[page]}
        user = _short(query, "user")
        reply = await self._call("ListJobs", limit=ROWS_MAX, user=user, search=search)
        return {key: reply[key] for key in ("total", "is_partial", kind)} | {"offset": page.start}

    async def _fetch_job(self, job: str) -> list[Json]:
        """One job by id: from the root, which knows why it waits, or if it is new from replicas."""
        if not (job.isascii() and job.isalnum() and len(job) <= 32):
            return []
        listed = await self._call("ListJobs", limit=1, search={"text": job, "count": ROWS_DEFAULT})
        if found := [each for each in listed["jobs"] if each["id"] == job]:
            return found
        try:
            reply = await self._call("Follow", job=job)
        except BadInput:
            return []
        if "job" not in reply:
            raise Failure(f"the members that hold job {job} don't answer; see `rackbank status`")
        return [reply["job"]]

    async def _fetch_leases(self) -> list[Json]:
        reply = await self._call("ListJobs", limit=LEASES_MAX, search={"count": 0})
        return sorted(reply["leases"], key=itemgetter("submitted_at"), reverse=True)

    async def _fetch_vms(self) -> list[Json]:
        vms: list[Json] = []
        while True:
            reply = await self._call("ListVms", after=vms[-1]["id"] if vms else "")
            vms += reply["vms"]
            if not (reply["more"] and reply["vms"]):
                return sorted(vms, key=itemgetter("name"))


def _short(query: QueryParameters, name: str) -> str:
    if len(text := query.filter(name)) > FILTER_CHARS_MAX:
        raise BadInput(f"{name}: the limit is {FILTER_CHARS_MAX} characters; give fewer")
    return text


def _mentions(row: Json, text: str) -> bool:
    return not text or mentions([*map(row.get, _SEARCHED_KEYS), *row.get("nodes", ())], text)


def _filtered(rows: list[Json], query: QueryParameters) -> list[Json]:
    wanted, user, name, state, text = map(query.filter, (*_FILTERS, "q"))
    states = ("waiting", "running") if state == "unfinished" else (state,)
    return [
        row
        for row in rows
        if wanted in ("", row["id"])
        and user in ("", row["user"])
        and (not name or f"{row['class']}/".startswith(f"{name}/"))
        and (not state or row.get("state") in states)
        and _mentions(row, text)
    ]
