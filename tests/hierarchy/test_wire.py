import contextlib
import math

import msgpack
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rackbank.common.codec import Malformed
from rackbank.hierarchy.outbox import RELAYED_BYTES_MAX
from rackbank.hierarchy.wire import encryption
from rackbank.hierarchy.wire import messages as wire
from rackbank.hierarchy.wire.codec import DATAGRAMS, encode_parts, merge_part
from rackbank.hierarchy.wire.encryption import ClusterKey, DatagramCipher, Rejected

KEY = ClusterKey("ours", bytes(32))
BIG = 2**48 - 1
LONG = f"[{'f' * 61}]:65535"
VERSIONS = (2**31, 2**63 - 1) * 5
MEMBER = wire.MemberInfo("n" * 128, LONG, "/" + "x" * 254, 8.0, BIG, True, BIG, "r" * 32)
MANAGER = wire.ManagerInfo(LONG, BIG, (LONG,) * 3)
LARGEST = [
    wire.Join(wire.Candidacy(MEMBER, BIG, BIG), 17, BIG, LONG),
    wire.JoinAccepted(16, MANAGER, BIG, (LONG,) * 3, BIG),
    wire.SiblingList((LONG,) * wire.SIBLINGS_MAX),
    wire.StaleTerm(MEMBER.location, BIG),
    wire.NameConflict(MEMBER.name, LONG, 1e9),
    wire.Ping(BIG, True),
    wire.Probe(LONG, wire.Candidacy(MEMBER, BIG, BIG), "forwarded"),
    wire.StepDown(16, LONG, BIG),
    wire.Redirect(LONG),
    wire.NameTaken(LONG),
    wire.Leave(16, LONG),
    wire.DocumentsChanged(VERSIONS),
    wire.AncestorManagers(0, (MANAGER, None, MANAGER)),
    wire.Report(1, 2, 3, 4, 5, VERSIONS, 8.0, {"a": (1.0, 2.0, 1.5)}, {"a": (1.0, 0.5, 0.5, 0.25)}),
    wire.Grant(1, 2, 3, 0.5, VERSIONS, 64.0, {"a": 1.5}, {"a": (0.25, 0.5)}),
]


@pytest.mark.parametrize("message", LARGEST, ids=lambda message: type(message).__name__)
def test_every_message_fits_one_relay_and_comes_back_the_same(message):
    (payload,) = encode_parts(message)
    assert len(payload) <= RELAYED_BYTES_MAX
    assert DATAGRAMS.decode(payload) == message


def test_the_largest_relay_fits_one_datagram():
    relay = wire.Relay(LONG, bytes(RELAYED_BYTES_MAX), heard=True, forwarded=True)
    assert len(DATAGRAMS.encode(relay)) <= encryption.PAYLOAD_BYTES_MAX


names = st.sets(
    st.text("aé/", min_size=1, max_size=100) | st.text("xy", min_size=200, max_size=200)
)


@given(names, st.booleans(), st.randoms(use_true_random=False))
def test_a_large_report_goes_as_parts_that_add_up_in_any_order(names, capped, rng):
    loads = dict.fromkeys(names, (1.0, 2.0, 3.0))
    caps = dict.fromkeys(names if capped else (), (1.0, 0.5, 0.5, 0.25))
    report = wire.Report(16, BIG, BIG, BIG, 2**32, VERSIONS, 8.0, loads, caps, None, BIG, True, BIG)
    report.released, report.unmanaged = True, {"😀" * 47 + each: 1.0 for each in "abcdef"}
    report.contention = dict.fromkeys(caps, (1.0, 0.5, 0.5, 0.25))
    payloads = encode_parts(report)
    assert max(map(len, payloads)) <= encryption.PAYLOAD_BYTES_MAX
    rng.shuffle(payloads)
    known, unmanaged = {"idle by now": (9.0, 9.0, 9.0)}, {}
    for part in map(DATAGRAMS.decode, payloads):
        known = merge_part(known, part.loads, part.span)
        unmanaged = merge_part(unmanaged, part.unmanaged, part.span)
    assert (known, unmanaged) == (loads, report.unmanaged)


@given(
    st.dictionaries(
        st.text("aé/", min_size=1, max_size=100) | st.text("xy", min_size=195, max_size=200),
        st.sets(st.integers(1, 3)),
    ),
    st.sampled_from([0, 300, BIG]),
    st.sampled_from([encryption.PAYLOAD_BYTES_MAX, RELAYED_BYTES_MAX]),
)
@example({"x" * 199 + last: {1, 2, 3} for last in "abcd"}, BIG, RELAYED_BYTES_MAX)
@example({chr(0x100 + n): {1, 2, 3} for n in range(400)}, BIG, RELAYED_BYTES_MAX)
def test_no_part_exceeds_a_datagram_or_a_relay_and_no_load_or_ticket_is_lost(rows, count, limit):
    def table(number, row):
        return {name: row for name, numbers in rows.items() if number in {0, *numbers}}

    report = wire.Report(16, count, count, count, 2**32, VERSIONS, 8.0, table(0, (1.0,) * 3))
    report.quota_claims, report.contention = table(1, (1.0,) * 4), table(2, (1.0,) * 4)
    report.unmanaged = dict(list(table(3, 1.0).items())[:32])
    report.members_digest = report.inventory_digest = count
    report.disk_failing = report.released = True
    grant = wire.Grant(16, count, count, 0.5, VERSIONS, 8.0, table(0, 1.0), table(1, (1.0, 2.0)))
    grant.held_s = 0.25
    for message, key in ((report, "loads"), (grant, "tickets")):
        payloads, known = encode_parts(message, limit), {}
        assert max(map(len, payloads)) <= limit
        for part in map(DATAGRAMS.decode, payloads):
            known = merge_part(known, getattr(part, key), part.span)
        assert known == getattr(message, key)


def test_classes_with_the_longest_names_keep_their_claims_and_quotas():
    def table(row):
        return {"x" * 199 + last: row for last in "abcd"}

    report = wire.Report(1, 99, 0, 1, 2**31, (1, 2**62) * 4, 8.0, table((1.0,) * 3))
    report.quota_claims = report.steps = table((1.0,) * 4)
    grant = wire.Grant(1, 1, 99, 0.5, (1, 2**62) * 4, 8.0, table(1.0), table((1.0, 2.0)))
    grant.offsets = table(1.0)
    for message, key in ((report, "quota_claims"), (grant, "quotas")):
        parts = map(DATAGRAMS.decode, encode_parts(message))
        assert [name for part in parts for name in getattr(part, key)] == list(table(0))


def test_parts_are_nearly_full():
    loads = {f"class{number:03}": (1.0, 2.0, 3.0) for number in range(200)}
    *full, _ = encode_parts(wire.Report(1, 99, 0, 1, 2**31, (1, 2**62, 0, 0), 8.0, loads))
    assert min(map(len, full)) > 0.95 * encryption.PAYLOAD_BYTES_MAX


def test_the_deepest_ancestor_table_goes_as_parts():
    payloads = encode_parts(wire.AncestorManagers(0, (MANAGER,) * 17))
    assert max(map(len, payloads)) <= encryption.PAYLOAD_BYTES_MAX
    assert [DATAGRAMS.decode(payload).start for payload in payloads] == [0, 3, 6, 9, 12, 15]


def test_unknown_fields_are_ignored_so_that_releases_can_mix():
    assert DATAGRAMS.decode(msgpack.packb(["Leave", {"depth": 1, "new": 2}])) == wire.Leave(1)


@pytest.mark.parametrize(
    "change",
    [{"capacity": math.nan}, {"capacity": -1}, {"depth": 99}, {"loads": {"a": [1, math.inf, 1]}}],
)
def test_values_out_of_range_are_malformed(change):
    kind, fields = msgpack.unpackb(DATAGRAMS.encode(LARGEST[-2]))
    with pytest.raises(Malformed):
        DATAGRAMS.decode(msgpack.packb([kind, fields | change]))


@given(st.sampled_from(LARGEST), st.integers(0, 1200), st.binary(max_size=8), st.integers(0, 8))
def test_damaged_bytes_are_a_message_or_malformed(message, at, inserted, removed):
    payload = DATAGRAMS.encode(message)
    at %= len(payload)
    with contextlib.suppress(Malformed):
        decoded = DATAGRAMS.decode(payload[:at] + inserted + payload[at + removed :])
        assert isinstance(decoded, wire.Message)


def introduced(a, b):
    """Two hellos, after which the payload that `a` held back arrives."""
    _, (hello,) = b.decrypt("a", a.encrypt("b", b"first")[0])
    _, (held,) = a.decrypt("b", hello)
    assert b.decrypt("a", held) == (b"first", [])
    return a, b


@pytest.fixture
def pair():
    return introduced(DatagramCipher([KEY], b"a" * 16), DatagramCipher([KEY], b"b" * 16))


def test_a_payload_is_not_readable_on_the_wire(pair):
    assert b"secret" not in pair[0].encrypt("b", b"secret")[0]


def test_every_changed_or_missing_byte_is_noticed(pair):
    a, b = pair
    datagram = a.encrypt("b", b"payload")[0]
    for at in range(len(datagram)):
        for damaged in (
            datagram[:at],
            datagram[:at] + bytes([datagram[at] ^ 1]) + datagram[at + 1 :],
        ):
            with pytest.raises(Rejected):
                b.decrypt("a", damaged)
    assert b.decrypt("a", datagram) == (b"payload", [])


@pytest.mark.parametrize("key", [ClusterKey("theirs", bytes(32)), ClusterKey("ours", b"x" * 32)])
def test_another_cluster_is_not_answered(pair, key):
    with pytest.raises(Rejected, match="other_cluster"):
        pair[1].decrypt("c", DatagramCipher([key], b"c" * 16).encrypt("b", b"payload")[0])


def test_datagrams_may_be_reordered_but_act_once(pair):
    a, b = pair
    datagrams = [a.encrypt("b", b"%d" % i)[0] for i in range(200)]
    for first in range(0, 200, 20):
        for i in reversed(range(first, first + 20)):
            assert b.decrypt("a", datagrams[i])[0] == b"%d" % i
    for datagram in datagrams:
        with pytest.raises(Rejected, match="repeated"):
            b.decrypt("a", datagram)


def test_a_replay_fails_across_a_restart_and_the_peer_learns_the_new_boot_id(pair):
    a, restarted = pair[0], DatagramCipher([KEY], b"B" * 16)
    payload, (hello,) = restarted.decrypt("a", a.encrypt("b", b"old")[0])
    assert payload == b""
    a.decrypt("b", hello)
    assert restarted.decrypt("a", a.encrypt("b", b"new")[0])[0] == b"new"


def test_a_full_table_of_peers_lets_no_replay_in(pair, monkeypatch):
    monkeypatch.setattr(encryption, "PEERS_MAX", 1)
    a, b = pair
    datagram = a.encrypt("b", b"once")[0]
    b.decrypt("a", datagram)
    introduced(DatagramCipher([KEY], b"c" * 16), b)
    assert b.decrypt("a", datagram)[0] == b""


def test_a_recorded_exchange_cannot_be_played_again():
    _, nonce = encryption.check_greeting({KEY.prefix: KEY}, encryption.greeting(KEY, b"c" * 16))
    request, reply = encryption.exchange_ciphers(KEY, nonce, b"1" * 16)
    frame = request.encrypt(b"payload")[encryption.LENGTH_BYTES :]
    assert request.decrypt(frame) == b"payload"
    for other in (reply, encryption.exchange_ciphers(KEY, nonce, b"2" * 16)[0]):
        with pytest.raises(Rejected):
            other.decrypt(frame)


def test_a_caller_without_the_key_is_rejected():
    with pytest.raises(Rejected, match="forged"):
        encryption.check_greeting({KEY.prefix: KEY}, KEY.prefix + bytes(32))
