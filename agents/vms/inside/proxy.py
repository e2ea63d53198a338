"""One errand with a VM's files.

A suspended guest's file starts with one line: "rackbank-vm", the format, now 1, the VM's id and the
file's own. The monitor's stream follows.
"""

import contextlib
import os
import shutil
import socket
from pathlib import Path
from typing import Any

from rackbank.agents.children.protocol import AgentConnection
from rackbank.agents.storage.remote import OperationError, open_regular
from rackbank.agents.vms.inside import CONSOLE_LOG, reply_with

EXCERPT_BYTES_MAX = 256 << 10
_PIECE_BYTES = 1 << 20


class VmProxy:
    """A process that does one operation on a VM's files, as the VM's user."""

    def __init__(self, connection: socket.socket, terms: dict[str, Any]) -> None:
        self._agent, self._terms = AgentConnection(connection), terms

    def run(self) -> None:
        os.umask(0o077)
        reply_with(self._agent, lambda: _do(self._agent, self._terms))


def _do(agent: AgentConnection, terms: dict[str, Any]) -> object:
    vm, folder = terms["vm"], Path(terms["folder"])
    heading = f"rackbank-vm 1 {vm['id']} {vm['image_id']}\n".encode()
    match terms["operation"]:
        case "freeze":
            _freeze(agent, Path(vm["image"]), heading)
        case "thaw":
            _thaw(agent, vm["image"], heading)
        case "mark":
            for earlier in folder.glob("mark-*"):
                earlier.unlink()
            (folder / terms["name"]).touch()
        case "console":
            return _read_console(folder, terms["cursor"])
        case "remove":
            if vm["image"] and _starts_with(vm["image"], heading):
                Path(vm["image"]).unlink(missing_ok=True)
            if not terms["only_image"]:
                _remove(folder)
    return None


def _stream_from(agent: AgentConnection) -> socket.socket:
    agent.receive()
    stream = agent.take_socket()
    stream.setblocking(True)
    return stream


def _freeze(agent: AgentConnection, path: Path, heading: bytes) -> None:
    """The agent says with one more message that the stream was whole."""
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}.part")
    try:
        with _stream_from(agent) as stream:
            if os.path.lexists(path) and not _starts_with(str(path), heading.rpartition(b" ")[0]):
                raise OperationError(f"{path} is there already; name another file")
            with draft.open("xb") as file:
                file.write(heading)
                while piece := stream.recv(_PIECE_BYTES):
                    file.write(piece)
                file.flush()
                os.fsync(file.fileno())
        if not agent.receive():
            raise OperationError("it was given up")
        draft.replace(path)
    except OSError as error:
        raise OperationError(f"{path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _thaw(agent: AgentConnection, path: str, heading: bytes) -> None:
    with _stream_from(agent) as stream, open_regular(path) as file:
        if file.read(len(heading)) != heading:
            raise OperationError(
                f"{path} isn't the file that it was last suspended to", is_lasting=True
            )
        with contextlib.suppress(ConnectionError):  # The monitor will say why it stopped reading.
            stream.sendfile(file, len(heading))


def _starts_with(path: str, heading: bytes) -> bool:
    with contextlib.suppress(OSError, OperationError), open_regular(path) as file:
        return file.read(len(heading)) == heading
    return False


def _read_console(folder: Path, cursor: str) -> tuple[bytes, str, bool]:
    """A cursor is a file's inode and an offset, so it follows a log that is set aside."""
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
            if data := os.pread(logs[name].fileno(), EXCERPT_BYTES_MAX, start):
                has_more = len(data) == EXCERPT_BYTES_MAX or name != names[-1]
                return data, f"{name}:{start + len(data)}", has_more
    return b"", cursor, False


def _remove(folder: Path) -> None:
    """Another proxy may be at it too."""
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        shutil.rmtree(folder)
