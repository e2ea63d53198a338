"""A table's header: which columns name a host, and which make its location."""

import re
from dataclasses import dataclass

from rackbank.topology.text.rows import Row, Table

HOST_TITLES = ("host", "hostname", "fqdn", "node", "nodename", "server", "machine", "name")
_ALIAS_TITLES = ("ip", "ipaddress", "address", "ipv4", "ipv6", "alias", "aliases", "internalip")
LEVEL_TITLES = (
    *("region", "site", "datacenter", "datacentre", "dc", "zone", "building", "location", "path"),
    *("topology", "floor", "hall", "room", "pod", "row", "rack", "cabinet", "switch", "chassis"),
)
"""The titles of location columns, widest first. Several such columns make one location."""
_LEVEL_ENDINGS = ("", "id", "name", "path", "location", "number", "no")
TITLE_ROWS_MAX = 20
_SAMPLE_ROWS = 20


@dataclass(frozen=True)
class Header:
    """The columns of a table that name a host, and those that make up its location, as indexes."""

    hosts: list[int]
    """The name's column first, then the aliases'."""
    levels: list[int]

    def fits(self, width: int, body: list[Row], *, is_space_separated: bool) -> bool:
        """Whether the rows have this shape. A title such as "Node rack table" only looks like a
        header."""

        def agrees(cells: list[str]) -> bool:
            paths = [index for index, cell in enumerate(cells) if cell.startswith("/")]
            has_width = len(cells) == width if is_space_separated else len(cells) <= width
            return has_width and (not paths or any(index in self.levels for index in paths))

        sample = body[:_SAMPLE_ROWS]
        return 2 * sum(agrees(row.cells) for row in sample) >= len(sample)


def find_header(table: Table) -> tuple[Header, list[Row]] | None:
    """The table's header and the rows beneath it, if it has a header."""
    rows = [table.heading, *table.rows] if table.heading else table.rows
    for index, cells in enumerate(row.cells for row in rows[:TITLE_ROWS_MAX]):
        if (header := _parse_header(cells)) is None:
            continue
        body = [row for row in rows[index + 1 :] if row.cells != cells]
        if table.separator == "\t" and "" in cells[1:]:  # Tabs that only line the columns up.
            header = _parse_header(cells := [*filter(None, cells)]) or header
            body = [Row(row.line, [*filter(None, row.cells)]) for row in body]
        is_last = not any(_parse_header(row.cells) for row in body[:TITLE_ROWS_MAX])
        if is_last and header.fits(len(cells), body, is_space_separated=not table.separator):
            return header, body
    return None


def _parse_header(cells: list[str]) -> Header | None:
    titles = [re.sub(r"\(.*?\)|[\s_.*:#-]", "", cell.lower()[:100]) for cell in cells[:200]]

    def columns(known: tuple[str, ...], endings: tuple[str, ...]) -> list[int]:
        spellings = (title + ending for title in known for ending in endings)
        return list(dict.fromkeys(titles.index(each) for each in spellings if each in titles))

    hosts = [*columns(HOST_TITLES, ("", "s"))[:1], *columns(_ALIAS_TITLES, ("",))]
    levels = columns(LEVEL_TITLES, _LEVEL_ENDINGS)
    return Header(hosts, levels) if hosts and levels else None
