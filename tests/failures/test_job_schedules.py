import pytest

from rackbank.scheduling.allocator.pool import NodePool
from rackbank.scheduling.jobs.master import JobMaster
from rackbank.scheduling.jobs.tasks import TaskArray
from rackbank.scheduling.leases.table import LeaseTable
from rackbank.scheduling.resources import NO_RESOURCES
from tests.failures.job_schedules import JobSchedule
from tests.failures.seeds import seeds


@pytest.mark.parametrize("seed", seeds(quick=12, total=30))
def test_jobs_finish_with_one_result_for_each_task_through_random_faults(seed):
    JobSchedule(seed).run()


def test_a_damaged_replica_votes_while_a_new_one_has_no_copy_yet():
    JobSchedule(52).without("split_a_pair", "cut_while_down", "lose_record").run()


def test_a_root_denies_no_job_while_the_other_side_of_a_partition_is_joining():
    JobSchedule(422).run()


@pytest.mark.parametrize("seed", [573, 2976])
def test_copies_agree_on_the_replicas_after_two_roots_have_chosen_different_ones(seed):
    JobSchedule(seed).run()


def test_a_jobs_end_reaches_a_disk_that_was_full():
    JobSchedule(3626).run()


def test_no_replica_is_replaced_while_another_has_silently_lost_its_record():
    JobSchedule(4404).run()


def forgetting_what_is_taken(rebucket):
    def forget(pool, node):
        node.used = NO_RESOURCES
        rebucket(pool, node)

    return forget


@pytest.mark.slow
@pytest.mark.parametrize(
    ("breaks", "complaint"),
    [
        (
            [
                (LeaseTable, "_refusal", lambda *_: ""),
                (NodePool, "_rebucket", forgetting_what_is_taken(NodePool._rebucket)),
            ],
            "overbooked",
        ),
        ([(TaskArray, "needs_result", lambda *_: True)], "several results|has no result"),
        ([(JobMaster, "_replay", lambda *_: None)], "several results"),
    ],
    ids=["booking", "results", "takeover"],
)
def test_each_invariant_catches_code_that_breaks_it(monkeypatch, breaks, complaint):
    for each in breaks:
        monkeypatch.setattr(*each)
    with pytest.raises(AssertionError, match=complaint):
        list(map(JobSchedule.run, map(JobSchedule, range(30))))
