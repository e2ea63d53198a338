"""The protocol that keeps the root's directories, of jobs and of VMs, in step with the members.

The root stores nothing on disk. Each member sends it numbered sync messages, which list records
that have changed and ids that were dropped; a *whole* sync lists every record. The member's
heartbeat carries the serial of its last sync. If that isn't the serial that the root has reached,
the root is new or a sync was lost, and the root asks for a whole one. A long whole sync goes on in
the messages that follow it, and the root forgets no record until the last of those.
"""

import random
from collections.abc import Iterable


class SyncSender:
    """A member's end of one directory's sync. It numbers the messages."""

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self.serial = 0
        """The serial of the last sync, or 0 before the first."""

    def next_serial(self) -> int:
        # The first is random, so that a sync from before a restart is never taken for a new one.
        self.serial = (self.serial or self._rng.getrandbits(40)) + 1
        return self.serial


class SyncReceiver:
    """The root's end of one directory's sync. It tracks which records each member stores."""

    def __init__(self) -> None:
        self._serials: dict[str, int] = {}
        self._ids: dict[str, dict[str, None]] = {}
        """Thousands of strings take up to five times less memory as keys than in a set."""
        self._unlisted: dict[str, dict[str, None]] = {}
        """For each whole sync under way, the records that it has yet to confirm."""

    def serial_of(self, member: str) -> int:
        """The serial up to which no sync from the member was missed, or 0."""
        return self._serials.get(member, 0)

    def is_complete(self, member: str) -> bool:
        """Whether the member's last whole sync has been received to its end."""
        return bool(self.serial_of(member)) and member not in self._unlisted

    def apply(
        self,
        member: str,
        serial: int,
        ids: Iterable[str],
        dropped: Iterable[str],
        *,
        whole: bool,
        has_more: bool = False,
    ) -> list[str]:
        """Takes in one sync, and returns the ids of the records that the member no longer has."""
        stored, listed = self._ids.setdefault(member, {}), dict.fromkeys(ids)
        gone = {each for each in dropped if each in stored and each not in listed}
        if whole:
            self._unlisted[member] = stored.copy()
        for each in (*listed, *gone) if member in self._unlisted else ():
            self._unlisted[member].pop(each, None)
        if whole or self._serials.get(member) == serial - 1:
            self._serials[member] = serial
            gone.update(() if has_more else self._unlisted.pop(member, ()))
        stored |= listed
        for each in gone:
            del stored[each]
        return sorted(gone)
