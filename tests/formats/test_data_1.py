"""Format 1 of a cache, and of a job that has inputs, an output and speculative attempts."""

import base64

from rackbank.agents.jobs.cache import CacheFolder
from rackbank.agents.jobs.records import RecordFiles
from rackbank.scheduling.staging.inputs import TaskInput
from tests.formats.frozen import frozen, unpack_frozen


def test_a_copy_is_found_and_checked(tmp_path):
    unpack_frozen("data-1.json", tmp_path)
    (copy,) = (store := CacheFolder(tmp_path / "cache")).load_files()
    assert (copy.path, copy.fingerprint, store.is_intact(copy)) == ("/srv/logs/a", "5:1:1:1", True)


def test_a_job_has_all_its_data(tmp_path):
    (path := tmp_path / "jobs/00000000aa.job").parent.mkdir()
    path.write_bytes(base64.b64decode(frozen("data-1.json")["job_base64"]))
    path.with_suffix(".journal").touch()
    plan = next(RecordFiles(tmp_path).load_jobs()).record.job.spec
    assert (plan.output, plan.command.is_watched) == ("/srv/out", True)
    assert plan.inputs == (
        TaskInput("/srv/logs/a", 5, "5:1"),
        TaskInput("/srv/blocks/b", 7, offset=128, homes=("r1n1", "r1n2"), is_registered=True),
    )
