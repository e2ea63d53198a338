"""Inspects a VM's base image, and creates the copy-on-write qcow2 disk on top of it."""

import os
import stat
import struct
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
