"""Splits Slurm's output into lines, and its tables into cells: at a delimiter, or by dashes."""

import csv
import re
from collections.abc import Collection, Iterator

from rackbank.banking.policy.importing.draft import ImportRemarks
from rackbank.banking.policy.importing.slurm.associations import key_of
from rackbank.topology.text.inputs import quoted
from rackbank.topology.text.rows import LINE_CHARS_MAX, Row

CELLS_MAX = 4_000_000

_DELIMITERS = "|\t;,"
"""Slurm's own delimiter, then a spreadsheet's."""
_HORIZONTAL_RULE = re.compile(r"[-+=:|;,\s]*+")
_TWO_WORD_TITLE = re.compile(r"(?:Par|Def|Raw|Norm|Effectv|Level) \S+|\S+", re.I)
_CUT_CPUS = re.compile(r"^\s*+(?:c|cp|cpu|cpu=[^,]*)?\+$")
"""A GrpTRES that Slurm truncated within its CPUs. They come first, so a later cut loses nothing."""
_USE_BARS = "add -P to the command"


def content(text: str, diagnostics: ImportRemarks) -> Iterator[tuple[int, str]]:
    """Each line that is neither empty nor a comment, with its number."""
    for number, line in enumerate(text.split("\n"), 1):
        if len(line) > LINE_CHARS_MAX:
            raise diagnostics.fault(
                number, f"longer than the limit of {LINE_CHARS_MAX:,}; shorten it"
            )
        if line.strip() and not line.lstrip().startswith("#"):
            yield number, line


def split_table(
    text: str, needed: Collection[str], diagnostics: ImportRemarks
) -> tuple[Row, list[Row]]:
    """Returns the header, and rows of the same length. Cells keep their indent, which may show the
    tree.

    `needed` are the keys of the columns that must be read exactly.
    """
    lines = list(content(text, diagnostics))
    (first, titles), *rest = lines
    delimiter = next((each for each in _DELIMITERS if each in titles.strip()), "")
    cells = _cells(titles, delimiter) if delimiter else _TWO_WORD_TITLE.findall(titles)
    if len(cells) * len(lines) > CELLS_MAX:
        raise diagnostics.fault(
            first, f"more cells than the limit of {CELLS_MAX:,}; list fewer columns"
        )
    header = Row(first, [title.strip() for title in cells])
    words = titles.split()  # Joined listings repeat the header.
    body = [
        each
        for each in rest
        if not _HORIZONTAL_RULE.fullmatch(each[1]) and each[1].split() != words
    ]
    if delimiter:
        return header, _delimited_rows(header, body, delimiter, needed, diagnostics)
    return header, _aligned_rows(header, rest[0][1] if rest else "", body, needed, diagnostics)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter))


def _skip(number: int, line: str, diagnostics: ImportRemarks) -> None:
    diagnostics.warn(
        "lines are skipped", number, f"{quoted(line.strip())} is no row, and is skipped"
    )


def _delimited_rows(
    header: Row,
    body: list[tuple[int, str]],
    delimiter: str,
    needed: Collection[str],
    diagnostics: ImportRemarks,
) -> list[Row]:
    rows, width = [], len(header.cells)
    least = max(
        (index + 1 for index, each in enumerate(header.cells) if key_of(each) in needed), default=0
    )
    for number, line in body:
        if delimiter not in line:
            _skip(number, line, diagnostics)
            continue
        cells = _cells(line, delimiter)
        beyond = cells[width - (not header.cells[-1]) :]
        if len(cells) < least or any(map(str.strip, beyond)):
            raise diagnostics.fault(
                number, f"the row has {len(cells)} cells, and the header {width}; make them agree"
            )
        rows.append(Row(number, (cells + [""] * width)[:width]))
    return rows


def _aligned_rows(
    header: Row,
    dashes: str,
    body: list[tuple[int, str]],
    needed: Collection[str],
    diagnostics: ImportRemarks,
) -> list[Row]:
    """Splits a table without delimiters, at the columns that the dashes under its header show."""
    spans = [each.span() for each in re.finditer("-+", dashes)]
    if len(spans) != len(header.cells):
        raise diagnostics.fault(
            header.line, f"the titles don't match the dashes beneath; {_USE_BARS}"
        )
    rows = [Row(number, []) for number, _ in body]
    for title, (start, end) in zip(header.cells, spans, strict=True):
        key, cells = key_of(title), [line[start:end].ljust(end - start) for _, line in body]
        filled = [cell for cell in cells if cell.strip()]
        # Slurm aligns a column to one side. A value elsewhere may belong to the next column.
        is_right = 2 * sum(cell[-1] != " " for cell in filled) > len(filled)
        is_tree = key == "account" and any(cell[-1] == " " for cell in filled[:1])
        for (number, line), cell, row in zip(body, cells, rows, strict=True):
            is_misaligned = cell.strip() and not is_tree and cell[-1 if is_right else 0] == " "
            if line[end : end + 1].strip() or line[start - 1 : start].strip() or is_misaligned:
                raise diagnostics.fault(
                    number, f"the row is out of line with the dashes; {_USE_BARS}"
                )
            is_cut = _CUT_CPUS.search(cell) if key == "grptres" else cell.endswith("+")
            if is_cut and key in needed:
                raise diagnostics.fault(
                    number, f"Slurm has cut the {title} {quoted(cell.strip())} short; {_USE_BARS}"
                )
            row.cells.append(cell if is_tree else cell.strip())
    return rows
