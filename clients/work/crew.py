"""Keeps named commands running, each in a lease of its own. One that ends is started again."""

import contextlib
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from rackbank.clients.work.jobs import Output
from rackbank.clients.work.leases import Lease, Task
from rackbank.clients.work.masters import Request
from rackbank.topology.text.inputs import BadInput, Failure

LOG_BYTES_MAX = 64 << 10
FALSE_START_S = 20.0
"""After a command ends this soon by itself, it rests: for twice as long each time in a row."""
REST_S_MIN, REST_S_MAX = 0.5, 60.0

_log = logging.getLogger("rackbank")


@dataclass(eq=False)
class _Hand:
    name: str
    command: Sequence[str]
    environment: Mapping[str, str]
    lease: Lease | None = None
    is_resting: bool = False
    rest_s: float = 0.0
    trouble: str = ""
    log: bytearray = field(default_factory=bytearray)


class Crew:
    def __init__(self, request: Request, on_lost: Callable[[str], None]) -> None:
        self._request, self._lock, self._on_lost = request, request._session.lock, on_lost
        self._directory = Path.cwd()
        self._hands: dict[str, _Hand] = {}
        threading.Thread(target=self._keep_placing, name="rackbank crew", daemon=True).start()

    @property
    def reason(self) -> str:
        with self._lock:
            troubles = (hand.trouble for hand in self._hands.values() if hand.is_resting)
            return next(troubles, self._request._session.ended or self._request.reason)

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
        self._request.scale(sum(not hand.is_resting for hand in self._hands.values()))

    def _keep_placing(self) -> None:
        with contextlib.suppress(Failure), self._lock:  # It ends when the request does.
            while True:
                self._place(self._request.take())

    def _place(self, lease: Lease) -> None:
        idle = (hand for hand in self._hands.values() if not (hand.is_resting or hand.lease))
        if (hand := next(idle, None)) is None:
            lease.release(replace=True)
            return
        try:
            task = lease.run(
                hand.command,
                environment=hand.environment,
                directory=self._directory,
                on_output=partial(_keep, hand),
                unchecked=True,
            )
        except BadInput as error:
            self._rest(hand, f"worker {hand.name} couldn't start: {error}")
            lease.release(replace=True)
        else:
            hand.lease = lease
            task.add_done_callback(lambda _: self._on_end(hand, task))

    def _on_end(self, hand: _Hand, task: Task) -> None:
        result, hand.lease = task.result(), None
        if self._hands.get(hand.name) is not hand or self._request._session.ended:
            return
        if result.outcome == "lost":
            self._on_lost(hand.name)
        if result.outcome in ("lost", "preempted") or result.seconds >= FALSE_START_S:
            hand.rest_s = 0.0
        else:
            said = hand.log.decode(errors="replace").strip().rpartition("\n")[2]
            words = f": {said}" if said and result.outcome == "exited" and result.code else ""
            self._rest(hand, f"worker {hand.name} on {result.node} {result.text}{words}")
        task.lease.release(replace=True)

    def _rest(self, hand: _Hand, trouble: str) -> None:
        def wake() -> None:
            with self._lock:
                hand.is_resting = False
                self._rescale()

        if hand.rest_s:
            _log.warning("%s; it will be started again", trouble)
        hand.rest_s = min(max(REST_S_MIN, 2 * hand.rest_s), REST_S_MAX)
        hand.is_resting, hand.trouble = True, trouble
        self._rescale()
        timer = threading.Timer(hand.rest_s, wake)
        timer.daemon = True
        timer.start()


def _keep(hand: _Hand, output: Output) -> None:
    hand.log += output.data
    del hand.log[:-LOG_BYTES_MAX]
