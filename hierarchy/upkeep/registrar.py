"""Inventories: the blocks and guests that are registered on each node, and queries over them.

A node is the authority on its own inventory. It sends its manager a summary, and its reports carry
the inventory's digest. A query asks the managers which nodes may have a match, and then asks those
nodes. While a summary's digest differs from the reported one, the manager names the node for every
query. So a lost or late summary costs a needless request, and never a wrong answer.
"""

from dataclasses import replace
from itertools import islice

from rackbank.common.rpc import Coroutine
from rackbank.hierarchy.clock import MemberClock
from rackbank.hierarchy.errands import Call
from rackbank.hierarchy.events import HoldingsChanged
from rackbank.hierarchy.queries.holdings import BLOCKS_PER_REPLY, find_guests
from rackbank.hierarchy.queries.walk import walk
from rackbank.hierarchy.tree.lineage import TreeView
from rackbank.hierarchy.tree.position import Position
from rackbank.hierarchy.wire.local import AddBlocks, AddGuest, RemoveBlocks, RemoveGuest, Result
from rackbank.hierarchy.wire.requests import Advertise, Done, DropGuest, Found, Look, Problem
from rackbank.topology.blocks.holdings import Guest, Held, Holdings
from rackbank.topology.text.inputs import Failure, quoted

SUMMARY_RETRY_PERIODS = 10


class Registrar:
    """Owns this node's inventory, and keeps the manager's summary of the inventory current."""

    def __init__(
        self, view: TreeView, clock: MemberClock, membership: Position, inventory: Holdings
    ) -> None:
        self._settings, self._view, self._clock = view.settings, view, clock
        self._membership = membership
        self.holdings = inventory
        self._sent_state: tuple[object, int] | None = None
        self._send_at = 0.0

    def on_changed(self, change: HoldingsChanged) -> None:
        old = self.holdings
        self.holdings = replace(
            old,
            blocks=old.blocks if change.blocks is None else change.blocks,
            cached=old.cached if change.cached is None else change.cached,
            vms=old.vms if change.vms is None else change.vms,
        )

    def is_summary_due(self) -> bool:
        return bool(self.holdings.stamp) and (
            self._sent_state != self._state() and self._clock.now >= self._send_at
        )

    def send_summary(self) -> Coroutine[None]:
        settings, state = self._settings, self._state()
        self._send_at = self._clock.now + SUMMARY_RETRY_PERIODS * settings.period_s
        if manager := self._membership.manager_of(settings.rack_depth):
            summary = Advertise(settings.address, self.holdings.stamp, self.holdings.summary)
            if (yield Call(manager, summary)) == Done():
                self._sent_state, self._send_at = state, self._clock.now

    def store_summary(self, request: Advertise) -> Done | Problem:
        """As a rack's manager, keeps the summary that a node has sent."""
        seat = self._membership.seats.get(self._settings.rack_depth)
        child = seat.roster.by_address.get(request.address) if seat else None
        if child is None:
            return Problem("that member isn't a child here")
        child.summary = request.stamp, request.summary
        return Done()

    def list_inventory(self, request: Look) -> Found:
        inventory = self.holdings
        if request.path is None:
            return Found(guests=(*inventory.guests, *inventory.vms))
        blocks = inventory.overlapping(request.path, request.start, request.end)
        page = islice(blocks, request.skip, request.skip + BLOCKS_PER_REPLY)
        has_path = inventory.has(request.path)
        return Found(tuple(Held(*block[:4]) for block in page), has_path=has_path)

    def change_blocks(self, request: AddBlocks | RemoveBlocks) -> Coroutine[Result | Problem]:
        before = self.holdings
        try:
            if isinstance(request, AddBlocks):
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
        done = Result({"node": self._settings.name, "blocks": count})
        return (yield from self._commit(after)) or done

    def add_guest(self, request: AddGuest) -> Coroutine[Result | Problem]:
        """Registers a guest on this node. A guest that is registered elsewhere moves here."""
        name = request.name
        if (yield from walk(self._view)).member(name):
            return Problem(f"a member is called {quoted(name)}; give the guest another name")
        earlier = [each for each in (yield from find_guests(self._view))[0] if each[0].name == name]
        last = earlier[-1][0] if earlier else Guest(name, generation=0)
        guest = Guest(
            name, request.aliases or last.aliases, max(last.generation + 1, request.moved_at)
        )
        try:
            if failure := (yield from self._commit(self.holdings.with_guest(guest))):
                return failure
        except Failure as error:
            return Problem(str(error))
        elsewhere = [host.address for _, host in earlier if host.address != self._settings.address]
        yield [Call(address, DropGuest(name, last.generation)) for address in elsewhere]
        return Result({"name": name, "host": self._settings.name})

    def remove_guest(self, request: RemoveGuest) -> Coroutine[Result | Problem]:
        """Removes a guest from every node that has it."""
        name = request.name
        records = [each for each in (yield from find_guests(self._view))[0] if each[0].name == name]
        if not records:
            return Problem(f"no live member has a guest {quoted(name)}; see `guests list`")
        replies = yield [Call(host.address, DropGuest(name, g.generation)) for g, host in records]
        if replies.count(Done()) < len(records):
            errors = (each for each in replies if isinstance(each, Problem))
            return next(errors, Problem("its host didn't confirm that; try again"))
        return Result({"name": name, "host": records[-1][1].name})

    def drop_guest(self, request: DropGuest) -> Coroutine[Done | Problem]:
        inventory, name = self.holdings, request.name
        if any(each.name == name for each in inventory.vms):
            return Problem(f"{quoted(name)} is a VM; use `rackbank vm destroy`")
        if any(g.name == name and g.generation > request.generation for g in inventory.guests):
            return Done()  # The guest has come back since.
        return (yield from self._commit(inventory.without_guest(name))) or Done()

    def _commit(self, inventory: Holdings) -> Coroutine[Problem | None]:
        """Stores a new inventory. Once this returns, a query through any member sees the change."""
        self.holdings = inventory
        stored = yield inventory
        yield from self.send_summary()
        return stored if isinstance(stored, Problem) else None

    def _state(self) -> tuple[object, int]:
        """The link to the manager, which is a new object after each join; and the digest."""
        seat = self._membership.seats.get(self._settings.rack_depth)
        return seat or self._membership.uplink, self.holdings.stamp
