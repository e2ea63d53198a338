"""Who is at the other end of the Unix socket, as the kernel tells it."""

import contextlib
import grp
import os
import pwd
import socket
import struct
import sys
from dataclasses import dataclass
from pathlib import Path

import trio


@dataclass(frozen=True, slots=True)
class Caller:
    pid: int
    """0 if the caller is in a pid namespace that this agent can't see into."""
    uid: int
    gid: int

    @property
    def runs_the_agent(self) -> bool:
        return self.uid in (0, os.geteuid())

    def still_owns_pid(self) -> bool:
        """A socket can outlive the process that opened it, whose pid may then be another user's."""
        try:
            status = Path(f"/proc/{self.pid}/status").read_bytes()
        except OSError:
            return sys.platform != "linux"
        # A process's name comes first and may hold anything, but no newline.
        uids = status.partition(b"\nUid:")[2].split()[:2]
        return not self.uid or str(self.uid).encode() in uids

    def identity(self) -> tuple[str, dict[int, str]]:
        """Its user's name, and its groups' by their ids. It may wait for a directory."""
        name, group_ids = "", [self.gid]
        with contextlib.suppress(KeyError):
            name = pwd.getpwuid(self.uid).pw_name
            group_ids = os.getgrouplist(name, self.gid)
        groups = dict.fromkeys(group_ids, "")
        for gid in group_ids:
            with contextlib.suppress(KeyError):
                groups[gid] = grp.getgrgid(gid).gr_name
        return name, groups

    def accounts(self) -> tuple[list[str], list[str]]:
        """Its user and its groups, each by number and by name."""
        name, groups = self.identity()
        return [str(self.uid), name], [*map(str, groups), *groups.values()]


def caller_of(stream: trio.SocketStream) -> Caller:
    if sys.platform == "darwin":
        local, peer_credentials, peer_pid = 0, 1, 2  # From <sys/un.h>.
        _, uid, _, gid = struct.unpack_from("IIhI", stream.getsockopt(local, peer_credentials, 76))
        return Caller(stream.getsockopt(local, peer_pid), uid, gid)
    return Caller(
        *struct.unpack("iII", stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    )
