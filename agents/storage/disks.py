"""Files that this machine can see: on its own disks, or on a central server such as NFS."""

import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from rackbank.topology.blocks.index import (
    REPLICATED,
    Block,
    ByteRange,
    NoSuchFile,
    is_within,
    normal_path,
)
from rackbank.topology.text.inputs import Failure
from rackbank.topology.text.sizes import checked_range

FILES_MAX = 1_000_000
_SERVER_IN_SOURCE = {
    ("nfs", "nfs4"): re.compile(r"\[?(.+?)\]?:/"),
    ("cifs", "smb3"): re.compile(r"//([^/]+)"),
}


def files_at(path: str) -> Iterator[tuple[str, int]]:
    """A file, or each beneath a folder, with its size. Links to folders beneath aren't followed."""

    def refuse(error: OSError) -> None:
        raise error

    try:
        walked = os.walk(path, onerror=refuse) if stat.S_ISDIR(Path(path).stat().st_mode) else None
        found = (
            (Path(folder, n) for folder, _, names in walked for n in names)
            if walked
            else [Path(path)]
        )
        for count, file in enumerate(found):
            if count == FILES_MAX:
                raise Failure(f"{path} holds more than {FILES_MAX:,} files; name less at a time")
            if file.is_file():
                yield str(file), file.stat().st_size
    except OSError as error:
        kind = NoSuchFile if isinstance(error, FileNotFoundError | NotADirectoryError) else Failure
        raise kind(f"{error.filename}: {error.strerror}; check the path") from None


class CentralServer:
    """Every file is one block, on the server. It must be mounted here, for the files' sizes."""

    def __init__(self, server: str) -> None:
        self.server = server

    def get_block_info(self, file: str, byte_range: ByteRange | None = None) -> list[Block]:
        start, end = checked_range(byte_range)
        files = files_at(normal_path(file))
        blocks = (Block(path, 0, size, REPLICATED, (self.server,)) for path, size in files)
        return sorted(block for block in blocks if block.overlaps(start, end))


def mounted_server(path: str, mounts: Path = Path("/proc/self/mounts")) -> CentralServer | None:
    """The NFS or SMB server from which a path is mounted on this machine."""
    try:
        rows = [line.split()[:3] for line in mounts.read_text(errors="replace").splitlines()]
    except OSError:
        return None
    real = os.path.realpath(path)
    holding = [row for row in rows if is_within(real, _unescaped(row[1]))]
    # Of two at one mount point, the later hides the earlier.
    source, _, kind = max(reversed(holding), key=lambda row: len(row[1]), default=("", "", ""))
    for kinds, pattern in _SERVER_IN_SOURCE.items():
        if kind in kinds and (found := pattern.match(source)):
            return CentralServer(found[1])
    return None


def _unescaped(mount_point: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda digits: chr(int(digits[1], 8)), mount_point)
