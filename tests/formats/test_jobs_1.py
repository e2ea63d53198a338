"""Format 1 of a member's jobs and leases: one job that has finished, and one that is midway."""

import os
from dataclasses import replace

import pytest

from rackbank.agents.jobs.leases import stored_leases
from rackbank.agents.jobs.records import RecordFiles
from rackbank.clients import BadInput
from rackbank.scheduling.events import EraseJob, SaveJob, WriteJournal
from rackbank.scheduling.jobs import journal
from rackbank.scheduling.leases.task_queue import TaskOutput
from tests.formats.frozen import unpack_frozen
from tests.scheduling.cluster import JobCluster


@pytest.fixture
def folder(tmp_path):
    unpack_frozen("jobs-1.json", tmp_path)
    return tmp_path / "jobs"


def kept_in(folder):
    return {each.record.job.spec.name: each for each in RecordFiles(folder.parent).load_jobs()}


def test_a_finished_job_is_read_and_one_that_was_midway_goes_on(folder):
    kept = kept_in(folder)
    plan = kept["midway"].record.job.spec
    assert (plan.command.argv[-1], plan.command.time_limit_s) == (b"\xff", 900)
    assert (plan.resources.size, plan.resources.places, plan.parallel) == (
        (200, 64 << 20),
        ("/r1",),
        1,
    )
    cluster = JobCluster({"/r1": "r1n1"}, "[classes.web]\n[classes.batch]\n", jobs="root = true")
    cluster.seconds_of = lambda command: 1
    for record, _, _ in kept.values():
        cluster.scheduler_hosts["r1n1"].disk.records[record.job.id] = record
        data = (folder / f"{record.job.id}.journal").read_bytes()
        cluster.scheduler_hosts["r1n1"].disk.journals[record.job.id] = bytearray(data)
    cluster.members.start("r1n1")
    cluster.sleep(3)
    midway, done = (kept[name].record.job for name in ("midway", "done"))
    assert cluster.finish(midway.id)["succeeded"] == 4
    assert cluster.times_started(midway.id) == {2: 1, 3: 1}
    assert cluster.job(done.id)["failure"] == "task 1 on r1n1 exited with 1"
    items = cluster.items(done.id, done.user)
    printed = [item.data for item in items if isinstance(item, TaskOutput) and item.stream == 1]
    assert printed == [b"out 0\n", b"out 1\n", b"out 1\n"]
    ends = [type(item) for item in items if not isinstance(item, TaskOutput)]
    assert ends == [journal.TaskResult, journal.AttemptRetried, journal.TaskResult]


def test_a_torn_journal_is_read_to_its_last_entry_and_a_damaged_record_is_set_aside(folder):
    before = kept_in(folder)
    midway, done = (folder / before[name].record.job.id for name in ("midway", "done"))
    with midway.with_suffix(".journal").open("ab") as file:
        file.write(journal.encode(journal.JobCancelled())[:-1])
    done.with_suffix(".job").write_bytes(b"\x93junk")
    assert kept_in(folder) == {"midway": before["midway"]}
    assert done.with_suffix(".damaged").exists()
    assert done.with_suffix(".journal").exists()


def test_what_a_crash_left_is_swept_but_not_the_output_of_a_damaged_record(folder):
    next(folder.glob("*.job")).write_bytes(b"\x93junk")
    kept_in(folder)
    before = set(folder.iterdir())
    for name in (".unsaved.job.new", "unsaved.journal"):
        (folder / name).touch()
    RecordFiles(folder.parent).remove_leftovers()
    assert set(folder.iterdir()) == before


def test_a_later_format_is_refused_and_left(folder):
    path = next(folder.glob("*.job"))
    path.write_bytes(later := path.read_bytes().replace(b"format\x01", b"format\x02"))
    with pytest.raises(BadInput, match="later release"):
        kept_in(folder)
    assert path.read_bytes() == later


def test_a_lease_is_found_again(tmp_path):
    unpack_frozen("jobs-1.json", tmp_path)
    (cgroups,) = stored_leases(tmp_path / "leases")
    assert (cgroups.grant.lease.service_class, cgroups.grant.lease.size[0]) == ("web", 200)
    assert cgroups.oom_file.endswith("/memory.events")


def test_a_journal_that_was_cut_is_told_from_one_that_lags(folder):
    record, _, length = kept_in(folder)["midway"]
    replicas = dict.fromkeys(["r1n1", "r1n2"], "127.0.0.1:1")
    files, path = RecordFiles(folder.parent), folder / f"{record.job.id}.journal"
    files.perform(SaveJob(replace(record, job=replace(record.job, replicas=replicas))))
    entry = journal.encode(journal.EpochStarted(7))
    files.perform(WriteJournal(record.job.id, length, entry, end := (7, length + len(entry))))
    assert kept_in(folder)["midway"].record.lost_position is None
    os.truncate(path, length)
    assert kept_in(folder)["midway"].record.lost_position == end
    path.with_suffix(".end").write_bytes(b"\xff" * 20)
    assert kept_in(folder)["midway"].record.lost_position is None
    files.perform(EraseJob(record.job.id))
    assert not [*folder.glob(f"{record.job.id}*")]
