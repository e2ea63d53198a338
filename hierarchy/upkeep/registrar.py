"""Changes what is registered on this node, and keeps its manager's summary of that current.

Reports carry the holdings' stamp. While a manager's summary has another, it takes the node to hold
anything, so a lost or late summary costs a needless question and never a wrong answer.
"""

from dataclasses import replace
from typing import Any

from rackbank.hierarchy.context import Context
from rackbank.hierarchy.errands import Call, Errand
from rackbank.hierarchy.events import HoldingsChanged
from rackbank.hierarchy.queries.holdings import find_guests
from rackbank.hierarchy.queries.walk import walk
from rackbank.hierarchy.tree.position import Position
from rackbank.hierarchy.tree.seat import Seat
from rackbank.hierarchy.wire import local, requests
from rackbank.hierarchy.wire.local import Result
from rackbank.hierarchy.wire.requests import Done, Problem
from rackbank.topology.blocks.holdings import Guest, Held, Holdings
from rackbank.topology.text.inputs import Failure, quoted

ADVERTISE_AGAIN_PERIODS = 10


class Registrar:
    __slots__ = ("_advertise_at", "_advertised", "_context", "_position")

    def __init__(self, context: Context, position: Position) -> None:
        self._context, self._position = context, position
        self._advertised: tuple[object, int] | None = None
        self._advertise_at = 0.0

    def on_changed(self, change: HoldingsChanged) -> None:
        parts = {"blocks": change.blocks, "cached": change.cached, "vms": change.vms}
        given: dict[str, Any] = {name: part for name, part in parts.items() if part is not None}
        self._context.holdings = replace(self._context.holdings, **given)

    def should_advertise(self) -> bool:
        context = self._context
        return bool(context.holdings.stamp) and (
            self._advertised != self._state() and context.now >= self._advertise_at
        )

    def advertise(self) -> Errand[None]:
        context, state = self._context, self._state()
        self._advertise_at = context.now + ADVERTISE_AGAIN_PERIODS * context.period_s
        if manager := self._position.manager_of(len(context.domains) - 1):
            holdings = context.holdings
            summary = requests.Advertise(context.address, holdings.stamp, holdings.summary)
            if (yield [Call(manager, summary)]) == [Done()]:
                self._advertised, self._advertise_at = state, context.now

    def keep_summary(self, request: requests.Advertise) -> Done | Problem:
        seat = self._rack_seat()
        child = seat.roster.by_address.get(request.address) if seat else None
        if child is None:
            return Problem("that member isn't a child here")
        child.summary = request.stamp, request.summary
        return Done()

    def change_blocks(
        self, request: local.AddBlocks | local.RemoveBlocks
    ) -> Errand[Result | Problem]:
        before = self._context.holdings
        try:
            if isinstance(request, local.AddBlocks):
                added = tuple(
                    Held(*block, request.user, *request.on_disk.get(block[0], ("", 0)))
                    for block in request.blocks
                )
                after = before.with_blocks(added, request.user, whole_files=request.whole)
                count = len(request.blocks)
            else:
                after = before.without_blocks(request.path, request.user)
                count = len(before.blocks) - len(after.blocks)
        except Failure as error:
            return Problem(str(error))
        done = Result({"node": self._context.card.name, "blocks": count})
        return (yield from self._hold(after)) or done

    def add_guest(self, request: local.AddGuest) -> Errand[Result | Problem]:
        """One that is registered elsewhere moves here."""
        context, name = self._context, request.name
        if (yield from walk(context)).member(name):
            return Problem(f"a member is called {quoted(name)}; give the guest another name")
        earlier = [each for each in (yield from find_guests(context))[0] if each[0].name == name]
        last = earlier[-1][0] if earlier else Guest(name, generation=0)
        guest = Guest(
            name, request.aliases or last.aliases, max(last.generation + 1, request.moved_at)
        )
        try:
            if problem := (yield from self._hold(context.holdings.with_guest(guest))):
                return problem
        except Failure as error:
            return Problem(str(error))
        elsewhere = [card.address for _, card in earlier if card.address != context.address]
        yield [Call(address, requests.DropGuest(name, last.generation)) for address in elsewhere]
        return Result({"name": name, "host": context.card.name})

    def remove_guest(self, request: local.RemoveGuest) -> Errand[Result | Problem]:
        """From whichever hosts have it."""
        records = [
            e for e in (yield from find_guests(self._context))[0] if e[0].name == request.name
        ]
        if not records:
            return Problem(f"no live member has a guest {quoted(request.name)}; see `guests list`")
        replies = yield [
            Call(c.address, requests.DropGuest(g.name, g.generation)) for g, c in records
        ]
        if replies.count(Done()) < len(records):
            problems = (each for each in replies if isinstance(each, Problem))
            return next(problems, Problem("its host didn't confirm that; try again"))
        return Result({"name": request.name, "host": records[-1][1].name})

    def drop_guest(self, request: requests.DropGuest) -> Errand[Done | Problem]:
        holdings = self._context.holdings
        if any(each.name == request.name for each in holdings.vms):
            return Problem(f"{quoted(request.name)} is a VM; use `rackbank vm destroy`")
        if any(
            g.name == request.name and g.generation > request.generation for g in holdings.guests
        ):
            return Done()  # It has come back since.
        return (yield from self._hold(holdings.without_guest(request.name))) or Done()

    def _hold(self, holdings: Holdings) -> Errand[Problem | None]:
        """Once this is over, a query through any member sees the change."""
        self._context.holdings = holdings
        (stored,) = yield [holdings]
        yield from self.advertise()
        return stored if isinstance(stored, Problem) else None

    def _state(self) -> tuple[object, int]:
        """The link to this node's manager, which is a new object after each join; and the stamp."""
        return self._rack_seat() or self._position.uplink, self._context.holdings.stamp

    def _rack_seat(self) -> Seat | None:
        return self._position.seats.get(len(self._context.domains) - 1)
