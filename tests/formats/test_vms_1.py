"""Format 1 of VMs' records, and of a suspended guest's file."""

import socket

import pytest

from rackbank.agents.children.protocol import AgentConnection, encode
from rackbank.agents.jobs.records import RecordFiles
from rackbank.agents.vms.inside import proxy
from rackbank.clients import BadInput
from rackbank.common.serialization import as_dict
from tests.formats.frozen import unpack_frozen


@pytest.fixture
def kept(tmp_path):
    unpack_frozen("vms-1.json", tmp_path)
    return {stored.vm.name: stored for stored in RecordFiles(tmp_path).load_vms()}


def test_records_are_read_whole(kept):
    asleep, off, moving = (kept[name].vm for name in ("asleep", "off", "moving"))
    assert (asleep.state, asleep.term, kept["asleep"].promised) == ("suspended", 2, 2)
    assert (asleep.spec.disk, asleep.spec.ports) == ("/srv/images/é.qcow2", ((0, 22),))
    assert asleep.image == f"/srv/vms/asleep-{asleep.id}/memory" == f"{asleep.folder}/memory"
    assert (off.state, off.spec.kernel, off.spec.append) == ("stopped", "/srv/vmlinuz", "quiet")
    assert (moving.node, moving.target.node, moving.traits["accelerator"]) == (
        "r1n1",
        "r1n2",
        "tcg",
    )


def test_a_suspended_guests_file_gives_its_stream(kept, tmp_path):
    vm = as_dict(kept["asleep"].vm) | {"image": str(tmp_path / "memory")}
    (agent, theirs), (monitor, given) = socket.socketpair(), socket.socketpair()
    with agent, theirs, monitor, given:
        socket.send_fds(agent, [encode("stream")], [given.fileno()])
        proxy._perform(
            AgentConnection(theirs), {"vm": vm, "folder": "/", "operation": "restore_memory"}
        )
        assert monitor.recv(100) == b"stream"


def test_a_damaged_record_is_set_aside_and_a_later_releases_is_refused(kept, tmp_path):
    first, second, _ = sorted(tmp_path.glob("vms/*.json"))
    first.write_text(first.read_text()[:100])
    assert (len(RecordFiles(tmp_path).load_vms()), first.with_suffix(".damaged").exists()) == (
        2,
        True,
    )
    second.write_text(second.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(BadInput, match="later release"):
        RecordFiles(tmp_path).load_vms()
