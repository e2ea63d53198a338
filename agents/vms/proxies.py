"""The agent's end of each proxy, and of a launcher's first words."""

import contextlib
import json
import socket
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Any

import trio

from rackbank.agents.jobs.spawning import Spawner
from rackbank.agents.jobs.staging import Failed
from rackbank.agents.network.serving import BROKEN
from rackbank.common.serialization import as_dict
from rackbank.scheduling.wire.vms import Vm

PROXIES_PER_USER_MAX = 32
ERRAND_S = 60.0
_LINE_BYTES_MAX = 1 << 20


def terms_of(vm: Vm, chore: str, **more: object) -> dict[str, object]:
    return {"vm": as_dict(vm), "folder": vm.folder, "chore": chore, **more}


class Answerer:
    def __init__(self, stream: trio.SocketStream) -> None:
        self.stream, self._data = stream, b""

    async def outcome(self) -> Any:
        try:
            while b"\n" not in self._data and await self._receive():
                pass
            line, _, self._data = self._data.partition(b"\n")
            if "found" in (outcome := json.loads(line)):
                return outcome["found"]
            raise Failed(str(outcome["fault"]), is_lasting=bool(outcome["is_lasting"]))
        except (ValueError, TypeError, KeyError, RecursionError):
            raise Failed("the process that acts for its user ended") from None

    async def last_words(self) -> str:
        """Whatever else comes, within a moment."""
        with trio.move_on_after(1.0):
            while await self._receive():
                pass
        return " ".join(self._data.decode(errors="replace").split())

    async def _receive(self) -> bool:
        with contextlib.suppress(*BROKEN):
            if len(self._data) < _LINE_BYTES_MAX and (more := await self.stream.receive_some()):
                self._data += more
                return True
        return False


class VmProxies:
    """Each method raises `Failed` or `OSError`."""

    def __init__(self, spawner: Spawner) -> None:
        self._spawner = spawner
        self._places = defaultdict[int, trio.Semaphore](
            lambda: trio.Semaphore(PROXIES_PER_USER_MAX)
        )

    async def do(self, vm: Vm, chore: str, **more: object) -> Any:
        with trio.move_on_after(ERRAND_S):
            async with self.start(vm, chore, None, **more) as proxy:
                return await proxy.outcome()
        raise Failed(f"{vm.folder} doesn't answer")

    @contextlib.asynccontextmanager
    async def start(
        self, vm: Vm, chore: str, given: socket.socket | None = None, **more: object
    ) -> AsyncIterator[Answerer]:
        """`given` is passed on to it, and closed here."""
        async with self._places[vm.user.uid]:
            ours, theirs = socket.socketpair()
            with ours, theirs, given or contextlib.nullcontext():
                await self._spawner.spawn(vm.user, terms_of(vm, chore, **more), theirs)
                if given:
                    socket.send_fds(ours, [b"."], [given.fileno()])
                stream = trio.SocketStream(trio.socket.from_stdlib_socket(ours.dup()))
            async with stream:
                yield Answerer(stream)
