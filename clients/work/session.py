"""The session between a user's program and the local agent that renews the program's leases.

The program has all the state that matters. If the agent restarts, the session is opened again at a
later epoch, and the program sends its desired state again.
"""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol, TypeVar

from rackbank.agents.network.local_client import ask_about_jobs
from rackbank.common.aliases import Json
from rackbank.common.errors import Failure, RackbankError
from rackbank.scheduling.resources import Resources

_RETRY_S = 0.2

Value = TypeVar("Value")


class SessionListener(Protocol):
    """What a session needs from the owner of its leases. Each method is called under the lock."""

    def on_reply(self, reply: Json) -> None: ...

    def desired_state(self) -> Json:
        """Everything that the owner has requested and not yet got, as the fields of an update."""

    def on_close(self, reason: str) -> None: ...


class AgentSession:
    """An open request for leases at a local agent. A background thread polls it for changes."""

    def __init__(self, folder: Path, terms: Json, listener: SessionListener) -> None:
        self._folder, self._terms, self._listener = folder, terms, listener
        self._token, self._epoch, self._handled = secrets.token_hex(8), 0, 0
        self._needs_resync = False
        """Whether the agent may have missed an update."""
        self.lock = threading.Condition()
        """Guards the listener's state too, and is notified after each reply."""
        self.ended: str | None = None
        """Why the session ended, or None while it is open."""
        self._open()

    def start(self) -> None:
        threading.Thread(target=self._run, name="rackbank leases", daemon=True).start()

    def update(self, **fields: object) -> None:
        """Sends changes to the agent. If it is down, the desired state is sent when it is back."""
        with self.lock:
            if self.ended:
                return
            try:
                self._needs_resync |= bool(self._ask("Steer", **fields))
            except Failure:
                self._needs_resync = True

    def wait_for(self, ready: Callable[[], Value | None], timeout: float | None) -> Value | None:
        """Returns the first true value of `ready`, or None on timeout. Raises once closed."""
        with self.lock:
            found = self.lock.wait_for(lambda: ready() or self.ended, timeout)
            if self.ended and found is self.ended:
                raise Failure(self.ended)
            return ready() if found else None

    def close(self, reason: str = "the request was closed") -> None:
        with self.lock:
            if self.ended is None:
                self.ended = reason
                with contextlib.suppress(RackbankError):  # Then the leases expire.
                    self._ask("Steer", close=True)
                self._listener.on_close(reason)
                self.lock.notify_all()

    def _ask(self, request: str, **fields: object) -> Json:
        return ask_about_jobs(self._folder, request, self._member, token=self._token, **fields)

    def _open(self) -> None:
        self._epoch += 1
        terms = self._terms | {"token": self._token, "epoch": self._epoch}
        opened = ask_about_jobs(self._folder, "Open", None, **terms)
        self.size, self.address = Resources(*opened["size"]), str(opened["address"])
        self._member: str = opened["member"]
        self._terms["need"]["size"], self._handled = self.size, 0

    def _run(self) -> None:
        try:
            self._keep_polling()
        except BaseException as error:  # Otherwise, threads in `wait_for` would wait for ever.
            self.close(f"the thread that renews its leases failed: {error!r}")

    def _keep_polling(self) -> None:
        answered_at = time.monotonic()
        while self.ended is None:
            try:
                self._poll()
                answered_at = time.monotonic()
            except RackbankError as error:
                if time.monotonic() - answered_at > self._terms["lifetime_s"]:
                    self.close(f"its leases expired: {error}")
                time.sleep(_RETRY_S)

    def _poll(self) -> None:
        try:
            reply = self._ask("Poll", handled=self._handled)
        except RackbankError:
            reply = {"unknown": True}
        with self.lock:
            if self.ended:
                return
            if "unknown" in reply:
                self._terms["count"] = self._listener.desired_state()["count"]
                self._open()
                self._needs_resync = True
                return
            self._handled += len(reply["notices"])
            self._listener.on_reply(reply)
            if self._needs_resync and reply["leases"] is not None:
                self._needs_resync = False
                self.update(**self._listener.desired_state())
            self.lock.notify_all()
