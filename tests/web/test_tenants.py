"""The routes about tenants, nodes, jobs, leases and VMs."""

import json
import time

import pytest
import trio

from rackbank.agents.computing import encode_in_steps
from rackbank.agents.history.hours import HourRow
from rackbank.agents.history.records import UsageRecord
from rackbank.agents.web import sampling
from rackbank.agents.web.backfill import backfill
from rackbank.agents.web.class_history import ClassHistory
from rackbank.agents.web.class_table import SORTS, class_row
from rackbank.agents.web.queries import QueryParameters, json_body
from rackbank.clients import Failure
from rackbank.common.rpc import ErrorReply
from rackbank.hierarchy.queries.users import QUERIES, ROWS, ProcessUse, UserWork, Viewer
from rackbank.hierarchy.wire.requests import NodeReply
from tests.scheduling.cluster import Program, need
from tests.simulated import racks, settled
from tests.vms.cluster import VmCluster
from tests.web.campus import Campus
from tests.web.harness import SimulatedAgent, fetch, running, service_for
from tests.web.many_tenants import ManyTenants

LAB = """
[classes.lab]
half_life = "1h"
[classes."lab/{user}"]
max = 2
max_over = "1h"
node_memory_max = "25%"
[classes.web]
"""
ANA = "lab/DOM%5Cana"


def ask(service, url):
    """Calls a route's handler, with no server and no cache of responses."""
    path, _, query = url.partition("?")
    route = service.routes[path]
    response = trio.run(route.respond, QueryParameters(query.encode(), route.parameters))
    return json.loads(response.body)


def get(source, url):
    return ask(service_for(source)[0], url)


@pytest.fixture(scope="module")
def many():
    return ManyTenants()


@pytest.fixture
def lab():
    """`DOM\\ana` is busy on r1n2, and has idle processes on r2n2."""
    cluster = settled(racks(2, 3), policy=LAB)
    cluster.demand(ANA, 3, "r1n2")
    cluster.demand("web", 1)
    cluster.run(6)

    def answer(node, query):
        asked = QUERIES.validate_json(query.text)
        assert asked.viewer == Viewer()
        cpus = {"r1n2": 3.0, "r2n2": 0.0}.get(node)
        work = UserWork(7, "DOM\\ana", ANA, cpus, 100, 1, (ProcessUse("R", 5, cpus, 100),))
        return NodeReply(ROWS.dump_json([] if cpus is None else [work]).decode())

    cluster.members.answer_query = answer
    return SimulatedAgent(cluster, cluster.seatless("/r1")[-1])


def test_the_first_screen_is_small_and_viewers_share_one_request_to_the_root(many):
    many.asked.clear()
    with running(*service_for(many)) as server:
        first = fetch(server.port, "/page/classes")
        others = [fetch(server.port, f"/page/classes?offset={n}").data for n in range(1, 10)]
    # The sampler may have asked meanwhile, but not for each viewer.
    assert many.asked.count("GetShares") <= len({each["at"] for each in others}) + 2
    assert len(first.text) < 30_000
    assert int(first.headers["x-refresh-after"]) >= 1
    counts = first.data["counts"]
    assert [counts[s] for s in ("short", "capped", "hogging", "ok")] == [20, 20, 1, 959]
    assert [each["name"] for each in first.data["worst"]["hogging"]] == ["lab0/user0x2"]
    assert [each["state"] for each in first.data["classes"][19:22]] == [
        "short",
        "hogging",
        "capped",
    ]


def test_the_table_sorts_by_any_column_filters_and_pages(many):
    service, _ = service_for(many)
    for sort in set(SORTS) - {"worst", "tree", "name", "owner", "state", "allowance_s"}:
        for order in ("asc", "desc"):
            rows = ask(service, f"/page/classes?sort={sort}&order={order}&limit=500")["classes"]
            values = [each[sort] for each in rows]
            assert values == sorted(values, reverse=order == "desc")
    found = ask(service, "/page/classes?sort=name&q=USER3X&under=lab3&offset=9&limit=2")
    assert (found["total"], [e["owner"] for e in found["classes"]]) == (50, ["user3x9", "user3x10"])
    assert ask(service, "/page/classes?state=capped")["total"] == 20
    users = ask(service, "/page/classes?kind=user&sort=owner&order=desc&limit=1")
    assert (users["total"], users["classes"][0]["owner"]) == (1000, "user19x49")
    assert ask(service, "/page/classes?kind=namespace")["total"] == 0


def test_the_part_of_its_due_that_a_class_gets_agrees_with_its_state():
    source = Campus()
    source.cluster.demand("bio/light", 0.2, "r1n4")
    source.cluster.sleep(4)
    rows = {each["name"]: each for each in get(source, "/page/classes")["classes"]}
    for name in ("bio/light", "k8s/team-web", "chem/cy"):
        assert rows[name]["of_due"] == pytest.approx(1, abs=0.03), name
    explained = get(source, "/api/v1/explain?class=bio/light")
    fallen = class_row(source.cluster.policy, explained | {"demand": 0.1}, 64)
    assert fallen["demand"] >= fallen["due"] == pytest.approx(0.2, rel=0.03)
    ana = rows["bio/ana"]
    assert (ana["state"], ana["due"]) == ("short", pytest.approx(8))
    assert ana["of_due"] == pytest.approx(ana["usage"] / 8, abs=1e-3)

    shell = explained | {"recent_usage": 0.004, "due": 0.012, "demand": 0.012}
    assert class_row(source.cluster.policy, shell, 64)["of_due"] is None


@pytest.mark.parametrize(
    ("url", "status", "words"),
    [
        ("/page/classes?sort=size", 400, "give one of"),
        ("/page/classes?limit=501", 400, "from 1 to 500"),
        ("/page/class?name=lob", 404, "there is no class"),
        ("/page/history?class=web&span=year", 400, "hour, day, week"),
        ("/page/work?class=" + "x" * 5000, 404, "there is no class"),
        ("/page/racks?of=/r9", 404, "there is no rack"),
        ("/api/v1/jobs?state=done", 400, "unfinished"),
        ("/api/v1/jobs?offset=-1", 400, "offset"),
        ("/api/v1/jobs?sort=size", 400, "give one of"),
        ("/api/v1/jobs?q=" + "x" * 256, 400, "255 characters"),
        ("/api/v1/jobs?class=" + "x" * 5000, 400, "255 characters"),
        ("/api/v1/users?sort=name&order=up", 400, "asc, desc"),
        ("/api/v1/vms?id=x", 404, "there is no VM"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_told_what_is_wrong(lab, url, status, words):
    with running(*service_for(lab)) as server:
        response = fetch(server.port, url)
    assert (response.status, words in response.data["error"]) == (status, True)


def test_a_user_has_a_view_of_their_own(lab):
    (row,) = get(lab, "/page/owner?kind=user&name=DOM%5Cana")["classes"]
    assert (row["name"], row["owner"], row["usage"]) == (ANA, "DOM\\ana", pytest.approx(3))
    assert get(lab, "/page/classes?q=dom%5Ca")["total"] == 1
    own = get(lab, "/page/class?name=lab/DOM%5Cana")
    assert (own["max"], own["allowance_full_s"], own["node_memory_max"]) == (2, 7200, "25%")
    assert 7000 < own["allowance_s"] < 7200
    work = get(lab, "/page/work?class=lab/DOM%5Cana")
    assert [(n["name"], round(n["usage"])) for n in work["nodes"]] == [("r1n2", 3), ("r2n2", 0)]
    assert (work["memory"], work["commands"][0]["command"]) == (200, "R")
    assert [e["state"] for e in get(lab, "/page/owner?name=bo")["classes"]] == ["idle"]
    assert get(lab, "/page/owner?kind=namespace&name=bo")["classes"] == []
    assert get(lab, "/api/v1/users?q=ANA")["total"] == 1
    assert get(lab, "/api/v1/users?name=bo")["users"] == []


def test_a_dead_node_and_a_dead_rack_stay_and_are_marked(lab):
    def tiles(query):
        return {
            e["name"]: (e["state"], round(e["usage"]))
            for e in get(lab, f"/page/racks{query}")["rows"]
        }

    assert tiles("") == {"/r1": ("alive", 6), "/r2": ("alive", 3)}
    assert tiles("?class=lab") == {"/r1": ("alive", 3), "/r2": ("alive", 0)}
    lab.cluster.members.kill(dead := lab.cluster.seatless("/r2")[0])
    lab.cluster.run(30)
    alive = dict.fromkeys(["r2n1", "r2n2", "r2n3"], ("alive", 1))
    assert tiles("?of=/r2") == alive | {dead: ("dead", 0)}
    for name in alive.keys() - {dead}:
        lab.cluster.members.kill(name)
    lab.cluster.run(40)
    assert tiles("")["/r2"] == ("dead", 0)
    assert tiles("?of=/r2") == dict.fromkeys(alive, ("dead", 0))


async def test_the_table_outlasts_a_change_of_root_but_not_a_lasting_fault(lab, autojump_clock):
    series = service_for(lab)[0].series
    table, lab.error = await series.table(), Failure("no root")
    await trio.sleep(sampling.LATE_S)
    assert await series.table() is table
    await trio.sleep(sampling.LATE_S)
    with pytest.raises(Failure):
        await series.table()


async def test_the_charts_cover_a_week_and_survive_a_restart(tmp_path):
    now, history = 1_800_000_000, ClassHistory(tmp_path)
    busy = [{"name": "ana", "state": "ok", "recent_usage": 2.0, "due": 8.0}]
    for hours, classes in ((200, busy), (100, busy), (20, []), (1, busy)):
        history.add(now - 3600 * hours, now - 3600 * hours + 1800, classes)
        await history.save()
    history = ClassHistory(tmp_path)
    history.add(now - 1800, now, [])
    hour, day, week = [await history.read("ana", s, now - 1) for s in ("hour", "day", "week")]
    assert (hour["usage"], hour["due"]) == ([2] * 30 + [0] * 30, [8] * 30 + [0] * 30)
    assert [each for each in day["usage"] if each is not None] == [0, 0, 2, 2, 0, 0]
    assert (week["usage"][-100], week["usage"][-1], week["due"][-1]) == (2, 1, 4)
    assert [each["cpu_hours"] for each in (hour, day, week)] == [1, 1, 2]
    assert await history.names(now) == {"ana"}


async def test_hours_without_samples_are_filled_in_once_from_the_nodes_history(lab, tmp_path):
    now, history = 1_800_000_000, ClassHistory(tmp_path)
    record = UsageRecord("/r1", 3600.0, 8 * 3600.0, 8 * 3600.0, {ANA: [1800.0, 450.0]})
    silent = {"r2n1"}

    def answer(node, query):
        rows = [HourRow(now - 3600 * n, node, "v", 1, record.encode()) for n in (50, 2, 1)]
        reply = NodeReply(json.dumps({"rows": [each.to_json() for each in rows]}))
        return ErrorReply("its disk has failed") if node in silent else reply

    lab.cluster.members.answer_query = answer
    history.add(now - 3600, now, [])
    await backfill(lab.ask, history, now)
    assert (await history.read("lab", "week", now))["cpu_hours"] == 0
    silent.clear()
    for _ in range(2):
        await backfill(lab.ask, history, now)
    day, week = [await history.read("lab", span, now - 1) for span in ("day", "week")]
    assert (week["usage"][-50], week["usage"][-3:], week["due"][-2:]) == (
        3,
        [None, 3, 0],
        [None, 0],
    )
    assert (day["usage"][-9:], day["cpu_hours"]) == ([None, *[3] * 4, *[0] * 4], 3)


async def test_a_damaged_file_of_charts_is_set_aside_and_begun_again(tmp_path):
    (tmp_path / "page.db").write_bytes(b"x" * 9000)
    history, now = ClassHistory(tmp_path), time.time()
    with pytest.raises(Failure, match="set aside"):
        await history.read("ana", "day", now)
    assert set((await history.read("ana", "day", now))["usage"]) == {None}


async def test_a_large_reply_is_encoded_in_steps_to_the_same_text():
    data = {"a": 1, "rows": [{"n": n} for n in range(2500)], "none": [], "é": list(range(1000))}
    assert json.loads(await encode_in_steps(data, json_body)) == data


def test_with_jobs_off_the_lists_are_empty_and_say_so(lab):
    for kind in ("jobs", "leases", "vms"):
        found = get(lab, f"/api/v1/{kind}")
        assert (found["enabled"], found[kind]) == (False, [])


def test_jobs_leases_and_vms_are_listed_without_what_only_their_owners_see():
    cluster = VmCluster(racks(1, 2))
    cluster.code_of = lambda start: int(start.task == 2)
    cluster.finish(failed := cluster.submit(need("b"), 4, seconds=0.123))
    cluster.do("create", "guest")
    Program(cluster, need("c", 7), 2)
    cluster.sleep(2)
    waiting = cluster.submit(need("a", 8), 2)
    cluster.sleep(4)
    source = SimulatedAgent(cluster, "r1n2")

    def ids(query):
        return [each["id"] for each in get(source, f"/api/v1/jobs?{query}")["jobs"]]

    assert ids("") == [waiting, failed]
    assert ids("state=unfinished") == ids("class=a") == ids("limit=1") == [waiting]
    assert ids("offset=1") == ids(f"q={failed[2:].upper()}") == [failed]
    assert ids("user=nobody") == []
    assert get(source, f"/api/v1/jobs?id={waiting}")["jobs"][0]["reason"]
    (job,) = get(source, f"/api/v1/jobs?id={failed}")["jobs"]
    assert (job["succeeded"], job["failed_tasks"]) == (3, [2])
    assert "0.123" not in json.dumps([job[key] for key in job if key != "cpu_s"])
    (lease,) = get(source, "/api/v1/leases?class=c")["leases"]
    assert (lease["leases"], lease["cpus"]) == (2, 14)
    (vm,) = get(source, "/api/v1/vms?q=gue")["vms"]
    assert (vm["state"], vm["disk"], vm["folder"]) == ("running", None, None)
