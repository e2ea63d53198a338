"""Logins in template instances: whose they are, what they are billed, and what idle ones cost."""

import threading

import psutil
import pytest
from click.testing import CliRunner

from rackbank.agents.adoption import meters, scanner
from rackbank.agents.adoption.plan import local_adoption_plan
from rackbank.agents.cgroups.counters import UNKNOWN
from rackbank.agents.directory import UserDirectory
from rackbank.banking.weights import Controls
from rackbank.clients.cli import machine
from rackbank.policy.file import parse_policy
from rackbank.policy.matching import CgroupMatcher, CgroupTree
from rackbank.policy.owners import Account, Owner
from tests.history.test_changes import node  # noqa: F401
from tests.real import eventually

# ruff: noqa: F811


def policy_of(match='users = ["*"]', keys=""):
    return parse_policy(f'[classes."u/{{user}}"]\n{keys}\nmatch.{match}\n[classes.u]', "test")


POLICY = policy_of()


@pytest.fixture
def users(monkeypatch):
    """The directory. It names uid N "nN" unless `names` has another, and only while `is_up`."""

    def ask(uid, _):
        users.is_up.wait()
        return Owner(Account(uid, users.names.get(uid, f"n{uid}"))), True

    users = UserDirectory(ask)
    users.names, users.is_up = {}, threading.Event()
    users.is_up.set()
    monkeypatch.setattr(scanner, "directory", users)
    yield users
    users.is_up.set()


def log_in(node, uid):
    if not (node.kernel.root / "user.slice").exists():
        node.kernel.create("user.slice")
    node.kernel.create(path := f"user.slice/user-{uid}.slice")
    node.kernel.create(f"{path}/session-1.scope")
    for name, text in (("cpu.max", "max 100000"), ("cpu.weight", "100")):
        (node.kernel.root / path / name).write_text(text)
    return f"{path}/session-1.scope"


def log_out(node, uid):
    node.kernel.remove(f"user.slice/user-{uid}.slice")


def classes(node):
    return {each.unit.service_class for each in node.subtree.units.values()} - {None}


def measured(node):
    return node.subtree.measure().keys() - {None}


def test_a_login_has_no_class_until_it_is_named_and_is_then_billed_in_full(node, users):
    first = log_in(node, 2001)
    node.start(POLICY)
    users.is_up.clear()
    second, third = log_in(node, 2002), log_in(node, 2003)
    for _ in range(3):
        for seconds, path in enumerate((first, second, third), 1):
            node.kernel.run(path, seconds)
        node.period(POLICY)
    log_out(node, 2003)
    node.period(POLICY)
    node.brief("user.slice/user-2004.slice", 4)
    node.period(POLICY)
    assert (classes(node), node.billed) == ({"u/n2001"}, {"u/n2001": 3})
    stored = {each.service_class for each in node.accounting.counters.totals.values()}
    assert stored == {"u/n2001", UNKNOWN, None}
    users.is_up.set()
    eventually(lambda: all(map(users.owner, (2002, 2003, 2004))))
    node.period(POLICY)
    assert classes(node) == {"u/n2001", "u/n2002"}
    assert node.billed == {"u/n2001": 3, "u/n2002": 6, "u/n2003": 9, "u/n2004": 4}


def test_a_service_that_starts_as_root_is_billed_to_its_user_once_named(node, users):
    node.kernel.create(unit := "system.slice/a.service")
    node.kernel.uids["a.service"] = {0}
    node.start(POLICY)
    users.is_up.clear()
    node.kernel.uids["a.service"] = {0, 2001}
    node.kernel.run(unit, 1)
    node.period(POLICY)
    users.is_up.set()
    eventually(lambda: node.period(POLICY) or node.billed)
    assert node.billed == {"u/n2001": 1}


def test_an_idle_service_is_not_read_but_stays_in_its_class_and_wakes_at_once(node):
    policy = parse_policy('[classes.web]\nmatch.units = ["a"]', "test")
    node.kernel.create(unit := "system.slice/a.service")
    node.start(policy)
    for _ in range(meters.QUIET_PERIODS + 1):
        node.period(policy)
    assert f"/test/{unit}" not in node.subtree.idle.awake
    assert measured(node) == {"web"} <= {each.service_class for each in node.subtree.work({})}
    node.kernel.run(unit, 1)
    assert node.subtree.measure()["web"][0].meter.load.usage > 0


def test_an_idle_service_in_no_class_is_not_read_until_it_works(node):
    node.kernel.create(unit := "system.slice/a.service")
    node.start(POLICY)
    for _ in range(meters.QUIET_PERIODS + 1):
        node.subtree.measure()
    assert not node.subtree.measure()
    assert not node.subtree.idle.has_classes
    assert f"/test/{unit}" in {each.path for each in node.subtree.work({})}
    node.kernel.run(unit, 1)
    assert [each.unit.path for each in node.subtree.measure()[None]] == [f"/test/{unit}"]


def test_time_that_still_waits_for_a_name_when_the_agent_stops_is_unknown(node, users):
    node.start(POLICY)
    users.is_up.clear()
    node.kernel.run(log_in(node, 2001), 5)
    node.period(POLICY)
    node.accounting.bill_pending()
    assert node.accounting.counters.billed_s == {UNKNOWN: 5}


@pytest.mark.parametrize(
    ("name", "part"),
    [("DOM\\ana", "DOM%5Cana"), ("a b", "a%20b"), ("", "uid~2001"), ("x" * 200, "")],
)
def test_an_id_that_is_used_again_is_billed_to_its_new_name(node, users, monkeypatch, name, part):
    monkeypatch.setattr(scanner, "NEW_LOGIN_S", 3600)
    monkeypatch.setattr("rackbank.agents.directory.FIRST_ANSWER_S", 3600)
    session = log_in(node, 2001)
    node.start(POLICY)
    node.kernel.run(session, 1)
    log_out(node, 2001)
    node.period(POLICY)
    users.is_up.clear()
    users.names[2001] = name
    users.owner(2001, max_age_s=0)
    node.kernel.run(log_in(node, 2001), 2)
    node.period(POLICY)
    users.is_up.set()
    eventually(lambda: node.period(POLICY) or classes(node))
    (new,) = classes(node)
    assert new.startswith(f"u/{part}")
    assert node.billed == {"u/n2001": 1, new: 2}


def test_a_user_who_is_renamed_while_logged_in_is_followed(node, users):
    log_in(node, 2001)
    node.start(POLICY)
    users.names[2001] = "ana"
    users.owner(2001, max_age_s=0)
    eventually(lambda: node.period(POLICY) or classes(node) == {"u/ana"})


def test_logins_that_end_together_are_billed_apart_up_to_their_last_period(node, users):
    sessions = [log_in(node, 2001), log_in(node, 2002)]
    node.start(POLICY)
    for seconds, path in enumerate(sessions, 1):
        node.kernel.run(path, seconds)
    node.subtree.measure()
    node.kernel.run(sessions[0], 0.25)
    for uid in (2001, 2002):
        log_out(node, uid)
    node.period(POLICY)
    assert node.billed == {"u/n2001": 1, "u/n2002": 2, "u": 0.25}


def test_only_logins_at_work_are_measured_and_none_leaves_a_file_open(node, users):
    sessions = {uid: log_in(node, uid) for uid in range(2000, 2020)}
    node.start(POLICY)
    files = psutil.Process().num_fds()
    assert not measured(node)
    node.kernel.run(sessions[2005], 0.2)
    node.kernel.run(sessions[2006], 0.0001)
    assert measured(node) == {"u/n2005"}
    assert [each.service_class for each in node.subtree.work({}) if each.is_instance] == ["u/n2005"]
    for _ in range(meters.QUIET_PERIODS + 1):
        measured(node)
    assert not measured(node)
    for uid in sessions:
        log_out(node, uid)
    for _ in range(2):
        node.period(POLICY)
    assert psutil.Process().num_fds() <= files + len(node.subtree.units)  # The empty slices.
    assert node.billed == pytest.approx({"u/n2005": 0.2, "u/n2006": 0.0001})


def test_an_idle_login_keeps_its_ceiling_until_the_policy_drops_it(node, users):
    def period(policy):
        ceilings = dict.fromkeys(names := measured(node), 0.5)
        node.subtree.refresh(policy, node.accounting)
        controls = Controls(dict.fromkeys(names, 1.0), {}, ceilings)
        node.subtree.steer(controls, 1.0, node.subtree.work({}), exactly=False)
        return node.subtree.may_have_written()

    log_in(node, 2001)
    node.start(capped := policy_of(keys="max = 0.5"))
    assert all(period(capped) for _ in range(2 * meters.CEILING_PERIODS))
    login = node.subtree.scanner.root.child("user.slice/user-2001.slice")
    assert login.quota() == pytest.approx(0.5, rel=0.1)
    assert not measured(node)
    assert not period(POLICY)


def test_a_scan_lists_no_folder_that_is_known_to_be_unchanged(node, users, monkeypatch):
    for uid in range(2000, 2020):
        log_in(node, uid)
    node.start(POLICY)
    node.period(POLICY)
    listed, subfolders = set(), scanner.subfolders
    monkeypatch.setattr(scanner, "subfolders", lambda f: listed.add(f) or subfolders(f))
    log_in(node, 2020)
    eventually(lambda: node.period(POLICY) or "u/n2020" in classes(node))
    assert {each.rpartition("/")[2] for each in listed} <= {"root", "user.slice", "user-2020.slice"}


def owned(path, uid, name):
    return CgroupTree(path, owner=Owner(Account(uid, name), is_system=uid < 1000))


SERVER = CgroupTree(
    "/",
    (
        CgroupTree(
            "/system.slice",
            (
                owned("/system.slice/cron.service", 0, "root"),
                owned("/system.slice/postgresql.service", 110, "postgres"),
                owned("/system.slice/notebook.service", 2001, "ana"),
            ),
        ),
        CgroupTree(
            "/user.slice",
            tuple(
                owned(f"/user.slice/user-{uid}.slice", uid, name)
                for uid, name in {0: "root", 120: "gdm", 2002: "ben"}.items()
            ),
        ),
    ),
)


@pytest.mark.parametrize(
    ("match", "expected"),
    [
        ('users = ["*"]', {"ana", "ben"}),
        ('slices = ["user.slice"]', {"ben"}),
        ('slices = ["user-*.slice"]', {"ben"}),
        ('users = ["*", "postgres", "gdm"]', {"ana", "ben", "postgres", "gdm"}),
        ('units = ["postgres*"]', {"postgres"}),
    ],
)
def test_a_template_for_everyone_leaves_system_accounts_alone(match, expected):
    units = CgroupMatcher(policy_of(match)).assign(SERVER).units
    assert {each.service_class for each in units} == {None, *(f"u/{name}" for name in expected)}


def test_the_plan_folds_idle_instances_unless_asked_for_all(node, users, monkeypatch):
    for uid in range(2000, 2030):
        log_in(node, uid)
    node.start(POLICY)
    plan = local_adoption_plan(POLICY, node.subtree.scanner)
    plan["units"] = [each | {"node": None} for each in plan["units"]]
    next(each for each in plan["units"] if each["class"] == "u/n2007")["usage"] = 1.0
    monkeypatch.setattr(machine.Cluster, "adoption_plan", lambda *_: plan)

    def rows(*flags):
        lines = CliRunner().invoke(machine.plan, flags, catch_exceptions=False).output.splitlines()
        return [line.split()[:3] for line in lines if line.startswith("u/")]

    login = "/test/user.slice/user-2007.slice"
    assert rows() == [["u/n2007", "1.00", login], ["u/{user}", "0.00", "(29"]]
    assert len(rows("--all")) == 30
