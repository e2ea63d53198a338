"""Reviews of who stores whose hours, among real services that calls join in place of sockets."""

import json
import shutil
import time
from functools import partial

import pytest

from rackbank.agents.history import queries, service
from rackbank.agents.history.hours import REPLICATED_NODES_MAX, HourRow
from rackbank.agents.history.service import HistoryService
from rackbank.clients.history import usage
from rackbank.common.errors import Failure
from rackbank.hierarchy.wire.messages import MemberInfo
from rackbank.hierarchy.wire.requests import NodeQuery
from tests.history.nodes import NOON, Node, seconds_in

NOW = NOON + 7200


class Cluster:
    """Each node has used one CPU for two hours, and has copied that to a peer in its rack."""

    def __init__(self, folder):
        self.folder, self.services, self.members = folder, {}, {}

    async def add(self, *names):
        for name in names:
            node = Node(self.folder, name, rack := f"/{name[0]}")
            node.run(7200, web=1)
            node.save()
            each = HistoryService(node.folder, MemberInfo(name, name, rack, 4), None, None)
            each._writer, self.services[name] = node.writer, each
            each.connect(self.call, partial(self._in_rack, name), self._status)
            self.members[name] = {"name": name, "address": name, "location": rack}
            self.members[name] |= {"state": "alive", "drained": False, "manager_only": False}
        for name in names:
            await self.services[name]._replicate()

    def _in_rack(self, name):
        return [each for each in self.services if each != name and each[0] == name[0]]

    async def _status(self, _):
        return {"members": list(self.members.values())}

    async def call(self, address, request, _timeout_s=None):
        return await self.services[address].answer(request) if address in self.services else None

    async def ask(self, name, query):
        return json.loads((await self.call(name, NodeQuery(**queries.encode_query(query)))).json)

    async def review(self, *forgotten):
        return await self.ask(max(self.services), queries.ReviewHours([*forgotten]))

    def stop(self, *names):
        for name in names:
            del self.services[name]
            self.members[name]["state"] = "left"

    async def retire(self, *names):
        self.stop(*names)
        found = await self.review(*names)
        for name in names:
            del self.members[name]
        return found["lost"]

    async def pages(self, since=0, until=2**40):
        query = queries.GetHours(since=since, until=until)
        return {name: await self.ask(name, query) for name in self.services}

    async def holders(self, node):
        return {
            n for n, page in (await self.pages()).items() if node in [r[1] for r in page["rows"]]
        }

    async def seconds(self):
        rows = [row for page in (await self.pages()).values() for row in page["rows"]]
        return seconds_in([*map(HourRow.from_json, rows)])["web"]


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: float(NOW))
    return Cluster(tmp_path)


async def test_all_hours_are_still_there_when_every_node_has_been_replaced_twice(cluster):
    names = [f"a{n}" for n in range(9)]
    await cluster.add(*names[:3])
    for old, new in zip(names, names[3:], strict=False):
        assert await cluster.retire(old) == []
        await cluster.add(new)
    assert await cluster.seconds() == 9 * 7200
    assert [len(await cluster.holders(name)) for name in names] == [2] * 9


async def test_replicas_move_to_another_rack_so_that_a_whole_rack_can_go(cluster):
    await cluster.add("a1", "a2", "a3", "b1", "b2")
    await cluster.review()
    assert await cluster.retire("a1", "a2", "a3") == []
    assert await cluster.retire("b1") == []
    assert await cluster.seconds() == 5 * 7200


async def test_no_member_is_given_more_replicas_than_it_takes(cluster):
    await cluster.add(*(f"a{n}" for n in range(6)), "b1")
    await cluster.review()
    holders = [await cluster.holders(f"a{n}") for n in range(6)]
    assert [len(each) for each in holders] == [2] * 6
    assert sum("b1" in each for each in holders) == REPLICATED_NODES_MAX


async def test_a_long_dead_nodes_hours_are_copied_and_the_spare_goes_when_it_returns(
    cluster, monkeypatch
):
    await cluster.add("a1", "a2", "a3", "a4")
    stopped = cluster.services["a1"]
    cluster.stop("a1")
    await cluster.review()
    assert len(await cluster.holders("a1")) == 1
    monkeypatch.setattr(service, "GONE_AFTER_S", 0)
    await cluster.review()
    assert len(await cluster.holders("a1")) == 2
    cluster.services["a1"], cluster.members["a1"]["state"] = stopped, "alive"
    await cluster.review()
    assert len(await cluster.holders("a1") - {"a1"}) == 1


@pytest.mark.parametrize("content", [b"", b"garbage" * 1000])
async def test_a_damaged_file_of_copies_is_filled_again(cluster, content):
    await cluster.add("a1", "a2", "a3")
    await cluster.retire("a1")
    (cluster.folder / "a2" / "copies.db").write_bytes(content)
    for _ in range(2):  # The first may only find the damage.
        await cluster.review()
    assert await cluster.holders("a1") == await cluster.holders("a3") == {"a2", "a3"}


@pytest.mark.parametrize(("size", "uncopied"), [(3, ["a1"]), (4, [])])
async def test_a_member_that_cant_store_hours_is_skipped(cluster, monkeypatch, size, uncopied):
    await cluster.add(*(f"a{n}" for n in range(1, size)), "b1")
    cluster.stop("a1")

    def refuse(*_):
        raise Failure("the disk is full")

    monkeypatch.setattr(cluster.services["b1"]._replicas, "put", refuse)
    assert (await cluster.review("a1"))["uncopied"] == uncopied
    assert len(await cluster.holders("a1")) == 2 - len(uncopied)


async def test_a_node_with_an_empty_disk_gets_its_hours_back_from_another_rack(cluster):
    await cluster.add("a1", "b1")
    await cluster.review()
    shutil.rmtree(cluster.folder / "a1")
    await cluster.review()
    assert await cluster.holders("a1") == {"a1", "b1"}


async def test_hours_that_are_lost_show_as_a_gap_until_the_node_was_retired(cluster, monkeypatch):
    await cluster.add("a1", "a2", "b1", "b2")
    assert await cluster.retire("a1", "a2") == ["a1", "a2"]
    await cluster.add("b3", "b4")
    await cluster.retire("b1")
    await cluster.retire("b2")
    pages, status = await cluster.pages(NOON), await cluster._status(None) | {"unlisted": 0}
    monkeypatch.setattr(time, "time", lambda: NOW + 86400.0)
    monkeypatch.setattr(usage, "await_tree", lambda _: None)
    monkeypatch.setattr(usage, "ask", lambda *_: status)
    monkeypatch.setattr(usage, "query_pages", lambda *_: pages.items())
    report = usage.usage(None, NOON, NOW + 3600, "node")
    assert [row["name"] for row in report["rows"]] == ["b1", "b2", "b3", "b4"]
    gaps = [(g["node"], g["since"], g["until"], g["counted"]) for g in report["gaps"]]
    assert [gap for gap in gaps if gap[0] not in ("b3", "b4") and not gap[3]] == [
        ("a1", NOON, NOW, False),
        ("a2", NOON, NOW, False),
    ]
