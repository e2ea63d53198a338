import contextlib
import csv
import io
import resource
import shutil
import sqlite3
from datetime import UTC, datetime

import pytest

from rackbank.agents.cgroups.counters import CgroupCounter, CpuCounters, used_between
from rackbank.agents.history.database import DatabaseUnavailable
from rackbank.clients import BadInput
from rackbank.clients.cli.history import to_csv
from rackbank.clients.history.usage import whole_hours
from tests.history.nodes import NOON, Node, accounts_of, gaps_of, seconds_in


@pytest.fixture
def node(tmp_path):
    node = Node(tmp_path)
    node.work(200, web=1)
    return node


def test_what_ran_while_the_agent_was_dead_is_counted_once_and_spread_over_its_hours(node):
    node.run(10, web=1)
    node.run(7190, web=1, batch=2)
    node.start()
    node.work(200, web=1)
    assert seconds_in(node.rows()) == {"batch": 14380, "web": 7600}
    assert [seconds_in([row])["web"] for row in node.rows()] == [3600, 3600, 400]
    assert gaps_of(node) == [(200, 7400, True)]


def test_an_agent_that_dies_again_before_it_saves_loses_nothing(node):
    for _ in range(3):
        node.run(100, web=1)
        node.start()
    node.work(200, web=1)
    assert seconds_in(node.rows()) == {"web": 700}


def test_a_cgroup_that_went_while_the_agent_was_down_makes_a_gap(node):
    node.run(100, web=1)
    del node.cgroups["web"]
    node.start()
    node.work(200, web=1)
    assert seconds_in(node.rows()) == {"web": 400}
    assert gaps_of(node) == [(200, 300, False)]


def test_a_power_cut_loses_only_what_was_unsaved_and_the_new_counters_count_from_boot(node):
    node.run(10, web=1)
    node.reboot(off_s=590)
    node.run(300, web=2)
    node.start()
    node.work(200, web=1)
    assert seconds_in(node.rows()) == {"web": 200 + 600 + 200}
    assert gaps_of(node) == [(200, 800, False), (800, 1100, True)]


def test_a_state_folder_moved_to_a_machine_that_was_up_all_along_takes_none_of_its_past(node):
    node.boot, node.uptime_s, node.cgroups = "another", 1e6, {"web": [1, 5e5]}
    node.start()
    node.work(200, web=1)
    assert seconds_in(node.rows()) == {"web": 400}


def test_a_cgroup_that_is_newly_given_a_class_brings_no_past_with_it():
    before = {"adopted": CpuCounters({7: CgroupCounter("bio", 10.0)}, 20)}
    totals = {7: ("batch", 11.0), 15: ("web", 9999.0), 21: ("web", 0.25)}
    totals = {inode: CgroupCounter(*each) for inode, each in totals.items()}
    assert used_between(before, {"adopted": CpuCounters(totals, 21)}) == {"bio": 1, "web": 0.25}
    assert used_between({}, {"adopted": CpuCounters(totals, 21)}) == {}


@pytest.mark.parametrize("step_s", [-7200, -100, 100, 10 * 365 * 86_400])
@pytest.mark.parametrize("is_down", [False, True])
def test_a_stepped_clock_neither_doubles_nor_loses_usage_and_is_listed(node, step_s, is_down):
    node.at += step_s
    if is_down:
        node.start()
    node.work(400, web=1)
    assert seconds_in(node.rows()) == {"web": 600}
    reasons = [gap["reason"] for gap in accounts_of(node.rows()).gaps("n1", 0, 2**40)]
    assert sum(f"set {'back' if step_s < 0 else 'forward'}" in each for each in reasons) == 1


def test_usage_waits_in_memory_while_the_file_cannot_be_written(node):
    away = node.folder.rename(node.folder.with_name("away"))
    node.folder.touch()
    for _ in range(5):
        node.run(100, web=1)
        with pytest.raises(DatabaseUnavailable):
            node.save()
    node.folder.unlink()
    away.rename(node.folder)
    node.work(200, web=1)
    assert seconds_in(node.rows()) == {"web": 900}
    assert gaps_of(node) == [(200, 900, True)]


def test_a_disk_that_takes_no_more_is_not_taken_for_damage(node):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
    try:
        with pytest.raises(DatabaseUnavailable):
            node.work(200, web=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    node.work(200, web=1)
    assert seconds_in(node.rows()) == {"web": 600}


def test_a_commit_that_seemed_to_fail_is_not_entered_again(node, monkeypatch):
    sound = node.writer.hours.database.transaction

    @contextlib.contextmanager
    def failing_late():
        with sound() as sql:
            yield sql
        raise DatabaseUnavailable

    with monkeypatch.context() as patch:
        patch.setattr(node.writer.hours.database, "transaction", failing_late)
        with pytest.raises(DatabaseUnavailable):
            node.work(200, web=1)
    node.work(200, web=1)
    assert seconds_in(node.rows()) == {"web": 600}


@pytest.mark.parametrize("damage", ["header", "pages", "record"])
def test_a_damaged_file_is_set_aside_and_its_copy_adds_up_with_the_new_one(node, damage):
    copied, path = node.rows(), node.folder / "hours.db"
    whole = path.read_bytes()
    if damage == "record":
        path.write_bytes(whole.replace(copied[0].data, copied[0].data[:-9] + bytes(9)))
    else:
        path.write_bytes(b"x" * 5000 if damage == "header" else whole[:4096].ljust(len(whole)))
    with pytest.raises(DatabaseUnavailable, match="set aside"):
        node.work(200, web=1)
    node.run(50, web=1)
    node.save()
    assert path.with_suffix(".damaged").exists()
    assert gaps_of(node) == [(0, 200, False)]
    assert seconds_in(node.rows() + copied) == {"web": 450}
    assert gaps_of(node, node.rows() + copied) == []


def test_a_later_releases_file_is_left_as_it_is(node):
    with contextlib.closing(sqlite3.connect(path := node.folder / "hours.db")) as sql:
        sql.execute("PRAGMA user_version = 2")
    before = path.read_bytes()
    with pytest.raises(DatabaseUnavailable, match="later release"):
        node.work(200, web=1)
    assert path.read_bytes() == before


def test_a_file_restored_from_a_backup_and_its_newer_copy_are_not_both_counted(node, tmp_path):
    shutil.copytree(node.folder, tmp_path / "backup")
    node.work(4000, web=1)
    copied = node.rows()
    shutil.copytree(tmp_path / "backup", node.folder, dirs_exist_ok=True)
    node.run(5, web=1)
    node.start()
    node.work(200, web=1)
    assert seconds_in(copied + node.rows()) == {"web": 4405}


def test_own_share_is_judged_over_the_cluster_and_adds_up_every_way(tmp_path):
    one, other = Node(tmp_path, "n1", "/r1"), Node(tmp_path, "n2", "/r2")
    # Batch is entitled to 2 of the 8 CPUs. First it has them on one node; then it has 4.
    one.work(3600, batch=2)
    other.work(3600, web=4)
    one.work(3600, batch=3)
    other.work(3600, batch=1, web=1)
    rows = one.rows() + other.rows()

    def table(by):
        found = accounts_of(rows + rows, by).rows()
        return {row["name"]: (round(row["own"], 4), round(row["borrowed"], 4)) for row in found}

    assert table("class") == {"batch": (4, 2), "web": (5, 0)}
    assert table("node") == {"n1": (3.5, 1.5), "n2": (5.5, 0.5)}
    assert table("rack") == {"/r1": (3.5, 1.5), "/r2": (5.5, 0.5)}


def test_spans_that_meet_share_no_hour():
    def hours(since_h, until_h):
        span = (datetime.fromtimestamp(NOON + 3600 * h, UTC) for h in (since_h, until_h))
        return [(each - NOON) / 3600 for each in whole_hours(*span, NOON + 600)]

    assert [hours(-9.5, -4.5), hours(-4.5, 0), hours(0, 0.1)] == [[-10, -5], [-5, 0], [0, 1]]
    assert hours(-2.9, -2.8) == [-3, -2]
    for since_h, until_h in ((-1, -2), (-20_000, -19_000)):
        with pytest.raises(BadInput):
            hours(since_h, until_h)


@pytest.mark.parametrize("run_after_s", [-300, 0, 1, 300, 1799, 86_400])
def test_months_share_no_hour_where_midnight_is_half_past_in_utc(run_after_s):
    march, april, may = (datetime.fromisoformat(f"2027-0{n}-01T00:00+05:30") for n in (3, 4, 5))
    _, march_end = whole_hours(march, april, april.timestamp() + run_after_s)
    april_first, _ = whole_hours(april, may, may.timestamp())
    assert march_end == april_first == april.timestamp() - 1800


def test_a_span_until_now_has_the_running_hour():
    since, until = (datetime.fromtimestamp(NOON + s, UTC) for s in (-7200, 600.25))
    assert whole_hours(since, until, NOON + 601) == (NOON - 7200, NOON + 3600)


def test_names_stay_text_in_csv():
    risky, plain = ["=1+1", "+1", "-1", "@A1", "\t=1", " =1"], ['a"b', "a,b", "a\nb", "<script>"]
    rows = [{"name": name, "cpu_hours": 1, "own": 1, "borrowed": 0} for name in risky + plain]
    moment = datetime.fromtimestamp(NOON, UTC)
    text = to_csv({"by": "rack", "rows": rows}, moment, moment)
    read = [row["rack"] for row in csv.DictReader(io.StringIO(text))]
    assert read == [f"'{name}" for name in risky] + plain
