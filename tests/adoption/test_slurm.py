"""Slurm's jobs, on a model of the kernel's cgroups and with a stand-in for squeue."""

import itertools
import os
import sys
import threading
from collections import Counter
from types import SimpleNamespace

import pytest

from rackbank.agents.adoption import plan, scanner
from rackbank.agents.slurm import cgroups, doctor
from rackbank.agents.slurm.controller import (
    LISTING_S,
    QUERY_S,
    SINGLE_JOBS_MAX,
    ListedJob,
    SlurmJobCache,
    squeue,
)
from rackbank.common.errors import Failure
from rackbank.policy.file import parse_policy
from rackbank.policy.matching import CgroupMatcher
from rackbank.policy.owners import Account, Owner
from tests.history.test_changes import Node
from tests.real import eventually

SCOPE, SLUID = "system.slice/slurmstepd.scope", "sEKNKTV3WPV500"
BY_USER = parse_policy('[classes."{user}"]\nmatch.slurm_partitions = ["*"]', "p")
BY_ACCOUNT = parse_policy('[classes."{account}/{user}"]\nmatch.slurm_accounts = ["*"]', "p")
USERS = {1001: "ana", 1002: "bo"}
ANAS, BOS = ListedJob("7", 1001, "genes", "short"), ListedJob("8", 1002, "stars", "short")


class Slurm:
    """A controller's jobs and the questions that it was asked, by a clock that sleeping moves."""

    def __init__(self):
        self.jobs, self.asked, self.now = {"7": ANAS, "8": BOS, SLUID: ANAS}, [], 0.0
        self.is_up, self.may_answer = True, threading.Event()
        self.may_answer.set()
        self.cache = SlurmJobCache(self._ask, lambda: self.now, self._sleep)

    def _ask(self, keys):
        self.may_answer.wait()
        self.asked.append((self.now, list(keys)))
        if not self.is_up:
            raise Failure("squeue failed: Unable to contact slurm controller")
        return {key: self.jobs[key] for key in keys if key in self.jobs}

    def _sleep(self, seconds):
        self.now += seconds

    def settle(self):
        eventually(lambda: not self.cache.is_asking)


class SlurmNode(Node):
    def __init__(self, folder, monkeypatch):
        super().__init__(folder, monkeypatch)
        self.slurm, self.proc = Slurm(), folder / "proc"
        named = SimpleNamespace(
            owner=lambda uid, *_: Owner(Account(uid, USERS[uid])), version=lambda: 0
        )
        source = cgroups.JobCgroups
        monkeypatch.setattr(cgroups, "JobCgroups", lambda p: source(p, self.slurm.cache, self.proc))
        monkeypatch.setattr(doctor, "JobCgroups", cgroups.JobCgroups)
        monkeypatch.setattr(cgroups, "uids_in", lambda c, _: self.kernel.uids.get(c.cpu[-5:]))
        monkeypatch.setattr(cgroups, "_inode_of", lambda c: self.kernel.inode(c.cpu))
        monkeypatch.setattr(cgroups, "directory", named)
        monkeypatch.setattr(scanner, "directory", named)
        monkeypatch.setattr(scanner, "FIRST_ANSWER_S", 0)

    def create(self, path):
        parts = path.split("/")
        for depth in range(1, len(parts) + 1):
            if not (self.kernel.root / (each := "/".join(parts[:depth]))).exists():
                self.kernel.create(each)

    def settle(self, policy):
        for _ in range(4):
            self.period(policy)
            self.slurm.settle()

    def unit(self, path):
        return next(e for e in self.subtree.assignment.units if e.path == f"/test/{path}")


@pytest.fixture
def node(tmp_path, monkeypatch):
    yield (node := SlurmNode(tmp_path, monkeypatch))
    node.slurm.may_answer.set()
    if node.accounting:
        node.stop()


@pytest.mark.parametrize(
    "job",
    [
        "slurm/uid_1001/job_7",
        "slurm_n1/uid_1001/job_7",
        f"{SCOPE}/job_7",
        "system.slice/n1_slurmstepd.scope/job_7",
        f"{SCOPE}/{SLUID}",
    ],
)
def test_a_job_is_adopted_and_billed_in_every_layout_after_one_question(node, job):
    node.start(BY_ACCOUNT)
    node.create(f"{job}/step_0/user/task_0")
    node.kernel.run(f"{job}/step_0/user/task_0", 5)
    node.settle(BY_ACCOUNT)
    assert (node.unit(job).service_class, str(node.unit(job).workload)) == (
        "genes/ana",
        "Slurm job 7",
    )
    assert node.billed == {"genes/ana": 5}
    assert len(node.slurm.asked) == 1


def test_a_sluids_number_comes_from_slurmstepd_and_not_from_a_task_that_poses_as_it(node):
    for pid, cgroup, number in ((10, "user", 7), (11, "slurm", 8)):
        node.create(folder := f"{SCOPE}/{SLUID}/step_0/{cgroup}")
        (node.kernel.root / folder / "cgroup.procs").write_text(f"{pid}\n")
        (node.proc / str(pid)).mkdir(parents=True)
        (node.proc / f"{pid}/cmdline").write_text(f"slurmstepd: [{number}.0]")
    node.start(BY_ACCOUNT)
    node.settle(BY_ACCOUNT)
    assert node.unit(f"{SCOPE}/{SLUID}").service_class == "stars/bo"
    assert [keys for _, keys in node.slurm.asked] == [["8"]]


def test_periods_go_on_while_the_controller_hangs_and_time_is_billed_once_it_answers(node):
    node.create(f"{SCOPE}/system")
    node.start(BY_ACCOUNT)
    node.slurm.may_answer.clear()
    node.create(f"{SCOPE}/job_7")
    for _ in range(3):
        node.kernel.run(f"{SCOPE}/job_7", 2)
        node.period(BY_ACCOUNT)
    assert node.unit(f"{SCOPE}/job_7").service_class is None
    node.brief(f"{SCOPE}/job_8", 3)
    node.period(BY_ACCOUNT)
    node.slurm.may_answer.set()
    node.settle(BY_ACCOUNT)
    assert node.billed == {"genes/ana": 6, "stars/bo": 3}


def test_by_user_alone_needs_no_controller_but_believes_it_over_a_jobs_processes(node):
    node.slurm.is_up, node.kernel.uids["job_8"] = False, {0, 1001}
    node.create("slurm/uid_1001/job_7")
    node.create(f"{SCOPE}/job_8")
    node.start(BY_USER)
    node.settle(BY_USER)
    assert node.unit("slurm/uid_1001/job_7").service_class == "ana"
    assert node.unit(f"{SCOPE}/job_8").service_class == "ana"
    node.slurm.is_up = True
    node.slurm.now += 1000
    node.settle(BY_USER)
    assert node.unit(f"{SCOPE}/job_8").service_class == "bo"
    assert {key for _, keys in node.slurm.asked for key in keys} == {"8"}


def test_a_job_that_cannot_be_named_says_why(node):
    node.slurm.is_up = False
    node.create(f"{SCOPE}/job_7")
    node.start(BY_ACCOUNT)
    node.settle(BY_ACCOUNT)
    assert "Unable to contact" in node.unit(f"{SCOPE}/job_7").reason
    finding, remedy = doctor.check_jobs(CgroupMatcher(BY_ACCOUNT), node.subtree.scanner)
    assert "Unable to contact" in finding
    assert "squeue" in remedy


def test_the_plan_and_the_doctor_name_every_job_though_questions_are_spaced(node, monkeypatch):
    def afresh():
        node.slurm.cache = SlurmJobCache(node.slurm._ask, sleep=lambda _: has_ended.wait())
        return scanner.CgroupScanner("/test", node.subtree.scanner.root, has_systemd=False)

    monkeypatch.setattr(plan, "SAMPLE_S", 0.001)
    node.start(BY_ACCOUNT)
    has_ended, node.slurm.jobs = threading.Event(), {str(n): ANAS for n in range(12)}
    for number in node.slurm.jobs:
        node.create(f"{SCOPE}/job_{number}")
    units = plan.local_adoption_plan(BY_ACCOUNT, afresh())["units"]
    _, remedy = doctor.check_jobs(CgroupMatcher(BY_ACCOUNT), afresh())
    has_ended.set()
    assert ([each["class"] for each in units].count("genes/ana"), remedy) == (12, None)
    assert len(node.slurm.asked) <= 4


def test_a_requeued_job_is_asked_about_again(node):
    node.create(job := f"{SCOPE}/job_7")
    node.start(BY_ACCOUNT)
    node.settle(BY_ACCOUNT)
    node.kernel.remove(job)
    node.period(BY_ACCOUNT)
    node.slurm.jobs["7"] = ANAS._replace(account="maps")
    node.create(job)
    node.settle(BY_ACCOUNT)
    assert node.unit(job).service_class == "maps/ana"


@pytest.mark.parametrize(("cores", "is_said"), [("2-3", True), ("1-2", False)])
def test_the_plan_and_the_doctor_say_when_jobs_have_cores_to_themselves(
    node, monkeypatch, cores, is_said
):
    monkeypatch.setattr(plan, "SAMPLE_S", 0.001)
    for job, cpus in (("job_7", "0-1"), ("job_8", cores)):
        node.create(f"{SCOPE}/{job}")
        for name in ("cpuset.cpus", "cpuset.cpus.effective"):
            (node.kernel.root / SCOPE / job / name).write_text(cpus)
    node.start(BY_USER)
    warnings = plan.local_adoption_plan(BY_USER, node.subtree.scanner)["warnings"]
    assert any("nothing to decide" in each for each in warnings) == is_said
    node.settle(BY_USER)
    finding, remedy = doctor.check_jobs(CgroupMatcher(BY_USER), node.subtree.scanner)
    assert ("nothing to decide" in finding, remedy) == (is_said, None)


@pytest.mark.parametrize("is_up", [True, False])
def test_a_flood_of_jobs_is_no_flood_of_questions(is_up):
    slurm = Slurm()
    slurm.is_up, slurm.jobs = is_up, {str(n): ANAS for n in range(2000)}
    for batch in range(10):
        slurm.may_answer.clear()
        for number in range(200 * batch, 200 * (batch + 1)):
            slurm.cache.job(str(number))
        slurm.may_answer.set()
        slurm.settle()
    times = [at for at, _ in slurm.asked]
    listings = [at for at, keys in slurm.asked if len(keys) > 1]
    gaps = [[b - a for a, b in itertools.pairwise(each)] for each in (times, listings)]
    assert min(gaps[0]) >= QUERY_S
    assert min(gaps[1]) >= LISTING_S
    assert is_up or min(gaps[0][6:]) >= LISTING_S
    assert all(len(keys) == 1 or len(keys) > SINGLE_JOBS_MAX for _, keys in slurm.asked)
    assert Counter(key for _, keys in slurm.asked for key in keys) == Counter(slurm.jobs.keys())


@pytest.fixture
def fake_squeue(tmp_path, monkeypatch):
    def install(body):
        program = tmp_path / "squeue"
        program.write_text(f"#!{sys.executable}\nimport os, sys\n{body}")
        program.chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return install


def test_squeues_rows_are_read_whatever_an_account_holds(fake_squeue):
    account = "a|b\n8|8|1001|x|short|"
    rows = [("7", 1001, account), ("8", 1002, "(null)"), ("9", 1002, "another task of the array")]
    fake_squeue(
        f"for n, uid, account in {rows!r}:\n"
        "    row = os.environ['SQUEUE_FORMAT'].replace('%A', n).replace('%U', str(uid))\n"
        "    print(row.replace('%P', 'short').replace('%a', account))"
    )
    assert squeue(["7", "8"]) == {
        "7": ANAS._replace(account=account),
        "8": BOS._replace(account=""),
    }


def test_a_job_that_slurm_has_forgotten_is_no_failure_but_a_dead_controller_is(fake_squeue):
    fake_squeue("sys.exit('slurm_load_jobs error: Invalid job id specified')")
    assert squeue(["7"]) == {}
    fake_squeue("sys.exit('slurm_load_jobs error: Unable to contact slurm controller')")
    with pytest.raises(Failure, match="Unable to contact"):
        squeue(["7"])
