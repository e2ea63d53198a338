"""A program's line to the local member that holds its leases. A thread keeps it open."""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol, TypeVar

from rackbank.agents.local.client import ask_about_jobs
from rackbank.common.aliases import Json
from rackbank.scheduling.resources import Size
from rackbank.topology.text.inputs import Failure, RackbankError

_RETRY_S = 0.2

Value = TypeVar("Value")


class Listener(Protocol):
    def hear(self, reply: Json) -> None: ...

    def wishes(self) -> Json:
        """All that it has asked for and not yet got, as the fields of a `Steer`."""

    def end(self, reason: str) -> None: ...


class Session:
    def __init__(self, folder: Path, terms: Json, listener: Listener) -> None:
        self._folder, self._terms, self._listener = folder, terms, listener
        self._token, self._epoch, self._handled = secrets.token_hex(8), 0, 0
        self._is_in_doubt = False
        self.lock = threading.Condition()
        """Guards the listener's state too."""
        self.ended: str | None = None
        self._open()

    def start(self) -> None:
        threading.Thread(target=self._listen, name="rackbank leases", daemon=True).start()

    def steer(self, **fields: object) -> None:
        """If the member is away, the listener's wishes are sent when it is back."""
        with self.lock:
            if self.ended:
                return
            try:
                self._is_in_doubt |= bool(self._ask("Steer", **fields))
            except Failure:
                self._is_in_doubt = True

    def wait_for(self, ready: Callable[[], Value | None], timeout: float | None) -> Value | None:
        with self.lock:
            found = self.lock.wait_for(lambda: ready() or self.ended, timeout)
            if self.ended and found is self.ended:
                raise Failure(self.ended)
            return ready() if found else None

    def close(self, reason: str = "the request was closed") -> None:
        with self.lock:
            if self.ended is None:
                self.ended = reason
                with contextlib.suppress(RackbankError):  # Then they expire.
                    self._ask("Steer", close=True)
                self._listener.end(reason)
                self.lock.notify_all()

    def _ask(self, request: str, **fields: object) -> Json:
        return ask_about_jobs(self._folder, request, self._member, token=self._token, **fields)

    def _open(self) -> None:
        self._epoch += 1
        terms = self._terms | {"token": self._token, "epoch": self._epoch}
        opened = ask_about_jobs(self._folder, "Open", None, **terms)
        self.size, self.address = Size(*opened["size"]), str(opened["address"])
        self._member: str = opened["member"]
        self._terms["need"]["size"], self._handled = self.size, 0

    def _listen(self) -> None:
        try:
            self._keep_polling()
        except BaseException as error:  # Or whoever waits on it would wait for ever.
            self.close(f"the thread that renews its leases failed: {error!r}")

    def _keep_polling(self) -> None:
        heard_at = time.monotonic()
        while self.ended is None:
            try:
                self._poll()
                heard_at = time.monotonic()
            except RackbankError as error:
                if time.monotonic() - heard_at > self._terms["lifetime_s"]:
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
                self._terms["count"] = self._listener.wishes()["count"]
                self._open()
                self._is_in_doubt = True
                return
            self._handled += len(reply["notices"])
            self._listener.hear(reply)
            if self._is_in_doubt and reply["leases"] is not None:
                self._is_in_doubt = False
                self.steer(**self._listener.wishes())
            self.lock.notify_all()
