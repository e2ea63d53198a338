"""What the fuzzer calls. Each takes any bytes, and may raise only if it has found a fault.

The encrypting targets play a peer that has the cluster key, since nothing else is decrypted.
"""

import contextlib
import functools
import tempfile
from pathlib import Path

from rackbank.agents.cluster_folder import ClusterFolder
from rackbank.agents.state_folder import StateFolder
from rackbank.clients import BadInput
from rackbank.common.codec import Malformed
from rackbank.common.text import decode_text
from rackbank.hierarchy import events
from rackbank.hierarchy.member import Member
from rackbank.hierarchy.settings import Timing
from rackbank.hierarchy.wire import encryption
from rackbank.hierarchy.wire.codec import DATAGRAMS, REPLIES, REQUESTS
from rackbank.hierarchy.wire.encryption import (
    PAYLOAD_BYTES_MAX,
    ClusterKey,
    DatagramCipher,
    Rejected,
)
from rackbank.hierarchy.wire.local import GetGuests, GetShares, GetStatus, Locate
from rackbank.hierarchy.wire.messages import MemberInfo
from rackbank.policy.file import parse_policy
from rackbank.policy.importing import convert
from tests.formats.frozen import unpack_frozen
from tests.fuzz.jobs import job_request
from tests.fuzz.mutating import SEPARATOR
from tests.simulated import Simulated

KEY = ClusterKey("fuzzed", bytes(32))
LAYOUT = {"/r1": "a,b", "/r2": "c,d"}
POLICY = '[classes.a]\nmax = "50%"\n[classes.b]\nmin = 1\n'
STATE_FILES = (
    "state/member.json",
    "state/holdings.json",
    "state/documents/policy-9-0000000000000000.json",
    "state/documents/keyring-9-0000000000000000.json",
    "state/documents/operator-9-0000000000000000.json",
    "cluster/first-policy.json",
    "cluster/operator-keys.json",
    "cluster/cluster.toml",
    "cluster/cluster.key",
)


def small_cluster():
    cluster = Simulated(LAYOUT, POLICY, encrypted=False)
    cluster.demand("a", 8)
    cluster.run(2.5)
    return cluster


def _steps(cluster, data, codec):
    """Each message is led by a byte that says which member gets it, and from which."""
    agents = list(cluster.members.agents.values())
    for chunk in data.split(SEPARATOR)[:4]:
        with contextlib.suppress(Malformed, IndexError):
            yield agents[chunk[0] % 4], agents[chunk[0] // 4 % 4], codec.decode(chunk[1:])


def _goes_on(cluster):
    """What it then sends must be fit to send, and `status` must answer."""
    cluster.run(2)
    for name in cluster.running()[:1]:
        cluster.ask(name, GetStatus())
        cluster.ask(name, GetShares())
        cluster.ask(name, Locate("/", 0, 99))
        cluster.ask(name, GetGuests())


def _decodes(data, codec):
    with contextlib.suppress(Malformed):
        return codec.decode(data.partition(SEPARATOR)[0][1:])
    return None


def datagram(data):
    with contextlib.suppress(Rejected):
        DatagramCipher([KEY], b"f" * 16).decrypt("peer", KEY.prefix + data)
        raise AssertionError("opened without the key")
    if max(map(len, data.split(SEPARATOR))) <= PAYLOAD_BYTES_MAX and _decodes(data, DATAGRAMS):
        cluster = small_cluster()
        for receiver, sender, message in _steps(cluster, data, DATAGRAMS):
            cluster.members.deliver(receiver, events.Received(sender.host.address, message))
        _goes_on(cluster)


def stream(data):
    with contextlib.suppress(Rejected):
        encryption.check_greeting({KEY.prefix: KEY}, data[: encryption.GREETING_BYTES].ljust(37))
        raise AssertionError("greeted without the key")
    if _decodes(data, REQUESTS):
        cluster = small_cluster()
        for receiver, _, request in _steps(cluster, data, REQUESTS):
            cluster.members.request(receiver.host.name, request, REPLIES.encode)
        _goes_on(cluster)
    elif reply := _decodes(data, REPLIES):
        cluster = small_cluster()
        transport, lies = cluster.members.transport, iter(range(1 + data[0] // 4 % 8))
        call = transport.call

        def answer_falsely(agent, ask):
            transport.complete(agent, ask.id, reply) if next(lies, None) is not None else call(
                agent, ask
            )

        transport.call = answer_falsely
        cluster.publish("abcd"[data[0] % 4], "policy", 2, POLICY + "#")
        _goes_on(cluster)


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="rackbank-fuzz-")


def state_file(data):
    """The first byte says which file the rest is."""
    path = Path(_scratch().name)
    for name in STATE_FILES:
        (path / name).unlink(missing_ok=True)
    unpack_frozen("format-1.json", path)
    name = STATE_FILES[data[0] % len(STATE_FILES)] if data else STATE_FILES[0]
    (path / name).write_bytes(data[1:])
    try:
        folder = ClusterFolder.open(path / "cluster")
        folder.cluster_key()
        with contextlib.closing(StateFolder(path / "state", folder.configuration.id)) as state:
            state.load_documents(documents := folder.load_documents())
            info = MemberInfo("n", "10.0.0.1:1", "/r1", 1.0, state.record.incarnation)
            member = Member(
                info, Timing(), documents, (), state.saved_state(), state.load_inventory()
            )
            asked = events.Started(), events.RequestReceived(1, Locate("/", 0, 99))
            for effect in (effect for event in asked for effect in member.handle(0.0, event)):
                if isinstance(effect, events.Send):
                    DATAGRAMS.encode(effect.message)
    except BadInput as error:
        may_refuse = "later release" in str(error) or "another cluster" in str(error)
        assert name.startswith("cluster") or may_refuse, "damaged state must be set aside"


def foreign_policy(data):
    """A file of YARN's or Slurm's."""
    try:
        imported = convert(decode_text(data, "file"), "file", match_users=True)
    except BadInput as error:
        said = [str(error)]
    else:
        said = imported.warnings
        policy = parse_policy(decode_text(imported.text.encode(), "policy"), "policy")
        assert [*policy.tables] == [*imported.origins]
        matched = [user for c in policy.tables.values() for _, users in c.match for user in users]
        assert len(matched) == len({*matched})
    assert all(line.startswith("file: ") and line.isprintable() for line in said), said


TARGETS = {
    each.__name__: each for each in (datagram, stream, state_file, foreign_policy, job_request)
}
