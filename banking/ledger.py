"""The ledger: what each class has used, for `half_life`, `max_over` and the debts under a `max`.

An account is brought up to date only when it is read or booked, so an idle class costs nothing.
Left alone, every amount in it falls as fast as it ever can. An old copy is therefore never above
the truth, and two ledgers merge by taking the larger of each amount: no usage counts twice, however
often and in whatever order copies arrive.

In a partition two roots book at once, and their usage must be added. So an account also says how
much of its decayed usage each of the latest roots booked, as a grow-only counter does. It says the
same of what was drawn from its token bucket since that was last full.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from rackbank.banking.water_filling import clamp

ACCOUNTS_MAX = 50_000
"""Beyond this many, the account that was booked longest ago is dropped."""
DEBT_S_MAX = 3600.0
"""A debt is at most this many seconds at the `max`."""
GAP_S_MAX = 150.0
"""A class that is busy before and after a gap up to this long is taken to have run throughout. That
covers the age of a copy or of the file, and a takeover or a restart."""
FORGOTTEN_CPU_S = 0.01
"""An account with less decayed usage than this, and nothing else in it, is dropped."""
ROOTS_MAX = 4
"""An account tells apart the usage that this many roots have booked."""

AccountRow = tuple[float, ...]
"""An account's fields, with its age in place of `at`, since members share no clock. After the first
eight come the keys and values of `by_root`, in turn; then two zeros and `drawn_by_root`, if any.
A reader ignores whatever follows two more zeros, so that a later release can add to the row."""


@dataclass(slots=True)
class UsageAccount:
    """One class's past use as of the time `at`, with its policy keys, which are 0 if unset."""

    at: float
    cpus: float = 0.0
    """What the class was using at that time."""
    half_life: float = 0.0
    cap: float = 0.0
    max_over: float = 0.0
    used: float = 0.0
    """The decayed usage, in CPU-seconds."""
    spent_s: float = 0.0
    """What the token bucket lacks, in seconds at the `max`. In that unit, the bucket stays as full
    as it was when the `max` changes, as one in percent does whenever a node comes or goes."""
    debt_s: float = 0.0
    """The overrun beyond the bucket, in the same unit."""
    by_root: dict[float, float] = field(default_factory=dict)
    """The part of `used` that each root booked. The dictionary is replaced, never changed."""
    drawn_by_root: dict[float, float] = field(default_factory=dict)
    """Likewise, the usage since the bucket was last full, in seconds at the `max`."""

    def run(self, seconds: float, cpus: float, exempt: float = 0.0, root: int = 0) -> None:
        """Advances by a time in which the class used `cpus`, of which `exempt` make no debt.

        `root` is the `PastUseLedger.root` that measured that, or 0 for an estimate.
        """
        self.at += seconds
        if self.half_life:
            rate = math.log(2) / self.half_life
            decayed = -math.expm1(-rate * seconds)
            self.used += (cpus / rate - self.used) * decayed
            if root or self.by_root:
                parts = {key: used * (1 - decayed) for key, used in self.by_root.items()}
                if root:
                    parts[root] = parts.get(root, 0.0) + cpus / rate * decayed
                self.by_root = _latest(parts)
        change_s = (cpus / self.cap - 1) * seconds if self.cap else -seconds
        if change_s > 0:
            taken_s = clamp(self.max_over - self.spent_s, 0.0, change_s)
            self.spent_s += taken_s
            change_s -= taken_s
        else:
            self.spent_s = max(0.0, self.spent_s + min(0.0, change_s + self.debt_s))
        exempt_s = exempt / self.cap * seconds if self.cap else 0.0
        self.debt_s = clamp(self.debt_s + change_s - exempt_s, 0.0, DEBT_S_MAX)
        if not self.spent_s:
            self.drawn_by_root = {}

    def note_drawn(self, root: int, cpu_s: float) -> None:
        """Records that a root has booked usage against the bucket, unless that is still full."""
        if root and self.spent_s and self.cap:
            drawn_s = self.drawn_by_root.get(root, 0.0) + cpu_s / self.cap
            self.drawn_by_root = _latest(self.drawn_by_root | {root: drawn_s})

    def catch_up(self, now: float, cpus: float = 0.0) -> None:
        """Advances over a time that nobody measured, after which the class is using `cpus`."""
        if (gap_s := now - self.at) > 0:
            debt_s, self.cpus = self.debt_s, min(self.cpus, cpus) if gap_s <= GAP_S_MAX else 0.0
            self.run(gap_s, self.cpus)
            self.debt_s = min(self.debt_s, debt_s)

    def as_of(self, now: float) -> "UsageAccount":
        """The account at a later time, if the class has been idle since."""
        if now - self.at < 1e-6:
            return self
        later = replace(self)
        later.catch_up(now)
        return later

    def merge(self, other: "UsageAccount") -> None:
        """Takes in another copy of the account, as of the same time."""
        both = _union(self.by_root, other.by_root)
        # What no root's part covers, such as usage from history, may be the other copy's parts.
        rest = min(e.used - sum(e.by_root.get(key, 0.0) for key in both) for e in (self, other))
        self.used, self.by_root = max(self.used, other.used, rest + sum(both.values())), both
        # Each copy lacks what only the other saw drawn. Adding that is right for the bucket that
        # has been in use for longer. The other may have refilled meanwhile, so take the lesser.
        drawn = _union(self.drawn_by_root, other.drawn_by_root)
        added_s = min(
            each.spent_s + sum(drawn[key] - each.drawn_by_root.get(key, 0.0) for key in drawn)
            for each in (self, other)
        )
        self.spent_s = max(self.spent_s, other.spent_s, min(added_s, self.max_over))
        self.debt_s, self.drawn_by_root = max(self.debt_s, other.debt_s), drawn

    def is_empty(self, now: float) -> bool:
        """Whether nothing is left in the account that is worth keeping."""
        age_s = max(0.0, now - self.at)
        used = self.used * 0.5 ** (age_s / self.half_life) if self.half_life else 0.0
        return used < FORGOTTEN_CPU_S and self.spent_s + self.debt_s <= age_s


def _latest(parts: dict[float, float]) -> dict[float, float]:
    return parts if len(parts) <= ROOTS_MAX else dict(sorted(parts.items())[-ROOTS_MAX:])


def _until_zero(pairs: Iterator[tuple[float, float]]) -> dict[float, float]:
    return dict(itertools.takewhile(lambda pair: pair[0], pairs))


def _union(ours: dict[float, float], theirs: dict[float, float]) -> dict[float, float]:
    return _latest({key: max(ours.get(key, 0), theirs.get(key, 0)) for key in ours | theirs})


class PastUseLedger:
    """The accounts of all classes, on the root or on a member that keeps a copy."""

    def __init__(self) -> None:
        self.accounts: dict[str, UsageAccount] = {}
        self.serial = 0
        """Rises with each change."""
        self.merges = 0
        self.root = 0
        """While this member is the root, its key in `by_root`. Later roots have higher keys."""
        self._serials: dict[str, int] = {}
        """The serial of each account's last change, the latest last."""

    def put(self, name: str, account: UsageAccount) -> None:
        """Records that an account is new or has changed."""
        self.serial += 1
        self._serials.pop(name, None)
        self.accounts[name], self._serials[name] = account, self.serial
        if len(self.accounts) > ACCOUNTS_MAX:
            self._drop(next(iter(self._serials)))

    def rows(self, now: float, since: int = 0) -> dict[str, AccountRow]:
        """The accounts that have changed after the serial `since`, the latest last."""
        rows = {}
        for name in reversed([*self._changed(since)]):
            each = self.accounts[name]
            settings = each.half_life, each.cap, each.max_over
            amounts = max(0.0, each.used), each.spent_s, each.debt_s
            drawn = [(0.0, 0.0), *each.drawn_by_root.items()] if each.drawn_by_root else []
            parts = itertools.chain(*each.by_root.items(), *drawn)
            rows[name] = max(0.0, now - each.at), each.cpus, *settings, *amounts, *parts
        return rows

    def merge(self, rows: Mapping[str, AccountRow], now: float, *, bridge: bool = False) -> None:
        """Takes in another ledger's rows, whose ages count back from `now`.

        With `bridge`, a class that both ledgers show as busy is taken to have run from the one time
        to the other. That is an estimate, so a routine copy must not be merged with it.
        """
        for name, row in rows.items():
            age_s, cpus, half_life, cap, max_over, used, spent_s, debt_s, *parts = row
            pairs = zip(parts[::2], parts[1::2], strict=False)
            by_root, drawn = _until_zero(pairs), _until_zero(pairs)
            settings = half_life, cap, max_over
            amounts = used, spent_s, debt_s
            newer = UsageAccount(now - age_s, cpus, *settings, *amounts, by_root, drawn)
            if older := self.accounts.get(name):
                if older.at > newer.at:
                    older, newer = newer, older
                older.half_life = newer.half_life = newer.half_life or older.half_life
                older.catch_up(newer.at, newer.cpus if bridge else 0.0)
                newer.merge(older)
            self.put(name, newer)
        self.merges += bool(rows)

    def prune(self, now: float) -> None:
        for name in [name for name, each in self.accounts.items() if each.is_empty(now)]:
            self._drop(name)

    def _changed(self, since: int) -> Iterator[str]:
        for name in reversed(self._serials):
            if self._serials[name] <= since:
                return
            yield name

    def _drop(self, name: str) -> None:
        del self.accounts[name], self._serials[name]
