"""Splits a text table into rows and cells, for the readers of host tables and metric tables.

The table may come from a spreadsheet, an INI file or a text editor, so the separator is detected,
and comments, rules and empty rows are dropped.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from rackbank.common.errors import BadInput

LINE_CHARS_MAX = 65536
_LINES_PER_CELL_MAX = 50
_DELIMITERS = "\t", ";", ",", "|"
"""The separators whose cells may contain spaces, unlike `=`, `:` and whitespace."""
_SAMPLE_LINES = 200
_SECTION = re.compile(r"\[([^\[\]]*)\][\s,;]*(?:[#;].*)?")
_NOT_A_SEPARATOR = re.compile(r'"[^"]*"|\[[^\[\]]*\]|:[0-9A-Fa-f:]|#.*|;\s*$')
_COMMA_CELL = re.compile(r"((?:[^,\[]|\[[^\[\]]*+\]|\[)*+)(?:,|$)")
_HORIZONTAL_RULE = re.compile(r"[-=+|:\s]+")
_TRAILING_COMMENT = re.compile(r"\s#+\s*[^\W\d]{2}.*")
"""A trailing comment. The # in "Rack # 1" or "Rack #A" doesn't start one."""
_EMPTY = {"<none>", "n/a", "#n/a", "-", "null"}


@dataclass(slots=True)
class TableRow:
    """One row of a text table: its line number and its cells."""

    line: int
    cells: list[str]


class TextTable(NamedTuple):
    """A text table that has been split into rows."""

    rows: list[TableRow]
    """An INI file's [DEFAULT] section is left out, unless the file has nothing else."""
    heading: TableRow | None
    """The last comment above the rows, which may name the columns."""
    separator: str
    """Empty if the columns are separated by whitespace."""


def read_table(text: str, source: str) -> TextTable:
    lines, heading = _data_lines(text, source)
    separator = _detect_separator([line for _, line in lines[:_SAMPLE_LINES]])
    rows, remaining = [], iter(lines)
    is_plain = _plain_row_pattern(separator).fullmatch
    for number, line in remaining:
        if is_plain(line):
            rows.append(TableRow(number, line.split(separator or None)))
            continue
        is_ini_comment = separator != ";" and line.lstrip().startswith(";")
        if is_ini_comment or _HORIZONTAL_RULE.fullmatch(line):
            continue
        if cells := _cells(line, separator, remaining, f"{source}: line {number}"):
            rows.append(TableRow(number, cells))
    if heading is None:
        return TextTable(rows, None, separator)
    titles = _cells(heading[1].replace('"', ""), separator, iter(()), "")
    return TextTable(rows, TableRow(heading[0], titles), separator)


def _plain_row_pattern(separator: str) -> re.Pattern[str]:
    """Matches a row that only needs splitting, as nearly all rows of a large table do."""
    cell, between = r"(?!null|n/a)[\w/][\w./-]*+", re.escape(separator) or r"[ \t]++"
    return re.compile(rf"{cell}(?:{between}{cell})++", re.I | re.A)


def _data_lines(text: str, source: str) -> tuple[list[tuple[int, str]], tuple[int, str] | None]:
    """The numbered lines that hold data, and the last comment above them."""
    lines: list[tuple[int, str]] = []
    defaults: list[tuple[int, str]] = []
    heading, section = None, lines
    for number, raw in enumerate(text.split("\n"), 1):
        line = raw.strip()
        if len(line) > LINE_CHARS_MAX:
            raise BadInput(f"{source}: line {number}: longer than {LINE_CHARS_MAX:,}; divide it")
        if not line:
            continue
        if line[0] == "[" and (named := _SECTION.fullmatch(line)):
            section = defaults if named[1].strip().upper() == "DEFAULT" else lines
        elif line.startswith(("#", "// ", "sep=", '"#')):
            heading = heading if lines else (number, line.lstrip("#"))
        else:
            section.append((number, raw))
    return lines or defaults, heading


def _detect_separator(lines: list[str]) -> str:
    """The separator that most lines have, or "" for whitespace."""
    bare = [_NOT_A_SEPARATOR.sub("", line[:4000]).strip() for line in lines]
    uses = Counter({each: sum(each in line for line in bare) for each in (*_DELIMITERS, "=", ":")})
    ((best, count),) = uses.most_common(1)
    return best if count and 2 * count >= sum(" " in line for line in bare) else ""


def _cells(
    line: str, separator: str, remaining: Iterator[tuple[int, str]], where: str
) -> list[str]:
    if separator not in _DELIMITERS and ("#" in line or ";" in line):
        line = re.split(r"[#;]", line, maxsplit=1)[0]
    has_space_before_path = " /" in line and "\t/" not in line and not line.startswith("/")
    if '"' in line:
        cells = _quoted_cells(line, separator or " ", remaining, where)
    elif separator == "," and "[" in line:
        cells = _COMMA_CELL.findall(line)
    elif separator and separator in line and not (separator == "\t" and has_space_before_path):
        cells = line.split(separator)
    elif "/" in line:  # A row may use a different separator from the rest.
        cells = re.split(r"[\s,;]+", line.strip())
    else:
        cells = line.split() if separator in ("", "\t") else [line]
    cells = [cell.strip().rstrip(";").strip("'") for cell in cells]
    if "#" in line:
        cells = _without_comment(cells)
    cells = ["" if cell.lower() in _EMPTY else cell for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _without_comment(cells: list[str]) -> list[str]:
    for index, cell in enumerate(cells):
        if "#" in cell and cell.startswith("/"):
            return [*cells[:index], cell.partition("#")[0].rstrip()]
    return [*cells[:-1], _TRAILING_COMMENT.sub("", cells[-1])]


def _quoted_cells(
    line: str, separator: str, remaining: Iterator[tuple[int, str]], where: str
) -> list[str]:
    """A quotation mark opens a cell only at its start, and that cell may hold line breaks."""
    line = line.replace("\t", " ").strip() if separator == " " else line
    for _ in range(_LINES_PER_CELL_MAX):
        # A second line lets the reader show that the first has left a cell open.
        reader = csv.reader([line, ""], delimiter=separator, skipinitialspace=True)
        cells = next(reader)
        if reader.line_num == 1:
            return cells
        if (following := next(remaining, None)) is None or len(line) > LINE_CHARS_MAX:
            break
        line += " " + following[1]
    raise BadInput(f"{where}: a quotation mark is never closed; close it")
