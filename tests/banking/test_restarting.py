"""A node that starts again carries on from the weights that it finds."""

import pytest

from rackbank.banking.adoption.measure import divide_by_weights
from rackbank.banking.adoption.units import UnitDemand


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
    given = divide_by_weights("/", 7, work, weights)
    assert given == pytest.approx({"web": 3, "batch": 1 + 2, "research": 1})
