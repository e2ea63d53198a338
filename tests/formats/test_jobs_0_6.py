"""What release 0.6 added to jobs, leases and VMs: a retried sweep, and a job that failed."""

import os

import pytest

from rackbank.agents.children.conditions import InheritedAttributes
from rackbank.agents.jobs.leases import class_cgroup_name, stored_leases
from rackbank.agents.jobs.records import RecordFiles
from rackbank.agents.vms.inside.disks import check_unchanged, inspect_base
from rackbank.agents.vms.monitor import missing_features
from rackbank.common.errors import OperationError
from rackbank.scheduling.jobs import journal, sweeps
from rackbank.scheduling.jobs.messages import ReplicaSet
from rackbank.scheduling.jobs.spec import ExtendedJobSpec
from rackbank.scheduling.staging.inputs import SplitVersion
from tests.formats.frozen import unpack_frozen
from tests.history.nodes import NOON

CONDITIONS = "nice=5 groups=100,27 ignored=1,2 limits=:,:,:,8388608:,0:,:,:,1024:4096"


@pytest.fixture(autouse=True)
def folder(tmp_path):
    unpack_frozen("jobs-0.6.json", tmp_path)
    return tmp_path


def stored_job(folder, name):
    return {each.record.job.spec.name: each for each in RecordFiles(folder).load_jobs()}[name]


def test_a_sweep_has_its_lines_and_what_it_waits_for(folder):
    spec = stored_job(folder, "sweep").record.job.spec
    assert isinstance(spec, ExtendedJobSpec)
    assert (spec.after, spec.max_failures, spec.retry_of) == (("00000000bb",), 2, "00000000cc")
    assert (spec.resources.service_class, spec.resources.size) == ("bio/ana", (500, 64 << 20))
    flags = sweeps.unpack_numbers(spec.selected, spec.tasks)
    lines = {n: spec.command_for(n).argv[1] for n, flag in enumerate(flags) if flag == ord("1")}
    assert lines == {1: b"f1", 256: b"f256", 299: b"\xff y"}


def test_a_job_has_its_submitters_conditions(folder):
    conditions = stored_job(folder, "sweep").record.job.user.conditions
    inherited = InheritedAttributes(conditions)
    assert (conditions, inherited.groups, inherited.ignored) == (CONDITIONS, [100, 27], {1, 2})


def test_a_replica_knows_who_joined_and_what_its_journal_has_lost(folder):
    record, starts, length = stored_job(folder, "sweep")
    assert list(record.job.replicas) == ["n1", "n2", "n4"]
    assert record.replica_set == ReplicaSet(record.job.replicas, 3, 1, {"n4": 1})
    assert (record.catch_up_length, record.lost_position, starts) == (500, (2, 500), ((3, 0),))
    os.truncate(folder / "jobs/00000000aa.journal", 0)
    assert stored_job(folder, "sweep").record.lost_position == (3, length)


def test_a_failed_job_has_what_a_retry_needs(folder):
    record, _, length = stored_job(folder, "scan")
    assert (record.final.state, record.final.failed_tasks) == ("failed", (0,))
    assert (record.final_length, record.finished_at, record.is_provisional) == (
        length,
        NOON - 30,
        True,
    )
    spec = record.job.spec
    assert spec.command.environment == {b"LANG": b"C.UTF-8", b"API_KEY": sweeps.erased(b"example")}
    assert SplitVersion.parse(spec.inputs[0].version) == (1000, ("n2", "n4"))
    _, (_, updates), _ = journal.entries((folder / "jobs/00000000cc.journal").read_bytes())
    assert journal.describe_outcome(updates.items[0].ended) == "exited with 3"


def test_a_lease_of_an_instance_is_found_again(folder):
    (stored,) = stored_leases(folder / "leases")
    assert (stored.grant.lease.service_class, stored.grant.user.conditions) == (
        "bio/ana",
        CONDITIONS,
    )
    assert stored.cgroup.cpu.endswith(f"/work/{class_cgroup_name('bio/ana')}/lease-1a-1")


def test_a_vm_knows_its_cpu_features_and_the_whole_of_its_image(folder):
    ((vm,), image) = [each.vm for each in RecordFiles(folder).load_vms()], folder / "image.raw"
    assert (vm.user.conditions, vm.former_members) == (CONDITIONS, ("n3",))
    assert missing_features(vm.traits["features"], "7.0.EBX=1bf 1.0.ECX=f3") == "1.0.ECX=4"
    os.utime(image, (NOON, NOON))
    found = check_unchanged(str(image), inspect_base(str(image)), vm.traits)
    for key in ("base", "base_times", "base_content"):
        assert found[key] == vm.traits[key]
    image.write_bytes(image.read_bytes().replace(b"middle", b"muddle"))
    with pytest.raises(OperationError, match="no longer the image"):
        check_unchanged(str(image), inspect_base(str(image)), vm.traits)
