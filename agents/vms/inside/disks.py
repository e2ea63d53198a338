"""Inspects a VM's base image, and creates the copy-on-write qcow2 disk on top of it."""

import contextlib
import errno
import os
import stat
import struct
import time
import zlib
from functools import partial
from pathlib import Path
from typing import NamedTuple

from rackbank.common.errors import OperationError

_MAGIC = b"QFI\xfb"
_OTHER_KINDS = {
    b"KDMV": "a VMDK image",
    b"# Disk DescriptorFile": "a VMDK image",
    b"<<< ": "a VDI image",
    b"vhdxfile": "a VHDX image",
    b"conectix": "a VHD image",
    b"\x1f\x8b\x08": "compressed",
    b"\xfd7zXZ": "compressed",
    b"\x28\xb5\x2f\xfd": "compressed",
    b"BZh9": "compressed",
    b"PK\x03\x04": "compressed",
}
_SAMPLED_BYTES = 1 << 20
CHECKSUM_TIMEOUT_S = 30.0
"""An image that takes longer to read is known by its time of modification instead."""
WATCH_S = 1.0
_CHAIN_MAX = 256
_CLUSTER_BITS = 16
_CLUSTER = 1 << _CLUSTER_BITS
_BACKING_FORMAT_EXTENSION = 0xE2792ACA
_NAME_BYTES_MAX = 1023
_SIZE_MAX = 1 << 50
_unusable = partial(OperationError, is_permanent=True)


class BaseImage(NamedTuple):
    """What rackbank knows of a disk image that VMs read and never write."""

    format: str
    size: int
    """In bytes, as the guest sees it."""
    fingerprint: str
    """Made from the file's length and both its ends, so an exact copy has the same one."""


def inspect_base(path: str) -> BaseImage:
    """Detecting the format is safe: no guest can write a qcow2 header into a raw base image."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        mode = os.fstat(descriptor).st_mode
        if not (stat.S_ISREG(mode) or stat.S_ISBLK(mode)):
            raise _unusable(f"{path} is no file; name a raw or qcow2 image")
        length = os.lseek(descriptor, 0, os.SEEK_END)
        head = os.pread(descriptor, _SAMPLED_BYTES, 0)
        tail = os.pread(descriptor, _SAMPLED_BYTES, max(0, length - _SAMPLED_BYTES))
    finally:
        os.close(descriptor)
    for magic, kind in _OTHER_KINDS.items():
        if head.startswith(magic):
            remedy = "unpack it" if kind == "compressed" else "use `qemu-img convert -O qcow2`"
            raise _unusable(f"{path} is {kind}; {remedy} first")
    is_qcow2 = head.startswith(_MAGIC)
    size = int.from_bytes(head[24:32]) if is_qcow2 else length
    if not 0 < size <= _SIZE_MAX:
        raise _unusable(f"{path} is empty or damaged; name a raw or qcow2 image")
    if len(os.fsencode(path)) > _NAME_BYTES_MAX:
        raise _unusable(f"an image's path has up to {_NAME_BYTES_MAX:,} bytes")
    fingerprint = f"{length}:{zlib.crc32(tail, zlib.crc32(head)):08x}"
    return BaseImage("qcow2" if is_qcow2 else "raw", size, fingerprint)


def check_unchanged(path: str, base: BaseImage, earlier: dict[str, str]) -> dict[str, str]:
    """Returns the traits that identify an image and its backing files, if they match `earlier`.

    The files are read only if they aren't the very files, untouched, that were read last time.
    """
    changed = f"{path} is no longer the image that it was made from; put it back"
    if earlier.get("base", base.fingerprint) != base.fingerprint:
        raise OperationError(changed)
    chain = _backing_chain(path)
    files = [Path(each).stat() for each in chain]
    found = {
        "base": base.fingerprint,
        "base_files": _stamp(files),
        "base_times": _digest([(f.st_size, int(f.st_mtime)) for f in files]),
    }
    has_times = all(stat.S_ISREG(f.st_mode) for f in files)  # Writing a device may change none.
    if not (has_times and earlier.get("base_files") == found["base_files"]):
        deadline = time.monotonic() + CHECKSUM_TIMEOUT_S
        with contextlib.suppress(TimeoutError):
            found["base_content"] = _digest([_checksum(each, deadline) for each in chain])
    key = "base_content" if "base_content" in found.keys() & earlier.keys() else "base_times"
    if earlier.get(key, found[key]) != found[key]:
        raise OperationError(changed + (", as by `cp -p`" if key == "base_times" else ""))
    return {key: value for key, value in earlier.items() if key == "base_content"} | found


def await_overwrite(path: str, traits: dict[str, str]) -> None:
    """Returns once the content of a running VM's image, or of a backing file, has changed in place.

    A file that is replaced or removed does no harm, since QEMU keeps the original open.
    """
    chain, checked = _backing_chain(path), traits["base_files"]
    inodes = [Path(each).stat().st_ino for each in chain]
    content = {
        key: value for key, value in traits.items() if key not in ("base_files", "base_times")
    }
    while True:
        time.sleep(WATCH_S)
        with contextlib.suppress(OSError):
            files = [Path(each).stat() for each in chain]
            try:
                if [f.st_ino for f in files] == inodes and _stamp(files) != checked:
                    check_unchanged(path, inspect_base(path), content)
                    checked = _stamp(files)
            except OperationError:
                if [Path(each).stat().st_ino for each in chain] == inodes:
                    return


def _stamp(files: list[os.stat_result]) -> str:
    return _digest([(f.st_ino, f.st_mtime_ns, f.st_ctime_ns) for f in files])


def _digest(numbers: object) -> str:
    return f"{zlib.crc32(repr(numbers).encode()):08x}"


def _backing_chain(path: str) -> list[str]:
    """The image, and the files beneath it. QEMU reports a backing file that is missing."""
    chain = [path]
    while len(chain) < _CHAIN_MAX:
        with Path(chain[-1]).open("rb") as file:
            magic, offset, length = struct.unpack(">4s4xQI", file.read(20).ljust(20, b"\0"))
            if magic != _MAGIC or not 0 < offset < _SIZE_MAX or length > _NAME_BYTES_MAX:
                break
            name = os.fsdecode(os.pread(file.fileno(), length, offset))
        backing = Path(chain[-1]).parent / name
        if str(backing) in chain or not (backing.is_file() or backing.is_block_device()):
            break
        chain.append(str(backing))
    return chain


def _checksum(path: str, deadline: float) -> int:
    """A CRC of a file's content. Holes aren't read, and count the same as written zeros."""
    zeros, offset = bytes(_SAMPLED_BYTES), 0
    with Path(path).open("rb", buffering=0) as file:
        checksum = zlib.crc32((length := file.seek(0, os.SEEK_END)).to_bytes(8))
        while offset < length:
            if time.monotonic() > deadline:
                raise TimeoutError
            try:
                offset = file.seek(offset, os.SEEK_DATA) // len(zeros) * len(zeros)
            except OSError as error:  # Any other error means that holes can't be found here.
                if error.errno == errno.ENXIO:
                    break
            if not zeros.startswith(chunk := os.pread(file.fileno(), len(zeros), offset)):
                checksum = zlib.crc32(chunk, zlib.crc32(offset.to_bytes(8), checksum))
            offset += len(zeros)
    return checksum


def create_overlay(path: Path, base_path: str, base: BaseImage) -> None:
    """Writes an empty overlay, by QEMU's qcow2 specification, so that nodes need no qemu-img.

    Its clusters are the header, the refcount table, one refcount block, and an empty L1 table.
    """
    size = -(-base.size // 512) * 512
    l1_entries = -(-size // (_CLUSTER * _CLUSTER // 8))
    clusters = 3 + -(-8 * l1_entries // _CLUSTER)
    name, kind = os.fsencode(base_path), base.format.encode()
    extensions = struct.pack(">II8s8x", _BACKING_FORMAT_EXTENSION, len(kind), kind)
    layout = struct.Struct(">4sIQIIQIIQQIIQQQQII")
    header = layout.pack(
        *(_MAGIC, 3, layout.size + len(extensions), len(name), _CLUSTER_BITS, size, 0),
        *(l1_entries, 3 * _CLUSTER, _CLUSTER, 1),
        *(0, 0, 0, 0, 0),  # No snapshots and no features.
        *(4, layout.size),  # Counts have 2**4 bits.
    )
    with path.open("xb") as file:
        file.write((header + extensions + name).ljust(_CLUSTER, b"\0"))
        file.write((2 * _CLUSTER).to_bytes(8).ljust(_CLUSTER, b"\0"))
        file.write(b"\0\1" * clusters)
        file.truncate(clusters * _CLUSTER)
        file.flush()
        os.fsync(file.fileno())
