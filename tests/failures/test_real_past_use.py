"""Past use on a real agent, which restarts."""

import pytest

from rackbank.clients import Cluster
from tests.real import eventually, rackbank

pytestmark = [pytest.mark.slow, pytest.mark.cgroups]

CLASSES = 'classes.hog = { max = 0.001, max_over = "1d" }\nclasses.new.share = 1\n'


def test_one_machine_counts_its_history_and_keeps_its_ledger_through_a_restart(up, tmp_path):
    (policy := tmp_path / "policy.toml").write_text(CLASSES)
    _, loads = up("--racks=1", "--nodes=1", "--policy", policy)
    loads.start("hog", "r1n1")
    eventually(lambda: Cluster().explain("hog")["allowance_s"] < 85)
    loads.stop()
    eventually(lambda: not Cluster().explain("hog")["usage"])

    def effect_of_past():
        return (
            Cluster().explain("new")["past_use_factor"]
            / Cluster().explain("hog")["past_use_factor"]
        )

    assert effect_of_past() == 1
    policy.write_text('half_life = "7d"\n' + CLASSES)
    rackbank("policy", "apply", policy)
    eventually(lambda: effect_of_past() == 2)
    left = Cluster().explain("hog")["allowance_s"]
    rackbank("dev", "stop", "r1n1")
    rackbank("dev", "start", "r1n1")
    assert eventually(effect_of_past) == 2
    assert Cluster().explain("hog")["allowance_s"] == pytest.approx(left, abs=0.2)
