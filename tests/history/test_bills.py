"""Bills by user and by lab, from the recorder through a node's files to the command."""

import csv
import io
import json
from collections import Counter
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from benchmarks.history import bills, busy_hours, usage_in
from rackbank.agents.cgroups.counters import UNKNOWN, CpuCounters
from rackbank.agents.history import queries, recorder, records
from rackbank.agents.history.billing import PolicyShares
from rackbank.agents.history.hours import HourReplicaStore, HourRow, OwnHourStore
from rackbank.agents.history.minutes import MinuteStore
from rackbank.agents.history.records import UsageRecord
from rackbank.banking.measure import ClassReading, Measurement
from rackbank.clients.cli import history as cli
from rackbank.clients.history import explanation, usage
from rackbank.clients.history.totals import GROUPINGS
from rackbank.hierarchy.wire.messages import MemberInfo
from rackbank.policy.file import parse_policy
from rackbank.policy.owners import encode_part
from tests.history.nodes import NOON, accounts_of
from tests.history.test_coarsening import put, read, summed

LABS_TEXT = """
classes.bio.share = 3
classes."bio/{user}".share = 1
classes."bio/head".share = 2
classes."bio/web" = { share = 1, match.units = ["web*"] }
classes.bio-x.share = 1
classes.guests.share = 1
classes."guests/{group}/{user}".share = 1
"""
LABS = parse_policy(LABS_TEXT, "the policy")
LISTED = parse_policy('classes = { bio.share = 1, "bio/ana".share = 1 }', "the policy")
PLAIN = parse_policy("classes.bio.share = 1", "the policy")
MEMBERS = [{"name": "n1", "manager_only": False}]


class Server:
    """A node of 8 CPUs with the real recorder and files, whose clock the test moves."""

    def __init__(self, folder, monkeypatch):
        self.now, self._billed_s = NOON, Counter()
        clock = SimpleNamespace(time=lambda: self.now, clock_gettime=lambda _: self.now)
        for module in (recorder, usage, explanation, cli):
            monkeypatch.setattr(module, "time", clock)
        info = MemberInfo("n1", "", "/", 8)
        self._recorder = recorder.UsageRecorder(info, self, LABS)
        self.writer = recorder.HourWriter(folder, info, self._recorder.first)
        self.minutes = MinuteStore(folder)
        answers = {"members": MEMBERS, "unlisted": 0, "policy": {"text": LABS_TEXT}}
        monkeypatch.setattr(usage, "await_tree", lambda _: None)
        for module in (usage, explanation):
            monkeypatch.setattr(module, "ask", lambda *_: answers)
            monkeypatch.setattr(module, "query_pages", self.pages)
        cluster = SimpleNamespace(usage=lambda *given: usage.usage(folder, *given))
        monkeypatch.setattr(cli, "Cluster", lambda _: cluster)

    def counters(self):
        return {"own": CpuCounters({}, 0, dict(self._billed_s))}

    def pages(self, _folder, _members, query):
        if isinstance(query, queries.GetMinute):
            yield "n1", self.minutes.at(query.at)
        else:
            rows = read(self.writer.hours, query.since, query.until)
            yield "n1", {"rows": [row.to_json() for row in rows], "faults": []}

    def run(self, policy, cpus, hours=1, granted=None):
        measured = Measurement(8, {name: ClassReading(each, each) for name, each in cpus.items()})
        for seconds in (0, 0, 3600 * hours):
            self.now += seconds
            self._billed_s.update({name: each * seconds for name, each in cpus.items()})
            self._recorder.record(measured, None, "banking", PolicyShares(policy, 8, granted or {}))
        batch = self._recorder.take()
        self.writer.write(batch.interval, batch.classify)
        self.minutes.add(batch.minutes)

    def command(self, *arguments):
        return CliRunner().invoke(cli.usage, arguments, catch_exceptions=False)

    def hours_by(self, by, column="cpu_hours"):
        rows = json.loads(self.command("--since=3mo", f"--by={by}", "--json").stdout)["rows"]
        assert len({row["name"] for row in rows}) == len(rows)
        return {row["name"]: round(row[column], 4) for row in rows}


@pytest.fixture
def server(tmp_path, monkeypatch):
    return Server(tmp_path, monkeypatch)


def test_a_users_instances_are_summed_and_every_grouping_has_the_same_total(server):
    owned = {"bio/ana": 1, "guests/chem/ana": 2, "bio/head": 0.5, "bio/web~": 0.25}
    server.run(LABS, owned | {"bio/web": 1, "bio/no~owner": 1, "guests/chem": 1, UNKNOWN: 0.25})
    assert server.hours_by("user") == (
        {"ana": 3, "head": 0.5, "web": 0.25, "(no user)": 3, UNKNOWN: 0.25}
    )
    assert server.hours_by("group") == {"chem": 3, "(no group)": 3.75, UNKNOWN: 0.25}
    assert {sum(server.hours_by(by).values()) for by in GROUPINGS} == {7}
    assert set(cli.usage.params[3].type.choices) == set(GROUPINGS)


def test_namespaces_and_accounts_are_billed_as_users_are(server):
    text = 'classes = { k = {}, "k/{namespace}" = {}, s = {}, "s/{account}/{user}" = {}, web = {} }'
    used = {"k/team-a": 1, "s/genes/ana": 2, "s/genes/bo": 1, "s/no~owner/ana": 0.5, "web": 1}
    server.run(parse_policy(text, "the policy"), used)
    assert server.hours_by("namespace") == {"team-a": 1, "(no namespace)": 4.5}
    assert server.hours_by("account") == {"genes": 3, "(no account)": 2.5}
    assert server.hours_by("user") == {"ana": 2.5, "bo": 1, "(no user)": 2}


def test_owners_have_their_real_names_and_no_two_share_a_row(server):
    real = ["DOM\\ana", "ana$", "a b", "é", "=1+1", "a;=1", "\x1b[2J", "\udcff"]
    lookalikes, long = ["uid~7", "(no user)"], ["x" * 200 + end for end in "ab"]
    parts = [*map(encode_part, real + lookalikes + long), "uid~7", "no~owner"]
    server.run(LABS, {f"bio/{part}": 0.5 for part in parts})
    found = server.hours_by("user")
    assert [*found.values()] == [0.5] * len(parts)
    assert found.keys() >= {*real, *lookalikes}
    table, text = (server.command("--by=user", *form).stdout for form in ([], ["--csv"]))
    assert "DOM\\ana " in table
    assert "\x1b" not in table + text
    cells = {row["user"] for row in csv.DictReader(io.StringIO(text))}
    assert cells >= {"DOM\\ana", "'=1+1", "a;'=1", "\\x1b[2J", "\\udcff"}


def test_hours_stay_whose_they_were_as_the_policy_changes_and_they_are_summed(server):
    server.run(LISTED, {"bio/ana": 4}, hours=0.25)
    server.run(LABS, {"bio/ana": 4}, hours=0.5)
    server.run(LISTED, {"bio/ana": 1}, hours=96.25)
    with server.writer.hours.database.transaction() as sql:
        assert server.writer.hours._coarsen(sql)
    assert server.hours_by("user") == {"ana": 2, "(no user)": 97.25}


def test_work_that_outlives_its_template_is_still_its_owners(server):
    server.run(LABS, {"bio/ana": 1})
    server.run(PLAIN, {"bio/ana": 1, "bio": 2})
    assert server.hours_by("user") == {"ana": 2, "(no user)": 2}


def test_an_instances_own_share_is_the_fraction_that_the_root_granted(server):
    server.run(LABS, {"bio/ana": 6}, granted={"bio/ana": (0.25, 0.125)})
    assert server.hours_by("user", "own") == {"ana": 2}
    (ana,) = explanation.explain_at(None, "bio/ana", "n1", server.now - 60)["classes"]
    assert (ana["fraction"], ana["node_min"]) == (0.25, 0.125)


def test_a_class_that_no_grant_covers_has_its_share_beside_the_others():
    shares = PolicyShares(LABS, 8, {"bio/head": (0.4, 0.2)})
    assert shares.classify("bio/ana").fraction == pytest.approx(3 / 5 * 1 / 4)
    assert shares.classify("bio").fraction == pytest.approx(3 / 5)


def test_a_past_minute_is_explained_by_the_owners_real_name(server):
    server.run(LABS, {"bio/DOM%5Cana": 2})

    def explained(name):
        found = explanation.explain_at(None, name, "n1", server.now - 60)
        return found["class"], found["usage"]

    assert explained("bio/DOM\\ana") == ("bio/DOM%5Cana", 2)
    assert (explained("bio"), explained("bio/bo$")) == (("bio", 2), ("bio/bo%24", 0))


def test_a_labs_subtotal_comes_before_the_rows_that_it_sums(server):
    server.run(LABS, {"bio/ana": 1, "bio/bo": 2, "bio": 0.5, "bio-x": 1, "guests/chem/ana": 3})
    rows = csv.DictReader(io.StringIO(server.command("--subtotals", "--csv").stdout))
    assert [(row["class"], round(float(row["cpu_hours"]), 4)) for row in rows] == [
        *[("bio/*", 3.5), ("bio", 0.5), ("bio/ana", 1), ("bio/bo", 2), ("bio-x", 1)],
        *[("guests/*", 3), ("guests/chem/*", 3), ("guests/chem/ana", 3)],
    ]


def test_during_a_month_covers_just_that_month_and_since_goes_on_until_now(server):
    server.run(LABS, {"bio/ana": 1}, hours=50 * 24)

    def hours(*span):
        return round(json.loads(server.command(*span, "--json").stdout)["total"]["cpu_hours"], 3)

    assert hours("--during=last month") == hours("--since=feb", "--until=this month") == 28 * 24
    assert hours("--since=last month") == 28 * 24 + hours("--during=this month") > 28 * 24
    assert "from 2027-02-01 00:00 to 2027-03-01 00:00" in server.command("--during=2027-02").stderr


def test_hours_that_are_summed_while_they_are_being_read_count_once(server, monkeypatch):
    server.run(LABS, {"bio/ana": 1}, hours=96)

    def pages(*given):
        yield from server.pages(*given)
        with server.writer.hours.database.transaction() as sql:
            if given[-1].until > NOON:
                server.writer.hours._coarsen(sql)

    monkeypatch.setattr(usage, "HOURS_AT_ONCE", 7)
    monkeypatch.setattr(usage, "query_pages", pages)
    assert usage.usage(None, NOON, "now", "user")["total"]["cpu_hours"] == pytest.approx(96)


@pytest.fixture
def sharded(tmp_path, monkeypatch):
    """Hours with more users than one record holds, and a node's file that has summed some."""
    monkeypatch.setattr(records, "RECORD_BYTES_MAX", 2000)
    source = [*busy_hours(60, 1000, 120)]
    rows = [HourRow(hour, "node0000", "v", 1, record.encode()) for hour, record in source]
    return source, rows, summed(tmp_path, rows, 2)


def test_a_sums_shards_are_counted_with_it_wherever_two_reports_meet(sharded, tmp_path):
    source, _, store = sharded
    put(HourReplicaStore(tmp_path), rows := read(store))
    decoded = ((row.time, UsageRecord.decode(row.data)) for row in rows)
    shards = [hour for hour, each in decoded if each.classes and each.summed_in]
    expected = {name.split("/")[1]: used_s for name, used_s in usage_in(source).items()}
    assert shards
    for cut in (shards[-1], shards[-1] + 3600, shards[-1] + 7200):
        billed_s = Counter(bills(tmp_path, source[0][0], cut, 1))
        billed_s.update(bills(tmp_path, cut, 2**40, 1))
        assert billed_s == pytest.approx(expected, rel=1e-5)


def test_a_replica_is_whole_after_any_page_of_a_sum(sharded, tmp_path, monkeypatch):
    _, rows, _ = sharded
    monkeypatch.setattr(queries, "PAGE_BYTES", 300)
    put(replica := HourReplicaStore(tmp_path), rows)
    serial, total = len(rows), accounts_of(rows).total()["cpu_hours"]
    while (page := OwnHourStore(tmp_path).changed_after(serial))[0]:
        changed, serial = page
        put(replica, changed)
        assert accounts_of(read(replica)).total()["cpu_hours"] == pytest.approx(total)
    assert read(replica) != rows
