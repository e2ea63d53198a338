from multiprocessing.pool import ThreadPool

import pytest

from rackbank.hierarchy.documents.distribution import DocumentSync
from rackbank.hierarchy.tree import manager, membership
from tests.failures.schedules import Schedule, main
from tests.failures.seeds import seeds


@pytest.mark.parametrize("seed", seeds(quick=50, total=100))
def test_invariants_hold_through_random_faults_and_the_tree_recovers(seed):
    Schedule(seed).run()


def inflating(divide_allocation):
    def divide(granted, reports):
        return [divide_allocation(granted, [report])[0] for report in reports]

    return divide


def storing_nothing(self, documents):
    yield []


@pytest.mark.parametrize(
    ("owner", "name", "broken", "complaint"),
    [
        (manager, "divide_allocation", inflating(manager.divide_allocation), "made tickets"),
        (membership, "next_count", lambda term: 1, "the term fell"),
        (DocumentSync, "_store", storing_nothing, "is lost"),
    ],
    ids=["tickets", "terms", "policies"],
)
def test_each_invariant_catches_code_that_breaks_it(monkeypatch, owner, name, broken, complaint):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(AssertionError, match=complaint):
        list(map(Schedule.run, map(Schedule, range(20))))


class FailsIfOdd(Schedule):
    def __init__(self, seed):
        assert seed % 2 == 0
        super().__init__(seed)

    def run(self):
        self.mended_in = 0


def test_the_runner_goes_on_after_a_failure_and_lists_the_failed_seeds(monkeypatch, capsys):
    monkeypatch.setattr("multiprocessing.Pool", ThreadPool)
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr("gc.collect", lambda: None)
    with pytest.raises(SystemExit, match="True"):
        main(FailsIfOdd, "", "here", ["4", "--first", "10", "--jobs", "1"])
    assert capsys.readouterr().out.endswith("Failed seeds: 11 13\n")
