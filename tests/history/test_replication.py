"""Members' real services and files, joined by calls in place of sockets."""

import json
import shutil

import pytest

from rackbank.agents.history import queries, replication
from rackbank.agents.history.hours import REPLICATED_NODES_MAX, HourRow
from rackbank.agents.history.replication import HourReplicator
from rackbank.agents.history.service import HistoryService
from rackbank.common.rpc import ErrorReply
from rackbank.hierarchy.wire.messages import MemberInfo
from rackbank.hierarchy.wire.requests import NodeQuery
from tests.history.nodes import Node, gaps_of, seconds_in


class Peers:
    def __init__(self, folder, *names):
        self.members = {
            name: HistoryService(folder / name, MemberInfo(name, name, "/", 0), None, None)
            for name in names
        }
        self.silent, self.rows_sent = set(), 0

    async def call(self, address, request, _silence_s):
        self.rows_sent += len(json.loads(request.text).get("rows", ()))
        return None if address in self.silent else await self.members[address].answer(request)

    def replicator(self, node):
        async def at_once(function):
            return function()

        replicator = HourReplicator(node.info.name, node.writer.hours, self.call, at_once)
        return lambda: replicator.sync(node.writer.volume, list(self.members))

    async def held(self):
        held = {}
        for name, member in self.members.items():
            query = {"since": 0, "until": 2**40}
            while query["since"] is not None:
                reply = await member.answer(NodeQuery("history.hours", json.dumps(query)))
                page = json.loads(reply.json)
                for row in page["rows"]:
                    held.setdefault(name, []).append(HourRow.from_json(row))
                query["since"] = page.get("next")
        return held


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setattr(queries, "PAGE_BYTES", 300)
    monkeypatch.setattr(replication, "BACKOFF_S", 0)
    node = Node(tmp_path)
    node.run(5 * 3600, web=1)
    node.save()
    return node


async def test_one_peer_keeps_a_copy_and_is_sent_only_what_has_changed(node, tmp_path):
    peers = Peers(tmp_path, "a", "b")
    await peers.replicator(node)()
    node.start()
    node.work(200, web=1)
    await peers.replicator(node)()
    (rows,) = (await peers.held()).values()
    assert (seconds_in(rows), peers.rows_sent) == ({"web": 18_200}, 6)


async def test_the_copy_moves_when_its_replica_is_silent_and_the_old_one_is_dropped(node, tmp_path):
    peers = Peers(tmp_path, "a", "b")
    await (turn := peers.replicator(node))()
    peers.silent = set(await peers.held())
    node.work(200, web=1)
    await turn()
    assert len(await peers.held()) == 2
    (former,) = peers.silent
    peers.silent = set()
    await turn()
    ((replica, rows),) = (await peers.held()).items()
    assert replica != former
    assert seconds_in(rows) == {"web": 18_200}


async def test_a_replica_that_lost_its_disk_is_sent_everything_again(node, tmp_path):
    peers = Peers(tmp_path, "a")
    await (turn := peers.replicator(node))()
    shutil.rmtree(tmp_path / "a")
    node.work(200, web=1)
    await turn()
    assert seconds_in((await peers.held())["a"]) == {"web": 18_200}


async def test_a_node_with_an_empty_disk_gets_its_hours_back_and_counts_none_twice(node, tmp_path):
    peers = Peers(tmp_path, "a", "b")
    await peers.replicator(node)()
    shutil.rmtree(node.folder)
    node.run(100, web=1)
    node.start()
    node.work(200, web=1)
    await peers.replicator(node)()
    rows, since = [], 0
    while since < 2**40:
        page, since = node.writer.hours.between(since, 2**40, None)
        rows += page
    everywhere = [row for held in (await peers.held()).values() for row in held] + rows
    assert seconds_in(rows) == seconds_in(everywhere) == {"web": 18_200}
    assert gaps_of(node, rows) == [(0, 18_000, True), (18_000, 18_100, False)]


async def test_a_member_keeps_copies_for_only_so_many(tmp_path):
    peers = Peers(tmp_path, "a")
    for index in range(REPLICATED_NODES_MAX + 1):
        (node := Node(tmp_path, f"n{index}")).work(200, web=1)
        await peers.replicator(node)()
    assert len({row.node for row in (await peers.held())["a"]}) == REPLICATED_NODES_MAX


@pytest.mark.parametrize("topic", sorted(queries.TOPICS))
@pytest.mark.parametrize(
    "text", ["", "[]", "7", "{}", '{"since": 1e999, "at": 1e30, "rows": [1]}', "[" * 1000]
)
async def test_a_nonsensical_query_is_only_refused(tmp_path, topic, text):
    assert isinstance(
        await Peers(tmp_path, "a").members["a"].answer(NodeQuery(topic, text)), ErrorReply
    )
