"""Finds which local user is at the other end of a TCP connection. See proc_net(5)."""

import contextlib
import socket
import struct
from pathlib import Path


def peer_uid(connection: socket.socket) -> int | None:
    """The peer's uid, or None if it is on another machine, or has closed its socket."""
    with contextlib.suppress(OSError):
        ends = connection.getpeername()[:2], connection.getsockname()[:2]
        # An IPv6 socket, such as Java's, can connect to an IPv4 address.
        is_ipv4 = connection.family == socket.AF_INET
        for table, prefix in [("tcp", ""), ("tcp6", "::ffff:")] if is_ipv4 else [("tcp6", "")]:
            wanted = [_as_listed(prefix + host, port) for host, port in ends]
            with Path("/proc/net", table).open() as lines:
                for fields in map(str.split, lines):
                    if fields[1:3] == wanted and fields[9] != "0":  # With no inode, uid is 0.
                        return int(fields[7])
    return None


def _as_listed(host: str, port: int) -> str:
    packed = socket.inet_pton(socket.AF_INET6 if ":" in host else socket.AF_INET, host)
    return "".join(f"{word:08X}" for (word,) in struct.iter_unpack("=I", packed)) + f":{port:04X}"
