"""What release 0.6 added to history: sums of old records, owners, retired nodes, and dues.

The first 12 hours are one sum, in two shards. `bio/ana` became an instance after the third hour.
"""

import pytest

from rackbank.agents.cgroups.counters import CgroupCounter
from rackbank.agents.history.hours import HourReplicaStore, OwnHourStore
from rackbank.agents.history.minutes import MinuteStore
from rackbank.agents.history.queries import unpack_series
from rackbank.agents.history.recorder import _snapshot_from
from rackbank.agents.history.records import UsageRecord
from rackbank.agents.web.class_history import ClassHistory
from tests.formats.frozen import unpack_frozen
from tests.history.nodes import NOON, accounts_of

MIDNIGHT = NOON + 12 * 3600


@pytest.fixture
def folder(tmp_path):
    unpack_frozen("history-0.6.json", tmp_path)
    return tmp_path


def hours_by(by, rows):
    return {each["name"]: each["cpu_hours"] for each in accounts_of(rows, by).rows()}


@pytest.mark.parametrize("store", [OwnHourStore, HourReplicaStore])
def test_summed_hours_give_each_class_and_owner_its_total(folder, store):
    rows, _ = store(folder).between(NOON, MIDNIGHT, None)
    filled = [record for row in rows if (record := UsageRecord.decode(row.data)).classes]
    assert [(e.summed_since, e.summed_in) for e in filled] == [(NOON, MIDNIGHT - 3600), (NOON, 0)]
    assert hours_by("class", rows) == {"web": 12, "bio/ana": 6, "bio/Zoë%20K": 3}
    by_user = hours_by("user", rows)
    assert (by_user["ana"], by_user["Zoë K"], sum(by_user.values())) == (4.5, 3, 21)


def test_the_counters_and_the_progress_of_summing_are_read(folder):
    hours = OwnHourStore(folder)
    adopted = _snapshot_from(hours.metadata("counters")).counters["adopted"]
    assert adopted.totals == {7: CgroupCounter(None, 9), 8: CgroupCounter("web", 5, 7, True, -0.5)}
    assert (adopted.newest, hours.metadata("coarsened")) == (8, {"until": [MIDNIGHT, 0, 0]})


def test_a_retired_node_is_remembered(folder):
    assert HourReplicaStore(folder).metadata("retired") == {"n3": [NOON - 7200, NOON]}


def test_each_minute_of_a_sum_has_its_mean(folder):
    minutes = MinuteStore(folder)
    assert minutes.at(NOON + 240)["minute"] == NOON
    usage = unpack_series(minutes.series(NOON, NOON + 360)["usage"]["bio/ana"])
    assert list(usage) == pytest.approx([0.6] * 5 + [1.2])


async def test_the_pages_charts_have_usage_and_any_due(folder):
    history = ClassHistory(folder)
    hour, week = [await history.read("bio/ana", span, NOON) for span in ("hour", "week")]
    assert (hour["usage"][-1], hour["due"][-1]) == (0.5, 2)
    assert (week["usage"][-2:], week["due"][-2:]) == ([0.25, 0.5], [None, 2])
    assert await history.names(NOON) == {"bio/ana", "web"}
