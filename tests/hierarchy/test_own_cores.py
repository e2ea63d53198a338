"""`explain` for Slurm jobs with cores to themselves, through the whole protocol."""

from dataclasses import replace

from rackbank.hierarchy.documents.modes import Modes
from rackbank.hierarchy.wire.local import Explain
from rackbank.sims.cluster import world
from tests.simulated import POLICY, racks, settled


def test_shares_have_nothing_to_decide_as_far_as_jobs_have_their_own_cores(monkeypatch):
    measure = world.SimMachine.measure

    def with_own_cores(machine, now):
        measured = measure(machine, now)
        usage = {name: each.usage for name, each in measured.readings.items()}
        return replace(measured, own_cores={"a": usage.get("a", 0), "b": usage.get("b", 0) / 2})

    monkeypatch.setattr(world.SimMachine, "measure", with_own_cores)
    cluster = settled(racks(2, 2), policy=POLICY, encrypted=False)
    for name in "abc":
        cluster.demand(name, 2)
    cluster.run(10)
    a, b, c = (cluster.ask("r2n1", Explain(name)).data["text"] for name in "abc")
    assert a.startswith("a gets 8.00 CPUs. Its Slurm jobs have cores to themselves")
    assert "It uses 4.00 CPUs in Slurm jobs that have cores to themselves" in b
    assert "Slurm" not in c

    cluster.demand("a", 0)
    cluster.demand("a", 8, "r1n1")
    cluster.demand("b", 8, "r1n1")
    cluster.demand("c", 8)
    cluster.publish("r1n1", "mode", 1, Modes("static").text())
    cluster.run(30)
    found = cluster.ask("r2n1", Explain("a")).data
    assert (found["state"], found["text"][:10]) == ("short", "a is short")
    assert "ask Slurm for more cores" in found["text"]
