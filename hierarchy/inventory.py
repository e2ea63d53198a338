"""Inventories: the blocks and guests that are registered on each node, and queries over them.

A node is the authority on its own inventory. It sends its manager a summary, and its reports carry
the inventory's digest. A query asks the managers which nodes may have a match, and then asks those
nodes. While a summary's digest differs from the reported one, the manager names the node for every
query. So a lost or late summary costs a needless request, and never a wrong answer.

Work on a long list of blocks is done a page at a time, or as a `Computation`, to delay no report.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import TypeVar

from rackbank.common.errors import Failure, quoted
from rackbank.common.rpc import Coroutine, ErrorReply
from rackbank.hierarchy.events import InventoryChanged
from rackbank.hierarchy.queries.walk import walk_tree
from rackbank.hierarchy.rpc import Call, Computation
from rackbank.hierarchy.settings import MemberClock
from rackbank.hierarchy.tree.membership import Membership
from rackbank.hierarchy.tree.view import TreeView
from rackbank.hierarchy.wire import local, requests
from rackbank.hierarchy.wire.local import LocalCoroutine, LocalReply
from rackbank.hierarchy.wire.messages import MemberInfo
from rackbank.hierarchy.wire.requests import Done, DropGuest, InventoryPage, ListInventory
from rackbank.topology.blocks import Block, merge_replicas
from rackbank.topology.inventory import (
    BLOCKS_MAX,
    GUESTS_PATH,
    PATH_CHARS_MAX,
    Guest,
    Inventory,
    LocalBlock,
    summary_key,
)
from rackbank.topology.location import ROOT, natural_sort_key

SUMMARY_RETRY_PERIODS = 10
HOLD_S = 30.0
"""How long the start of a list of blocks waits for the request that continues it."""

BLOCKS_PER_REPLY = 2500
"""With the longest paths, this many blocks still fit a frame."""
NODES_AT_ONCE = 32
REPLICAS_MAX = 200_000
"""The most block replicas in one answer, since the member that gathers them must keep reporting."""
_HostedGuest = tuple[Guest, MemberInfo]
_Change = Callable[[Inventory], Inventory]
_Result = TypeVar("_Result")


@dataclass(slots=True)
class _Addition:
    """The blocks of one `blocks add`, which may come in several requests."""

    user: int
    whole: bool
    blocks: list[LocalBlock] = field(default_factory=list)
    path_chars: int = 0
    extended_at: float = 0.0

    def extend(self, request: local.AddBlocks, now: float) -> None:
        for row in request.blocks:
            block = LocalBlock(*row, self.user, *request.on_disk.get(row[0], ("", 0)))
            self.blocks.append(block)
            self.path_chars += len(block.file) + len(block.local)
        self.extended_at = now

    def applied_to(self, inventory: Inventory) -> Inventory:
        return inventory.with_blocks(tuple(self.blocks), self.user, whole_files=self.whole)


class InventoryRegistry:
    """Owns this node's inventory, and keeps the manager's summary of the inventory current."""

    def __init__(
        self, view: TreeView, clock: MemberClock, membership: Membership, inventory: Inventory
    ) -> None:
        self._settings, self._view, self._clock = view.settings, view, clock
        self._membership = membership
        self.inventory = inventory.indexed()
        self._sent_state: tuple[object, int] | None = None
        self._send_at = 0.0
        self._held: _Addition | None = None

    def on_changed(self, change: InventoryChanged) -> None:
        parts = {each.name: getattr(change, each.name) for each in fields(change)}
        changed = {name: part for name, part in parts.items() if part is not None}
        self.inventory = self.inventory.with_parts(**changed)

    def is_summary_due(self) -> bool:
        is_due = self.inventory.digest and self._clock.now >= self._send_at
        return bool(is_due) and self._sent_state != self._state()

    def send_summary(self) -> Coroutine[None]:
        settings, inventory, state = self._settings, self.inventory, self._state()
        self._send_at = self._clock.now + SUMMARY_RETRY_PERIODS * settings.period_s
        if manager := self._membership.manager_of(settings.rack_depth):
            summary = settings.address, inventory.digest, inventory.summary
            if (yield Call(manager, requests.InventorySummary(*summary))) == Done():
                self._sent_state, self._send_at = state, self._clock.now

    def store_summary(self, request: requests.InventorySummary) -> Done | ErrorReply:
        """As a rack's manager, keeps the summary that a node has sent."""
        seat = self._membership.seats.get(self._settings.rack_depth)
        child = seat.children.by_address.get(request.address) if seat else None
        if child is None:
            return ErrorReply("that member isn't a child here")
        child.summary = request.digest, request.summary
        return Done()

    def list_inventory(self, request: ListInventory) -> InventoryPage:
        inventory = self.inventory
        if request.path is None:
            return InventoryPage(guests=(*inventory.guests, *inventory.vms))
        page = inventory.page(
            request.path, request.start, request.end, request.skip, BLOCKS_PER_REPLY
        )
        has_path = inventory.has(request.path)
        return InventoryPage(tuple(LocalBlock(*block[:4]) for block in page), has_path=has_path)

    def add_blocks(self, request: local.AddBlocks) -> LocalCoroutine:
        """Each change indexes and stores the whole inventory, so a long list is gathered first.

        One list at a time is held, to bound the memory. Any other is applied request by request.
        """
        addition, held = _Addition(request.user, request.whole), self._held
        if request.held_at is not None:
            if not (held and (held.user, held.extended_at) == (request.user, request.held_at)):
                return ErrorReply("the member restarted, or the command paused; run it again")
            addition, self._held = held, None
        addition.extend(request, self._clock.now)
        is_small = len(addition.blocks) <= BLOCKS_MAX and addition.path_chars <= PATH_CHARS_MAX
        if request.has_more and is_small and not self._held:
            self._held = addition
            return LocalReply({"node": self._settings.name, "held_at": addition.extended_at})
        return (yield from self._change_blocks(addition.applied_to, len(addition.blocks)))

    def drop_abandoned_blocks(self) -> None:
        if self._held and self._clock.now - self._held.extended_at > HOLD_S:
            self._held = None

    def remove_blocks(self, request: local.RemoveBlocks) -> LocalCoroutine:
        return self._change_blocks(lambda each: each.without_blocks(request.path, request.user))

    def add_guest(self, request: local.AddGuest) -> LocalCoroutine:
        """Registers a guest on this node. A guest that is registered elsewhere moves here."""
        name = request.name
        if (yield from walk_tree(self._view)).member(name):
            return ErrorReply(f"a member is called {quoted(name)}; give the guest another name")
        earlier, _ = yield from _find_guests(self._view, name)
        last = earlier[-1][0] if earlier else Guest(name, generation=0)
        generation = max(last.generation + 1, request.moved_at)
        guest = Guest(name, request.aliases or last.aliases, generation)
        try:
            if failure := (yield from self._commit(self.inventory.with_guest(guest))):
                return failure
        except Failure as error:
            return ErrorReply(str(error))
        elsewhere = [host.address for _, host in earlier if host.address != self._settings.address]
        yield [Call(address, DropGuest(name, last.generation)) for address in elsewhere]
        return LocalReply({"name": name, "host": self._settings.name})

    def remove_guest(self, request: local.RemoveGuest) -> LocalCoroutine:
        """Removes a guest from every node that has it."""
        name = request.name
        records, _ = yield from _find_guests(self._view, name)
        if not records:
            return ErrorReply(f"no live member has a guest {quoted(name)}; see `guests list`")
        replies = yield [Call(host.address, DropGuest(name, g.generation)) for g, host in records]
        if replies.count(Done()) < len(records):
            errors = (each for each in replies if isinstance(each, ErrorReply))
            return next(errors, ErrorReply("its host didn't confirm that; try again"))
        return LocalReply({"name": name, "host": records[-1][1].name})

    def drop_guest(self, request: DropGuest) -> Coroutine[Done | ErrorReply]:
        inventory, name = self.inventory, request.name
        if any(each.name == name for each in inventory.vms):
            return ErrorReply(f"{quoted(name)} is a VM; use `rackbank vm destroy`")
        if any(g.name == name and g.generation > request.generation for g in inventory.guests):
            return Done()  # The guest has come back since.
        return (yield from self._commit(inventory.without_guest(name))) or Done()

    def _change_blocks(self, change: _Change, added: int = 0) -> LocalCoroutine:
        while True:
            before = self.inventory
            changed = partial(_with_change, before, change)
            after = yield from _offload_if_many(changed, len(before.blocks) + added)
            if isinstance(after, ErrorReply):
                return after
            if self.inventory.blocks is before.blocks:  # Or else another change came first.
                break
        now = self.inventory
        after = after.with_parts(guests=now.guests, cached=now.cached, vms=now.vms)
        count = added or len(before.blocks) - len(after.blocks)
        done = LocalReply({"node": self._settings.name, "blocks": count})
        return (yield from self._commit(after)) or done

    def _commit(self, inventory: Inventory) -> Coroutine[ErrorReply | None]:
        """Stores a new inventory. Once this returns, a query through any member sees the change."""
        self.inventory = inventory
        stored = yield inventory
        yield from self.send_summary()
        return stored if isinstance(stored, ErrorReply) else None

    def _state(self) -> tuple[object, int]:
        """The link to the manager, which is a new object after each join; and the digest."""
        seat = self._membership.seats.get(self._settings.rack_depth)
        return seat or self._membership.uplink, self.inventory.digest


def _with_change(inventory: Inventory, change: _Change) -> Inventory | ErrorReply:
    try:
        return change(inventory).indexed()
    except Failure as error:
        return ErrorReply(str(error))


def _offload_if_many(function: Callable[[], _Result], blocks: int) -> Coroutine[_Result]:
    """Calls a function that goes through some blocks: inline if few, else as a `Computation`."""
    if blocks < BLOCKS_PER_REPLY:
        return function()
    reply = yield Computation(lambda: LocalReply({"result": function()}))
    result: _Result = reply.data["result"]
    return result


def _blocks_in(pages: Sequence[tuple[tuple[str], InventoryPage]]) -> list[Block]:
    return [
        Block(each.file, each.offset, each.length, each.encoding, nodes)
        for nodes, page in pages
        for each in page.blocks
    ]


def locate(view: TreeView, request: local.Locate) -> LocalCoroutine:
    """Finds the registered blocks of a path, and the nodes that hold each block."""
    to_ask, is_complete = yield from _possible_hosts(view, request.path)
    pending = [(host, 0) for host in to_ask]
    blocks: list[Block] = []
    has_path = False
    while pending:
        batch, pending = pending[:NODES_AT_ONCE], pending[NODES_AT_ONCE:]
        replies = yield [
            Call(host.address, ListInventory(request.path, request.start, request.end, skip))
            for host, skip in batch
        ]
        pages = []
        for (host, skip), reply in zip(batch, replies, strict=True):
            if not isinstance(reply, InventoryPage):
                is_complete = False
                continue
            has_path = has_path or reply.has_path
            pages.append(((host.name,), reply))
            if len(reply.blocks) == BLOCKS_PER_REPLY:
                pending.append((host, skip + BLOCKS_PER_REPLY))
        # This also lets other events in between this member's own pages, which come at once.
        count = sum(len(page.blocks) for _, page in pages)
        blocks += yield from _offload_if_many(partial(_blocks_in, pages), count)
        if len(blocks) > REPLICAS_MAX:
            advice = "ask for less at a time"
            return ErrorReply(f"that is more than {REPLICAS_MAX:,} replicas; {advice}")
    merged = yield from _offload_if_many(partial(merge_replicas, blocks), len(blocks))
    return LocalReply({"blocks": merged, "has_path": has_path, "complete": is_complete})


def _find_guests(view: TreeView, name: str = "") -> Coroutine[tuple[list[_HostedGuest], bool]]:
    """Guests of one name, or all, with their hosts, the latest last; and whether all answered."""
    to_ask, is_complete = yield from _possible_hosts(view, GUESTS_PATH)
    replies = yield [Call(host.address, ListInventory()) for host in to_ask]
    guests = [
        (guest, host)
        for host, reply in zip(to_ask, replies, strict=True)
        if isinstance(reply, InventoryPage)
        for guest in reply.guests
        if name in ("", guest.name)
    ]
    guests.sort(key=lambda each: (each[0].generation, each[1].name))
    return guests, is_complete and None not in replies


def get_guests(view: TreeView, _: local.GetGuests) -> LocalCoroutine:
    records, is_complete = yield from _find_guests(view)
    latest = {
        guest.name: {"name": guest.name, "host": host.name, "aliases": guest.aliases}
        for guest, host in records
    }
    listed = [latest[name] for name in sorted(latest, key=natural_sort_key)]
    return LocalReply({"guests": listed, "complete": is_complete})


def _possible_hosts(view: TreeView, path: str) -> Coroutine[tuple[Sequence[MemberInfo], bool]]:
    """The live nodes whose inventories may have the path; and whether the root answered."""
    found = yield from walk_tree(view, summary_key(path))
    hosts = [entry.member for entry in found.members() if entry.state not in requests.GONE]
    return hosts, ROOT in found.member_lists
