"""Blocks that are registered on nodes' own disks, through a member on this machine."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rackbank.agents.local.client import ask
from rackbank.agents.storage.disks import files_at
from rackbank.topology.blocks.holdings import BLOCKS_MAX
from rackbank.topology.blocks.index import (
    Block,
    ByteRange,
    NoSuchFile,
    normal_path,
    parse_encoding,
)
from rackbank.topology.text.inputs import BadInput, Failure, quoted
from rackbank.topology.text.sizes import BYTES_MAX, checked_range

REQUEST_CHARS_MAX = 500_000
"""Escaping may make a path twelve times as long, and it must still fit a local request."""
_CHARS_PER_BLOCK_MIN = 100
"""So that a request has no more blocks than a member takes at once."""

_Row = tuple[str, int, int, str]


class Registered:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.is_complete = True
        """Whether everyone that might hold a block answered the last query."""

    def get_block_info(self, file: str, byte_range: ByteRange | None = None) -> list[Block]:
        path, (start, end) = normal_path(file), checked_range(byte_range)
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
    ) -> dict[str, Any]:
        """With an offset, the local file is just that part of the named one."""
        encoding, top = parse_encoding(encoding), normal_path(str(local.absolute()))
        if block_size is not None and block_size < 1:
            raise BadInput("a block can't be empty; give a size such as 64M")
        if offset is not None and (offset < 0 or local.is_dir()):
            raise BadInput("an offset is 0 or more, and goes with one file; leave it out")
        files: list[list[_Row]] = []
        count, base, on_disk = 0, offset or 0, dict[str, tuple[str, int]]()
        for path, size in files_at(top):
            file = normal_path(normal_path(name or top) + "/" + path.removeprefix(top))
            on_disk |= {file: (normal_path(path), base)} if (file, base) != (path, 0) else {}
            starts = range(0, size or 1, block_size or size or 1)
            if (count := count + len(starts)) > BLOCKS_MAX or base + size > BYTES_MAX:
                raise Failure(
                    f"a node holds up to {BLOCKS_MAX:,} blocks; add fewer, or larger ones"
                )
            files.append(
                [(file, base + at, min(starts.step, size - at), encoding) for at in starts]
            )
        if not files:
            raise BadInput(f"{local} is no ordinary file, and holds none; name one that is")
        return self._send(files, on_disk, node, whole=offset is None) | {
            "files": len(files),
            "blocks": count,
        }

    def remove(self, path: str, node: str | None) -> dict[str, Any]:
        reply: dict[str, Any] = ask(
            self._folder, "RemoveBlocks", member=node, path=normal_path(path)
        )
        if not reply["blocks"]:
            raise Failure(
                f'"{reply["node"]}" has nothing registered at {quoted(path)}; check the path'
            )
        return reply

    def _send(
        self,
        files: Sequence[list[_Row]],
        on_disk: dict[str, tuple[str, int]],
        node: str | None,
        *,
        whole: bool,
    ) -> dict[str, Any]:
        """In as few requests as fit. A file that spans several replaces the old in the first."""
        batches: list[tuple[bool, list[_Row]]] = [(whole, [])]
        room = REQUEST_CHARS_MAX
        for blocks in files:
            for place, block in enumerate(blocks):
                if room <= 0 or (not place and batches[-1][0] != whole):
                    batches.append((whole and not place, []))
                    room = REQUEST_CHARS_MAX
                batches[-1][1].append(block)
                room -= max(len(block[0]), _CHARS_PER_BLOCK_MIN)
                room -= len(block[0]) + len(on_disk[block[0]][0]) if block[0] in on_disk else 0
        for is_whole, batch in batches:
            renamed = {row[0]: on_disk[row[0]] for row in batch if row[0] in on_disk}
            fields: dict[str, Any] = {"blocks": batch, "whole": is_whole, "on_disk": renamed}
            node = ask(self._folder, "AddBlocks", member=node, **fields)["node"]
        return {"node": node}
