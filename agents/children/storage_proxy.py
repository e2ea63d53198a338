"""One errand in an archive, done as the user, so that the archive's own rules decide."""

import os
import shutil
import signal
import socket
from collections.abc import Iterator
from typing import Any, BinaryIO

from rackbank.agents.children.protocol import AgentConnection
from rackbank.agents.storage.backends import remote_storage_for
from rackbank.agents.storage.remote import (
    OperationError,
    RemoteStorage,
    as_operation_errors,
    open_regular,
    read_chunks,
    read_unchanged,
)

_REPLY_TIMEOUT_S = 2


class StorageProxy:
    def __init__(self, agent: socket.socket, terms: dict[str, Any]) -> None:
        """This much is done with the spawner's privileges."""
        self._agent, self._terms = AgentConnection(agent), terms
        self._archive: RemoteStorage | OperationError
        try:
            with as_operation_errors():
                self._archive = remote_storage_for(terms["source"], terms["timeout_s"])
                if terms["operation"] == "open_gate":
                    os.chown(terms["source"], terms["uid"], -1, follow_symlinks=False)
        except OperationError as refusal:
            self._archive = refusal

    def run(self) -> None:
        os.environ.clear()
        os.environ.update(self._terms["environment"])
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGALRM, _on_timeout)
        try:
            with as_operation_errors():
                self._be_patient()
                reply: tuple[object, ...] = "result", self._do()
        except OperationError as refusal:
            reply = "error", str(refusal), refusal.is_permanent
        signal.alarm(0)
        self._agent.reply(*reply)

    def _do(self) -> object:
        archive, terms, source = self._archive, self._terms, self._terms["source"]
        if isinstance(archive, OperationError):
            raise archive
        match terms["operation"]:
            case "look":
                return archive.stat(source)
            case "read":
                extent = terms["start"], terms["length"], terms["stamp"]
                for piece in read_unchanged(archive, source, *extent):
                    signal.alarm(0)
                    self._agent.send("data", piece)
                    self._be_patient()
            case "write":
                with _open_output(terms["output"]) as file:
                    archive.write(source, self._paced(file))
            case "open_gate" if not os.access(source, os.R_OK | os.X_OK):
                raise OperationError(f"its user can't reach {source}", is_lasting=True)
            case "clear":
                shutil.rmtree(source, ignore_errors=True)
        return None

    def _paced(self, file: BinaryIO) -> Iterator[bytes]:
        for piece in read_chunks(file, os.fstat(file.fileno()).st_size):
            signal.alarm(0)
            self._agent.send("ready", len(piece))
            if not self._agent.receive():
                raise OperationError("it was given up")
            self._be_patient()
            yield piece

    def _be_patient(self) -> None:
        """The agent may not signal a user's process, so it must end itself."""
        signal.setitimer(signal.ITIMER_REAL, self._terms["timeout_s"])


def _open_output(path: str) -> BinaryIO:
    """From then on, new files and folders are as private as this is."""
    if os.path.islink(path):  # noqa: PTH114  # It may lead to the input, which is taken back.
        raise OperationError("it left a link at $RACKBANK_OUTPUT, and not a file", is_lasting=True)
    try:
        file = open_regular(path)
    except (FileNotFoundError, OperationError):
        raise OperationError("it left no file at $RACKBANK_OUTPUT", is_lasting=True) from None
    denied = ~os.fstat(file.fileno()).st_mode & 0o066
    os.umask(denied | (denied & 0o044) >> 2)
    return file


def _on_timeout(*_: object) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_REPLY_TIMEOUT_S)
    raise TimeoutError
