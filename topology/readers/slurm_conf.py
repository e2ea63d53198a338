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
_NAMES = ("switchname", "blockname", "ringname")
_KEYS = (*_NAMES, "nodes", "switches", "blocksizes")
_UNUSED = (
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


def read(text: str, file: Path, found: Findings) -> None:
    records: dict[str, list[Switch]] = {name: [] for name in _NAMES}
    sizes: list[int] = []
    for place, line in _lines(text, file, found, [file.resolve()], top=True):
        pairs = _pairs(place, line, found)
        if "blocksizes" in pairs:
            sizes = block_sizes(place, pairs["blocksizes"].split(","), found)
        if "blocksize" in pairs:  # As `scontrol` prints them, one to a line.
            sizes += block_sizes(place, [pairs["blocksize"]], found)
        if kind := next((name for name in _NAMES if name in pairs), None):
            nodes, switches = pairs.get("nodes", ""), pairs.get("switches", "")
            records[kind].append(Switch(place, pairs[kind], nodes, switches))
        elif pairs.keys() & {"blocksizes", "aggregatedblock"}:
            continue
        elif not any(records.values()) and not pairs.keys() & {"nodes", "switches"}:
            found.warn("skipped lines", place, f"{quoted(line)} is taken for a title")
        else:
            raise found.fault(place, f"{quoted(line)} has no SwitchName or BlockName; give it one")
    tree, blocks, rings = records.values()
    if sum(map(bool, records.values())) > 1:
        later = blocks or rings if tree else rings
        raise found.fault(later[0].place, "switches, blocks and rings are mixed; keep one kind")
    if tree:
        place_tree(tree, found)
    else:
        place_blocks(blocks or rings, sizes, found)


def _pairs(place: Place, line: str, found: Findings) -> dict[str, str]:
    """A value runs to the next key, since people put blanks after a hostlist's commas."""
    pieces = _KEY.split(line)
    is_record = any(key.lower() in _NAMES for key in pieces[1::2])
    pairs: dict[str, str] = {}
    for spelt, value in zip(pieces[1::2], pieces[2::2], strict=True):
        key = spelt.lower()
        if key in pairs:
            raise found.fault(place, f"{spelt} is given twice; start a new line, or give it once")
        value = value.strip(" \t;,")
        pairs[key] = value.strip("\"'").replace(";", ",")
        if is_record and key not in (*_KEYS, *_UNUSED):
            raise found.fault(place, f"unknown key {quoted(spelt)}; {suggestion(key, _KEYS)}")
        if is_record and value[:1] != '"' and re.search(r"[^\s,;]\s+[^\s,;]", value):
            raise found.fault(place, f"{quoted(value)} has a blank in it; use commas between names")
    return pairs


def _lines(
    text: str, file: Path, found: Findings, opened: list[Path], *, top: bool = False
) -> Iterator[tuple[Place, str]]:
    pending: list[str] = []
    for number, raw in enumerate([*text.split("\n"), ""], 1):
        line = raw.partition("#")[0].partition(" ; ")[0].rstrip()
        pending.append(line.removesuffix("\\"))
        if line.endswith("\\"):
            continue
        first, line, pending = number - len(pending) + 1, "".join(pending).strip(" \t;,"), []
        place: Place = first if top else f"{file.name}, line {first}"
        if included := _INCLUDE.fullmatch(line):
            yield from _included(file.parent / included[1].strip('"'), place, found, opened)
        elif line:
            yield place, line.strip('"') if line.startswith('"') else line


def _included(
    file: Path, place: Place, found: Findings, opened: list[Path]
) -> Iterator[tuple[Place, str]]:
    if file.resolve() in opened or len(opened) > INCLUDES_MAX:
        raise found.fault(place, f"{file.name} is included twice, or is one file too many")
    opened.append(file.resolve())
    with found.at(place):
        text = read_text(file, _INCLUDED_BYTES_MAX)
    return _lines(text, file, found, opened)
