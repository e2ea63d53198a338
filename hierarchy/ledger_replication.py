"""Replicates the root's ledger of past use to its successors, and to their disks and its own.

The root sends each successor the accounts that have changed. Any member that has a ledger offers
all of it to each new root, which merges it (see `banking/ledger.py`). That one step serves a root
that had no copy, a restart of every member, and the end of a partition.
"""

import itertools
import math
import zlib
from dataclasses import dataclass

from rackbank.banking.water_filling import clamp
from rackbank.common.rpc import Coroutine, ErrorReply
from rackbank.hierarchy.documents.store import DocumentStore
from rackbank.hierarchy.rpc import Call
from rackbank.hierarchy.settings import MemberClock
from rackbank.hierarchy.tree.children import LINGER_PERIODS
from rackbank.hierarchy.tree.membership import Membership
from rackbank.hierarchy.tree.view import TreeView
from rackbank.hierarchy.wire.messages import SUCCESSORS_MAX
from rackbank.hierarchy.wire.requests import ACCOUNTS_PER_PUSH, Done, PushLedger, StoredLedger
from rackbank.policy.classes import TOP, Policy

COPY_PART, COPY_S = 0.01, (1.0, 15.0)
STORE_PART, STORE_S = 0.05, (2.0, 60.0)
"""The time between copies, and between writes: this part of the policy's shortest `half_life` or
`max_over`, within this range."""
ACCOUNTS_PER_S = 200
"""Many accounts are copied and written less often, so that neither costs more than this."""
RETRY_S = 10.0
HISTORY_HALF_LIFE_S_MIN = 3600.0
"""History is by the hour, so it says too little about a shorter `half_life`."""
FORMING_S = 5.0
"""A new root waits so long before it reads history, for the nodes to join."""


@dataclass(slots=True)
class _Receiver:
    """The ledger's serial as last sent to one successor or to disk, and when to send again."""

    serial: int = 0
    due_at: float = 0.0


class LedgerReplicator:
    """Copies, offers and stores one member's `PastUseLedger`."""

    def __init__(
        self,
        view: TreeView,
        clock: MemberClock,
        documents: DocumentStore,
        membership: Membership,
        stored: StoredLedger | None,
    ) -> None:
        self._view, self._clock, self._documents = view, clock, documents
        self._membership, self._ledger, self._loaded = membership, membership.ledger, stored
        self._successors: dict[tuple[str, int], _Receiver] = {}
        """By address and incarnation, since one that has restarted may have lost its disk."""
        self._root: object = None
        self._offer_at = self._root_since = math.inf
        self._disk = _Receiver()
        self._policy: Policy | None = None
        self._shortest_s = math.inf
        self._half_lives: set[tuple[str, float]] = set()
        """Each table that has a `half_life`, with that."""
        self._unread: set[float] = set()
        """The half-lives for which the root has yet to read history."""
        self._read_at = 0.0
        self._had_accounts = False
        """As of the last period, and so before a new root has booked anything."""

    def start(self) -> None:
        """Takes up the stored ledger, aged by the time for which the member was down."""
        if stored := self._loaded:
            down_s = max(0.0, self._wall_now() - stored.saved_at)
            self._ledger.merge(stored.rows, self._clock.now - down_s)
            self._ledger.prune(self._clock.now)
            self._loaded, self._disk.serial = None, self._ledger.serial
        self._follow_policy()
        self._unread.clear()
        self._had_accounts = bool(self._ledger.accounts)

    def due_coroutines(self) -> list[Coroutine[None]]:
        """The copies, the offer and the write that are due. Called once a period."""
        membership, now, serial = self._membership, self._clock.now, self._ledger.serial
        seat, address = membership.seats.get(0), membership.manager_of(0)
        root = address, self._view.ancestors.highest_term(0), membership.uplink
        self._follow_policy()
        self._set_root_key(seat.term if seat else None)
        if root != self._root:
            self._root, self._read_at = root, now + FORMING_S
            self._offer_at = now if self._ledger.accounts else math.inf
            if seat and not self._had_accounts:
                self._unread |= {half_life for _, half_life in self._half_lives}
        self._had_accounts, due = bool(self._ledger.accounts), []
        if membership.uplink:
            self._unread.clear()
        elif seat and self._unread and now >= self._read_at:
            due.append(self._read_history())
        if not serial:
            return due
        if address and membership.uplink and now >= self._offer_at:
            due.append(self._offer(address))
        keys = self._next_in_line() if seat else []
        self._successors = {key: self._successors.get(key) or _Receiver() for key in keys}
        for (successor, _), receiver in self._successors.items():
            if receiver.serial < serial and now >= receiver.due_at:
                due.append(self._copy(successor, receiver))
        if self._disk.serial < serial and now >= self._disk.due_at:
            due.append(self._store())
        return due

    def on_push(self, push: PushLedger) -> Done | ErrorReply:
        if push.is_offer and 0 not in self._membership.seats:
            return ErrorReply("this member isn't the root")
        self._ledger.merge(push.rows, self._clock.now, bridge=push.is_offer)
        return Done()

    def unsaved(self) -> StoredLedger | None:
        """The ledger as it is stored, if it has changed since the last write."""
        if self._disk.serial == self._ledger.serial:
            return None
        self._ledger.prune(self._clock.now)
        return StoredLedger(self._wall_now(), self._ledger.rows(self._clock.now))

    def _set_root_key(self, term: int | None) -> None:
        """Sets the key under which this member books usage as the root (`PastUseLedger.root`).

        It stays 0 at first, while each side of a partition still counts the other's last reports.
        Two roots may have the same term, so the key also has a hash of the member's name.
        """
        now, linger_s = self._clock.now, LINGER_PERIODS * self._view.settings.period_s
        self._root_since = math.inf if term is None else min(self._root_since, now)
        name_hash = zlib.crc32(self._view.member.name.encode()) & 0xFFFF
        self._ledger.root = (
            term << 16 | name_hash if term and now - self._root_since >= linger_s else 0
        )

    def _next_in_line(self) -> list[tuple[str, int]]:
        """The successors of the root's seat, then of its lower seats: a cluster of one rack has
        only the rack's."""
        seats = sorted(self._membership.seats.values(), key=lambda seat: seat.depth)
        children = (seat.children.by_address.get(a) for seat in seats for a in seat.info.successors)
        return [(c.member.address, c.member.incarnation) for c in children if c][:SUCCESSORS_MAX]

    def _offer(self, root: str) -> Coroutine[None]:
        self._offer_at = math.inf
        self._ledger.prune(self._clock.now)
        if (yield from self._push(root, 0, is_offer=True)) is None:
            self._offer_at = min(self._offer_at, self._clock.now + RETRY_S)

    def _copy(self, successor: str, receiver: _Receiver) -> Coroutine[None]:
        serial, receiver.due_at = self._ledger.serial, math.inf
        if (count := (yield from self._push(successor, receiver.serial))) is None:
            receiver.due_at = self._clock.now + RETRY_S
        else:
            receiver.serial, receiver.due_at = serial, self._next_at(COPY_PART, COPY_S, count)

    def _push(self, address: str, since: int, *, is_offer: bool = False) -> Coroutine[int | None]:
        """Returns how many accounts were sent, or None if not all arrived."""
        taken_at, rows = self._clock.now, self._ledger.rows(self._clock.now, since)
        rest = iter(rows.items())
        while page := [*itertools.islice(rest, ACCOUNTS_PER_PUSH)]:
            late_s = self._clock.now - taken_at
            aged = {name: (row[0] + late_s, *row[1:]) for name, row in page}
            if not isinstance((yield Call(address, PushLedger(aged, is_offer))), Done):
                return None
        return len(rows)

    def _store(self) -> Coroutine[None]:
        serial, self._disk.due_at = self._ledger.serial, math.inf
        if isinstance((yield self.unsaved()), Done):
            self._disk.serial = serial
        self._disk.due_at = self._next_at(STORE_PART, STORE_S, len(self._ledger.accounts))

    def _read_history(self) -> Coroutine[None]:
        unread, self._unread = self._unread, set()
        if half_lives := sorted(each for each in unread if each >= HISTORY_HALF_LIFE_S_MIN):
            try:  # Few members ever need it.
                from rackbank.hierarchy.ledger_history import read_history
            except OSError:  # Out of descriptors, most likely. A later period tries again.
                self._unread |= unread
                return
            rows = yield from read_history(self._view, self._documents.policy, half_lives)
            self._ledger.merge(rows, self._clock.now)

    def _follow_policy(self) -> None:
        if (policy := self._documents.policy) is self._policy:
            return
        self._policy, tables, before = policy, policy.tables, self._half_lives
        self._half_lives = {(n, s) for n in (TOP, *tables) if (s := policy.half_life(n))}
        self._unread |= {half_life for _, half_life in self._half_lives - before}
        durations = [s for _, s in self._half_lives] + [each.max_over for each in tables.values()]
        self._shortest_s = min(filter(None, durations), default=math.inf)

    def _next_at(self, part: float, range_s: tuple[float, float], accounts: int) -> float:
        wait_s = max(part * self._shortest_s, accounts / ACCOUNTS_PER_S)
        return self._clock.now + clamp(wait_s, *range_s)

    def _wall_now(self) -> float:
        return self._clock.now if self._clock.wall_now is None else self._clock.wall_now
