import json
import math
import random
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from benchmarks.history import fill
from rackbank.agents.daemon.local_requests import HistoryReaders
from rackbank.agents.history import database, hours, minutes, recorder
from rackbank.agents.history.database import HEADROOM_BYTES
from rackbank.agents.history.minutes import MinuteStore
from rackbank.agents.history.queries import unpack_series
from rackbank.agents.history.records import UsageRecord
from rackbank.banking.measure import ClassReading, Measurement
from rackbank.banking.weights import Controls
from rackbank.clients import cli
from rackbank.clients.history import explanation, recordings
from rackbank.clients.history.explanation import describe_minute, find_limit
from rackbank.common.errors import BadInput
from rackbank.hierarchy.wire.local import QueryNodes
from rackbank.hierarchy.wire.messages import MemberInfo
from rackbank.hierarchy.wire.requests import NodeQuery
from rackbank.policy.file import parse_policy
from tests.history.nodes import NOON

POLICY = parse_policy(
    'classes = { web.share = 60, batch.share = 40, "batch/etl".share = 1 }', "the policy"
)


@pytest.fixture
def minute_of(tmp_path, monkeypatch):
    """Records a minute of 4 CPUs in two saves. Each load is usage, waiting and throttling."""

    def minute_of(loads, capacity=4.0, mode="banking", unmanaged=None):
        clock = SimpleNamespace(time=lambda: now, clock_gettime=lambda _: now)
        monkeypatch.setattr(recorder, "time", clock)
        now, store = NOON - 0.25, MinuteStore(tmp_path)
        noting = recorder.UsageRecorder(
            MemberInfo("n1", "", "/", 4), SimpleNamespace(counters=dict), POLICY
        )
        readings = {
            n: ClassReading(
                u, min(capacity, max(u + w, u / max(1 - w, 0.001))), throttled=t, waiting=w
            )
            for n, (u, w, t) in loads.items()
        }
        controls = Controls({"web": 0.9, "batch/etl": 0.3}, {}) if mode != "observe" else None
        for _ in range(2):
            for _ in range(61):
                now += 0.5
                measured = Measurement(capacity, readings, unmanaged or {})
                noting.record(measured, controls, mode, recorder.PolicyShares(POLICY, 40))
            store.add(noting.take().minutes)
        return describe_minute(store.at(NOON + 59)["record"])

    return minute_of


def test_a_minute_has_who_ran_with_what_weight_and_how_long_each_waited(minute_of):
    loads = {"web": (2, 0.1, 0), "batch": (1, 0.5, 0)}  # Batch has since gained a child.
    minute = minute_of(loads, 3, "observe", {"backup.service": 1})
    assert (minute["seconds"], minute["capacity"], minute["mode"]) == (60, 3, "observe")
    assert minute["unmanaged"] == [{"name": "backup.service", "usage": 1}]
    assert [(e["name"], e["usage"], e["waited"], e["weight"]) for e in minute["classes"]] == [
        ("web", 2, 6, None),
        ("batch/etl", 1, 30, None),
    ]
    text = find_limit("batch", minute)[1]
    assert "waited for 30.0 of 60 s" in text
    assert "web had 2, unmanaged work had 1 (backup.service)" in text


@pytest.mark.parametrize(
    ("limit", "etl", "web", "capacity"),
    [
        ("demand", (0, 0, 0), (4, 1, 0), 4),
        ("demand", (1, 0, 0), (3, 1, 0), 4),
        ("max", (1, 0.5, 0.5), (1, 0, 0), 4),
        ("placement", (4, 1, 0), (0, 0, 0), 4),
        ("unmanaged", (0.8, 1, 0), (1.2, 1, 0), 2),
        ("node_min", (2.8, 1, 0), (1.2, 1, 0), 4),
        ("none", (1, 1, 0), (3, 1, 0), 4),
    ],
)
def test_the_limit_is_named(minute_of, limit, etl, web, capacity):
    minute = minute_of({"batch/etl": etl, "web": web}, capacity)
    assert find_limit("batch/etl", minute)[0] == limit
    if etl[0] and web[0]:
        assert {e["name"]: e["weight"] for e in minute["classes"]} == {
            "web": 0.75,
            "batch/etl": 0.25,
        }


def test_minutes_cross_in_pages_with_holes_where_nothing_was_recorded(tmp_path, monkeypatch):
    store, pages = MinuteStore(tmp_path), []
    present = [2, 3, 5, 20, 21]
    store.add(
        {NOON + 60 * i: UsageRecord("/", 30, 120, 90, {f"c{i % 2}": [30 * i, 60]}) for i in present}
    )
    node = {"name": "n1", "location": "/", "cpus": 4, "manager_only": False, "address": "a"}

    def ask(_folder, request, inquiry=None, addresses=None):
        if request == "GetStatus":
            return {"members": [node | {"state": "alive"}, node | {"name": "n2", "state": "dead"}]}
        pages.append(store.series(**json.loads(inquiry["text"])))
        return {"replies": [{"json": json.dumps(pages[-1])}]}

    monkeypatch.setattr(recordings, "ask", ask)
    monkeypatch.setattr(minutes, "_PAGE_VALUES", 16)
    found = recordings.fetch_minutes(tmp_path, NOON + 1, NOON + 60 * 24)
    (n1,) = found.nodes
    assert (found.first_minute, found.minutes, found.unreached, len(pages)) == (NOON, 24, ["n2"], 2)
    assert [i for i, cpus in enumerate(n1.capacity) if not math.isnan(cpus)] == present
    assert list(n1.usage["c1"]) == [i if i in (3, 5, 21) else 0 for i in range(24)]
    assert sum(n1.demand["c0"]) == 4
    monkeypatch.setattr(recordings, "CLASS_MINUTES_MAX", 2 * 24 - 1)
    with pytest.raises(BadInput, match="shorter span"):
        recordings.fetch_minutes(tmp_path, NOON + 1, NOON + 60 * 24)


def test_many_classes_cost_detail_in_time_and_never_a_class_or_more_disk(tmp_path):
    part = 0.02
    found = fill(tmp_path, 120, 120, part)
    limits = minutes.BYTES_MAX, hours.OWN_BYTES_MAX, hours.REPLICAS_BYTES_MAX
    copies = 1 + hours.REPLICATED_NODES_MAX
    assert minutes.BYTES_MAX + copies * hours.COARSENED_AT_BYTES + 3 * HEADROOM_BYTES < 50e6
    assert [found[name].records for name in ("hours.db", "copies.db")] == [192, 576]
    assert 15 <= found["minutes.db"].unsummed < found["minutes.db"].records < 202
    for each, limit in zip(found.values(), limits, strict=True):
        assert each.size < limit * part * 1.15
        assert (each.other, each.error < 1e-5) == (0, True)


def crowded(folder, present):
    """A small file of these minutes after noon, in each of which `web` used as many CPUs."""
    rng, store = random.Random(1), MinuteStore(folder, 150_000)
    for index in present:
        classes = {f"u{user}": [rng.random() for _ in range(8)] for user in range(100)}
        classes["web"] = [60 * index, 60 * index, 0, 0, 60, 60, 60, 0]
        record = UsageRecord("/", 60, 240, 240, classes, modes={"banking": 60})
        store.add({NOON + 60 * index: record})
    return store


def test_summed_minutes_are_replayed_as_their_mean_and_a_hole_stays_one(tmp_path):
    store = crowded(tmp_path, [index for index in range(60) if index != 7])
    page = store.series(NOON + 120, NOON + 60 * 12)
    assert page["since"] == NOON + 120
    assert [*unpack_series(page["usage"]["web"])] == [2, 2, 2, 5.5, 5.5, 0, 8.5, 8.5, 12, 12]
    assert [math.isnan(each) for each in unpack_series(page["capacity"])].index(True) == 5
    assert store.at(NOON + 60 * 7)["record"] is None
    assert len(page["usage"]) == 101


def test_a_summed_minute_is_explained_with_the_span_that_it_covers(tmp_path, monkeypatch):
    store, status = crowded(tmp_path, range(60)), {"members": [{"name": "n1", "manager_only": 0}]}
    monkeypatch.setattr(explanation, "time", SimpleNamespace(time=lambda: NOON + 3600))
    monkeypatch.setattr(explanation, "ask", lambda *_: status)
    monkeypatch.setattr(explanation, "query_pages", lambda *a: iter([("n1", store.at(a[-1].at))]))
    found = explanation.explain_at(tmp_path, "web", "n1", "2027-01-15 12:08 UTC")
    assert (found["at"], found["minutes"], found["usage"]) == (NOON + 300, 5, 7)
    assert "from 2027-01-15 12:05 to 12:10" in found["text"]


def test_summed_minutes_expire_by_the_time_that_they_cover(tmp_path, monkeypatch):
    monkeypatch.setattr(minutes, "MINUTES_KEPT", 100)
    store = crowded(tmp_path, range(201))
    assert NOON + 60 * 85 <= store.at(NOON)["after"] <= NOON + 60 * 101


def test_folding_classes_keeps_the_total_and_the_largest():
    record = UsageRecord(classes={f"c{i}": [float(i), 1.0] for i in range(9)})
    assert record.merge_smaller_half()
    assert record.classes == {f"c{i}": [i, 1] for i in range(5, 9)} | {"(other)": [10, 5]}


def test_only_so_many_minutes_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(minutes, "MINUTES_KEPT", 5)
    store = MinuteStore(tmp_path)
    store.add({NOON + 60 * i: UsageRecord(seconds=60) for i in range(21)})
    assert store.at(NOON)["after"] == NOON + 60 * 16


def test_any_user_may_read_members_history_but_not_write_it_or_reach_a_stranger():
    readers = HistoryReaders()
    readers.note_status({"members": [{"address": "127.0.0.2:7440"}]})

    def allows(topic, address):
        return readers.allows(QueryNodes(NodeQuery(topic, "{}"), (address,)))

    assert allows("history.hours", "127.0.0.2:7440")
    assert not allows("history.hours", "127.0.0.2:22")
    assert not any(
        allows(t, "127.0.0.2:7440") for t in ("history.keep", "history.drop", "adoption")
    )


@pytest.mark.parametrize(
    ("seconds", "at", "told"),
    [
        (0.2, "now", "waited for 30.0 of 60 s"),
        (0.2, NOON + 61.5, "waited for 0.1 of 0.2 s"),
        (20, "now", "waited for 10.0 of 20 s"),
    ],
)
def test_now_is_the_last_minute_while_this_one_has_only_just_begun(
    tmp_path, monkeypatch, seconds, at, told
):
    store = MinuteStore(tmp_path)
    for minute, length_s in ((NOON, 60), (NOON + 60, seconds)):
        web = [rate * length_s for rate in (1, 2, 0.5, 0, 1, 1, 0.6, 0)]
        sums = length_s, 4 * length_s, 4 * length_s
        store.add({minute: UsageRecord("/", *sums, {"web": web}, modes={"banking": length_s})})
    status = {"members": [{"name": "n1", "manager_only": False}]}
    monkeypatch.setattr(explanation, "time", SimpleNamespace(time=lambda: NOON + 60 + seconds))
    monkeypatch.setattr(explanation, "ask", lambda *_: status)
    monkeypatch.setattr(explanation, "query_pages", lambda *a: iter([("n1", store.at(a[-1].at))]))
    assert told in explanation.explain_at(tmp_path, "web", "n1", at)["text"]


USERS = 'classes."{user}".share = 1\nclasses.head.share = 4\n'
DECAYING = f'half_life = "7d"\n{USERS}'


@pytest.fixture
def explained(tmp_path, monkeypatch):
    """Runs `explain --at` on a minute in which each class had some CPUs, of 10, and wanted more."""

    def explained(name, cpus, policies, *flags):
        classes = {n: [60 * c, 600, 60, 0, 60, 6 * c, 6 * c, 0] for n, c in cpus.items()}
        store = MinuteStore(tmp_path)
        store.add({NOON: UsageRecord("/", 60, 600, 600, classes, modes={"banking": 60})})
        history = [
            {"text": text, "signed_at": f"2027-01-15T{at}+00:00", "conflict": False}
            for at, text in policies.items()
        ]
        answers = {"members": [{"name": "n1", "manager_only": False}], "policies": history}
        monkeypatch.setattr(explanation, "time", SimpleNamespace(time=lambda: NOON + 3600))
        monkeypatch.setattr(explanation, "ask", lambda *_: answers)
        monkeypatch.setattr(explanation, "query_pages", lambda *_: iter([("n1", store.at(NOON))]))
        words = "explain", name, "--at=2027-01-15 12:00 UTC", f"--cluster={tmp_path}", *flags
        return CliRunner().invoke(cli.rackbank, words, catch_exceptions=False).stdout

    return explained


@pytest.mark.parametrize(
    ("name", "policies", "limit"),
    [
        ("hog", {"11:00:00": DECAYING, "12:30:00": USERS}, "past_use"),
        ("new", {"11:00:00": DECAYING}, "none"),
        ("hog", {"11:00:00": USERS, "12:30:00": DECAYING}, "none"),
        ("hog", {"11:00:00": USERS, "12:00:30": DECAYING}, "none"),
        ("hog", {"12:30:00": DECAYING}, "none"),
    ],
)
def test_past_use_is_named_if_it_put_a_class_behind_its_equal(explained, name, policies, limit):
    found = json.loads(explained(name, {"hog": 0.5, "new": 2, "head": 7.5}, policies, "--json"))
    assert found["limit"] == limit
    assert ("25% of the share of new" in found["text"]) == (limit == "past_use")


def test_a_crowded_minute_is_folded_around_the_class_that_is_explained(explained):
    cpus = {f"u{n}": 0.09 for n in range(100)} | {"ana": 0.01}
    rows = explained("ana", cpus, {}).split("CLASS")[1].splitlines()[1:]
    assert len(rows) <= 20
    assert rows[0].startswith("ana ")
    assert sum(float(row.split()[-4 if "(" in row else 1]) for row in rows) == pytest.approx(9.01)


def test_a_file_that_another_writer_has_just_created_is_not_taken_for_damaged(
    tmp_path, monkeypatch
):
    store, record, read = MinuteStore(tmp_path), UsageRecord("/", 60, 60, 60), database._pragma

    def read_and_be_overtaken(sql, name):
        found = read(sql, name)
        monkeypatch.undo()
        store.add({NOON: record})
        return found

    monkeypatch.setattr(database, "_pragma", read_and_be_overtaken)
    store.add({NOON + 60: record})
    assert store.at(NOON)["after"] == NOON + 60
    assert store.at(NOON)["record"]
