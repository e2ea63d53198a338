"""Parses what HDFS says about where blocks are: WebHDFS replies and the output of `hdfs fsck`."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rackbank.common.errors import BadInput
from rackbank.common.gc_tuning import infrequent_gc
from rackbank.common.text import read_text
from rackbank.topology.blocks import REPLICATED, Block, BlockIndex, ByteRange, normalize_path
from rackbank.topology.layout import without_port

FILE_BYTES_MAX = 1024 * 1024 * 1024
"""About three million blocks."""
UNNAMED = "/unnamed"

_FILE = re.compile(
    r"\.*+(/.*?)\s{1,9}[0-9]++\s++bytes,((?:\s++[\w-]++:\s++[^\s,]++,)?)"
    r"\s++([0-9]{1,12})\s++block\(s\)",
    re.I,
)
_FOLDER = re.compile(r"(/.*?)\s<(?:dir|symlink)>", re.I)
_BLOCK = re.compile(r"(?i)([0-9]{1,12})\.\s++[^\s{]++(?:\{.*\})?\s++len=([0-9]{1,18})([^\[]*+)(.*)")
_POLICY = re.compile(r"policy=([^\s,]+)", re.I)
_LIVE = re.compile(r"repl=([0-9]{1,6})", re.I)
_REPLICA = re.compile(
    r"""(?:^\[|[,;])\s*+ (?:blk_-?[0-9]++:)? (?:DatanodeInfoWithStorage\[ | /(?:[^,;/]*+/)*+)?
    (?:\[([0-9a-f:]++)\] | ([\w.:-]+)) :[0-9]++ (?:,[^\],]*+,\w++\])?
    (?:\(ud=[^()]*+\))? (\((?:CORRUPT|IN\ MAINTENANCE)\))?""",
    re.I | re.X,
)
_CORRUPT_BLOCK = re.compile(r": CORRUPT (?:blockpool \S++ )?block (blk_-?[0-9]++)", re.I)
_BLOCK_NAME = re.compile(r"blk_-?[0-9]++", re.I)
_OPEN_FILES = re.compile(r"Files currently being written: ([0-9]{1,12})", re.I)
_FAILED = re.compile(r"^Fsck on path '.*' FAILED", re.M)
_LINE_CHARS_MAX = 16384
_REMEDY = "run `hdfs fsck PATH -files -blocks -locations`"


@infrequent_gc()
def read_listing(file: Path) -> "BlockIndex | _SingleFileStorage":
    """Reads saved fsck output or a saved WebHDFS reply, telling them apart by content."""
    text = read_text(file, FILE_BYTES_MAX)
    # `curl -i` leaves the headers above the reply.
    if (start := re.search(r"^[ \t]*+\{", text[:65536], re.M)) is None:
        return read_fsck(text, str(file))
    try:
        reply, end = json.JSONDecoder().raw_decode(text, start.end() - 1)
        if re.search(r'\{\s*+"', text[end:]):
            raise BadInput(f"{file}: holds several replies, which name no file; save each alone")
        if exception := remote_exception(reply):
            name, message = exception
            raise BadInput(f"{file}: holds WebHDFS's {name} ({message}); fetch it again")
        blocks = parse_block_locations(reply, UNNAMED)
        return _SingleFileStorage(BlockIndex(str(file), blocks, [UNNAMED]))
    except json.JSONDecodeError as error:
        problem = f"bad JSON ({error.msg}); save it again"
        raise BadInput(f"{file}: line {error.lineno}: {problem}") from None
    except (ValueError, RecursionError):
        raise BadInput(f"{file}: not WebHDFS's reply to GETFILEBLOCKLOCATIONS; save that") from None


class _SingleFileStorage:
    """The blocks of a saved WebHDFS reply. It names no file, so it answers for any path."""

    def __init__(self, index: BlockIndex) -> None:
        self._index = index

    def get_block_info(self, file: str, byte_range: ByteRange | None = None) -> list[Block]:
        name = UNNAMED if (path := normalize_path(file)) == "/" else path
        return [b._replace(file=name) for b in self._index.get_block_info(UNNAMED, byte_range)]


def parse_block_locations(reply: Any, file: str, encoding: str = REPLICATED) -> list[Block]:
    """The blocks in a WebHDFS reply. Raises `ValueError` if the reply is of neither known kind.

    GETFILEBLOCKLOCATIONS returns `BlockLocations`. Older Hadoop releases have only
    GET_BLOCK_LOCATIONS, which returns `LocatedBlocks`. Neither names the file.
    """

    def block(offset: object, length: object, hosts: object, is_corrupt: object) -> Block:
        nodes = () if is_corrupt else _nodes(hosts)
        return Block(file, _byte_count(offset), _byte_count(length), encoding, nodes)

    def located_block(each: Any) -> Block:
        hosts = [node.get("hostName") or node["ipAddr"] for node in each["locations"] or ()]
        return block(each["startOffset"], each["block"]["numBytes"], hosts, each.get("isCorrupt"))

    try:
        if "LocatedBlocks" in reply:
            return [*map(located_block, (reply["LocatedBlocks"] or {}).get("locatedBlocks") or [])]
        return [
            block(b["offset"], b["length"], b.get("hosts") or b["names"], b.get("corrupt"))
            for b in reply["BlockLocations"]["BlockLocation"]
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError("not a list of blocks") from error


def erasure_encoding(policy: str) -> str:
    """The encoding of blocks under an HDFS erasure coding policy, such as RS-6-3-1024k."""
    match = re.search(r"-([0-9]{1,3})-([0-9]{1,3})(?:-|$)", policy)
    return f"{match[1]} of {int(match[1]) + int(match[2])}" if match else "erasure-coded"


def remote_exception(reply: Any) -> tuple[str, str] | None:
    """If a WebHDFS reply is an error: the exception's name and its message's first line."""
    exception = reply.get("RemoteException") if isinstance(reply, dict) else None
    if not isinstance(exception, dict):
        return None
    message = str(exception.get("message") or "").partition("\n")[0][:300]
    return str(exception.get("exception"))[:100], "".join(filter(str.isprintable, message))


def _byte_count(value: object) -> int:
    if type(value) is not int or value < 0:
        raise TypeError(value)
    return value


def _nodes(hosts: object) -> tuple[str, ...]:
    if not isinstance(hosts, list):
        raise TypeError(hosts)
    return tuple(dict.fromkeys(without_port(host.strip()) for host in hosts))


@dataclass(slots=True)
class _FsckFile:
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
    if failed := _FAILED.search(text):
        line_number = text.count("\n", 0, failed.start()) + 1
        remedy = "mend what the lines above it say, and run it again"
        raise BadInput(f"{source}: line {line_number}: fsck failed before its end; {remedy}")
    files: list[_FsckFile] = []
    folders, corrupt = [], {*_CORRUPT_BLOCK.findall(text)}
    interned: dict[tuple[str, ...], tuple[str, ...]] = {}
    for number, raw in enumerate(text.split("\n"), 1):
        line = raw.strip()[:_LINE_CHARS_MAX]
        if line[:1].isdigit() and (match := _BLOCK.match(line)):
            if not files or int(match[1]) != len(blocks := files[-1].blocks):
                missing = "the line of this block's file, or of the block before it"
                raise _truncated(source, number, missing)
            if (nodes := _replicas(match[3], match[4])) is not None:
                if corrupt and (name := _BLOCK_NAME.search(line)) and name[0] in corrupt:
                    nodes = ()  # Its replicas are listed, and none is sound.
                offset = blocks[-1].offset + blocks[-1].length if blocks else 0
                file, nodes = files[-1], interned.setdefault(nodes, nodes)
                blocks.append(Block(file.path, offset, int(match[2]), file.encoding, nodes))
            elif match[4]:
                raise _truncated(source, number, "a replica of this block")
            else:
                problem = "doesn't say where the block is"
                raise BadInput(f"{source}: line {number}: {problem}; {_REMEDY}")
        elif line.lstrip(".").startswith("/"):
            if match := _FILE.match(line):
                policy = _POLICY.search(match[2])
                # A block that is being written need not be listed.
                expected = int(match[3]) - ("OPENFORWRITE" in line[match.end() :])
                encoding = erasure_encoding(policy[1]) if policy else REPLICATED
                files.append(_FsckFile(number, match[1], encoding, expected))
            elif match := _FOLDER.match(line):
                folders.append(match[1])
    index = _build_index(files, folders, source)
    if (unlisted := _OPEN_FILES.search(text)) and int(unlisted[1]):
        problem = f"leaves out files that were being written ({int(unlisted[1]):,})"
        index.warnings = (f"{source}: {problem}; add -openforwrite to fsck's arguments",)
    if (start := text.rfind("FSCK started by")) >= 0 and text.find("Status:", start) < 0:
        index.warnings += (f"{source}: ends before fsck's summary, so files may be missing",)
    return index


def _replicas(notes: str, replica_list: str) -> tuple[str, ...] | None:
    """The nodes with an intact replica of a block, or None if the list is cut short or absent."""
    if not replica_list:
        return () if "missing" in notes.lower() else None
    replicas, live = _REPLICA.findall(replica_list), _LIVE.search(notes)
    is_cut_short = replica_list.count("[") != replica_list.count("]")
    if is_cut_short or (live and len(replicas) < int(live[1])):
        return None
    return tuple(dict.fromkeys(v6 or host for v6, host, corrupt in replicas if not corrupt))


def _build_index(files: list[_FsckFile], folders: list[str], source: str) -> BlockIndex:
    if not (files or folders):
        raise BadInput(f"{source}: lists no file; {_REMEDY}, or save a WebHDFS reply")
    # Listings may have been joined. For each file, the last entry with blocks wins.
    latest = {file.path: file for file in sorted(files, key=lambda file: bool(file.blocks))}
    has_blocks = any(file.blocks for file in files)
    for file in latest.values():
        if file.blocks_expected > 0 and not has_blocks:
            raise BadInput(f"{source}: doesn't say where the blocks are; {_REMEDY}")
        if len(file.blocks) < file.blocks_expected:
            raise _truncated(source, file.line, "a block of this file")
    blocks = (block for file in latest.values() for block in file.blocks)
    return BlockIndex(source, blocks, [*latest, *folders])


def _truncated(source: str, line: int, what: str) -> BadInput:
    return BadInput(f"{source}: line {line}: {what} is missing; {_REMEDY}, and save all of it")
