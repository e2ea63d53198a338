"""The VM proxy: a process that does one operation on a VM's files, as the VM's user.

A suspended guest's file starts with one line: "rackbank-vm", the format's version (1), the VM's id
and the file's id. QEMU's migration stream follows.
"""

import contextlib
import os
import shutil
import socket
from pathlib import Path
from typing import Any

from rackbank.agents.children.protocol import AgentConnection
from rackbank.agents.storage.remote import open_regular, writing_atomically
from rackbank.agents.vms.inside import CONSOLE_LOG, reply_with
from rackbank.common.errors import OperationError

CONSOLE_CHUNK_BYTES = 256 << 10
_CHUNK_BYTES = 1 << 20


class VmProxy:
    """Performs the operation named in its spec, and sends the agent the result or the error."""

    def __init__(self, connection: socket.socket, spec: dict[str, Any]) -> None:
        self._agent, self._spec = AgentConnection(connection), spec

    def run(self) -> None:
        os.umask(0o077)
        reply_with(self._agent, lambda: _perform(self._agent, self._spec))


def _perform(agent: AgentConnection, spec: dict[str, Any]) -> object:
    vm, folder = spec["vm"], Path(spec["folder"])
    header = f"rackbank-vm 1 {vm['id']} {vm['image_id']}\n".encode()
    match spec["operation"]:
        case "save_memory":
            _save_memory(agent, Path(vm["image"]), header)
        case "restore_memory":
            _restore_memory(agent, vm["image"], header)
        case "write_marker":
            for earlier in folder.glob("mark-*"):
                earlier.unlink()
            (folder / spec["name"]).touch()
        case "read_console":
            return _read_console(folder, spec["cursor"])
        case "remove":
            if vm["image"] and _starts_with(vm["image"], header):
                Path(vm["image"]).unlink(missing_ok=True)
            if not spec["only_image"]:
                _remove(folder)
    return None


def _stream_from(agent: AgentConnection) -> socket.socket:
    agent.receive()
    stream = agent.take_socket()
    stream.setblocking(True)
    return stream


def _save_memory(agent: AgentConnection, path: Path, header: bytes) -> None:
    """The file appears only once the agent has confirmed that QEMU's stream was complete."""
    try:
        with _stream_from(agent) as stream:
            if os.path.lexists(path) and not _starts_with(str(path), header.rpartition(b" ")[0]):
                raise OperationError(f"{path} is there already; name another file")
            with writing_atomically(path) as file:
                file.write(header)
                while chunk := stream.recv(_CHUNK_BYTES):
                    file.write(chunk)
                if not agent.receive():
                    raise OperationError("it was given up")
    except OSError as error:
        raise OperationError(f"{path}: {error.strerror}") from None


def _restore_memory(agent: AgentConnection, path: str, header: bytes) -> None:
    with _stream_from(agent) as stream, open_regular(path) as file:
        if file.read(len(header)) != header:
            reason = f"{path} isn't the file that it was last suspended to"
            raise OperationError(reason, is_permanent=True)
        with contextlib.suppress(ConnectionError):  # QEMU will say why it stopped reading.
            stream.sendfile(file, len(header))


def _starts_with(path: str, header: bytes) -> bool:
    with contextlib.suppress(OSError, OperationError), open_regular(path) as file:
        return file.read(len(header)) == header
    return False


def _read_console(folder: Path, cursor: str) -> tuple[bytes, str, bool]:
    """Returns the console's output after the cursor, the next cursor, and whether more follows.

    A cursor is a file's inode and an offset, so it stays valid when the log is rotated.
    """
    inode, _, offset = cursor.partition(":")
    folder.stat()
    with contextlib.ExitStack() as opened:
        logs = {}
        for path in (f"{folder}/{CONSOLE_LOG}.1", f"{folder}/{CONSOLE_LOG}"):
            with contextlib.suppress(FileNotFoundError):
                file = opened.enter_context(open_regular(path))
                logs[str(os.fstat(file.fileno()).st_ino)] = file
        names = list(logs)
        for name in names[names.index(inode) if inode in logs else 0 :]:
            start = int(offset) if name == inode and offset.isdecimal() else 0
            if data := os.pread(logs[name].fileno(), CONSOLE_CHUNK_BYTES, start):
                has_more = len(data) == CONSOLE_CHUNK_BYTES or name != names[-1]
                return data, f"{name}:{start + len(data)}", has_more
    return b"", cursor, False


def _remove(folder: Path) -> None:
    """Tries twice, since another proxy may be removing the same folder."""
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        shutil.rmtree(folder)
