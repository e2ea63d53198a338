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
"""From the widest. Several such columns make one location."""
_LEVEL_ENDINGS = ("", "id", "name", "path", "location", "number", "no")
TITLE_ROWS_MAX = 20
_SAMPLE_ROWS = 20


@dataclass(frozen=True)
class Header:
    hosts: list[int]
    """The name first, then aliases."""
    levels: list[int]

    def fits(self, width: int, body: list[Row], *, by_blanks: bool) -> bool:
        """A title such as "Node rack table" has the words of a header, but not its columns."""

        def agrees(cells: list[str]) -> bool:
            paths = [at for at, cell in enumerate(cells) if cell.startswith("/")]
            has_width = len(cells) == width if by_blanks else len(cells) <= width
            return has_width and (not paths or any(at in self.levels for at in paths))

        sample = body[:_SAMPLE_ROWS]
        return 2 * sum(agrees(row.cells) for row in sample) >= len(sample)


def find_header(table: Table) -> tuple[Header, list[Row]] | None:
    """With the rows beneath it."""
    rows = [table.heading, *table.rows] if table.heading else table.rows
    for at, cells in enumerate(row.cells for row in rows[:TITLE_ROWS_MAX]):
        if (header := _header_in(cells)) is None:
            continue
        body = [row for row in rows[at + 1 :] if row.cells != cells]
        if table.separator == "\t" and "" in cells[1:]:  # Tabs that only line the columns up.
            header = _header_in(cells := [*filter(None, cells)]) or header
            body = [Row(row.line, [*filter(None, row.cells)]) for row in body]
        is_last = not any(_header_in(row.cells) for row in body[:TITLE_ROWS_MAX])
        if is_last and header.fits(len(cells), body, by_blanks=not table.separator):
            return header, body
    return None


def _header_in(cells: list[str]) -> Header | None:
    titles = [re.sub(r"\(.*?\)|[\s_.*:#-]", "", cell.lower()[:100]) for cell in cells[:200]]

    def columns(known: tuple[str, ...], endings: tuple[str, ...]) -> list[int]:
        spellings = (title + ending for title in known for ending in endings)
        return list(dict.fromkeys(titles.index(each) for each in spellings if each in titles))

    hosts = [*columns(HOST_TITLES, ("", "s"))[:1], *columns(_ALIAS_TITLES, ("",))]
    levels = columns(LEVEL_TITLES, _LEVEL_ENDINGS)
    return Header(hosts, levels) if hosts and levels else None
