"""One errand with a VM's files.

A suspended guest's file starts with one line: "rackbank-vm", the format, now 1, the VM's id and the
file's own. The monitor's stream follows.
"""

import base64
import contextlib
import os
import shutil
import socket
from functools import partial
from pathlib import Path
from typing import Any

from rackbank.agents.archives import Refusal
from rackbank.agents.archives.paths import open_regular
from rackbank.agents.vms.inside import CONSOLE, answer

EXCERPT_BYTES_MAX = 256 << 10
_PIECE_BYTES = 1 << 20


def run(agent: socket.socket, terms: dict[str, Any]) -> None:
    agent.setblocking(True)
    os.umask(0o077)
    answer(agent, partial(_do, agent, terms))


def _do(agent: socket.socket, terms: dict[str, Any]) -> object:
    vm, folder = terms["vm"], Path(terms["folder"])
    heading = f"rackbank-vm 1 {vm['id']} {vm['image_id']}\n".encode()
    match terms["chore"]:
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


def _stream_from(agent: socket.socket) -> socket.socket:
    stream = socket.socket(fileno=socket.recv_fds(agent, 1, 1)[1][0])
    stream.setblocking(True)
    return stream


def _freeze(agent: socket.socket, path: Path, heading: bytes) -> None:
    """The agent says with one more byte that the stream was whole."""
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}.part")
    try:
        with _stream_from(agent) as stream:
            if os.path.lexists(path) and not _starts_with(str(path), heading.rpartition(b" ")[0]):
                raise Refusal(f"{path} is there already; name another file")
            with draft.open("xb") as file:
                file.write(heading)
                while piece := stream.recv(_PIECE_BYTES):
                    file.write(piece)
                file.flush()
                os.fsync(file.fileno())
        if not agent.recv(1):
            raise Refusal("it was given up")
        draft.replace(path)
    except OSError as error:
        raise Refusal(f"{path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _thaw(agent: socket.socket, path: str, heading: bytes) -> None:
    with _stream_from(agent) as stream, open_regular(path) as file:
        if file.read(len(heading)) != heading:
            raise Refusal(f"{path} isn't the file that it was last suspended to", is_lasting=True)
        with contextlib.suppress(ConnectionError):  # The monitor will say why it stopped reading.
            stream.sendfile(file, len(heading))


def _starts_with(path: str, heading: bytes) -> bool:
    with contextlib.suppress(OSError, Refusal), open_regular(path) as file:
        return file.read(len(heading)) == heading
    return False


def _read_console(folder: Path, cursor: str) -> tuple[str, str, bool]:
    """A cursor is a file's inode and an offset, so it follows a log that is set aside."""
    inode, _, offset = cursor.partition(":")
    folder.stat()
    with contextlib.ExitStack() as opened:
        logs = {}
        for path in (f"{folder}/{CONSOLE}.1", f"{folder}/{CONSOLE}"):
            with contextlib.suppress(FileNotFoundError):
                file = opened.enter_context(open_regular(path))
                logs[str(os.fstat(file.fileno()).st_ino)] = file
        names = list(logs)
        for name in names[names.index(inode) if inode in logs else 0 :]:
            start = int(offset) if name == inode and offset.isdecimal() else 0
            if data := os.pread(logs[name].fileno(), EXCERPT_BYTES_MAX, start):
                has_more = len(data) == EXCERPT_BYTES_MAX or name != names[-1]
                return base64.b64encode(data).decode(), f"{name}:{start + len(data)}", has_more
    return "", cursor, False


def _remove(folder: Path) -> None:
    """Another proxy may be at it too."""
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        shutil.rmtree(folder)
