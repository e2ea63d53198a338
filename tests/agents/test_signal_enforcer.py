from types import SimpleNamespace

import pytest

from rackbank.agents.cgroups import signal_enforcer


@pytest.mark.parametrize(
    ("idle", "wanted_cpus", "capacity"), [(0.0, 1, 0.1), (0.7, 1, 0.4), (0.0, 0, 0.4)]
)
def test_other_programs_lower_the_capacity_of_a_node_with_work(
    monkeypatch, idle, wanted_cpus, capacity
):
    now = 0.0
    monkeypatch.setattr(signal_enforcer, "time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setattr(signal_enforcer, "idle_s", lambda _: idle * now)
    enforcer = signal_enforcer.SignalEnforcer(0.4, frozenset([0]), {}, lambda _: None)
    enforcer.prepare("web")
    group = enforcer._groups["web"]
    now, group.used_s, group.wanted_cpus = 1.0, 0.1, wanted_cpus
    assert enforcer.measure().capacity == pytest.approx(capacity)
    enforcer.close()
