"""A job's record on a real disk, of which its replica keeps only a part in memory."""

import os
from dataclasses import replace

import pytest

from rackbank.agents.jobs.records import RecordFiles
from rackbank.agents.jobs.service import read_jobs
from rackbank.scheduling.events import RECORD_LOST, ReadSpec, SaveJob, UpdateJob, WriteJournal
from rackbank.scheduling.jobs.messages import Job, JobProgress, JobRecord, JobSpec
from rackbank.scheduling.leases.messages import ResourceRequest, User
from rackbank.scheduling.leases.task_queue import TaskCommand
from rackbank.scheduling.resources import Resources

COMMAND = TaskCommand((b"echo", b"x" * 100_000), {b"TOKEN": b"hunter2"}, b"/")
SPEC = JobSpec("echo", ResourceRequest("batch", Resources(1000, 1 << 30)), COMMAND)
RECORD = JobRecord(Job("12ab", SPEC, User(1000, 1000), {"n1": "127.0.0.1:7000"}, 1.0))


def test_an_update_keeps_the_command_and_the_jobs_end_erases_its_secrets(tmp_path):
    files = RecordFiles(tmp_path)
    files.perform(SaveJob(RECORD))
    files.perform(UpdateJob(replace(RECORD.abridged(), promised=2)))
    ((record, *_),) = read_jobs(tmp_path)
    assert (record.promised, record.job.spec.command.argv) == (2, ())
    assert files.perform(ReadSpec("12ab")) == SPEC
    files.perform(UpdateJob(replace(record, final=JobProgress("failed"))))
    assert files.perform(ReadSpec("12ab")).command.argv == COMMAND.argv
    assert b"hunter2" not in (tmp_path / "jobs/12ab.job").read_bytes()


def test_a_damaged_record_is_reported_as_lost_and_set_aside(tmp_path):
    files = RecordFiles(tmp_path)
    files.perform(SaveJob(RECORD))
    (tmp_path / "jobs/12ab.job").write_bytes(b"\xc1")
    assert files.perform(ReadSpec("12ab")) == RECORD_LOST
    assert files.perform(UpdateJob(RECORD.abridged())) == RECORD_LOST
    assert (tmp_path / "jobs/12ab.damaged").exists()


def test_a_record_that_is_written_again_keeps_its_journal(tmp_path):
    files = RecordFiles(tmp_path)
    files.perform(SaveJob(RECORD))
    files.perform(WriteJournal("12ab", 0, b"entry", (1, 5)))
    for keeps_journal, left in ((True, b"entry"), (False, b"")):
        (tmp_path / "jobs/12ab.job").unlink()
        files.perform(SaveJob(RECORD, keeps_journal))
        assert (tmp_path / "jobs/12ab.journal").read_bytes() == left


@pytest.mark.parametrize("damage", ["none", "emptied", "removed"])
def test_a_journal_of_release_0_5_that_lost_all_is_told_from_one_that_never_began(tmp_path, damage):
    RecordFiles(tmp_path).perform(SaveJob(RECORD))
    journal = tmp_path / "jobs/12ab.journal"
    if damage == "emptied":
        os.utime(journal, (0, journal.stat().st_mtime + 60))
    elif damage == "removed":
        journal.unlink()
    (stored,) = read_jobs(tmp_path)
    assert stored.record.is_caught_up((0, 0)) == (damage == "none")
