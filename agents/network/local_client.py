"""The client end of the agent's Unix socket. Calls block.

Commands must start without pydantic, which the request classes need. So a caller names a request
by its tag and gives its fields as keywords, and the agent validates them.
"""

import contextlib
import json
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rackbank.agents.folders import short_path, socket_folders, socket_name
from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput, Failure, quoted, suggestion
from rackbank.topology.location import natural_sort_key, parse_member_name

GREETING_TIMEOUTS_S = (0.1, 1.0, 4.0)
"""The wait for a greeting on each pass over the local agents, so a stalled agent delays little."""
REPLY_TIMEOUT_S = 130.0
JOINING_TIMEOUT_S = 15.0
_SUBMIT_ADVICE = "the job may yet run, so see `rackbank jobs` before you submit it again"


class _Connection:
    """A connection to one local agent, with the greeting that the agent sent."""

    def __init__(self, path: Path, timeout_s: float) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._lines = self._socket.makefile("rb")
        try:
            self._socket.settimeout(timeout_s)
            with short_path(path) as address:
                self._socket.connect(address)
            self.greeting = self._receive()
        except BaseException:
            self.close()
            raise

    def request(self, message: dict[str, object]) -> Json:
        self._socket.settimeout(REPLY_TIMEOUT_S)
        self._socket.sendall(json.dumps(message, ensure_ascii=True).encode() + b"\n")
        return self._receive()

    def close(self) -> None:
        self._lines.close()
        self._socket.close()

    def _receive(self) -> Json:
        line = self._lines.readline()
        if not line.endswith(b"\n"):
            raise ConnectionResetError("it closed the connection")
        message: Json = json.loads(line)
        return message


def ask(
    folder: Path,
    request: str,
    *,
    member: str | None = None,
    node: bool = False,
    if_unanswered: str | None = None,
    **fields: object,
) -> Any:
    """Sends a request to the named local member, or to any. With `node`, it prefers one with CPUs.

    `if_unanswered` is the advice for a request that isn't safe to repeat.
    """
    with _connect(folder, member, "node" if node else "in_tree") as connection:
        try:
            reply = connection.request({"request": request, **fields})
        except OSError as error:
            name, advice = connection.greeting["name"], if_unanswered or "try again"
            raise Failure(f'member "{name}" didn\'t answer ({error}); {advice}') from None
    if "error" in reply:
        raise (BadInput if reply["bad_input"] else Failure)(reply["error"])
    return reply["data"]


def ask_about_jobs(folder: Path, request: str, member: str | None = None, **fields: object) -> Json:
    """Like `ask`, for a request about jobs, leases or VMs, whose fields may be bytes."""
    import base64  # Other commands start sooner without these two.

    import msgpack

    body = base64.b64encode(msgpack.packb((request, fields))).decode()
    advice = _SUBMIT_ADVICE if request == "Submit" else None
    answer = ask(folder, "Jobs", member=member, if_unanswered=advice, body=body)
    reply: Json = msgpack.unpackb(base64.b64decode(answer["body"]))
    return reply


def await_tree(folder: Path) -> None:
    """Waits for a local member to join the tree. Until then its documents may be stale."""
    deadline = time.monotonic() + JOINING_TIMEOUT_S
    while not ask(folder, "Ping")["in_tree"] and time.monotonic() < deadline:
        time.sleep(0.1)


def is_gone(member: Json) -> bool:
    """Whether an entry of `status` is dead or left. The wire's `GONE` would load pydantic."""
    return member["state"] in ("dead", "left")


@contextlib.contextmanager
def _connect(folder: Path, member: str | None, preferred: str) -> Iterator[_Connection]:
    """Connects to a local agent, if possible one whose greeting has `preferred` set."""
    paths = _sockets(folder, member)
    with contextlib.ExitStack() as opened:
        best = None
        for timeout_s in GREETING_TIMEOUTS_S:
            slow = []
            for path in paths:
                try:
                    connection = _Connection(path, timeout_s)
                except (TimeoutError, BlockingIOError, ConnectionResetError):
                    slow.append(path)
                    continue
                except OSError:  # Left behind by an agent that was killed.
                    continue
                opened.callback(connection.close)
                if best is None or connection.greeting[preferred]:
                    best = connection
                if best.greeting[preferred]:
                    break
            if not slow or (best and (best.greeting[preferred] or preferred == "in_tree")):
                break
            paths = slow
            time.sleep(timeout_s / 2)
        if best is None:
            who = f"member {quoted(member)} isn't" if member else f"no agent of {folder} is"
            raise Failure(
                f"{who} answering on this machine; start one with `rackbank install` or `agent`, "
                "or with `rackbank dev up` or `dev start`"
            )
        yield best


def _sockets(folder: Path, member: str | None) -> list[Path]:
    paths = [path for each in socket_folders(folder) for path in each.glob("*.sock")]
    paths.sort(key=lambda path: natural_sort_key(path.stem))
    if member is None:
        return paths
    named = [path for path in paths if path.name == socket_name(parse_member_name(member))]
    if paths and not named:
        remedy = suggestion(member, [path.stem for path in paths])
        raise BadInput(f"no member called {quoted(member)} runs on this machine; {remedy}")
    return named
