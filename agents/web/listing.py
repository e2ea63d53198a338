"""Sorts a whole list by the column that a request names, and only then cuts a page from it."""

from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any

from rackbank.agents.web.queries import QueryParameters
from rackbank.common.aliases import Json
from rackbank.topology.location import natural_sort_key

SortKey = Callable[[Json], Any]
LISTING_PARAMETERS = "q", "sort", "order", "offset", "limit"


def by_text(*keys: str) -> SortKey:
    """Sorts by the first of these keys that has a value, with `n9` before `n10`."""

    def key_of(row: Json) -> object:
        text = next(filter(None, map(row.get, keys)), None)
        return text and natural_sort_key(text.casefold())

    return key_of


def is_descending(query: QueryParameters) -> bool:
    return query.choice("order", ("asc", "desc"), "asc") == "desc"


def sorted_by(rows: list[Json], key: SortKey, descending: bool) -> list[Json]:
    """Rows that have no value come last, in either order."""
    keyed = [(key(row), row) for row in rows]
    known = sorted((e for e in keyed if e[0] is not None), key=itemgetter(0), reverse=descending)
    return [row for _, row in known] + [row for value, row in keyed if value is None]


def mentions(values: list[str | None], text: str) -> bool:
    return text.casefold() in "\n".join(filter(None, values)).casefold()


def page_of(
    kind: str, rows: list[Json], sorts: Mapping[str, SortKey], query: QueryParameters, page: slice
) -> Json:
    """The reply for rows that have passed the filters. Without `sort`, they keep their order."""
    if sort := query.choice("sort", [*sorts], ""):
        rows = sorted_by(rows, sorts[sort], is_descending(query))
    return {"total": len(rows), "offset": page.start, kind: rows[page]}
