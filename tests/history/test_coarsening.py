"""A history that is too full for hours still has each class's own total."""

import os
import time
from collections import Counter
from datetime import datetime

import pytest

from benchmarks.history import busy_hours, fill
from rackbank.agents.history import coarsening, hours, minutes, records
from rackbank.agents.history.hours import HourReplicaStore, HourRow, OwnHourStore
from rackbank.agents.history.records import MEASURED, UsageRecord
from tests.history.nodes import NOON, accounts_of, seconds_in

DAY = 86_400


def moment(text):
    return int(datetime.fromisoformat(text).timestamp()) // 3600 * 3600


def row(hour, node="n1", location="/r1", **used_s):
    classes = {name: [seconds, seconds / 2] for name, seconds in used_s.items()}
    record = UsageRecord(location, 3600, 3600, 3600, classes, spans=[(0, 3600, MEASURED)])
    return HourRow(hour, node, "v", 1, record.encode())


def put(store, rows):
    with store.database.transaction() as sql:
        store.put(sql, rows)


def read(store, since=0, until=2**40):
    rows = []
    while since < until:
        page, since = store.between(since, until, None)
        rows += page
    return rows


def summed(folder, rows, runs):
    """A node's file, after this many runs of hours have been summed."""
    put(store := OwnHourStore(folder), rows)
    with store.database.transaction() as sql:
        assert all(store._coarsen(sql) for _ in range(runs))
    return store


@pytest.fixture(autouse=True)
def in_india():
    """Where midnight falls within an hour of UTC."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(os.environ, "TZ", "IST-5:30")
        time.tzset()
        yield
    time.tzset()


def test_a_full_file_and_its_replicas_keep_every_class_exact(tmp_path, monkeypatch):
    monkeypatch.setattr(minutes, "MINUTES_KEPT", 50)
    found = fill(tmp_path, 50, 200, 0.04)
    for name in ("hours.db", "copies.db"):
        assert (found[name].other, found[name].error < 1e-5) == (0, True)
    assert hours.HOURS_SPARED <= found["hours.db"].unsummed < found["hours.db"].records


@pytest.mark.parametrize(
    ("stages", "zones"),
    [(1, ["+14:00", "+01:00", "-12:00"]), (2, ["+14:00", "-08:00"]), (3, ["+05:30", "+00:00"])],
)
def test_no_usage_crosses_the_end_of_a_month(tmp_path, monkeypatch, stages, zones):
    monkeypatch.setattr(coarsening, "STAGES", coarsening.STAGES[:stages])
    first = moment("2027-01-28T00:00Z")
    rows = [row(first + 3600 * index, web=index + 1) for index in range(37 * 24)]
    put(store := OwnHourStore(tmp_path), rows)
    with store.database.transaction() as sql:
        while store._coarsen(sql):
            pass
    for zone in zones:
        since, until = (moment(f"2027-0{month}-01T00:00{zone}") for month in (2, 3))
        expected = seconds_in([each for each in rows if since <= each.time < until])
        assert seconds_in(read(store, since, until)) == expected
    kept = [r for r in read(store, since, until) if UsageRecord.decode(r.data).classes]
    assert len(kept) <= (28 + 27, 27, 2)[stages - 1]


def test_a_day_is_the_nodes_own_and_a_report_that_cuts_it_says_so(tmp_path):
    midnight = moment("2027-01-10T00:00+05:30")
    rows = [row(midnight + 3600 * index, web=100) for index in range(96)]
    store, noon = summed(tmp_path, rows, 1), midnight + DAY // 2
    morning, later = accounts_of(read(store, 0, noon)), accounts_of(read(store, noon, noon + DAY))
    assert (morning.rows(), seconds_in(read(store, noon, noon + DAY))) == ([], {"web": 3600})
    ((since, until, counted),) = [
        (gap["since"], gap["until"], gap["counted"]) for gap in morning.gaps("n1", midnight, noon)
    ]
    assert (since, until, counted, later.summed_since) == (midnight, noon, False, {"n1": midnight})
    assert not [*accounts_of(read(store)).gaps("n1", midnight, midnight + 4 * DAY)]


def test_summed_hours_are_judged_together_with_other_nodes_hours(tmp_path):
    midnight = moment("2027-01-10T00:00+05:30")
    times = range(midnight, midnight + 3 * DAY, 3600)
    one = read(summed(tmp_path, [row(hour, web=3600) for hour in times], 1))
    both = one + [row(hour, "n2", "/r2", web=1800) for hour in times]
    assert [(e["name"], e["own"], e["borrowed"]) for e in accounts_of(both, "rack").rows()] == [
        ("/r1", 48, 24),
        ("/r2", 24, 12),
    ]


def test_a_node_that_moved_keeps_its_usage_in_each_rack(tmp_path):
    midnight = moment("2027-01-10T00:00+05:30")
    rows = [row(midnight + 3600 * i, location=f"/r{int(i > 9)}", web=3600) for i in range(72)]
    found = accounts_of(read(summed(tmp_path, rows, 1)), "rack").rows()
    assert [(each["name"], each["cpu_hours"]) for each in found] == [("/r0", 10), ("/r1", 62)]


def test_a_replica_follows_and_an_outdated_one_adds_nothing(tmp_path):
    rows = [row(NOON + 3600 * index, web=100) for index in range(120)]
    put(replica := HourReplicaStore(tmp_path), rows)
    store = summed(tmp_path, rows, 2)
    put(replica, store.changed_after(len(rows))[0])
    assert read(replica) == read(store) != rows
    assert seconds_in(rows + read(store)) == seconds_in(read(replica)) == {"web": 12_000}


def test_a_sum_with_too_many_classes_for_one_record_becomes_several(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "RECORD_BYTES_MAX", 1000)
    rows, used_s = [], Counter()
    for hour, record in busy_hours(30, 1000, 96):
        rows.append(HourRow(hour, "n1", "v", 1, record.encode()))
        used_s.update({name: amounts[0] for name, amounts in record.classes.items()})
    assert seconds_in(read(summed(tmp_path, rows, 2))) == pytest.approx(dict(used_s), abs=0.1)
