"""What `hdfs fsck PATH -files -blocks -locations` (or `-racks`) prints, from Hadoop 1 to 3.

It has no specification. A line for each file is followed, after any complaints, by one for each
block, whose offset is the sum of the lengths before it.
"""

import re
from dataclasses import dataclass, field

from rackbank.topology.blocks.index import REPLICATED, Block, BlockIndex, erasure_coded
from rackbank.topology.text.inputs import BadInput

_FILE = re.compile(
    r"\.*+(/.*?)\s{1,9}[0-9]++\s++bytes,((?:\s++[\w-]++:\s++[^\s,]++,)?)"
    r"\s++([0-9]{1,12})\s++block\(s\)",
    re.I,
)
_FOLDER = re.compile(r"(/.*?)\s<(?:dir|symlink)>", re.I)
_BLOCK = re.compile(
    r"([0-9]{1,12})\.\s++[^\s{]++(?:\{.*\})?\s++len=([0-9]{1,18})([^\[]*+)(.*)", re.I
)
_POLICY = re.compile(r"policy=([^\s,]+)", re.I)
_LIVE = re.compile(r"repl=([0-9]{1,6})", re.I)
_REPLICA = re.compile(
    r"""(?:^\[|[,;])\s*+ (?:blk_-?[0-9]++:)? (?:DatanodeInfoWithStorage\[ | /(?:[^,;/]*+/)*+)?
    (?:\[([0-9a-f:]++)\] | ([\w.:-]+)) :[0-9]++ (?:,[^\],]*+,\w++\])? (\(CORRUPT\))?""",
    re.I | re.X,
)
_LINE_CHARS_MAX = 16384
_REMEDY = "run `hdfs fsck PATH -files -blocks -locations`"


@dataclass(slots=True)
class _File:
    """One file in fsck's output, with the blocks that have been read for it so far."""

    line: int
    path: str
    encoding: str
    blocks_expected: int
    blocks: list[Block] = field(default_factory=list)


def read_fsck(text: str, source: str) -> BlockIndex:
    """Parses the output of `hdfs fsck PATH -files -blocks -locations` or `-racks`, Hadoop 1 to 3.

    The format has no specification. A file's line is followed, after any error lines, by a line for
    each block. A block's offset is the sum of the lengths before it.
    """
    files: list[_File] = []
    folders = []
    interned: dict[tuple[str, ...], tuple[str, ...]] = {}
    for number, raw in enumerate(text.split("\n"), 1):
        line = raw.strip()[:_LINE_CHARS_MAX]
        if line[:1].isdigit() and (match := _BLOCK.match(line)):
            if not files or int(match[1]) != len(blocks := files[-1].blocks):
                raise _cut(
                    source, number, "the line of this block's file, or of the block before it"
                )
            if (nodes := _replicas(match[3], match[4])) is not None:
                offset = blocks[-1].offset + blocks[-1].length if blocks else 0
                file, nodes = files[-1], interned.setdefault(nodes, nodes)
                blocks.append(Block(file.path, offset, int(match[2]), file.encoding, nodes))
            elif match[4]:
                raise _cut(source, number, "a replica of this block")
            else:
                raise BadInput(
                    f"{source}: line {number}: doesn't say where the block is; {_REMEDY}"
                )
        elif line.lstrip(".").startswith("/"):
            if match := _FILE.match(line):
                policy = _POLICY.search(match[2])
                # A block that is being written need not be listed.
                expected = int(match[3]) - ("OPENFORWRITE" in line[match.end() :])
                encoding = erasure_coded(policy[1]) if policy else REPLICATED
                files.append(_File(number, match[1], encoding, expected))
            elif match := _FOLDER.match(line):
                folders.append(match[1])
    return _build_index(files, folders, source)


def _replicas(notes: str, replica_list: str) -> tuple[str, ...] | None:
    """The nodes with a sound replica of a block, or None if the list is cut short or absent."""
    if not replica_list:
        return () if "missing" in notes.lower() else None
    replicas, live = _REPLICA.findall(replica_list), _LIVE.search(notes)
    if replica_list.count("[") != replica_list.count("]") or (
        live and len(replicas) < int(live[1])
    ):
        return None
    return tuple(dict.fromkeys(v6 or host for v6, host, corrupt in replicas if not corrupt))


def _build_index(files: list[_File], folders: list[str], source: str) -> BlockIndex:
    if not (files or folders):
        raise BadInput(f"{source}: lists no file; {_REMEDY}, or save a WebHDFS reply")
    # Listings may have been joined. For each file, the last entry with blocks wins.
    latest = {file.path: file for file in sorted(files, key=lambda file: bool(file.blocks))}
    has_blocks = any(file.blocks for file in files)
    for file in latest.values():
        if file.blocks_expected > 0 and not has_blocks:
            raise BadInput(f"{source}: doesn't say where the blocks are; {_REMEDY}")
        if len(file.blocks) < file.blocks_expected:
            raise _cut(source, file.line, "a block of this file")
    blocks = (block for file in latest.values() for block in file.blocks)
    return BlockIndex(source, blocks, [*latest, *folders])


def _cut(source: str, line: int, what: str) -> BadInput:
    return BadInput(f"{source}: line {line}: {what} is missing; {_REMEDY}, and save all of it")
