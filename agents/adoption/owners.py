"""Whose processes a cgroup holds."""

import contextlib
import grp
import os
import pwd
import re
import threading
import time

from rackbank.agents.work.cgroup import Cgroup
from rackbank.banking.adoption.cgroups import Owner

SAMPLE_MAX = 16
LOOK_UP_S = 0.25
"""A directory server may hang. Until it answers, a user is known by number alone."""
KNOWN_S = 300.0
KNOWN_MAX = 10_000

_LOGINS = re.compile(r"user-([0-9]{1,10})\.slice")


def login_uid(name: str) -> int | None:
    """systemd keeps all of a user's logins in one slice."""
    return int(found[1]) if (found := _LOGINS.fullmatch(name)) else None


def uid_in(cgroup: Cgroup) -> int | None:
    """The one user beside root, as a server's first process stays root. None if there are more."""
    tids, uids = cgroup.thread_ids(), set[int]()
    for tid in tids[:: len(tids) // SAMPLE_MAX + 1]:
        with contextlib.suppress(OSError), open(f"/proc/{tid}/status", "rb") as status:  # noqa: PTH123
            uids.update(map(int, re.findall(rb"^Uid:\s+([0-9]+)", status.read(), re.M)))
    users = uids - {0} or uids
    return users.pop() if len(users) == 1 else None


class UserDirectory:
    def __init__(self) -> None:
        self._owners: dict[int, Owner] = {}
        self._asked_at: dict[int, float] = {}
        self._asking = threading.Thread()

    def owner(self, uid: int) -> Owner:
        now = time.monotonic()
        if now - self._asked_at.get(uid, -KNOWN_S) >= KNOWN_S and not self._asking.is_alive():
            if len(self._asked_at) >= KNOWN_MAX:
                self._asked_at, self._owners = {}, {}
            self._asked_at[uid] = now
            self._asking = threading.Thread(target=self._look_up, args=[uid], daemon=True)
            self._asking.start()
            self._asking.join(LOOK_UP_S)
        return self._owners.get(uid) or Owner((str(uid),), ())

    def _look_up(self, uid: int) -> None:
        with contextlib.suppress(KeyError, OSError, OverflowError):
            account = pwd.getpwuid(uid)
            groups = [*map(str, gids := os.getgrouplist(account.pw_name, account.pw_gid))]
            for gid in gids:
                with contextlib.suppress(KeyError):
                    groups.append(grp.getgrgid(gid).gr_name)
            self._owners[uid] = Owner((account.pw_name, str(uid)), tuple(groups))
