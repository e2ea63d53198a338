import pytest

from rackbank.scheduling.allocator.pool import Pool
from rackbank.scheduling.jobs.array import Array
from rackbank.scheduling.jobs.master import Master
from rackbank.scheduling.node.ledger import Ledger
from rackbank.scheduling.resources import NOTHING
from tests.failures.job_schedules import JobSchedule


@pytest.mark.parametrize("seed", range(30))
def test_jobs_finish_with_one_result_for_each_task_through_random_faults(seed):
    JobSchedule(seed).run()


def forgetting_what_is_taken(shelve):
    def forget(pool, node):
        node.taken = NOTHING
        shelve(pool, node)

    return forget


@pytest.mark.parametrize(
    ("breaks", "complaint"),
    [
        (
            [
                (Ledger, "_objection_to", lambda *_: ""),
                (Pool, "_shelve", forgetting_what_is_taken(Pool._shelve)),
            ],
            "overbooked",
        ),
        ([(Array, "wants", lambda *_: True)], "several results|has no result"),
        ([(Master, "_replay", lambda *_: None)], "several results"),
    ],
    ids=["booking", "results", "takeover"],
)
def test_each_invariant_catches_code_that_breaks_it(monkeypatch, breaks, complaint):
    for each in breaks:
        monkeypatch.setattr(*each)
    with pytest.raises(AssertionError, match=complaint):
        list(map(JobSchedule.run, map(JobSchedule, range(30))))
