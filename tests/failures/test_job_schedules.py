import pytest

from rackbank.scheduling.jobs.array import Array
from rackbank.scheduling.jobs.replica import Replica
from rackbank.scheduling.node.ledger import Ledger
from tests.failures.job_schedules import JobSchedule


@pytest.mark.parametrize("seed", range(30))
def test_jobs_finish_with_one_result_for_each_task_through_random_faults(seed):
    JobSchedule(seed).run()


@pytest.mark.parametrize(
    ("owner", "name", "broken", "complaint"),
    [
        (Ledger, "_objection_to", lambda *_: "", "overbooked"),
        (Array, "wants", lambda *_: True, "several results|has no result"),
        (
            Replica,
            "position",
            property(lambda self: (0, 0)),
            "a result changed|output is lost|never came|waiting",
        ),
    ],
    ids=["booking", "results", "votes"],
)
def test_each_invariant_catches_code_that_breaks_it(monkeypatch, owner, name, broken, complaint):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(AssertionError, match=complaint):
        list(map(JobSchedule.run, map(JobSchedule, range(60))))
