"""Two sources of block locations: a central file server, and blocks registered with members.

Both implement `Storage`, as does the client in `webhdfs.py`.
"""

import os
import re
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from rackbank.agents.network.local_client import ask
from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput, Failure, quoted
from rackbank.common.sizes import BYTES_MAX, checked_range
from rackbank.topology import blocks
from rackbank.topology.blocks import REPLICATED, Block, ByteRange, NoSuchFile, normalize_path
from rackbank.topology.inventory import BLOCKS_MAX

FILES_MAX = 1_000_000
_SERVER_IN_SOURCE = {
    ("nfs", "nfs4"): re.compile(r"\[?(.+?)\]?:/"),
    ("cifs", "smb3"): re.compile(r"//([^/]+)"),
}
REQUEST_CHARS_MAX = 500_000
"""JSON escaping may make paths twelve times as long, and they must still fit a local request."""
_CHARS_PER_BLOCK_MIN = 100
"""Each block counts as at least this long, so that no request has too many blocks for a member."""

_BlockRow = tuple[str, int, int, str]
"""A block's file, offset, length and encoding."""
_OnDisk = dict[str, tuple[str, int]]
"""For a file registered under another name or at an offset: its local path, and the offset."""


def files_at(path: str) -> Iterator[tuple[str, int]]:
    """The file, or each file beneath the folder, with its size. Links to folders are skipped."""

    def refuse(error: OSError) -> None:
        raise error

    try:
        walked = os.walk(path, onerror=refuse) if stat.S_ISDIR(Path(path).stat().st_mode) else None
        beneath = (Path(folder, name) for folder, _, names in walked or () for name in names)
        found = beneath if walked else [Path(path)]
        for count, file in enumerate(found):
            if count == FILES_MAX:
                raise Failure(f"{path} holds more than {FILES_MAX:,} files; name less at a time")
            if file.is_file():
                yield str(file), file.stat().st_size
    except OSError as error:
        kind = NoSuchFile if isinstance(error, FileNotFoundError | NotADirectoryError) else Failure
        raise kind(f"{error.filename}: {error.strerror}; check the path") from None


class CentralServer:
    """A file server such as NFS: each file is one block. It must be mounted here, for the sizes."""

    def __init__(self, server: str) -> None:
        self.server = server

    def get_block_info(self, file: str, byte_range: ByteRange | None = None) -> list[Block]:
        start, end = checked_range(byte_range)
        files = files_at(normalize_path(file))
        found = (Block(path, 0, size, REPLICATED, (self.server,)) for path, size in files)
        return sorted(block for block in found if block.overlaps(start, end))


def mounted_server(path: str, mounts: Path = Path("/proc/self/mounts")) -> CentralServer | None:
    """The NFS or SMB server from which a path is mounted on this machine."""
    try:
        rows = [line.split()[:3] for line in mounts.read_text(errors="replace").splitlines()]
    except OSError:
        return None
    real = os.path.realpath(path)
    holding = [row for row in rows if blocks.is_within(real, _unescaped(row[1]))]
    # Of two mounts at one point, the later hides the earlier.
    source, _, kind = max(reversed(holding), key=lambda row: len(row[1]), default=("", "", ""))
    for kinds, pattern in _SERVER_IN_SOURCE.items():
        if kind in kinds and (found := pattern.match(source)):
            return CentralServer(found[1])
    return None


def _unescaped(mount_point: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda digits: chr(int(digits[1], 8)), mount_point)


class RegisteredBlocks:
    """The blocks that `rackbank blocks add` has registered, reached through a local member."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.is_complete = True
        """Whether every member that might hold a block answered the last query."""

    def get_block_info(self, file: str, byte_range: ByteRange | None = None) -> list[Block]:
        path, (start, end) = normalize_path(file), checked_range(byte_range)
        reply = ask(self._folder, "Locate", path=path, start=start, end=end)
        self.is_complete = reply["complete"]
        if not (reply["has_path"] or path == "/"):
            raise NoSuchFile(
                f"no live member has registered {quoted(path)}, and it is on no storage that this "
                "cluster knows; check the path, or register it with `rackbank blocks add`"
            )
        return [Block._make((*row[:4], tuple(row[4]))) for row in reply["blocks"]]

    def add(
        self,
        local: Path,
        name: str | None,
        offset: int | None,
        block_size: int | None,
        encoding: str,
        node: str | None,
    ) -> Json:
        """Registers a local file or folder. With an offset, the file is a part of the named one."""
        encoding, top = blocks.parse_encoding(encoding), normalize_path(str(local.absolute()))
        if block_size is not None and block_size < 1:
            raise BadInput("a block can't be empty; give a size such as 64M")
        if offset is not None and (offset < 0 or local.is_dir()):
            raise BadInput("an offset is 0 or more, and goes with one file; leave it out")
        files: list[list[_BlockRow]] = []
        count, base, on_disk = 0, offset or 0, _OnDisk()
        for path, size in files_at(top):
            file = normalize_path(normalize_path(name or top) + "/" + path.removeprefix(top))
            on_disk |= {file: (normalize_path(path), base)} if (file, base) != (path, 0) else {}
            starts = range(0, size or 1, block_size or size or 1)
            if (count := count + len(starts)) > BLOCKS_MAX or base + size > BYTES_MAX:
                raise Failure(
                    f"a node holds up to {BLOCKS_MAX:,} blocks; add fewer, or larger ones"
                )
            step = starts.step
            files.append([(file, base + at, min(step, size - at), encoding) for at in starts])
        if not files:
            raise BadInput(f"{local} is no ordinary file, and holds none; name one that is")
        node = self._send(files, on_disk, node, whole=offset is None)
        return {"node": node, "files": len(files), "blocks": count}

    def remove(self, path: str, node: str | None) -> Json:
        reply: Json = ask(self._folder, "RemoveBlocks", member=node, path=normalize_path(path))
        if not reply["blocks"]:
            name = reply["node"]
            raise Failure(f'"{name}" has nothing registered at {quoted(path)}; check the path')
        return reply

    def _send(
        self, files: Sequence[list[_BlockRow]], on_disk: _OnDisk, node: str | None, *, whole: bool
    ) -> str | None:
        """Sends the blocks in as few requests as possible, and returns the member's name.

        If a file spans several requests, only the first replaces the file's earlier blocks.
        """
        batches: list[tuple[bool, list[_BlockRow]]] = [(whole, [])]
        room = REQUEST_CHARS_MAX
        for rows in files:
            for index, block in enumerate(rows):
                if room <= 0 or (not index and batches[-1][0] != whole):
                    batches.append((whole and not index, []))
                    room = REQUEST_CHARS_MAX
                batches[-1][1].append(block)
                room -= max(len(block[0]), _CHARS_PER_BLOCK_MIN)
                room -= len(block[0]) + len(on_disk[block[0]][0]) if block[0] in on_disk else 0
        held_at = None
        for index, (is_whole, batch) in enumerate(batches):
            renamed = {row[0]: on_disk[row[0]] for row in batch if row[0] in on_disk}
            fields: Json = {"blocks": batch, "whole": is_whole, "on_disk": renamed}
            # Once the member has applied a batch, it must apply each by the batch's own `whole`.
            fields["has_more"] = index + 1 < len(batches) and (not index or held_at is not None)
            reply = ask(self._folder, "AddBlocks", member=node, held_at=held_at, **fields)
            node, held_at = reply["node"], reply.get("held_at")
        return node
