"""Two ways for a program to get leases: a `Request`, as in YARN, or a `Framework`, as in Mesos."""

import os
import sys
from collections import deque
from dataclasses import dataclass, field

from rackbank.clients.work import arguments
from rackbank.clients.work.arguments import Duration, Memory, Names, check_integer, check_seconds
from rackbank.clients.work.leases import Lease, LeaseOwner
from rackbank.common.aliases import Json, PathLike
from rackbank.common.errors import BadInput
from rackbank.scheduling.limits import LEASES_MAX, LEASES_PER_NODE_MAX, NAME_CHARS_MAX
from rackbank.scheduling.resources import Resources

LIFETIME_S = 30.0
OFFERS_MAX = 16
"""The most offers that one framework has at a time."""
_ACCEPT_TIMEOUT_S = 15.0
"""How long `Offer.accept` waits for its leases."""


class Request(LeaseOwner):
    """A standing request for `count` leases. A lease that is lost is replaced.

    The keywords are those of `Jobs.submit`. If this program dies, its leases expire after
    `lifetime` seconds. A request that can never be met raises `BadInput` at once.
    """

    _listed_as = ""
    """Its name in `rackbank jobs`, if not the program's."""

    def __init__(
        self,
        service_class: str,
        count: int = 1,
        *,
        cpus: float | None = None,
        memory: Memory | None = None,
        together: bool = False,
        prefer: Names = (),
        only: Names = (),
        labels: Names = (),
        lifetime: Duration = LIFETIME_S,
        folder: PathLike | None = None,
    ) -> None:
        size = arguments.check_size(cpus, memory)
        need = arguments.resource_request(service_class, size, prefer, only, labels, together)
        self._untaken: deque[Lease] = deque()
        terms = _terms(need, count, lifetime, is_framework=False)
        super().__init__(folder, terms | {"name": self._listed_as or terms["name"]})

    @property
    def count(self) -> int:
        return self._count

    def take(self, timeout: Duration | None = None) -> Lease:
        """Returns the next lease that is granted; or raises `TimeoutError`, with the reason."""

        def first() -> Lease | None:
            while self._untaken and self._untaken[0].ended:
                self._untaken.popleft()
            return self._untaken[0] if self._untaken else None

        with self._session.lock:
            if self._session.wait_for(first, arguments.timeout_seconds(timeout)) is None:
                raise TimeoutError(f"no lease came: {self.reason or 'none is due yet'}")
            return self._untaken.popleft()

    def scale(self, count: int) -> None:
        """Changes the total number of leases wanted. Existing leases stay until released."""
        with self._session.lock:
            self._count = check_integer("count", count, 0, LEASES_MAX)
            self._session.update(count=count)

    def _on_granted(self, lease: Lease) -> None:
        self._untaken.append(lease)


@dataclass(frozen=True)
class Offer:
    """The free CPUs and memory of one node, offered to a framework until `offer_timeout` passes."""

    id: str
    node: str
    location: str
    labels: tuple[str, ...]
    cpus: float
    memory: int
    _framework: "Framework" = field(repr=False, compare=False)

    def accept(
        self,
        count: int = 1,
        *,
        cpus: float | None = None,
        memory: Memory | None = None,
        refuse: Duration = 0.0,
    ) -> list[Lease]:
        """Takes `count` leases, by default of the framework's size; none if the offer has expired.

        The rest of the offer is returned, and this node isn't offered again for `refuse` seconds.
        """
        size = arguments.check_size(cpus, memory, self._framework._session.size)
        offered = Resources(round(1000 * self.cpus), self.memory)
        if not size.times(check_integer("count", count, 1, LEASES_PER_NODE_MAX)).fits(offered):
            raise BadInput(f"{count} × {size} is more than the offer of {offered}; take less")
        return self._framework._answer_offer(self, [size] * count, refuse)

    def decline(self, refuse: Duration = 5.0) -> None:
        """Returns the offer. This node isn't offered again for `refuse` seconds."""
        self._framework._answer_offer(self, [], refuse)


class Framework(LeaseOwner):
    """A program's registration for offers of free resources, which it accepts or declines.

    Frameworks get offers in fair order. The keywords are filters: a node is offered only if it has
    at least `cpus` and `memory` free, has all the `labels`, and is among the places in `only`.
    """

    def __init__(
        self,
        service_class: str,
        *,
        cpus: float | None = None,
        memory: Memory | None = None,
        prefer: Names = (),
        only: Names = (),
        labels: Names = (),
        lifetime: Duration = LIFETIME_S,
        folder: PathLike | None = None,
    ) -> None:
        size = arguments.check_size(cpus, memory)
        need = arguments.resource_request(service_class, size, prefer, only, labels, together=False)
        self._offers: dict[str, Offer | None] = {}
        """The open offers by id. The value is None once `next_offer` has returned the offer."""
        self._accepting: dict[str, list[Lease] | None] = {}
        """By offer, the leases granted so far to a waiting `accept`; None if it was refused."""
        super().__init__(folder, _terms(need, OFFERS_MAX, lifetime, is_framework=True))

    def next_offer(self, timeout: Duration | None = None) -> Offer:
        """Waits for an offer; or raises `TimeoutError`, with the reason."""
        with self._session.lock:
            offer = self._session.wait_for(
                lambda: next(filter(None, self._offers.values()), None),
                arguments.timeout_seconds(timeout),
            )
            if offer is None:
                raise TimeoutError(f"no offer came: {self.reason or 'none is due yet'}")
            self._offers[offer.id] = None
            return offer

    def suppress(self) -> None:
        """Returns all open offers, and stops new ones until `revive`."""
        self._set_offer_limit(0)

    def revive(self) -> None:
        """Resumes offers after `suppress`."""
        self._set_offer_limit(OFFERS_MAX)

    def _set_offer_limit(self, count: int) -> None:
        with self._session.lock:
            self._count = count
            self._offers = self._offers if count else dict.fromkeys(self._offers)
            self._session.update(count=count)

    def _answer_offer(self, offer: Offer, sizes: list[Resources], refuse: Duration) -> list[Lease]:
        session, choice = self._session, (sizes, check_seconds("refuse", refuse, 0))
        with session.lock:
            granted: list[Lease] = []
            self._accepting[offer.id] = granted
            try:
                session.update(choices={offer.id: choice})
                session.wait_for(
                    lambda: self._accepting[offer.id] is None or len(granted) >= len(sizes),
                    _ACCEPT_TIMEOUT_S,
                )
            finally:
                del self._accepting[offer.id]
            return granted

    def _on_granted(self, lease: Lease) -> None:
        if (granted := self._accepting.get(lease.id.rpartition("-")[0])) is None:
            lease.release()  # Nobody waits for it any more.
        else:
            granted.append(lease)

    def _on_reply(self, reply: Json) -> None:
        for notice in reply["notices"]:
            for offer in notice["offers"] if notice["kind"] == "refused" else ():
                if offer in self._accepting:
                    self._accepting[offer] = None
        self._offers = {
            each["id"]: self._offers.get(each["id"], self._offer_of(each) if self._count else None)
            for each in reply["offers"]
        }

    def _offer_of(self, fields: Json) -> Offer:
        place = fields["node"], fields["location"], tuple(fields["labels"])
        return Offer(fields["id"], *place, fields["size"][0] / 1000, fields["size"][1], self)


def _terms(need: Json, count: int, lifetime: Duration, *, is_framework: bool) -> Json:
    """The fields of the request that opens a session."""
    program = os.fsencode(sys.argv[0] if sys.argv else "").rpartition(b"/")[2]
    program = program if program.strip(b"-c") else b"python"
    return {
        "need": need,
        "count": check_integer("count", count, 0, LEASES_MAX),
        "lifetime_s": check_seconds("lifetime", lifetime, 5, 86400),
        "is_framework": is_framework,
        "name": program.decode(errors="replace")[:NAME_CHARS_MAX],
    }
