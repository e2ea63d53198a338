"""Jobs with lines, selected tasks, dependencies and a limit on failures, on simulated clusters."""

from dataclasses import replace

import msgpack
import pytest
from pydantic import TypeAdapter

from rackbank.scheduling import limits, local_requests
from rackbank.scheduling.jobs import sweeps
from rackbank.scheduling.jobs.messages import JobSpec
from rackbank.scheduling.jobs.output_limit import TAIL_BYTES, OutputLimit
from rackbank.scheduling.leases.messages import User
from rackbank.scheduling.leases.task_queue import TaskEnded, TaskOutput
from tests.scheduling.cluster import JobCluster, Program, Refused, command, need
from tests.simulated import racks

ANA = User(1001, 1001, (1001,), "ana", ("ana",))


@pytest.fixture
def cluster():
    return JobCluster(racks(3, 2), cpus=2)


@pytest.mark.parametrize("together", [False, True])
def test_each_task_gets_its_own_line_even_across_a_change_of_master(cluster, together):
    count, got, script = 12 if together else 600, {}, cluster.schedulers._script

    def run(create, task, given):
        got.setdefault(task, []).append(given.argv[1])
        return script(create, task, given)

    cluster.schedulers._script, cluster.seconds_of = run, lambda _: 8 if together else 0.1
    lines = sweeps.pack_lines([b"line %d" % n for n in range(count)])
    job = cluster.submit(need(together=together), count, "<{}|{}>", lines=lines)
    cluster.sleep(2)
    cluster.members.kill(master := cluster.job(job)["master"])
    cluster.sleep(4)
    cluster.members.start(master)
    assert cluster.finish(job)["succeeded"] == count
    assert got == {n: [b"<line %d|line %d>" % (n, n)] for n in range(count)}


def test_lines_that_are_damaged_or_would_swell_the_command_give_one_that_cannot_start():
    assert sweeps.line_of((b"junk",), 0) == sweeps.line_of(sweeps.pack_lines([b"a"]), 1) == b"\0"
    assert sweeps.with_line(command("{}" * 1000), b"x" * 10_000).argv[1] == b"\0" * 1000


def test_only_the_selected_tasks_run_and_they_keep_their_numbers(cluster):
    job = cluster.submit(need(), 1000, 1, selected=sweeps.pack_numbers([0, 7, 8, 999], 1000))
    found = cluster.finish(job)
    assert (found["state"], found["tasks"], found["succeeded"]) == ("succeeded", 4, 4)
    assert cluster.times_started(job) == {0: 1, 7: 1, 8: 1, 999: 1}


def test_a_job_starts_after_its_dependencies_whichever_members_fail_meanwhile(cluster):
    first, second = (cluster.submit(need(), seconds=each) for each in (5, 30))
    job = cluster.submit(need(), 3, seconds=20, after=(second, first))
    cluster.sleep(12)
    assert cluster.job(job)["reason"] == f"it waits for job {second} to succeed"
    assert not cluster.leases(job)
    for name in (cluster.job(job)["master"], cluster.manager("/")):
        cluster.members.kill(name)
        cluster.sleep(7)
        cluster.members.start(name)
    assert cluster.finish(job)["succeeded"] == 3
    began = {start.owner: start.at for start in cluster.starts}
    assert 30 <= began[job] - began[second] < 45


@pytest.mark.parametrize("end", ["failed", "was cancelled"])
def test_a_chain_fails_without_running_as_soon_as_any_dependency_does(cluster, end):
    cluster.code_of = lambda _: 1
    endless, first = cluster.submit(need()), cluster.submit(need(), seconds=3)
    second = cluster.submit(need(), after=(endless, first))
    third = cluster.submit(need(), after=(second,))
    if end != "failed":
        cluster.request(local_requests.CancelJob(first))
    assert cluster.finish(third, limit=10)["state"] == "failed"
    assert cluster.job(second)["failure"] == f"it didn't run, as job {first} {end}"
    assert {start.owner for start in cluster.starts} <= {endless, first}


def test_an_unknown_dependency_is_refused_and_a_waiting_job_can_be_cancelled(cluster):
    with pytest.raises(Refused, match="there is no job 0123456789"):
        cluster.submit(need(), after=("0123456789",))
    job = cluster.submit(need(), after=(cluster.submit(need()),))
    assert cluster.request(local_requests.CancelJob(job))["state"] == "cancelled"


@pytest.mark.parametrize("limit", [1, 5])
def test_a_job_stops_after_so_many_failures(cluster, limit):
    cluster.code_of = lambda _: 1
    found = cluster.finish(cluster.submit(need(), 1000, 0.01, max_failures=limit, parallel=1))
    assert (found["state"], found["failed"], found["succeeded"]) == ("failed", limit, 0)
    assert len(cluster.starts) <= limit + 1
    cluster.sleep(1)
    assert not cluster.leases()


def test_only_the_owner_is_shown_the_command(cluster):
    job = cluster.submit(need(), user=ANA)
    for user, is_shown in ((ANA, True), (User(7, 7), False), (User(0, 0), False)):
        for detail in ("command", "spec"):
            reply = cluster.request(local_requests.FollowJob(job, detail=detail), user=user)
            assert (b"1000" in msgpack.packb(reply)) == is_shown


def test_jobs_and_leases_are_listed_by_user_before_the_limit_applies(cluster):
    cluster.code_of = lambda start: start.task
    hers = cluster.finish(cluster.submit(need(), seconds=0, user=ANA))["id"]
    failed = cluster.finish(cluster.submit(need(), 2, seconds=0))["id"]
    cluster.submit(need())
    Program(cluster, need("b", 0.5), 3)
    cluster.sleep(1)
    for user in ("ana", "1001"):
        reply = cluster.request(local_requests.ListJobs(1, user))
        assert ([job["id"] for job in reply["jobs"]], reply["leases"]) == ([hers], [])
    assert cluster.request(local_requests.ListJobs(1, failed=True))["jobs"][0]["id"] == failed
    (row,) = cluster.request(local_requests.ListJobs(9))["leases"]
    assert (row["user"], row["class"], row["leases"], row["cpus"]) == ("user", "b", 3, 1.5)


@pytest.mark.parametrize(
    "fields", [{"lines": (b"",)}, {"selected": b"1"}, {"after": ("a",)}, {"max_failures": 1}]
)
def test_a_member_that_would_ignore_a_field_cannot_decode_the_job(fields):
    def decode_as_release_0_5(spec):
        encoded = local_requests.USER_REQUESTS.encode(
            local_requests.SubmitJob(spec.extended_if_needed())
        )
        assert local_requests.USER_REQUESTS.decode(encoded).spec == spec.extended_if_needed()
        return TypeAdapter(JobSpec).validate_python(msgpack.unpackb(encoded)[1]["plan"])

    plain = JobSpec("sleep", need(), command(1))
    assert decode_as_release_0_5(plain) == plain
    with pytest.raises(ValueError, match="need"):
        decode_as_release_0_5(replace(plain, **fields))


def test_such_a_job_is_stored_only_on_members_that_know_its_fields(cluster):
    for name in ("r1n2", "r2n1", "r3n2"):
        cluster.members.agents[name].release = "0.5.0"
        cluster.members.kill(name)
        cluster.members.start(name)
    cluster.sleep(10)
    found = cluster.job(cluster.submit(need(), max_failures=1))
    assert sorted(found["holders"]) == ["r1n1", "r2n2", "r3n1"]


def test_a_finished_job_keeps_no_secret_and_no_more_than_a_retry_needs():
    plain = {b"SEED": b"3", b"LR": b"1e-3", b"TOKENIZERS_PARALLELISM": b"no", b"LANG": b"C.UTF-8"}
    plain |= {b"PATH": b"/home/ana/bin:/bin", b"HADOOP_RACKBANK_NAME_NODES": b"http://a,http://b"}
    secrets = dict.fromkeys([b"HF_TOKEN", b"PGPASSWORD", b"api_key", b"MYSQL_PWD"], b"1234")
    secrets |= {b"DB": b"pg://ana:x@host", b"HOOK": b"https://chat/T0/B0/x", b"AUTH": b"Bearer x"}
    secrets |= {b"DSN": b"host=a password=x", b"SALT": b"/Kq3/x+Z", b"CARD": b"4000123412341234"}
    spec = JobSpec("sleep", need(), command(1)._replace(environment=plain | secrets))
    assert spec.when_finished("succeeded").command.environment == {}
    erased = {name: sweeps.erased(value) for name, value in secrets.items()}
    assert spec.when_finished("failed").command.environment == plain | erased
    assert {len(each) for each in erased.values()} == {3}


def test_beyond_the_output_limit_only_the_last_errors_of_failures_are_kept(monkeypatch):
    monkeypatch.setattr(limits, "JOB_OUTPUT_BYTES_MAX", 10)
    output = OutputLimit()
    assert len([*output.admit(TaskOutput(1, 1, 1, bytes(10)))]) == 2
    for attempt in (2, 3):
        for stream, data in ((2, bytes(9000)), (2, b"why"), (1, b"dropped")):
            assert not [*output.admit(TaskOutput(attempt, attempt, stream, data))]
    assert output.kept_tail(TaskEnded(2, 2, "exited", 0)) == []
    (kept,) = output.kept_tail(TaskEnded(3, 3, "exited", 1))
    assert kept.data == bytes(TAIL_BYTES - 3) + b"why"
