"""A job's record on a real disk, of which its replica keeps only a part in memory."""

from dataclasses import replace

from rackbank.agents.jobs.records import RecordFiles
from rackbank.agents.jobs.service import read_jobs
from rackbank.scheduling.events import RECORD_LOST, ReadSpec, SaveJob, UpdateJob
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
