"""Reads tables of hosts and locations: Hadoop's rack tables, and spreadsheets.

A header, if the table has one, says which columns name a host and which make up its location.
Otherwise the shape of each row decides.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rackbank.common.errors import BadInput, quoted
from rackbank.common.structured import load_xml
from rackbank.common.tables import TableRow, TextTable, read_table
from rackbank.topology.hostlist import HOSTS_MAX
from rackbank.topology.layout import is_ip_address, short_name, without_port
from rackbank.topology.location import DEFAULT_LOCATION
from rackbank.topology.readers.builder import ALIASES_MAX, TopologyBuilder, is_host

HOST_TITLES = ("host", "hostname", "fqdn", "node", "nodename", "server", "machine", "name")
_ALIAS_TITLES = ("ip", "ipaddress", "address", "ipv4", "ipv6", "alias", "aliases", "internalip")
LEVEL_TITLES = (
    *("region", "site", "datacenter", "datacentre", "dc", "zone", "building", "location", "path"),
    *("topology", "floor", "hall", "room", "pod", "row", "rack", "cabinet", "switch", "chassis"),
)
"""The titles of location columns, widest first. Several such columns make one location."""
_LEVEL_ENDINGS = ("", "id", "name", "path", "location", "number", "no")
TITLE_ROWS_MAX = 20
_HEADER_SAMPLE_ROWS = 20
_SAMPLE_ROWS = 1000
ELEMENTS_MAX = 4 * HOSTS_MAX
"""In XML, a host has an element for each of its names and addresses."""
_NO_HOSTS = ("total", "totals", "sum", "count", "subtotal", "default", "default_rack")
_FILE_PATH = re.compile(r"/(etc|usr|opt|home|var|tmp)/|.*\.(data|txt|csv|map|conf)$")
_PLAIN_HOST = re.compile(r"(?=[^0-9]*+[0-9])\w[\w.-]*+(?<!\.)", re.A)


@dataclass(slots=True)
class HostEntry:
    """One line of a rack table: a host name or address, and its location."""

    line: int
    host: str
    location: str
    aliases: tuple[str, ...] = ()


_Entry = HostEntry | tuple[TableRow, list[str], str]
"""A tuple is a row that needs more parsing, with its host's names and its location as written."""


def add_entries(entries: list[HostEntry], builder: TopologyBuilder) -> None:
    """Adds a rack table's entries to the topology, merging those that name the same host.

    Hadoop's tables list one host under several names, and only their order shows which belong
    together. A short name becomes an alias of the full name that starts with it. An address becomes
    an alias of the name next to it, if most of the file follows that pattern. A file that lists all
    the names and then all the addresses doesn't show whose each is, so each address is a host.
    """
    _unify_case(entries, builder)
    entries = _with_addresses_linked(_with_short_names_linked(entries), builder)
    for each in entries:
        builder.add_host(each.line, each.host, each.location, each.aliases)
    for each in entries:
        for alias in each.aliases:
            if alias.lower() in builder.hosts:
                _remove_duplicate(alias, each, builder)


def _unify_case(entries: list[HostEntry], builder: TopologyBuilder) -> None:
    """Makes domains that differ only in letter case one domain, with the first spelling seen."""
    first_spellings: dict[str, str] = {}
    unified: dict[str, str] = {}
    for each in entries:
        if each.location not in unified:
            path = ""
            for part in each.location.split("/")[1:]:
                path = first_spellings.setdefault(f"{path}/{part}".lower(), f"{path}/{part}")
            unified[each.location] = path
            if path != each.location:
                builder.warn("respelt racks", each.line, f"{each.location} is taken to be {path}")
        each.location = unified[each.location]


def _remove_duplicate(alias: str, owner: HostEntry, builder: TopologyBuilder) -> None:
    """Removes a host that has its own line but is really an alias of `owner`."""
    duplicate, host = builder.hosts[alias.lower()], builder.hosts.get(owner.host.lower())
    if host and duplicate is not host:
        del builder.hosts[alias.lower()]
        if duplicate[0].location != host[0].location:
            text = f"{alias} is in {duplicate[0].location}, but stands for {owner.host}; left out"
            builder.warn("hosts in two places", duplicate[1], text)


def _with_short_names_linked(entries: list[HostEntry]) -> list[HostEntry]:
    # No top-level domain ends in a digit, and every IPv4 address does.
    full = {m.host.lower(): m for m in entries if "." in m.host and not m.host[-1].isdigit()}
    if len(full) in (0, len(entries)):
        return entries
    uses = Counter(map(short_name, full))
    owners = {short_name(name): each for name, each in full.items() if uses[short_name(name)] == 1}
    kept = []
    for each in entries:
        owner = owners.get(each.host.lower()) if "." not in each.host else None
        if owner and owner.location == each.location:
            owner.aliases = (*owner.aliases, each.host, *each.aliases)[: ALIASES_MAX + 1]
        else:
            kept.append(each)
    return kept


def _with_addresses_linked(entries: list[HostEntry], builder: TopologyBuilder) -> list[HostEntry]:
    is_address = [is_ip_address(each.host) for each in entries]
    addresses = sum(is_address)
    if addresses in (0, len(entries)):
        return entries

    def linkable(step: int) -> list[int]:
        """Addresses whose neighbour on that side is a name in the same rack, with no address."""
        return [
            index
            for index in range(max(0, -step), len(entries) - max(0, step))
            if is_address[index]
            and not is_address[index + step]
            and entries[index].location == entries[index + step].location
            and not any(map(is_ip_address, entries[index + step].aliases))
        ]

    step = 1 if is_address[0] else -1
    linked = linkable(step)
    if len(linked) < addresses and len(other_way := linkable(-step)) > len(linked):
        step, linked = -step, other_way
    if 4 * len(linked) <= len(entries) or 2 * len(linked) <= addresses:
        linked = []
    for index in linked:
        entries[index + step].aliases += (entries[index].host,)
    gone = set(linked)
    kept = [each for index, each in enumerate(entries) if index not in gone]
    if len(linked) < addresses:
        _warn_of_unlinked_addresses(kept, builder)
    return kept


def _warn_of_unlinked_addresses(entries: list[HostEntry], builder: TopologyBuilder) -> None:
    known = {alias for each in entries for alias in each.aliases}
    if unlinked := [m for m in entries if m.host not in known and is_ip_address(m.host)]:
        first, more = unlinked[0], len(unlinked) - 1
        text = f"nothing says whose address {first.host} is, so it counts as a host of its own"
        builder.warn("", first.line, f"{text}, as do {more:,} more" if more else text)


@dataclass(frozen=True)
class _Header:
    """The columns of a table that name a host, and those that make up its location, as indexes."""

    hosts: list[int]
    """The name's column first, then the aliases'."""
    levels: list[int]

    def fits(self, width: int, body: list[TableRow], *, is_space_separated: bool) -> bool:
        """Whether the rows have this shape. A title like "Node rack table" isn't a header."""

        def agrees(cells: list[str]) -> bool:
            paths = [index for index, cell in enumerate(cells) if cell.startswith("/")]
            has_width = len(cells) == width if is_space_separated else len(cells) <= width
            return has_width and (not paths or any(index in self.levels for index in paths))

        sample = body[:_HEADER_SAMPLE_ROWS]
        return 2 * sum(agrees(row.cells) for row in sample) >= len(sample)


def _find_header(
    table: TextTable, builder: TopologyBuilder
) -> tuple[_Header, list[TableRow]] | None:
    """The table's header and the rows beneath it, if it has a header."""
    rows = [table.heading, *table.rows] if table.heading else table.rows
    for index, cells in enumerate(row.cells for row in rows[:TITLE_ROWS_MAX]):
        if (header := _parse_header(cells)) is None:
            continue
        body = [row for row in rows[index + 1 :] if row.cells != cells]
        if table.separator == "\t" and "" in cells[1:]:  # Tabs that only line the columns up.
            header = _parse_header(cells := [*filter(None, cells)]) or header
            body = [TableRow(row.line, [*filter(None, row.cells)]) for row in body]
        is_last = not any(_parse_header(row.cells) for row in body[:TITLE_ROWS_MAX])
        if is_last and header.fits(len(cells), body, is_space_separated=not table.separator):
            for row in rows[bool(table.heading) : index]:
                if row.cells != cells:
                    builder.warn("titles", row.line, f"{_text_of(row)} is taken for a title")
            return header, body
    return None


def _parse_header(cells: list[str]) -> _Header | None:
    titles = [re.sub(r"\(.*?\)|[\s_.*:#-]", "", cell.lower()[:100]) for cell in cells[:200]]

    def columns(known: tuple[str, ...], endings: tuple[str, ...]) -> list[int]:
        spellings = (title + ending for title in known for ending in endings)
        return list(dict.fromkeys(titles.index(each) for each in spellings if each in titles))

    hosts = [*columns(HOST_TITLES, ("", "s"))[:1], *columns(_ALIAS_TITLES, ("",))]
    levels = columns(LEVEL_TITLES, _LEVEL_ENDINGS)
    return _Header(hosts, levels) if hosts and levels else None


def read_host_table(text: str, builder: TopologyBuilder) -> None:
    """Reads a table of hosts and locations, by its header if it has one."""
    table = read_table(text, builder.source)
    if headed := _find_header(table, builder):
        entries = [_parse_by_header(headed[0], row, builder) for row in headed[1]]
        if "<none>" in text:  # From kubectl's custom columns, for a node that lacks the label.
            entries = [_in_default_rack(each, builder) for each in entries]
        _add_rows(entries, builder)
    else:
        _add_rows(list(_parse_by_shape(table, builder)), builder)


def _in_default_rack(entry: _Entry, builder: TopologyBuilder) -> _Entry:
    """Gives the default location to a host that has none."""
    if isinstance(entry, HostEntry) or entry[2] or not entry[1]:
        return entry
    row, names, _ = entry
    text = f"{names[0]} has no location, and is taken to be in {DEFAULT_LOCATION}"
    builder.warn("hosts without a location", row.line, text)
    return row, names, DEFAULT_LOCATION


def read_cloudera_map(text: str, builder: TopologyBuilder) -> None:
    """Reads Cloudera Manager's topology.map, which is a rack table in XML."""
    entries = []
    for element in load_xml(text, builder, "topology", elements_max=ELEMENTS_MAX).walk():
        if element.has_tag("node"):
            name, rack = (element.attributes.get(key, "").strip() for key in ("name", "rack"))
            if not (name and rack):
                raise builder.error(element.line, "a node needs a name and a rack; give it both")
            location = builder.parse_location(element.line, rack)
            entries.append(HostEntry(element.line, name, location))
    add_entries(entries, builder)


def _parse_by_header(header: _Header, row: TableRow, builder: TopologyBuilder) -> _Entry:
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


def _simple_entry(row: TableRow, name: str, path: str, builder: TopologyBuilder) -> _Entry:
    """The fast path for a row with one plain host name, as nearly all rows of a large table are."""
    if _PLAIN_HOST.fullmatch(name):
        try:
            return HostEntry(row.line, name, builder.parse_location(row.line, path))
        except BadInput:
            pass  # It is raised again later, so that the first bad line is the one named.
    return row, [name], path


def _parse_by_shape(table: TextTable, builder: TopologyBuilder) -> Iterator[_Entry]:
    """Parses a table with no header. The location starts with a slash, or else is the last cell."""
    rows = [r if all(r.cells) else TableRow(r.line, [*filter(None, r.cells)]) for r in table.rows]
    sample = rows[:_SAMPLE_ROWS]
    has_paths = 2 * sum(_path_column(row.cells) is not None for row in sample) >= len(sample)
    if has_paths and table.separator == "=":  # The rest are an INI file's settings.
        for row in (row for row in rows if _path_column(row.cells) is None):
            builder.warn("settings", row.line, f"{_text_of(row)} has no path, and is skipped")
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
                problem = f"can't tell the host from the location in {_text_of(row)}"
                remedy = 'add a header such as "host,row,rack", or start the location with a slash'
                raise builder.error(row.line, f"{problem}; {remedy}")
            yield row, cells[:-1] if is_clear else [], cells[-1]
        elif _path_column(cells[index + 1 :]) is not None:
            raise builder.error(row.line, f"{_text_of(row)} has two locations; give one")
        elif not index and sum(not is_ip_address(cell) for cell in cells[1:]) > 1:
            raise builder.error(row.line, "several names follow the location; give each a line")
        else:
            names = [*(cells[:index] or cells[1:2]), *filter(is_ip_address, cells[index + 1 :])]
            is_hosts_line = names and is_ip_address(names[0].partition(" ")[0])
            yield row, " ".join(names).split() if is_hosts_line else names, cells[index]


def _count_titles(rows: list[TableRow]) -> int:
    """How many rows at the top are titles, judged by being unlike the rows beneath."""
    sample = [row.cells for row in rows[:_SAMPLE_ROWS]]
    shapes = Counter((len(cells), _path_column(cells)) for cells in sample[1:])
    racks = Counter(map(_rack_pattern, sample))

    def is_title(cells: list[str]) -> bool:
        index = _path_column(cells)
        if len(cells) < 2 or (index is not None and _FILE_PATH.match(cells[index])):
            return True
        is_prose = index is None and len(cells) > 2 and (len(cells), index) not in shapes
        if racks[_rack_pattern(cells)] > 1 and not is_prose:
            return False
        has_title_word = any(cell.lower() in (*HOST_TITLES, *LEVEL_TITLES) for cell in cells)
        is_unusual = (len(cells), index) not in shapes or cells[0] != cells[0].lower()
        return index is None and bool(shapes) and (is_unusual or has_title_word)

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


def _text_of(row: TableRow) -> str:
    return quoted(" ".join(filter(None, row.cells)))


def _add_rows(entries: Sequence[_Entry], builder: TopologyBuilder) -> None:
    for row, names, _ in [each for each in entries if not isinstance(each, HostEntry)]:
        if names and "[" in names[0] and ":" not in names[0]:
            builder.count_hosts(row.line, names[0])
    parsed: list[HostEntry] = []
    for each in entries:
        parsed += [each] if isinstance(each, HostEntry) else _host_entries(*each, builder)
    add_entries(parsed, builder)


def _host_entries(
    row: TableRow, names: list[str], path: str, builder: TopologyBuilder
) -> Iterator[HostEntry]:
    if not (names and path) or names[0].lower().rstrip(":") in _NO_HOSTS:
        text = f"{_text_of(row)} lacks a host or a location, and is skipped"
        builder.warn("skipped lines", row.line, text)
        return
    location, name = builder.parse_location(row.line, path), without_port(names[0])
    if is_host(name):
        known = [name.rstrip("."), *_aliases(row, names[1:], builder)]
        first, *aliases = sorted(known, key=is_ip_address) if known[1:] else known
        yield HostEntry(row.line, first, location, tuple(aliases))
    elif " " in re.sub(r",\s+", ",", name):
        raise builder.error(row.line, f"{quoted(name)} is not a host name or hostlist; correct it")
    else:
        for host in builder.expand_hostlist(row.line, name):
            yield HostEntry(row.line, host, location)


def _aliases(row: TableRow, cells: list[str], builder: TopologyBuilder) -> Iterator[str]:
    for cell in cells:
        if is_host(alias := without_port(re.sub(r"/[0-9]+$", "", cell))):
            yield alias
        else:
            builder.warn("bad aliases", row.line, f"{quoted(cell)} is no name or address; left out")
