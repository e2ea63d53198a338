"""Format 1 of a cache, and of a job that has inputs, an output and backups."""

import base64

from rackbank.agents.jobs.records import Records
from rackbank.agents.jobs.staging.store import Store
from rackbank.scheduling.staging.inputs import Input
from tests.formats.frozen import frozen, unpack_frozen


def test_a_copy_is_found_and_checked(tmp_path):
    unpack_frozen("data-1.json", tmp_path)
    (copy,) = (store := Store(tmp_path / "cache")).copies()
    assert (copy.path, copy.stamp, store.is_sound(copy)) == ("/srv/logs/a", "5:1:1:1", True)


def test_a_job_has_all_its_data(tmp_path):
    (path := tmp_path / "jobs/00000000aa.job").parent.mkdir()
    path.write_bytes(base64.b64decode(frozen("data-1.json")["job_base64"]))
    path.with_suffix(".journal").touch()
    plan = Records(tmp_path).kept()[0].record.job.plan
    assert (plan.output, plan.command.is_watched) == ("/srv/out", True)
    assert plan.inputs == (
        Input("/srv/logs/a", 5, "5:1"),
        Input("/srv/blocks/b", 7, offset=128, homes=("r1n1", "r1n2"), is_registered=True),
    )
