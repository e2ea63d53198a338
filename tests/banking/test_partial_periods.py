"""Load that begins or ends in the middle of a period."""

from pytest import approx  # noqa: PT013

from rackbank.banking.measure import ClassReading, Measurement
from rackbank.banking.partial_periods import ending_classes, rates_at_end

WEIGHTS = {"a": 0.5, "b": 0.5}
BEFORE = Measurement(10, {"a": ClassReading(0, 0), "b": ClassReading(10, 10)})


def after(a, present):
    now = Measurement(10, {"a": a, "b": ClassReading(10 - a.usage, 10, needy=True)})
    readings = rates_at_end(BEFORE, now, WEIGHTS, present).readings
    return readings["a"].usage, readings["a"].demand, readings["b"].usage


def test_a_starved_class_shows_when_it_began_by_its_weight():
    assert after(ClassReading(1, 2, needy=True, starved=True), {}) == approx((5, 10, 5))


def test_a_class_that_has_all_it_wants_is_stretched_only_if_its_start_is_known():
    assert after(ClassReading(1, 1), {}) == (1, 1, 9)
    assert after(ClassReading(1, 1), {"a": 0.5}) == approx((2, 2, 8))


def test_a_class_whose_demand_falls_may_be_ending():
    now = Measurement(10, {"a": ClassReading(1, 1), "b": ClassReading(4, 4)})
    assert ending_classes(BEFORE, now) == {"b"}
