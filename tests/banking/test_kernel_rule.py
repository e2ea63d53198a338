"""What a node concludes about its kernel from classes that are one cgroup each."""

import pytest

from rackbank.banking.kernel_rule import KernelRule
from rackbank.banking.measure import ClassReading


@pytest.mark.parametrize(("demand", "per_thread"), [(2.2, False), (16.0, True)])
def test_only_a_class_that_wants_much_more_shows_what_its_weight_gave_it(demand, per_thread):
    """Threads that wake together queue behind each other, though their weight would allow more."""
    readings = {
        "few": ClassReading(2.0, demand, needy=True, runnable=16.0),
        "many": ClassReading(30.0, 32.0, needy=True, runnable=32.0),
    }
    rule = KernelRule()
    for _ in range(8):
        rule.observe({"few": 0.14, "many": 1.0}, readings, 32.0)
    assert rule.per_thread == per_thread
