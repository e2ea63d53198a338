"""A saved listing of blocks, recognised by content."""

import json
import re
from pathlib import Path

from rackbank.topology.blocks.fsck import read_fsck
from rackbank.topology.blocks.index import Block, BlockIndex, ByteRange, Storage, normal_path
from rackbank.topology.blocks.replies import blocks_in, remote_exception
from rackbank.topology.bulk import rare_collections
from rackbank.topology.text.inputs import BadInput, read_text

FILE_BYTES_MAX = 1024 * 1024 * 1024
"""About three million blocks."""
UNNAMED = "/unnamed"


@rare_collections()
def read_listing(file: Path) -> Storage:
    """Reads saved fsck output or a saved WebHDFS reply, telling them apart by content."""
    text = read_text(file, FILE_BYTES_MAX)
    # `curl -i` leaves the headers above the reply.
    if (start := re.search(r"^[ \t]*+\{", text[:65536], re.M)) is None:
        return read_fsck(text, str(file))
    try:
        reply, _ = json.JSONDecoder().raw_decode(text, start.end() - 1)
        if exception := remote_exception(reply):
            raise BadInput(
                f"{file}: holds WebHDFS's {exception[0]} ({exception[1]}); fetch it again"
            )
        return _OneFile(BlockIndex(str(file), blocks_in(reply, UNNAMED), [UNNAMED]))
    except json.JSONDecodeError as error:
        raise BadInput(
            f"{file}: line {error.lineno}: bad JSON ({error.msg}); save it again"
        ) from None
    except (ValueError, RecursionError):
        raise BadInput(f"{file}: not WebHDFS's reply to GETFILEBLOCKLOCATIONS; save that") from None


class _OneFile:
    """The blocks of a saved WebHDFS reply. It names no file, so it answers for any path."""

    def __init__(self, index: BlockIndex) -> None:
        self._index = index

    def get_block_info(self, file: str, byte_range: ByteRange | None = None) -> list[Block]:
        name = UNNAMED if (path := normal_path(file)) == "/" else path
        return [b._replace(file=name) for b in self._index.get_block_info(UNNAMED, byte_range)]
