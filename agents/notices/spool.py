"""Keeps a node's notices on its disk, so that a restart neither loses nor repeats one."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import trio
from trio.to_thread import run_sync

from rackbank.agents import json_files
from rackbank.agents.logs import log
from rackbank.hierarchy.notices.messages import Channel, Notice

TAKEN_MAX = 6000
"""How many ids are remembered. That is one for each channel of each episode that may be open."""
SAVE_WAIT_S = 1.0
"""A disk that hangs must not make the root think that this node is gone."""


@dataclass(eq=False)
class QueuedNotice:
    """A notice that waits for its turn in one channel, and how often it has failed there."""

    channel: Channel
    notice: Notice
    taken_at: float
    """Unix seconds."""
    failures: int = 0

    @property
    def subject(self) -> tuple[object, ...]:
        """The key by which a later notice supersedes an earlier one.

        A max and past use begin the same kind of episode, and the root may know a uid only later.
        """
        notice, user = self.notice, self.notice.user or self.notice.uid
        return self.channel, user, notice.service_class, notice.reason == "memory"


@dataclass(frozen=True)
class _SpoolFile:
    """The schema of `notices.json`."""

    waiting: list[QueuedNotice] = field(default_factory=list)
    taken: list[tuple[Channel, str]] = field(default_factory=list)


class NoticeSpool:
    """The notices that have yet to be delivered, and the ids of the latest that were taken."""

    def __init__(self, path: Path, nursery: trio.Nursery) -> None:
        """Reads the file, so call it in a thread."""
        self._path, self._nursery = path, nursery
        stored = json_files.load_or_set_aside(path, _SpoolFile) or _SpoolFile()
        self.waiting = dict.fromkeys(stored.waiting)
        self._taken = dict.fromkeys(stored.taken)
        self._saving = trio.Lock()
        self._next_save: trio.Event | None = None

    def take(self, channel: Channel, notices: Sequence[Notice]) -> list[QueuedNotice]:
        """Adds the notices that weren't taken before, and returns them."""
        fresh = [each for each in notices if (channel, each.id) not in self._taken]
        self._taken.update(dict.fromkeys((channel, each.id) for each in fresh if each.id))
        for key in list(itertools.islice(self._taken, max(0, len(self._taken) - TAKEN_MAX))):
            del self._taken[key]
        queued = [QueuedNotice(channel, each, time.time()) for each in fresh]
        self.waiting.update(dict.fromkeys(queued))
        return queued

    def remove(self, queued: QueuedNotice) -> None:
        self.waiting.pop(queued, None)
        self.save_soon()

    async def save(self) -> None:
        with trio.move_on_after(SAVE_WAIT_S):
            await self.save_soon().wait()

    def save_soon(self) -> trio.Event:
        """Returns an event that is set after the write. Changes that come together share one."""
        if self._next_save is None:
            self._next_save = trio.Event()
            self._nursery.start_soon(self._write, self._next_save)
        return self._next_save

    async def _write(self, done: trio.Event) -> None:
        with trio.CancelScope(shield=True):  # An agent that stops must record what it has sent.
            async with self._saving:
                self._next_save = None
                content = {"waiting": [*self.waiting], "taken": [*self._taken]}
                try:
                    # Notices name commands that /proc may hide.
                    await run_sync(
                        lambda: json_files.save(self._path, content, 0o600, compact=True)
                    )
                except OSError as error:
                    log.warning("storing_failed", what="notices", reason=str(error))
        done.set()
