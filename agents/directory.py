"""A cache of the machine's user directory (NSS: files, LDAP, sssd), which never blocks its caller.

A directory server may hang, and a failure looks just like a name that doesn't exist. So look-ups
run in threads, and a name that was once given is kept, on disk too, until another replaces it.
The whole process shares one cache, `directory`.
"""

import contextlib
import ctypes
import grp
import math
import os
import pwd
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import trio

from rackbank.agents import json_files
from rackbank.agents.logs import log
from rackbank.agents.polling import Poller
from rackbank.policy.owners import Account, Owner

USERS_MAX = 20_000
"""The size of the cache. The user who was looked up longest ago is evicted."""
THREADS_MAX = 16
REFRESH_S = 300.0
RETRY_S_MAX = 20.0
"""A look-up that left a name missing is tried again after a second, and then ever less often."""
SLOW_S = 0.1
"""A look-up that takes longer no longer holds up the next, which gets a thread of its own."""
FIRST_ANSWER_S = 2.0
"""How long a request may wait for a user who has never been looked up."""
SAVE_S = 1.0
_FILES_S = 5.0
_LIBC = ctypes.CDLL(None)
_LOCAL_FILES = "/etc/passwd", "/etc/group"
_SERVICE_UIDS = range(61184, 65536)
"""systemd's dynamic users, and nobody."""


def look_up(uid: int, known: Owner | None) -> tuple[Owner, bool]:
    """Asks the directory, and fills its gaps from `known`. Also returns whether it had no gaps."""
    try:
        account = pwd.getpwuid(uid)
        gids = dict.fromkeys([account.pw_gid, *_group_ids(account.pw_name, account.pw_gid)])
    except (KeyError, OSError, OverflowError):
        return known or Owner(Account(uid), is_system=is_system_uid(uid)), False
    user = Account(uid, account.pw_name)
    before = dict(known.groups) if known and known.user == user else {}
    names = {gid: _group_name(gid) for gid in gids | before}
    # An outage also shortens the list of groups. It can't add to it, or name what it left out.
    is_outage = gids.keys() <= before.keys()
    kept = [gid for gid in names if gid in gids or (is_outage and before[gid] and not names[gid])]
    groups = tuple(Account(gid, names[gid] or before.get(gid, "")) for gid in kept)
    return Owner(user, groups, is_system_uid(uid)), all(names[gid] for gid in kept)


def is_system_uid(uid: int) -> bool:
    """Whether an id is of the kind that is given to services. See login.defs(5)."""
    first = 1000
    with contextlib.suppress(OSError):
        if found := re.search(rb"^UID_MIN\s+([0-9]+)", Path("/etc/login.defs").read_bytes(), re.M):
            first = int(found[1])
    return uid < max(first, 1) or uid in _SERVICE_UIDS


def _group_ids(user: str, primary: int) -> list[int]:
    """Like `os.getgrouplist`, which stops every thread while it waits, and takes only UTF-8."""
    name, count = os.fsencode(user), ctypes.c_int(256)
    while True:
        gids = (ctypes.c_uint32 * count.value)()
        if _LIBC.getgrouplist(name, ctypes.c_uint32(primary), gids, ctypes.byref(count)) >= 0:
            return gids[: count.value]
        if count.value <= len(gids):  # Otherwise it has said how much room it needs.
            raise OSError("the user's groups can't be listed")


def _group_name(gid: int) -> str:
    try:
        return grp.getgrgid(gid).gr_name
    except (KeyError, OSError, OverflowError):
        return ""


@dataclass(slots=True)
class _Entry:
    """One user in the cache. It has no owner until the first look-up ends."""

    owner: Owner | None = None
    answered_at: float = -math.inf
    good_for_s: float = 0.0
    asked_at: float | None = None
    """When the look-up that is queued or running was asked for."""


@dataclass(frozen=True)
class _UsersFile:
    """The contents of `users.json`."""

    users: tuple[Owner, ...]


class UserDirectory:
    """The users and groups that this process has looked up. Any thread may use it."""

    def __init__(self, ask: Callable[[int, Owner | None], tuple[Owner, bool]] = look_up) -> None:
        self._ask, self._lock = ask, threading.Lock()
        self._entries: dict[int, _Entry] = {}
        self._queue: list[int] = []
        self._running: dict[int, float] = {}
        """When each thread began its look-up, by uid."""
        self._version = self._changes = self._saved_changes = 0
        self._files: tuple[float, list[int]] = -math.inf, []

    def owner(self, uid: int, max_age_s: float = REFRESH_S) -> Owner | None:
        """The user as last known, or None until the first answer. Starts a look-up if it is due."""
        now = time.monotonic()
        with self._lock:
            if (entry := self._entries.get(uid)) is None:
                if len(self._entries) >= USERS_MAX:
                    del self._entries[next(iter(self._entries))]
                entry = self._entries[uid] = _Entry()
            is_due = now - entry.answered_at >= min(max_age_s, entry.good_for_s)
            if is_due and entry.asked_at is None and len(self._queue) < USERS_MAX:
                entry.asked_at = now
                # Those who have no answer yet go first.
                self._queue.insert(0 if entry.owner else len(self._queue), uid)
            self._add_thread(now)
        return entry.owner

    async def current(self, uid: int) -> Owner | None:
        """Like `owner`, but gives a directory that works the time to answer afresh.

        The time runs from the start of the look-up, so one that hangs delays no later request.
        """
        known = self.owner(uid, max_age_s=0.0)
        entry = self._entries.get(uid, _Entry())
        asked_at, pause_s = entry.asked_at, 0.001
        while asked_at is not None and entry.asked_at == asked_at:
            if time.monotonic() - asked_at > (SLOW_S if known else FIRST_ANSWER_S):
                break
            await trio.sleep(pause_s := min(2 * pause_s, SLOW_S / 4))
            with self._lock:
                self._add_thread(time.monotonic())
        return entry.owner

    def is_awaited(self, uid: int) -> bool:
        """Whether a look-up of the user is under way, and is still likely to end soon."""
        asked_at = self._entries.get(uid, _Entry()).asked_at
        return asked_at is not None and time.monotonic() - asked_at < FIRST_ANSWER_S

    def is_confirmed(self, uid: int) -> bool:
        """Whether the directory has lately given all that `owner` says of a user."""
        entry = self._entries.get(uid, _Entry())
        return entry.good_for_s == REFRESH_S and time.monotonic() < entry.answered_at + REFRESH_S

    def named(self, name: str) -> Owner | None:
        """The user of this name who was looked up last. It asks the directory nothing."""
        with self._lock:
            owners = [entry.owner for entry in reversed(self._entries.values())]
        return next((each for each in owners if each and each.user.name == name), None)

    def version(self) -> int:
        """A number that rises when a cached user, /etc/passwd or /etc/group has changed."""
        now = time.monotonic()
        with self._lock:
            self._add_thread(now)
            if now - self._files[0] >= _FILES_S:
                before, self._files = self._files[1], (now, [*map(_changed_at, _LOCAL_FILES)])
                if before and before != self._files[1]:
                    self._version += 1
                    for entry in self._entries.values():
                        entry.good_for_s = 0.0
        return self._version

    def load(self, path: Path) -> None:
        """Loads the names that an earlier agent saved."""
        saved = json_files.load_or_set_aside(path, _UsersFile)
        with self._lock:
            for owner in saved.users[-USERS_MAX:] if saved else ():
                self._entries.setdefault(owner.user.id, _Entry(owner))

    def save(self, path: Path) -> None:
        """Writes the names to a file, if any has changed. It blocks."""
        with self._lock:
            changes, owners = self._changes, [entry.owner for entry in self._entries.values()]
        if changes == self._saved_changes:
            return
        users = [
            {"user": each.user, "groups": each.groups, "is_system": each.is_system}
            for each in owners
            if each and each.user.name
        ]
        try:
            json_files.save(path, {"users": users}, 0o600, compact=True)
            self._saved_changes = changes
        except OSError as error:
            log.warning("storing_failed", what="users' names", reason=str(error))

    async def save_on_change(self, path: Path, poller: Poller) -> None:
        while True:
            await poller.wait_for(lambda: self._changes != self._saved_changes)
            await trio.to_thread.run_sync(self.save, path)
            await trio.sleep(SAVE_S + len(self._entries) / 1000)

    def _add_thread(self, now: float) -> None:
        if not self._queue or len(self._running) >= THREADS_MAX:
            return
        # Half of the threads are kept for users of whom nothing is known.
        entry = self._entries.get(self._queue[-1])
        if entry and entry.owner and len(self._running) >= THREADS_MAX // 2:
            return
        if all(now - began_at > SLOW_S for began_at in self._running.values()):
            with contextlib.suppress(RuntimeError):  # The machine has no thread to spare just now.
                threading.Thread(target=self._work, args=[self._queue[-1]], daemon=True).start()
                self._running[self._queue.pop()] = now

    def _work(self, uid: int) -> None:
        while True:
            entry = self._entries.get(uid, _Entry())
            owner, is_whole = self._ask(uid, entry.owner)
            with self._lock:
                self._record(entry, owner, is_whole=is_whole)
                self._running.pop(uid, None)
                if not self._queue:
                    return
                self._running[uid := self._queue.pop()] = time.monotonic()

    def _record(self, entry: _Entry, owner: Owner, *, is_whole: bool) -> None:
        if owner != entry.owner:
            self._version += 1
            self._changes += bool(owner.user.name)
        retry_s = 2 * entry.good_for_s if 0 < entry.good_for_s <= RETRY_S_MAX else 1.0
        entry.good_for_s = REFRESH_S if is_whole else min(retry_s, RETRY_S_MAX)
        entry.owner, entry.answered_at, entry.asked_at = owner, time.monotonic(), None
        if self._entries.pop(owner.user.id, None):
            self._entries[owner.user.id] = entry


def _changed_at(path: str) -> int:
    try:
        return Path(path).stat().st_mtime_ns
    except OSError:
        return 0


directory = UserDirectory()
