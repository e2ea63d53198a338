"""The storage proxy: a process that does one operation on remote storage as a job's user.

Running as the user lets the storage's own permissions decide what the job may read and write. A
proxy also does the two operations in the node's cache that need the user's identity.
"""

import os
import shutil
import signal
import socket
from collections.abc import Iterator
from typing import Any, BinaryIO

from rackbank.agents.children.protocol import AgentConnection
from rackbank.agents.storage import remote, splits
from rackbank.agents.storage.backends import remote_storage_for
from rackbank.agents.storage.remote import RemoteStorage, as_operation_errors
from rackbank.common.errors import OperationError

_REPLY_TIMEOUT_S = 2
"""After a timeout, the proxy has this long to report the error before SIGALRM kills it."""


class StorageProxy:
    """Performs the operation named in its spec, and sends the agent the result or the error."""

    def __init__(self, agent: socket.socket, spec: dict[str, Any]) -> None:
        """Does the part that needs the spawner's privileges: imports, and `chown`."""
        self._agent, self._spec = AgentConnection(agent), spec
        self._storage: RemoteStorage | OperationError
        try:
            with as_operation_errors():
                self._storage = remote_storage_for(spec["source"], spec["timeout_s"])
                if spec["operation"] == "claim_folder":
                    os.chown(spec["source"], spec["uid"], -1, follow_symlinks=False)
        except OperationError as error:
            self._storage = error

    def run(self) -> None:
        os.environ.clear()
        os.environ.update(self._spec["environment"])
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGALRM, _on_timeout)
        try:
            with as_operation_errors():
                self._restart_timer()
                reply: tuple[object, ...] = "result", self._perform()
        except OperationError as error:
            reply = "error", str(error), error.is_permanent, float(error.retry_after_s)
        signal.alarm(0)
        self._agent.reply(*reply)

    def _perform(self) -> object:
        storage, spec, source = self._storage, self._spec, self._spec["source"]
        if isinstance(storage, OperationError):
            raise storage
        match spec["operation"]:
            case "stat":
                length, version, fingerprint, _ = storage.stat(source)
                lines = scan = None
                if (block := spec.get("block")) and sum(block) <= length:
                    lines = splits.lines_of_block(storage, source, block[0], block[1], length)
                if (part := spec.get("part")) and part[0] < length:
                    scan = tuple(splits.scan(storage, source, part[0], min(sum(part), length)))
                return length, version, fingerprint, lines, scan
            case "read":
                extent = spec["start"], spec["length"], spec["fingerprint"]
                for chunk in remote.read_unchanged(storage, source, *extent):
                    signal.alarm(0)
                    self._agent.send("data", chunk)
                    self._restart_timer()
            case "write":
                with _open_output(spec["output"]) as file:
                    storage.write(source, self._permitted_chunks(file))
            case "claim_folder" if not os.access(source, os.R_OK | os.X_OK):
                raise OperationError(f"its user can't reach {source}", is_permanent=True)
            case "remove_folder":
                shutil.rmtree(source, ignore_errors=True)
        return None

    def _permitted_chunks(self, file: BinaryIO) -> Iterator[bytes]:
        """Waits for the agent's go-ahead before each chunk, so that the agent sets the rate."""
        for chunk in remote.read_chunks(file, os.fstat(file.fileno()).st_size):
            signal.alarm(0)
            self._agent.send("ready", len(chunk))
            if not self._agent.receive():
                raise OperationError("it was given up")
            self._restart_timer()
            yield chunk

    def _restart_timer(self) -> None:
        """The proxy times itself out, since the agent may lack the right to signal it."""
        signal.setitimer(signal.ITIMER_REAL, self._spec["timeout_s"])


def _open_output(path: str) -> BinaryIO:
    """Opens a task's output, and sets the umask so that the uploaded file is equally private."""
    if os.path.islink(path):  # noqa: PTH114  # It may lead to the input, which gets removed.
        reason = "it left a link at $RACKBANK_OUTPUT, and not a file"
        raise OperationError(reason, is_permanent=True)
    try:
        file = remote.open_regular(path)
    except (FileNotFoundError, OperationError):
        raise OperationError("it left no file at $RACKBANK_OUTPUT", is_permanent=True) from None
    denied = ~os.fstat(file.fileno()).st_mode & 0o066
    os.umask(denied | (denied & 0o044) >> 2)
    return file


def _on_timeout(*_: object) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_REPLY_TIMEOUT_S)
    raise TimeoutError
