"""Parses the output of Slurm's `sacctmgr`: a dump, or a table with a header."""

import csv
import re
from collections.abc import Iterator

from rackbank.common.errors import listed, quoted, suggestion
from rackbank.common.tables import LINE_CHARS_MAX, TableRow
from rackbank.common.times import exact_duration
from rackbank.policy.file import DURATION_DAYS_MAX
from rackbank.policy.importing import slurm
from rackbank.policy.importing.draft import DraftBuilder, DraftClass
from rackbank.policy.importing.slurm import ROOT, Association, column_key, parse_association

DUMP_ENTRY = re.compile(r"^[ \t]*+(cluster|parent|account|user|qos)[ \t]*+[-–][ \t]*+", re.I | re.M)

_VALUE = re.compile(
    # Slurm escapes nothing, so only what follows a quote shows that it is the closing one.
    r"""\s*+(?:(['"])(?P<quoted>.*?)\1|[‘“](?P<curly>.*?)[’”]"""
    # A colon stays within a time, and within gres/gpu:a100.
    r"""|(?!['"‘“])(?P<bare>(?:gres/[\w.-]{1,64}+:|:[0-9]|[^:#])*+))\s*+(?::|#.*|$)"""
)
_KEY = re.compile(r"[\s:]*+(?:(\w++)\s*+[+-]?=|#.*|$)")
_MISSPELT = re.compile(
    r"""\w++\s*+-\s*+['"]|(?:parent|account|user)[\s:=]++['"]|[^#]*?:\w++=""", re.I
)

TABLE_COMMAND = "sacctmgr -P show assoc format=Account,User,ParentName,Share,GrpTRES"
TABLE_HEADER = re.compile(
    r"^(?![ \t]*+[#$])(?!.*(?:=|sacctmgr))(?=.*\baccount\b)"
    r"(?=.*\b(?:user|share|shares|rawshares|fairshare|parentname)\b)"
    r"(?:(?=.*(?:[|\t]|[,;]\S))|(?=.*\n[ \t\n]*+-++ +-))",
    re.I | re.M,
)
_PARENT_KEYS = "parentname", "parname", "parent"
_NAMING_KEYS = {"cluster", "account", "user", *_PARENT_KEYS}
_EXACT_KEYS = (_NAMING_KEYS | slurm.NEEDED_KEYS) - {"cluster"}
"""The columns that must be present in every row, and not truncated."""
CELLS_MAX = 4_000_000
_DELIMITERS = "|\t;,"
"""Slurm's own delimiter, then a spreadsheet's."""
_DASHES = re.compile(r"[-+=:|;,\s]*+")
_TWO_WORD_TITLE = re.compile(r"(?:Par|Def|Raw|Norm|Effectv|Level) \S+|\S+", re.I)
_CUT_CPUS = re.compile(r"^\s*+(?:c|cp|cpu|cpu=[^,]*)?\+$")
"""A GrpTRES that Slurm truncated within its CPUs. They come first, so a later cut loses nothing."""
_TOO_LONG = f"longer than the limit of {LINE_CHARS_MAX:,}; shorten it"
_RUN_COMMAND = f"run `{TABLE_COMMAND}`"
_SSHARE_KEYS = {"rawshares", "normshares", "rawusage", "effectvusage"}
_CLUSTER_HEADING = re.compile(r"\s*+CLUSTER: ", re.I)
_ABBREVIATED_KEYS = {"Fairshare": 1, "Shares": 1, "DefaultAccount": 8, "Partition": 3}
"""Keys that `sacctmgr load` takes by their start, and how many letters they need."""
_USE_BARS = "add -P to the command"

_HALF_LIFE = re.compile(r"^[ \t]*+PriorityDecayHalfLife[ \t]*+=([^#\n]*+).*", re.I | re.M)
_TIME = re.compile(r"(?:([0-9]{1,9})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})")


def take_half_life(text: str, builder: DraftBuilder) -> tuple[str, str | None]:
    """Takes out `PriorityDecayHalfLife`, as slurm.conf or `scontrol show config` has it.

    Returns the rest of the text, and the time as a policy spells it.
    """
    if not (found := [*_HALF_LIFE.finditer(text)]):
        return text, None
    line, value = text.count("\n", 0, found[-1].start()) + 1, found[-1][1].strip(' \t\r"')
    if not (time := _TIME.fullmatch(value)):
        remedy = "write minutes, HH:MM:SS or D-HH:MM:SS"
        raise builder.error(line, f"PriorityDecayHalfLife {quoted(value)} won't do; {remedy}")
    numbers = [int(each) for each in time[2].split(":")]
    # Slurm's first number is hours after a day or before two more numbers, and otherwise minutes.
    scales = (3600, 60, 1) if time[1] or len(numbers) == 3 else (60, 1)
    seconds = 86400 * int(time[1] or 0) + sum(map(int.__mul__, numbers, scales))
    if not 0 < seconds <= DURATION_DAYS_MAX * 86400:  # With 0, Slurm's usage never decays.
        seconds = DURATION_DAYS_MAX * 86400
        effect = f"becomes the longest half_life, {DURATION_DAYS_MAX}d"
        builder.warn("times are cut", line, f"PriorityDecayHalfLife {quoted(value)} {effect}")
    return _HALF_LIFE.sub("", text), exact_duration(seconds)


def read_dump(text: str, half_life: str | None, builder: DraftBuilder) -> DraftClass:
    """Reads the flat file that `sacctmgr dump` writes and `sacctmgr load` reads."""
    associations, cluster, parent = [], "", ROOT
    parents: dict[str, int] = {}
    for line, title, name, settings in _entries(text, builder):
        if title == "cluster":
            if (cluster := cluster or name).lower() != name.lower():
                message = f"{quoted(name)} is a second cluster; give each a file of its own"
                raise builder.error(line, message)
            associations.append(parse_association(line, ROOT, "", "", settings, builder))
        elif title == "parent":
            builder.check_length(line, name)
            parents.setdefault(parent := name, line)
        elif title == "account":
            associations.append(parse_association(line, name, "", parent, settings, builder))
        elif title == "user":
            associations.append(parse_association(line, parent, name, "", settings, builder))
        else:
            builder.note_unsupported("QOS")
    accounts = dict.fromkeys([ROOT, *(a.account.lower() for a in associations if not a.user)])
    for name, line in parents.items():
        if name.lower() not in accounts:
            remedy = suggestion(name, filter(str.isprintable, accounts))
            raise builder.error(line, f"the parent {quoted(name)} has no Account line; {remedy}")
    return slurm.build_tree(associations, half_life, builder)


def _entries(text: str, builder: DraftBuilder) -> Iterator[tuple[int, str, str, dict[str, str]]]:
    """Each entry's line number, kind (such as "account"), name and settings."""
    for number, line in _joined_lines(text, builder):
        if start := DUMP_ENTRY.match(line):
            name, offset = _dump_value(line, start.end(), number, builder)
            if not name:
                raise builder.error(number, f"the {start[1]} has no name; give it one")
            settings = {}
            while (key := _KEY.match(line, offset)) and key[1]:
                settings[_full_key(key[1])], offset = _dump_value(line, key.end(), number, builder)
            if not key:
                message = f"{quoted(line[offset:])} won't do; write settings as in :Fairshare=10"
                raise builder.error(number, message)
            yield number, start[1].lower(), name, settings
        elif _MISSPELT.match(line):
            # To skip a misspelt entry would put those after it under the wrong parent.
            remedy = "start it with Cluster, Parent, Account, User or QOS, then a hyphen"
            raise builder.error(number, f"{quoted(line)} won't do; {remedy}")
        else:
            builder.warn("lines are skipped", number, f"{quoted(line)} is no entry, and is skipped")


def _joined_lines(text: str, builder: DraftBuilder) -> Iterator[tuple[int, str]]:
    """A backslash at the end of a line continues it."""
    pending: list[str] = []
    for number, line in [*_content_lines(text, builder), (0, "")]:
        if not pending:
            first = number
        pending.append(line.strip().removesuffix("\\"))
        if not line.rstrip().endswith("\\"):
            if len(joined := "".join(pending)) > LINE_CHARS_MAX:
                raise builder.error(first, _TOO_LONG)
            yield from [(first, joined)] if joined else ()
            pending = []


def _full_key(key: str) -> str:
    known = (full for full, least in _ABBREVIATED_KEYS.items() if len(key) >= least)
    return next((full for full in known if full.lower().startswith(key.lower())), key)


def _dump_value(line: str, offset: int, number: int, builder: DraftBuilder) -> tuple[str, int]:
    if not (match := _VALUE.match(line, offset)):
        message = f"the quote in {quoted(line[offset:])} is never closed; close it"
        raise builder.error(number, message)
    return (match["quoted"] or match["curly"] or match["bare"] or "").strip(), match.end()


def read_table(text: str, half_life: str | None, builder: DraftBuilder) -> DraftClass:
    """Reads the table that `sacctmgr show assoc` or `sshare` prints, finding columns by title."""
    header, rows = _split_table(text, builder)
    keys = [column_key(title) for title in header.cells]
    # In sshare's table, FairShare measures past use.
    is_sshare = bool(_SSHARE_KEYS & {*keys})
    if "account" not in keys or not {*keys} & {*(["rawshares"] if is_sshare else slurm.SHARE_KEYS)}:
        raise builder.error(header.line, f"Account or Share is not a column; {_RUN_COMMAND}")
    associations, indents, clusters = list[Association](), list[int](), dict[str, int]()
    for row in rows:
        line, cells = row.line, row.cells
        named = {key: cell.strip() for key, cell in zip(keys, cells, strict=True)}
        if not named["account"]:
            raise builder.error(line, "the row has no account; fill it in, or take the row out")
        if "descr" in keys and named.get("cluster") == "":  # From `show account withassoc`.
            text = f"{quoted(named['account'])} is in no cluster, and is skipped"
            builder.warn("lines are skipped", line, text)
            continue
        clusters.setdefault(named.get("cluster", ""), line)
        parent = next((named[key] for key in _PARENT_KEYS if key in named), "")
        if not (parent or named.get("user")) and (lineage := named.get("lineage", "")).endswith(
            "/"
        ):
            parent = [ROOT, ROOT, *filter(None, lineage.split("/"))][-2]
        is_last_and_loose = row is rows[-1] and not (parent or named.get("user"))
        is_tree = is_last_and_loose and (any(indents) or any(each.parent for each in associations))
        if is_tree and _is_total(cells[keys.index("account")]):
            builder.warn("lines are skipped", line, "a row of totals is skipped")
            continue
        settings = {
            title: cell.strip()
            for title, key, cell in zip(header.cells, keys, cells, strict=True)
            if key and key not in _NAMING_KEYS
        }
        account, user = named["account"], named.get("user", "")
        associations.append(parse_association(line, account, user, parent, settings, builder))
        indents.append(cells[keys.index("account")].index(account))
    if len(clusters) > 1:
        message = f"there are several clusters, {listed([*map(quoted, clusters)])}"
        remedy = "list one, by adding cluster=NAME to sacctmgr's arguments"
        raise builder.error([*clusters.values()][1], f"{message}; {remedy}")
    _check_accounts(associations, header.line, "user" in keys, builder)
    if not any(each.parent for each in associations):
        _infer_parents(associations, indents)
    _warn_of_orphans(associations, builder)
    is_whole = not is_sshare or "user" not in keys or len({a.user for a in associations} - {""}) > 1
    if not is_whole:
        cause = "without -a, sshare lists no user but the one who runs it"
        effect = "so every class is left open; to keep who may use each, import `sshare -a -P`"
        builder.warn("", header.line, f"{cause}, {effect}")
    return slurm.build_tree(associations, half_life, builder, lists_all_users=is_whole)


def _is_total(cell: str) -> bool:
    """Whether an account's cell is a spreadsheet's. In a tree, a real one has a parent."""
    return cell.rstrip().lower() in ("total", "totals", "grand total")


def _warn_of_orphans(associations: list[Association], builder: DraftBuilder) -> None:
    accounts = [each for each in associations if not each.user and each.account.lower() != ROOT]
    if orphans := [each for each in accounts if not each.parent]:
        cause = f"no parent is given for {listed([quoted(each.account) for each in orphans])}"
        effect = f"each is put at the top, which is wrong if it is nested; {_RUN_COMMAND}"
        builder.warn("accounts have no parent", orphans[0].line, f"{cause}; {effect}")


def _check_accounts(
    associations: list[Association], header_line: int, names_users: bool, builder: DraftBuilder
) -> None:
    seen = set()
    for each in (each for each in associations if not each.user):
        if each.account in seen and not names_users:
            problem = "has several rows, and no User column tells its own from its users'"
            raise builder.error(each.line, f"{quoted(each.account)} {problem}; {_RUN_COMMAND}")
        seen.add(each.account)
    if associations and not seen:
        problem = "every row is a user's, so no account's share is given"
        raise builder.error(header_line, f"{problem}; leave out user=, and {_RUN_COMMAND}")


def _infer_parents(associations: list[Association], indents: list[int]) -> None:
    """Sets each parent from the indents. The top of a listing of part of the tree gets none.

    With `tree`, sacctmgr indents each row by one space more than its parent. Unless every row fits
    that pattern, the spaces are accidental and mean nothing.
    """
    path, parents = [""], []
    for each, indent in zip(associations, indents, strict=True):
        if not 0 < (depth := indent - indents[0] + 1) <= len(path):
            return
        del path[depth:]
        parents.append(path[-1])
        if not each.user:
            path.append(each.account)
        elif path[-1].lower() != each.account.lower():
            return
    is_rooted = bool(associations) and associations[0].account.lower() == ROOT
    # Beneath root, everything is indented. Elsewhere one stray space must not make a tree.
    if all(parents[1:]) if is_rooted else sum(map(bool, parents)) > 1:
        for each, parent in zip(associations, parents, strict=True):
            each.parent = parent


def _content_lines(text: str, builder: DraftBuilder) -> Iterator[tuple[int, str]]:
    """Each line that is neither empty nor a comment, with its number."""
    for number, line in enumerate(text.split("\n"), 1):
        if len(line) > LINE_CHARS_MAX:
            raise builder.error(number, _TOO_LONG)
        if line.strip() and not line.lstrip().startswith("#"):
            yield number, line


def _split_table(text: str, builder: DraftBuilder) -> tuple[TableRow, list[TableRow]]:
    """The header, and rows of the same length. Cells keep their indent, which may show the tree."""
    lines = list(_content_lines(text, builder))
    (first, titles), *rest = lines
    if later := [number for number, line in rest if _CLUSTER_HEADING.match(line)]:
        raise builder.error(later[0], "a second cluster starts here; give each a file of its own")
    delimiter = next((each for each in _DELIMITERS if each in titles.strip()), "")
    cells = _cells(titles, delimiter) if delimiter else _TWO_WORD_TITLE.findall(titles)
    if len(cells) * len(lines) > CELLS_MAX:
        message = f"more cells than the limit of {CELLS_MAX:,}; list fewer columns"
        raise builder.error(first, message)
    header = TableRow(first, [title.strip() for title in cells])
    words = titles.split()  # Joined listings repeat the header.
    body = [each for each in rest if not _DASHES.fullmatch(each[1]) and each[1].split() != words]
    if delimiter:
        return header, _delimited_rows(header, body, delimiter, builder)
    return header, _aligned_rows(header, rest[0][1] if rest else "", body, builder)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter))


def _delimited_rows(
    header: TableRow, body: list[tuple[int, str]], delimiter: str, builder: DraftBuilder
) -> list[TableRow]:
    rows, width = [], len(header.cells)
    columns = [n for n, title in enumerate(header.cells, 1) if column_key(title) in _EXACT_KEYS]
    least = max(columns, default=0)
    for number, line in body:
        if delimiter not in line:
            message = f"{quoted(line.strip())} is no row, and is skipped"
            builder.warn("lines are skipped", number, message)
            continue
        cells = _cells(line, delimiter)
        beyond = cells[width - (not header.cells[-1]) :]
        if len(cells) < least or any(map(str.strip, beyond)):
            message = f"the row has {len(cells)} cells, and the header {width}; make them agree"
            raise builder.error(number, message)
        rows.append(TableRow(number, (cells + [""] * width)[:width]))
    return rows


def _aligned_rows(
    header: TableRow, dashes: str, body: list[tuple[int, str]], builder: DraftBuilder
) -> list[TableRow]:
    """Splits a table without delimiters, at the columns that the dashes under its header show."""
    spans = [each.span() for each in re.finditer("-+", dashes)]
    if len(spans) != len(header.cells):
        raise builder.error(header.line, f"the titles don't match the dashes beneath; {_USE_BARS}")
    rows = [TableRow(number, []) for number, _ in body]
    keys = [*map(column_key, header.cells)]
    needed = {*_NAMING_KEYS, *_EXACT_KEYS, "lineage", "partition"}
    needed -= {"fairshare"} if "rawshares" in keys else set()
    last = max((index for index, key in enumerate(keys) if key in needed), default=0)
    for index, (title, (start, end)) in enumerate(zip(header.cells, spans, strict=True)):
        key, cells = column_key(title), [line[start:end].ljust(end - start) for _, line in body]
        filled = [cell for cell in cells if cell.strip()]
        # Slurm aligns a column to one side. A value elsewhere may belong to the next column.
        is_right = 2 * sum(cell[-1] != " " for cell in filled) > len(filled)
        is_tree = key == "account" and any(cell[-1] == " " for cell in filled[:1])
        for (number, line), cell, row in zip(body, cells, rows, strict=True):
            if index > last:  # A number such as RawUsage may overflow, and push the rest along.
                row.cells.append(cell.strip())
                continue
            is_misaligned = cell.strip() and not is_tree and cell[-1 if is_right else 0] == " "
            if line[end : end + 1].strip() or line[start - 1 : start].strip() or is_misaligned:
                raise builder.error(number, f"the row is out of line with the dashes; {_USE_BARS}")
            is_cut = _CUT_CPUS.search(cell) if key == "grptres" else cell.endswith("+")
            if is_cut and key in _EXACT_KEYS:
                message = f"Slurm has cut the {title} {quoted(cell.strip())} short; {_USE_BARS}"
                raise builder.error(number, message)
            row.cells.append(cell if is_tree else cell.strip())
    return rows
