"""The JSON API's lists of work: jobs, leases, VMs, and who is running what.

Each list is asked for as a user who owns nothing would ask, so it shows no more than the command
line shows to any other user. All filters and pages of a list share one answer from the root.
"""

from collections.abc import Iterable
from functools import lru_cache, partial

from rackbank.agents.web.queries import HttpError, QueryParameters
from rackbank.agents.web.routes import HttpRoute, LocalCaller, SharedResult
from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput, Failure, quoted
from rackbank.scheduling import JOBS_ARE_OFF
from rackbank.topology.location import parse_domain_or_member

ROWS_DEFAULT, ROWS_MAX = 100, 1000
LISTED_MAX = 2000
"""The most jobs or leases that are fetched to be filtered. Unfinished jobs come first."""
USERS_MAX = 10_000
SHARED_LISTS_MAX = 16
JOB_STATES = "waiting", "running", "succeeded", "failed", "cancelled", "unfinished"
_FILTERS = "id", "user", "class", "state", "q", "offset", "limit"
_SEARCHED_KEYS = "id", "name", "user", "class", "node"


class WorkRoutes:
    """The routes that list jobs, leases, VMs and users."""

    def __init__(self, call: LocalCaller) -> None:
        self._call = call
        self._vms = SharedResult(self._fetch_vms)
        self._listing = lru_cache(SHARED_LISTS_MAX)(self._share)

    def routes(self) -> dict[str, HttpRoute]:
        lists = {
            f"/api/v1/{kind}": HttpRoute(partial(self._list, kind), _FILTERS, "work")
            for kind in ("jobs", "leases", "vms")
        }
        parameters = "of", "name", "q", "offset", "limit"
        return lists | {"/api/v1/users": HttpRoute(self._users, parameters, "walks")}

    def _share(self, request: str, **fields: object) -> SharedResult[Json]:
        return SharedResult(partial(self._call, request, **fields))

    async def _users(self, query: QueryParameters) -> Json:
        of, page = parse_domain_or_member(query.text("of", "/")), query.page(USERS_MAX, USERS_MAX)
        reply = await self._listing("GetUsers", of=of).get()
        name, text = query.filter("name"), query.filter("q")
        found = [e for e in reply["users"] if name in ("", e["name"]) and _mentions(e, text)]
        return reply | {"users": found[page], "total": len(found), "offset": page.start}

    async def _list(self, kind: str, query: QueryParameters) -> Json:
        page, wanted = query.page(ROWS_DEFAULT, ROWS_MAX), query.filter("id")
        if kind == "jobs":
            query.choice("state", JOB_STATES, "")
        try:
            rows, enabled = await self._rows(kind, query), True
        except Failure as error:
            if str(error) != JOBS_ARE_OFF:
                raise
            rows, enabled = [], False
        found = _filtered(rows, query)
        if wanted and not found:
            thing = {"jobs": "job", "leases": "lease", "vms": "VM"}[kind]
            raise HttpError(404, f"there is no {thing} {quoted(wanted)}; list them without ?id=")
        is_partial = kind != "vms" and len(rows) >= LISTED_MAX
        totals = {"total": len(found), "offset": page.start, "is_partial": is_partial}
        return {"enabled": enabled, **totals, kind: found[page]}

    async def _rows(self, kind: str, query: QueryParameters) -> list[Json]:
        if kind == "vms":
            return await self._vms.get()
        reply = await self._listing("ListJobs", limit=LISTED_MAX).get()
        rows, wanted, user = reply.get(kind, []), query.filter("id"), query.filter("user")
        if user and len(rows) >= LISTED_MAX:
            reply = await self._listing("ListJobs", limit=LISTED_MAX, user=user).get()
            rows = reply.get(kind, [])
        if kind == "jobs" and wanted and all(each["id"] != wanted for each in rows):
            return await self._fetch_job(wanted)
        return sorted(rows, key=lambda each: (_is_finished(each), -each["submitted_at"]))

    async def _fetch_job(self, job: str) -> list[Json]:
        """A job that is too new or too old to be in the shared list."""
        if not (job.isascii() and job.isalnum() and len(job) <= 32):
            return []
        try:
            reply = await self._call("Follow", job=job)
        except BadInput:
            return []
        if "job" not in reply:
            raise Failure(f"the members that hold job {job} don't answer; see `rackbank status`")
        return [reply["job"]]

    async def _fetch_vms(self) -> list[Json]:
        vms: list[Json] = []
        while True:
            reply = await self._call("ListVms", after=vms[-1]["id"] if vms else "")
            vms += reply["vms"]
            if not (reply["more"] and reply["vms"]):
                return sorted(vms, key=lambda each: each["name"])


def _is_finished(row: Json) -> bool:
    return row.get("state") in ("succeeded", "failed", "cancelled")


def _mentions(row: Json, text: str) -> bool:
    if not text:
        return True
    values = (*(row.get(key) or "" for key in _SEARCHED_KEYS), *row.get("nodes", ()))
    return text.casefold() in "\n".join(values).casefold()


def _filtered(rows: Iterable[Json], query: QueryParameters) -> list[Json]:
    wanted, user, name, state, text = map(query.filter, _FILTERS[:5])
    return [
        row
        for row in rows
        if wanted in ("", row["id"])
        and user in ("", row["user"])
        and (not name or f"{row['class']}/".startswith(f"{name}/"))
        and (state in ("", row.get("state")) or (state == "unfinished" and not _is_finished(row)))
        and _mentions(row, text)
    ]
