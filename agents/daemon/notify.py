"""Tells systemd that the agent is ready, and then that it still runs. See sd_notify(3)."""

import math
import os

import trio

from rackbank.agents.daemon.logs import log

_BEATS_PER_DEADLINE = 3


class Notifier:
    def __init__(self) -> None:
        """Takes systemd's variables out of the environment, so that no child speaks for us."""
        address = os.environ.pop("NOTIFY_SOCKET", "")
        deadline_usec = os.environ.pop("WATCHDOG_USEC", "")
        watched_pid = os.environ.pop("WATCHDOG_PID", str(os.getpid()))
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._beat_s = math.inf
        if deadline_usec.isdecimal() and int(deadline_usec) and watched_pid == str(os.getpid()):
            self._beat_s = int(deadline_usec) / 1e6 / _BEATS_PER_DEADLINE

    async def run(self) -> None:
        """It shares the agent's one thread, so whatever hangs the agent stops the beat."""
        if not self._address:
            return
        with trio.socket.socket(trio.socket.AF_UNIX, trio.socket.SOCK_DGRAM) as channel:
            message = b"READY=1"
            while True:
                try:
                    await channel.sendto(message, self._address)
                except OSError as error:
                    log.warning("notifying_failed", reason=str(error))
                await trio.sleep(self._beat_s)
                message = b"WATCHDOG=1"
