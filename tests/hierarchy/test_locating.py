"""Registered blocks, guests and latency, in the simulator."""

from dataclasses import replace

import pytest

from rackbank.agents.storage import blocks as storage
from rackbank.common.errors import Failure
from rackbank.common.rpc import ErrorReply
from rackbank.hierarchy import events
from rackbank.hierarchy.inventory import BLOCKS_PER_REPLY, HOLD_S
from rackbank.hierarchy.wire import local
from rackbank.hierarchy.wire.requests import ListInventory
from rackbank.sims.cluster.network import NetworkConditions
from rackbank.topology.inventory import Inventory, LocalBlock
from tests.simulated import PERIOD, racks, rows, settled


def add(cluster, name, file, offsets=(0,)):
    blocks = tuple((file, offset, 10, "replicated") for offset in offsets)
    return cluster.ask(name, local.AddBlocks(blocks))


def replicas(cluster, asked, path="/d"):
    return [
        block.nodes for block in cluster.ask(asked, local.Locate(path, 0, 2**40)).data["blocks"]
    ]


def guests(cluster, asked):
    return {
        each["name"]: each["host"] for each in cluster.ask(asked, local.GetGuests()).data["guests"]
    }


def spy(cluster):
    """The requests that members put to each other from now on."""
    calls, transport = [], cluster.members.transport
    call = transport.call
    transport.call = lambda agent, ask: (calls.append(ask), call(agent, ask))
    return calls


def test_any_member_sees_a_block_at_once_and_asks_only_those_that_hold_it():
    cluster = settled(rows())
    add(cluster, "w1r2n3", "/d/f", (0, 10))
    add(cluster, "w2r2n4", "/d/f", (10,))
    add(cluster, "w2r1n2", "/other")
    assert {repr(replicas(cluster, name)) for name in cluster.hosts} == {
        repr([("w1r2n3",), ("w1r2n3", "w2r2n4")])
    }
    cluster.run(2)
    calls = spy(cluster)
    replicas(cluster, "w1r1n4")
    asked = {ask.address for ask in calls if isinstance(ask.request, ListInventory)}
    assert asked == {cluster.hosts[name].address for name in ("w1r2n3", "w2r2n4")}


def test_blocks_are_found_through_a_takeover_and_a_restart_but_not_while_their_node_is_dead():
    cluster = settled(racks(2, 4))
    host = cluster.seatless("/r2")[-1]
    add(cluster, host, "/d/f")
    cluster.run(2)
    cluster.members.kill(cluster.manager("/r2"))
    for _ in range(10):
        assert replicas(cluster, "r1n2") == [(host,)]
        cluster.run(0.5)
    cluster.members.kill(host)
    cluster.run(5)
    assert replicas(cluster, "r1n2") == []
    cluster.members.start(host)
    cluster.periods_until(lambda: replicas(cluster, "r1n2") == [(host,)], 2)


def test_many_blocks_come_in_pages():
    cluster = settled(racks(1, 2), encrypted=False)
    add(cluster, "r1n2", "/d/f", range(0, 60_000, 10))
    assert len(replicas(cluster, "r1n1")) == 6000


def test_a_guest_has_one_host_even_if_the_old_one_missed_its_move():
    cluster = settled(racks(2, 3))
    cluster.ask("r1n3", local.AddGuest("vm", ("10.8.0.1",)))
    cluster.ask("r2n2", local.AddGuest("vm"))
    assert cluster.members.agents["r1n3"].inventory.guests == ()
    assert cluster.members.agents["r2n2"].inventory.guests[0].aliases == ("10.8.0.1",)
    cluster.members.kill("r2n2")
    cluster.run(6)
    cluster.ask("r2n3", local.AddGuest("vm", moved_at=9000))
    cluster.members.start("r2n2")
    cluster.run(3)
    assert guests(cluster, "r1n1") == {"vm": "r2n3"}
    cluster.ask("r1n1", local.RemoveGuest("vm"))
    assert guests(cluster, "r1n1") == {}
    assert "a member is called" in cluster.ask("r1n1", local.AddGuest("r2n1")).text


def test_the_revision_changes_when_something_moves_and_not_otherwise():
    def revision():
        cluster.run(5)
        return cluster.ask("r1n2", local.GetRevision()).data["revision"]

    cluster = settled(racks(3, 3))
    add(cluster, "r2n2", "/d/f")
    seen = [revision()]
    assert revision() == seen[0]
    cluster.ask("r2n2", local.RemoveBlocks("/d"))
    add(cluster, "r2n3", "/d/f")
    seen.append(revision())
    cluster.members.kill("r3n3")
    assert len({*seen, revision()}) == 3


def test_latency_to_a_manager_comes_from_reports_and_any_other_from_probes():
    cluster = settled(racks(2, 3), network=NetworkConditions(delay_s=0.004))
    cluster.run(20)
    node, manager = cluster.seatless("/r2")[0], cluster.manager("/r2")
    pings, send = [], cluster.members.transport.send
    cluster.members.transport.send = lambda agent, address, message: (
        pings.append(address) if type(message).__name__ == "Ping" else None,
        send(agent, address, message),
    )
    cluster.members.pause("r1n3", 30)
    targets = (node, manager, "r1n2", "r1n3", "nobody")
    (row,) = cluster.ask("r1n2", local.GetLatency((node,), targets)).data["rows"]
    assert row == [0, pytest.approx(0.008, rel=0.01), pytest.approx(0.008), None, None]
    assert cluster.hosts[manager].address not in pings
    assert cluster.hosts["r1n2"].address in pings


def many(file, count=2 * BLOCKS_PER_REPLY):
    return local.AddBlocks(tuple((file, 10 * n, 10, "replicated") for n in range(count)))


def test_a_member_handles_other_events_between_the_pages_of_its_own_blocks():
    cluster = settled(racks(1, 1))
    cluster.ask("r1n1", many("/d/f"))
    member = cluster.members.agents["r1n1"].member
    event, steps = events.RequestReceived(-1, local.Locate("/d", 0, 2**40)), 0
    while isinstance(effect := only_step(member.handle(cluster.now, event)), events.Compute):
        event, steps = events.Completed(effect.id, effect.function()), steps + 1
    assert steps == 3  # Two pages, and the merging.
    offsets = [block.offset for block in effect.reply.data["blocks"]]
    assert offsets == list(range(0, 20 * BLOCKS_PER_REPLY, 10))


def only_step(effects):
    steps = events.Compute | events.SendReply | events.WriteToDisk
    [step] = [each for each in effects if isinstance(each, steps)]
    return step


def test_changes_that_are_made_while_blocks_are_being_indexed_are_all_kept():
    cluster = settled(racks(1, 1))
    member, cached = cluster.members.agents["r1n1"].member, (LocalBlock("/c", 0, 1, "cached"),)

    def handle(event):
        return only_step(member.handle(cluster.now, event))

    first, second = (handle(events.RequestReceived(-n, many(f"/d/{n}"))) for n in (1, 2))
    member.handle(cluster.now, events.InventoryChanged(cached=cached))
    for step in (first, second):
        while isinstance(step, events.Compute):
            step = handle(events.Completed(step.id, step.function()))
    inventory = member.inventory
    assert (len(inventory.blocks), inventory.cached) == (4 * BLOCKS_PER_REPLY, cached)
    assert inventory.digest == Inventory(inventory.blocks, cached=cached).digest


@pytest.fixture
def long_list(tmp_path, monkeypatch):
    """A node, what adds two files to it in requests of three blocks, and its size after each."""
    cluster, sizes = settled(racks(1, 1)), []

    def ask(_folder, _request, member, **fields):
        if isinstance(reply := cluster.ask("r1n1", local.AddBlocks(**fields)), ErrorReply):
            raise reply.as_error()
        sizes.append(len(replicas(cluster, "r1n1")))
        return reply.data

    def add_files(length):
        for name in "ab":
            (tmp_path / name).write_bytes(bytes(length))
        storage.RegisteredBlocks(tmp_path).add(tmp_path, "/d", None, 1, "replicated", None)

    monkeypatch.setattr(storage, "ask", ask)
    monkeypatch.setattr(storage, "REQUEST_CHARS_MAX", 3 * (104 + len(str(tmp_path))))
    return cluster, add_files, sizes


def test_a_list_of_several_requests_is_applied_once_or_not_at_all(long_list, monkeypatch):
    cluster, add_files, sizes = long_list
    add_files(6)
    add_files(4)
    assert sizes == [0, 0, 0, 12, 12, 12, 12, 8]
    monkeypatch.setattr("rackbank.topology.inventory.BLOCKS_MAX", 10)
    with pytest.raises(Failure, match="up to 10 blocks"):
        add_files(6)
    assert len(replicas(cluster, "r1n1")) == 8


def test_an_abandoned_list_holds_up_no_other_and_is_dropped(long_list):
    cluster, add_files, sizes = long_list
    first = replace(many("/d/c", 1), has_more=True)
    last = replace(many("/d/e", 1), held_at=cluster.ask("r1n1", first).data["held_at"])
    add_files(6)
    assert sizes == [3, 6, 9, 12]
    add_files(4)
    assert sizes[-1] == 8
    assert isinstance(cluster.ask("r1n1", replace(last, user=1000)), ErrorReply)
    cluster.run(round(HOLD_S / PERIOD) + 2)
    assert isinstance(cluster.ask("r1n1", last), ErrorReply)
    assert len(replicas(cluster, "r1n1")) == 8


def test_pages_in_any_order_hold_each_registered_and_cached_block_once():
    blocks = tuple(LocalBlock(f"/d/{n % 3}", n, 1, "replicated") for n in range(10))
    inventory = Inventory(
        blocks, cached=tuple(LocalBlock(f"/d/c{n}", 0, 5, "cached") for n in "123")
    )
    whole = list(inventory.overlapping("/d", 1, 99))
    assert len(whole) == 12
    for skip in (0, 4, 0, 8, 12, 4, 8, 2**62):
        assert inventory.page("/d", 1, 99, skip, 4) == whole[skip : skip + 4]
