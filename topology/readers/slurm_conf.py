"""Slurm's topology.conf, and what `scontrol show topology` prints."""

import re
from collections.abc import Iterator
from pathlib import Path

from rackbank.topology.readers.findings import Findings
from rackbank.topology.readers.switches import Switch, block_sizes, place_blocks, place_tree
from rackbank.topology.text.inputs import quoted, read_text, suggestion
from rackbank.topology.text.remarks import Place

INCLUDES_MAX = 200
_INCLUDED_BYTES_MAX = 16 * 1024 * 1024
_NAME_KEYS = ("switchname", "blockname", "ringname")
_KEYS = (*_NAME_KEYS, "nodes", "switches", "blocksizes")
_IGNORED_KEYS = (
    "linkspeed",
    "level",
    "blockindex",
    "blocksize",
    "aggregatedblock",
    "ringindex",
    "ringsize",
)
_KEY = re.compile(r"(?:^|(?<=[\s;,]))([A-Za-z]++)[ \t]*+=")
_INCLUDE = re.compile(r"include\s+(\S.*)", re.I)


def read(text: str, file: Path, builder: Findings) -> None:
    """Reads a topology.conf with the files that it includes, or `scontrol show topology`."""
    records: dict[str, list[Switch]] = {name: [] for name in _NAME_KEYS}
    sizes: list[int] = []
    for position, line in _conf_lines(text, file, builder, [file.resolve()], top=True):
        pairs = _conf_pairs(position, line, builder)
        if "blocksizes" in pairs:
            sizes = block_sizes(position, pairs["blocksizes"].split(","), builder)
        if "blocksize" in pairs:  # As `scontrol` prints them, one to a line.
            sizes += block_sizes(position, [pairs["blocksize"]], builder)
        if kind := next((name for name in _NAME_KEYS if name in pairs), None):
            nodes, switches = pairs.get("nodes", ""), pairs.get("switches", "")
            records[kind].append(Switch(position, pairs[kind], nodes, switches))
        elif pairs.keys() & {"blocksizes", "aggregatedblock"}:
            continue
        elif not any(records.values()) and not pairs.keys() & {"nodes", "switches"}:
            builder.warn("skipped lines", position, f"{quoted(line)} is taken for a title")
        else:
            raise builder.fault(
                position, f"{quoted(line)} has no SwitchName or BlockName; give it one"
            )
    tree, blocks, rings = records.values()
    if sum(map(bool, records.values())) > 1:
        later = blocks or rings if tree else rings
        raise builder.fault(later[0].place, "switches, blocks and rings are mixed; keep one kind")
    if tree:
        place_tree(tree, builder)
    else:
        place_blocks(blocks or rings, sizes, builder)


def _conf_pairs(position: Place, line: str, builder: Findings) -> dict[str, str]:
    """A line's keys and values. A value runs to the next key, as hostlists may have spaces."""
    pieces = _KEY.split(line)
    is_record = any(key.lower() in _NAME_KEYS for key in pieces[1::2])
    pairs: dict[str, str] = {}
    for spelling, value in zip(pieces[1::2], pieces[2::2], strict=True):
        key = spelling.lower()
        if key in pairs:
            raise builder.fault(
                position, f"{spelling} is given twice; start a new line, or give it once"
            )
        value = value.strip(" \t;,")
        pairs[key] = value.strip("\"'").replace(";", ",")
        if is_record and key not in (*_KEYS, *_IGNORED_KEYS):
            raise builder.fault(
                position, f"unknown key {quoted(spelling)}; {suggestion(key, _KEYS)}"
            )
        if is_record and value[:1] != '"' and re.search(r"[^\s,;]\s+[^\s,;]", value):
            raise builder.fault(
                position, f"{quoted(value)} has a blank in it; use commas between names"
            )
    return pairs


def _conf_lines(
    text: str, file: Path, builder: Findings, opened: list[Path], *, top: bool = False
) -> Iterator[tuple[Place, str]]:
    """The logical lines: without comments, with continuations joined and includes expanded."""
    pending: list[str] = []
    for number, raw in enumerate([*text.split("\n"), ""], 1):
        line = raw.partition("#")[0].partition(" ; ")[0].rstrip()
        pending.append(line.removesuffix("\\"))
        if line.endswith("\\"):
            continue
        first, line, pending = number - len(pending) + 1, "".join(pending).strip(" \t;,"), []
        position: Place = first if top else f"{file.name}, line {first}"
        if included := _INCLUDE.fullmatch(line):
            yield from _included_lines(
                file.parent / included[1].strip('"'), position, builder, opened
            )
        elif line:
            yield position, line.strip('"') if line.startswith('"') else line


def _included_lines(
    file: Path, position: Place, builder: Findings, opened: list[Path]
) -> Iterator[tuple[Place, str]]:
    if file.resolve() in opened or len(opened) > INCLUDES_MAX:
        raise builder.fault(position, f"{file.name} is included twice, or is one file too many")
    opened.append(file.resolve())
    with builder.at(position):
        text = read_text(file, _INCLUDED_BYTES_MAX)
    return _conf_lines(text, file, builder, opened)
