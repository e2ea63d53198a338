"""Keeps named commands running, each in a lease of its own. One that ends is started again."""

import contextlib
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from rackbank.clients.work.jobs import Output
from rackbank.clients.work.leases import Lease, Task
from rackbank.clients.work.masters import Request
from rackbank.topology.inputs import RackbankError

LOG_BYTES_MAX = 64 << 10
FALSE_STARTS_MAX = 3
FALSE_START_S = 20.0
"""A command that fails this soon, so many times in a row, is given up."""

_log = logging.getLogger("rackbank")


@dataclass(eq=False)
class _Hand:
    name: str
    command: Sequence[str]
    environment: Mapping[str, str]
    lease: Lease | None = None
    false_starts: int = 0
    log: bytearray = field(default_factory=bytearray)

    @property
    def is_wanted(self) -> bool:
        return self.false_starts < FALSE_STARTS_MAX


class Crew:
    def __init__(self, request: Request, on_lost: Callable[[str], None]) -> None:
        self._on_lost = on_lost
        self._request, self._lock = request, request._session.lock
        self._hands: dict[str, _Hand] = {}
        self._trouble = ""
        threading.Thread(target=self._keep_placing, name="rackbank crew", daemon=True).start()

    @property
    def reason(self) -> str:
        return self._trouble or self._request.reason

    def logs(self) -> dict[str, str]:
        with self._lock:
            return {name: hand.log.decode(errors="replace") for name, hand in self._hands.items()}

    def add(self, name: str, command: Sequence[str], environment: Mapping[str, str]) -> None:
        with self._lock:
            self._hands[name] = _Hand(name, command, environment)
            self._rescale()

    def remove(self, name: str) -> None:
        with self._lock:
            if (hand := self._hands.pop(name, None)) and hand.lease:
                hand.lease.release()
            self._rescale()

    def close(self) -> None:
        with self._lock:
            self._hands.clear()
            self._request.close()

    def _rescale(self) -> None:
        self._request.scale(sum(hand.is_wanted for hand in self._hands.values()))

    def _keep_placing(self) -> None:
        with contextlib.suppress(RackbankError), self._lock:  # It ends when the request does.
            while True:
                self._place(self._request.take())

    def _place(self, lease: Lease) -> None:
        idle = (hand for hand in self._hands.values() if hand.is_wanted and not hand.lease)
        if (hand := next(idle, None)) is None:
            lease.release(replace=True)
            return
        hand.lease = lease
        keep = partial(_keep, hand)
        task = lease.run(hand.command, environment=hand.environment, on_output=keep, unchecked=True)
        task.add_done_callback(lambda _: self._on_end(hand, task))

    def _on_end(self, hand: _Hand, task: Task) -> None:
        result, hand.lease = task.result(), None
        if self._hands.get(hand.name) is not hand:
            return
        if result.outcome == "lost":
            self._on_lost(hand.name)
        is_own_fault = result.outcome in ("exited", "not_started", "out_of_memory")
        is_false_start = is_own_fault and not result.succeeded and result.seconds < FALSE_START_S
        hand.false_starts = hand.false_starts + 1 if is_false_start else 0
        if not hand.is_wanted:
            last = hand.log.decode(errors="replace").strip().rpartition("\n")[2]
            self._trouble = f"worker {hand.name} on {result.node} {result.text}; {last}"
            _log.error("%s. It isn't started again.", self._trouble.removesuffix("; "))
        self._rescale()
        task.lease.release(replace=True)


def _keep(hand: _Hand, output: Output) -> None:
    hand.log += output.data
    del hand.log[:-LOG_BYTES_MAX]
