"""Format 1 of a member's history: n1's own files, and its copy of n2's hours."""

import pytest

from rackbank.agents.history.hours import HourReplicaStore
from rackbank.agents.history.minutes import MinuteStore
from rackbank.clients.history.explanation import describe_minute
from tests.formats.frozen import unpack_frozen
from tests.history.nodes import NOON, Node, accounts_of, seconds_in


@pytest.fixture
def folder(tmp_path):
    unpack_frozen("history-1.json", tmp_path / "n1")
    return tmp_path / "n1"


def test_its_minutes_are_read(folder):
    minute = describe_minute(MinuteStore(folder).at(NOON)["record"])
    (web,) = minute["classes"]
    assert (web["usage"], web["demand"], web["waited"], web["weight"]) == (1, 2, 30, 0.75)
    assert (web["fraction"], web["node_min"], minute["capacity"]) == (0.75, 0.375, 3.5)
    assert minute["unmanaged"] == [{"name": "backup.service", "usage": 0.5}]


def test_its_hours_and_copies_are_read_and_counting_goes_on_from_its_counters(folder):
    node, copies = Node(folder.parent), HourReplicaStore(folder)
    node.run(3900, web=1, batch=3)
    node.start()
    node.work(200, web=1)
    assert seconds_in(node.rows()) == {"batch": 11_700, "web": 4100}
    first_hour = [node.rows()[0], *copies.between(0, 2**40, "n2")[0]]
    assert [row["borrowed"] for row in accounts_of(first_hour).rows()] == pytest.approx([1, 0])
