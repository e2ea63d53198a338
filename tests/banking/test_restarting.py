"""A node that starts again carries on from the weights that it finds."""

import pytest

from rackbank.banking.adoption.measure import divide_by_each_rule
from rackbank.banking.adoption.units import UnitDemand
from rackbank.sims.cluster.world import MachineErrors
from tests.simulated import POLICY, racks, settled


def test_adopted_weights_are_read_level_by_level():
    work = [
        UnitDemand("/system/web", "web", 8, 0),
        UnitDemand("/system/etl", "batch", 8, 0),
        UnitDemand("/system/sshd", None, 3, 1),
        UnitDemand("/machine/vm", "batch", 8, 0),
        UnitDemand("/user", "research", 1, 0),
    ]
    weights = {"/system": 500, "/machine": 200, "/user": 900, "/machine/vm": 1}
    weights |= {"/system/web": 300, "/system/etl": 100, "/system/sshd": 900}
    given = {name: cpus for name, (cpus, _) in divide_by_each_rule("/", 7, work, weights).items()}
    assert given == pytest.approx({"web": 3, "batch": 1 + 2, "research": 1})


@pytest.mark.parametrize(
    "policy", [POLICY, POLICY.replace("30", '30\nmax = "15%"')], ids=["", "max"]
)
@pytest.mark.parametrize("per_thread", [False, True])
def test_no_share_moves_on_kernels_that_follow_weights_badly(policy, per_thread):
    flaws = MachineErrors(inexactness=0.2, per_thread=per_thread)
    cluster = settled(racks(2, 2), policy=policy, flaws=flaws, cpus=32, encrypted=False)
    cluster.demand("a", 32)
    cluster.demand("b", 24)
    cluster.demand("c", 10, "r[1-2]n1")
    cluster.run(40)
    for end in (cluster.members.stop, cluster.members.kill):
        for name in cluster.hosts:
            end(name)
            errors = [cluster.error() for _ in range(5)]
            cluster.members.start(name)
            assert max(*errors, *(cluster.error() for _ in range(8))) < 0.3, name
