"""The two ways to get leases: ask for them, as in YARN, or choose among offers, as in Mesos."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from rackbank.clients.work import asking
from rackbank.clients.work.asking import Duration, Memory, seconds, whole_number
from rackbank.clients.work.leases import Lease, Owner
from rackbank.common.aliases import Json, PathLike
from rackbank.scheduling.limits import LEASES_MAX, LEASES_PER_NODE_MAX
from rackbank.scheduling.resources import Size
from rackbank.topology.text.inputs import BadInput

LIFETIME_S = 30.0
OFFERS_MAX = 16
"""That one framework has at a time."""
_ACCEPTING_S = 15.0


class Request(Owner):
    """Asks for so many leases, and keeps that number: one that is lost is replaced.

    The keywords are those of `Jobs.submit`. Should this program die, its leases expire after
    `lifetime` seconds. A request that can never be met raises `BadInput` at once.
    """

    def __init__(
        self,
        service_class: str,
        count: int = 1,
        *,
        cpus: float | None = None,
        memory: Memory | None = None,
        together: bool = False,
        prefer: str | Iterable[str] = (),
        only: str | Iterable[str] = (),
        labels: str | Iterable[str] = (),
        lifetime: Duration = LIFETIME_S,
        folder: PathLike | None = None,
    ) -> None:
        size = asking.size_of(cpus, memory)
        need = asking.need_of(service_class, size, prefer, only, labels, together)
        self._untaken: deque[Lease] = deque()
        super().__init__(folder, _terms(need, count, lifetime, is_framework=False))

    @property
    def count(self) -> int:
        return self._count

    def take(self, timeout: Duration | None = None) -> Lease:
        """The next lease that it is granted. Raises `TimeoutError`, with the reason."""

        def first() -> Lease | None:
            while self._untaken and self._untaken[0].ended:
                self._untaken.popleft()
            return self._untaken[0] if self._untaken else None

        with self._session.lock:
            if self._session.wait_for(first, asking.timeout_s(timeout)) is None:
                raise TimeoutError(f"no lease came: {self.reason or 'none is due yet'}")
            return self._untaken.popleft()

    def scale(self, count: int) -> None:
        """Changes how many it wants in all. Leases that it has stay until they are released."""
        with self._session.lock:
            self._count = whole_number("count", count, 0, LEASES_MAX)
            self._session.steer(count=count)

    def _on_granted(self, lease: Lease) -> None:
        self._untaken.append(lease)


@dataclass(frozen=True)
class Offer:
    """All that is free on one node. Unanswered, it expires after the policy's `offer_timeout`."""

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
        """Takes leases, by default of the framework's size; none, if the offer has expired.

        The rest goes back, and this node isn't offered again for `refuse` seconds.
        """
        asked, least = asking.size_of(cpus, memory), self._framework._session.size
        size = Size(asked.millicores or least.millicores, asked.memory or least.memory)
        whole = Size(round(1000 * self.cpus), self.memory)
        if not size.times(whole_number("count", count, 1, LEASES_PER_NODE_MAX)).fits(whole):
            raise BadInput(f"{count} × {size} is more than the offer of {whole}; take less")
        return self._framework._choose(self, [size] * count, refuse)

    def decline(self, refuse: Duration = 5.0) -> None:
        """This node isn't offered again for `refuse` seconds."""
        self._framework._choose(self, [], refuse)


class Framework(Owner):
    """Registers for offers, which come in fair order.

    The keywords are filters: it is offered only nodes that have at least `cpus` and `memory` free,
    that have these `labels`, and that are among the places in `only`.
    """

    def __init__(
        self,
        service_class: str,
        *,
        cpus: float | None = None,
        memory: Memory | None = None,
        prefer: str | Iterable[str] = (),
        only: str | Iterable[str] = (),
        labels: str | Iterable[str] = (),
        lifetime: Duration = LIFETIME_S,
        folder: PathLike | None = None,
    ) -> None:
        need = asking.need_of(service_class, asking.size_of(cpus, memory), prefer, only, labels)
        self._offers: dict[str, Offer | None] = {}
        """None stands for one that has been handed out."""
        self._accepting: dict[str, list[Lease] | None] = {}
        super().__init__(folder, _terms(need, OFFERS_MAX, lifetime, is_framework=True))

    def next_offer(self, timeout: Duration | None = None) -> Offer:
        """Raises `TimeoutError`, with the reason."""
        with self._session.lock:
            offer = self._session.wait_for(
                lambda: next(filter(None, self._offers.values()), None), asking.timeout_s(timeout)
            )
            if offer is None:
                raise TimeoutError(f"no offer came: {self.reason or 'none is due yet'}")
            self._offers[offer.id] = None
            return offer

    def suppress(self) -> None:
        """Gives back its open offers, and gets no more until `revive`."""
        self._want(0)

    def revive(self) -> None:
        self._want(OFFERS_MAX)

    def _want(self, count: int) -> None:
        with self._session.lock:
            self._count = count
            self._offers = self._offers if count else dict.fromkeys(self._offers)
            self._session.steer(count=count)

    def _choose(self, offer: Offer, sizes: list[Size], refuse: Duration) -> list[Lease]:
        session, choice = self._session, (sizes, seconds("refuse", refuse, 0))
        with session.lock:
            granted: list[Lease] = []
            self._accepting[offer.id] = granted
            try:
                session.steer(choices={offer.id: choice})
                session.wait_for(
                    lambda: self._accepting[offer.id] is None or len(granted) >= len(sizes),
                    _ACCEPTING_S,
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
    return {
        "need": need,
        "count": whole_number("count", count, 0, LEASES_MAX),
        "lifetime_s": seconds("lifetime", lifetime, 5, 86400),
        "is_framework": is_framework,
    }
