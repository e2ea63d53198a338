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

_RawEntry = tuple[Row, list[str], str]
"""A row that needs more parsing: the row, its host's names, and its location as written."""


def read(text: str, builder: Findings) -> None:
    """Reads a table of hosts and locations, by its header if it has one."""
    table = read_table(text, builder.source)
    if headed := find_header(table):
        _add_rows([_parse_by_header(headed[0], row, builder) for row in headed[1]], builder)
    else:
        _add_rows(list(_parse_by_shape(table, builder)), builder)


def read_printed(text: str, builder: Findings) -> None:
    """Reads what `hdfs dfsadmin -printTopology` prints: each rack, and its data nodes indented."""
    entries, rack = [], ""
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip().lower().startswith("rack:"):
            rack = line.partition(":")[2].strip()
        elif rack and (host := _PRINTED_HOST.match(line)):
            entries.append((Row(number, [line.strip()]), [*filter(None, host.groups())], rack))
    _add_rows(entries, builder)


def _parse_by_header(header: Header, row: Row, builder: Findings) -> _RawEntry | Mention:
    if len(header.hosts) == len(header.levels) == 1 and len(row.cells) == 2 and all(row.cells):
        (host,), (level,) = header.hosts, header.levels
        if host + level == 1:  # The usual table, in a third of the time.
            return _simple_entry(row, row.cells[host], row.cells[level], builder)
    hosts, parts = (
        [row.cells[index] for index in columns if index < len(row.cells) and row.cells[index]]
        for columns in (header.hosts, header.levels)
    )
    if hosts and 0 < len(parts) < len(header.levels):
        builder.warn("empty cells", row.line, f"{hosts[0]} lacks a part of its location")
    path, is_whole = "", False
    for part in parts:
        piece = "/" + part.strip("/")
        if part.startswith("/") and piece.startswith(f"{path}/"):
            path, is_whole = piece, True  # It holds the wider columns already.
        elif not (is_whole and f"{piece}/" in f"{path}/"):
            path += piece
    if len(hosts) == 1 and path:
        return _simple_entry(row, hosts[0], path, builder)
    others = [alias for cell in hosts[1:] for alias in re.split(r"[\s,;]+", cell)]
    return row, [*hosts[:1], *others], path


def _simple_entry(row: Row, name: str, path: str, builder: Findings) -> _RawEntry | Mention:
    """The fast path for a row with one plain host name, as nearly all rows of a large table are."""
    if _PLAIN_HOST.fullmatch(name):
        try:
            return Mention(row.line, name, builder.location(row.line, path))
        except BadInput:
            pass  # It is raised again later, so that the first bad line is the one named.
    return row, [name], path


def _parse_by_shape(table: Table, builder: Findings) -> Iterator[_RawEntry | Mention]:
    """Parses a table with no header. The location is the cell that starts with a slash, or else the
    last cell."""
    rows = [r if all(r.cells) else Row(r.line, [*filter(None, r.cells)]) for r in table.rows]
    has_paths = 2 * sum(_path_column(row.cells) is not None for row in rows[:_SAMPLE_ROWS]) >= min(
        len(rows), _SAMPLE_ROWS
    )
    if has_paths and table.separator == "=":  # The rest are an INI file's settings.
        rows = [row for row in rows if _path_column(row.cells) is not None]
    titles = _count_titles(rows)
    for row in rows[:titles]:
        builder.warn("titles", row.line, f"{_text_of(row)} is taken for a title")
    for row in rows[titles:]:
        cells = row.cells
        if len(cells) == 2 and cells[1][0] == "/" != cells[0][0] and " " not in cells[0]:
            yield _simple_entry(row, cells[0], cells[1], builder)
        elif (index := _path_column(cells)) is None:
            is_clear = sum(not is_ip_address(cell) for cell in cells[:-1]) <= 1
            if not (is_clear or has_paths):
                raise builder.fault(
                    row.line,
                    f"can't tell the host from the location in {_text_of(row)}; "
                    'add a header such as "host,row,rack", or start the location with a slash',
                )
            yield row, cells[:-1] if is_clear else [], cells[-1]
        elif _path_column(cells[index + 1 :]) is not None:
            raise builder.fault(row.line, f"{_text_of(row)} has two locations; give one")
        elif not index and sum(not is_ip_address(cell) for cell in cells[1:]) > 1:
            raise builder.fault(row.line, "several names follow the location; give each a line")
        else:
            names = [*(cells[:index] or cells[1:2]), *filter(is_ip_address, cells[index + 1 :])]
            is_hosts_line = names and is_ip_address(names[0].partition(" ")[0])
            yield row, " ".join(names).split() if is_hosts_line else names, cells[index]


def _count_titles(rows: list[Row]) -> int:
    """How many rows at the top are titles, judged by being unlike the rows beneath."""
    sample = [row.cells for row in rows[:_SAMPLE_ROWS]]
    shapes = Counter((len(cells), _path_column(cells)) for cells in sample[1:])
    racks = Counter(map(_rack_pattern, sample))

    def is_title(cells: list[str]) -> bool:
        index = _path_column(cells)
        if len(cells) < 2 or (index is not None and _FILE_PATH.match(cells[index])):
            return True
        is_wordy = index is None and len(cells) > 2 and (len(cells), index) not in shapes
        if racks[_rack_pattern(cells)] > 1 and not is_wordy:
            return False
        is_worded = any(cell.lower() in (*HOST_TITLES, *LEVEL_TITLES) for cell in cells)
        is_odd = (len(cells), index) not in shapes
        return (
            index is None and bool(shapes) and (is_odd or is_worded or cells[0] != cells[0].lower())
        )

    data = (index for index, cells in enumerate(sample[:TITLE_ROWS_MAX]) if not is_title(cells))
    return next(data, 0)


def _rack_pattern(cells: list[str]) -> str:
    index = _path_column(cells)
    return re.sub("[0-9]+", "0", cells[-1 if index is None else index].strip("/").lower())


def _path_column(cells: list[str]) -> int | None:
    for index, cell in enumerate(cells):
        if cell[0] == "/":
            return index
    return None


def _text_of(row: Row) -> str:
    return quoted(" ".join(filter(None, row.cells)))


def _add_rows(entries: Sequence[_RawEntry | Mention], builder: Findings) -> None:
    for row, names, _ in [each for each in entries if not isinstance(each, Mention)]:
        if names and "[" in names[0] and ":" not in names[0]:
            builder.count(row.line, names[0])
    parsed: list[Mention] = []
    for each in entries:
        if isinstance(each, Mention):
            parsed.append(each)
        else:
            parsed += _host_entries(*each, builder)
    add_linked(parsed, builder)


def _host_entries(row: Row, names: list[str], path: str, builder: Findings) -> Iterator[Mention]:
    if not (names and path) or names[0].lower().rstrip(":") in _NO_HOSTS:
        text = f"{_text_of(row)} lacks a host or a location, and is skipped"
        builder.warn("skipped lines", row.line, text)
        return
    location, name = builder.location(row.line, path), without_port(names[0])
    if is_host(name):
        known = [name.rstrip("."), *_aliases(row, names[1:], builder)]
        first, *aliases = sorted(known, key=is_ip_address) if known[1:] else known
        yield Mention(row.line, first, location, tuple(aliases))
    elif " " in re.sub(r",\s+", ",", name):
        raise builder.fault(row.line, f"{quoted(name)} is not a host name or hostlist; correct it")
    else:
        yield from (Mention(row.line, each, location) for each in builder.expand(row.line, name))


def _aliases(row: Row, cells: list[str], builder: Findings) -> Iterator[str]:
    for cell in cells:
        if is_host(alias := without_port(re.sub(r"/[0-9]+$", "", cell))):
            yield alias
        else:
            builder.warn("bad aliases", row.line, f"{quoted(cell)} is no name or address; left out")
