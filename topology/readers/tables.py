"""Tables of hosts and locations: Hadoop's, in columns or as INI, and a spreadsheet's."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from rackbank.topology.layout import is_ip_address, without_port
from rackbank.topology.readers.aliases import Mention, add_linked
from rackbank.topology.readers.findings import Findings, is_host
from rackbank.topology.readers.headers import (
    HOST_TITLES,
    LEVEL_TITLES,
    TITLE_ROWS_MAX,
    Header,
    find_header,
)
from rackbank.topology.text.inputs import BadInput, quoted
from rackbank.topology.text.rows import Row, Table, read_table

_SAMPLE_ROWS = 1000
_NO_HOSTS = ("total", "totals", "sum", "count", "subtotal", "default", "default_rack")
_FILE_PATH = re.compile(r"/(etc|usr|opt|home|var|tmp)/|.*\.(data|txt|csv|map|conf)$")
_PLAIN_HOST = re.compile(r"(?=[^0-9]*+[0-9])\w[\w.-]*+(?<!\.)", re.A)
_PRINTED_HOST = re.compile(r"\s+(\S+)(?:\s+\((\S+)\))?")

_Entry = tuple[Row, list[str], str]
"""A row, its host's names, and its location as written."""


def read(text: str, found: Findings) -> None:
    table = read_table(text, found.source)
    if headed := find_header(table):
        _add([_by_header(headed[0], row, found) for row in headed[1]], found)
    else:
        _add(list(_by_shape(table, found)), found)


def read_printed(text: str, found: Findings) -> None:
    """What `hdfs dfsadmin -printTopology` prints: each rack, and its data nodes indented."""
    entries, rack = [], ""
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip().lower().startswith("rack:"):
            rack = line.partition(":")[2].strip()
        elif rack and (host := _PRINTED_HOST.match(line)):
            entries.append((Row(number, [line.strip()]), [*filter(None, host.groups())], rack))
    _add(entries, found)


def _by_header(header: Header, row: Row, found: Findings) -> _Entry | Mention:
    if len(header.hosts) == len(header.levels) == 1 and len(row.cells) == 2 and all(row.cells):
        (host,), (level,) = header.hosts, header.levels
        if host + level == 1:  # The usual table, in a third of the time.
            return _pair(row, row.cells[host], row.cells[level], found)
    hosts, parts = (
        [row.cells[at] for at in columns if at < len(row.cells) and row.cells[at]]
        for columns in (header.hosts, header.levels)
    )
    if hosts and 0 < len(parts) < len(header.levels):
        found.warn("empty cells", row.line, f"{hosts[0]} lacks a part of its location")
    path, is_whole = "", False
    for part in parts:
        piece = "/" + part.strip("/")
        if part.startswith("/") and piece.startswith(f"{path}/"):
            path, is_whole = piece, True  # It holds the wider columns already.
        elif not (is_whole and f"{piece}/" in f"{path}/"):
            path += piece
    if len(hosts) == 1 and path:
        return _pair(row, hosts[0], path, found)
    others = [alias for cell in hosts[1:] for alias in re.split(r"[\s,;]+", cell)]
    return row, [*hosts[:1], *others], path


def _pair(row: Row, name: str, path: str, found: Findings) -> _Entry | Mention:
    """Nearly every row of a large table has one plain name, which needs no more work."""
    if _PLAIN_HOST.fullmatch(name):
        try:
            return Mention(row.line, name, found.location(row.line, path))
        except BadInput:
            pass  # It is raised again in its turn, so that the first bad line is the one named.
    return row, [name], path


def _by_shape(table: Table, found: Findings) -> Iterator[_Entry | Mention]:
    """The location is the cell that starts with a slash, or in a row without one, the last."""
    rows = [r if all(r.cells) else Row(r.line, [*filter(None, r.cells)]) for r in table.rows]
    has_paths = 2 * sum(_path_at(row.cells) is not None for row in rows[:_SAMPLE_ROWS]) >= min(
        len(rows), _SAMPLE_ROWS
    )
    if has_paths and table.separator == "=":  # The rest are an INI file's settings.
        rows = [row for row in rows if _path_at(row.cells) is not None]
    titles = _count_titles(rows)
    for row in rows[:titles]:
        found.warn("titles", row.line, f"{_text_of(row)} is taken for a title")
    for row in rows[titles:]:
        cells = row.cells
        if len(cells) == 2 and cells[1][0] == "/" != cells[0][0] and " " not in cells[0]:
            yield _pair(row, cells[0], cells[1], found)
        elif (at := _path_at(cells)) is None:
            is_clear = sum(not is_ip_address(cell) for cell in cells[:-1]) <= 1
            if not (is_clear or has_paths):
                raise found.fault(
                    row.line,
                    f"can't tell the host from the location in {_text_of(row)}; "
                    'add a header such as "host,row,rack", or start the location with a slash',
                )
            yield row, cells[:-1] if is_clear else [], cells[-1]
        elif _path_at(cells[at + 1 :]) is not None:
            raise found.fault(row.line, f"{_text_of(row)} has two locations; give one")
        elif not at and sum(not is_ip_address(cell) for cell in cells[1:]) > 1:
            raise found.fault(row.line, "several names follow the location; give each a line")
        else:
            names = [*(cells[:at] or cells[1:2]), *filter(is_ip_address, cells[at + 1 :])]
            is_hosts_line = names and is_ip_address(names[0].partition(" ")[0])
            yield row, " ".join(names).split() if is_hosts_line else names, cells[at]


def _count_titles(rows: list[Row]) -> int:
    """The rows at the top that are unlike those beneath."""
    sample = [row.cells for row in rows[:_SAMPLE_ROWS]]
    shapes = Counter((len(cells), _path_at(cells)) for cells in sample[1:])
    racks = Counter(map(_rack_pattern, sample))

    def is_title(cells: list[str]) -> bool:
        at = _path_at(cells)
        if len(cells) < 2 or (at is not None and _FILE_PATH.match(cells[at])):
            return True
        is_wordy = at is None and len(cells) > 2 and (len(cells), at) not in shapes
        if racks[_rack_pattern(cells)] > 1 and not is_wordy:
            return False
        is_worded = any(cell.lower() in (*HOST_TITLES, *LEVEL_TITLES) for cell in cells)
        is_odd = (len(cells), at) not in shapes
        return at is None and bool(shapes) and (is_odd or is_worded or cells[0] != cells[0].lower())

    data = (at for at, cells in enumerate(sample[:TITLE_ROWS_MAX]) if not is_title(cells))
    return next(data, 0)


def _rack_pattern(cells: list[str]) -> str:
    at = _path_at(cells)
    return re.sub("[0-9]+", "0", cells[-1 if at is None else at].strip("/").lower())


def _path_at(cells: list[str]) -> int | None:
    for at, cell in enumerate(cells):
        if cell[0] == "/":
            return at
    return None


def _text_of(row: Row) -> str:
    return quoted(" ".join(filter(None, row.cells)))


def _add(entries: Sequence[_Entry | Mention], found: Findings) -> None:
    for row, names, _ in [each for each in entries if not isinstance(each, Mention)]:
        if names and "[" in names[0] and ":" not in names[0]:
            found.count(row.line, names[0])
    mentions: list[Mention] = []
    for each in entries:
        if isinstance(each, Mention):
            mentions.append(each)
        else:
            mentions += _mentions(*each, found)
    add_linked(mentions, found)


def _mentions(row: Row, names: list[str], path: str, found: Findings) -> Iterator[Mention]:
    if not (names and path) or names[0].lower().rstrip(":") in _NO_HOSTS:
        text = f"{_text_of(row)} lacks a host or a location, and is skipped"
        found.warn("skipped lines", row.line, text)
        return
    location, name = found.location(row.line, path), without_port(names[0])
    if is_host(name):
        known = [name.rstrip("."), *_aliases(row, names[1:], found)]
        first, *aliases = sorted(known, key=is_ip_address) if known[1:] else known
        yield Mention(row.line, first, location, tuple(aliases))
    elif " " in re.sub(r",\s+", ",", name):
        raise found.fault(row.line, f"{quoted(name)} is not a host name or hostlist; correct it")
    else:
        yield from (Mention(row.line, each, location) for each in found.expand(row.line, name))


def _aliases(row: Row, cells: list[str], found: Findings) -> Iterator[str]:
    for cell in cells:
        if is_host(alias := without_port(re.sub(r"/[0-9]+$", "", cell))):
            yield alias
        else:
            found.warn("bad aliases", row.line, f"{quoted(cell)} is no name or address; left out")
