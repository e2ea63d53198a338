"""Does to the simulated world what a `[[faults]]` table says."""

from dataclasses import replace

from rackbank.sims.algorithm import Algorithm
from rackbank.sims.cluster.world import World
from rackbank.sims.scenario.tables import Fault
from rackbank.topology.targets import members_of


def strike(
    world: World, algorithm: Algorithm, fault: Fault, number: int, usual_loss: float
) -> list[str]:
    """Applies a `[[faults]]` table to the world, and returns the members that it hit.

    `number` tells one partition from another. `usual_loss` is the loss that `heal` restores.
    """
    (action,), hosts, network = fault.actions(), world.hosts, world.network
    if fault.heal or fault.loss is not None:
        loss = usual_loss if fault.loss is None else fault.loss
        network.conditions = replace(network.conditions, loss=loss)
        return _heal(world) if fault.heal else []
    locations = {name: host.location for name, host in hosts.items()}
    names = members_of(getattr(fault, action), locations, algorithm.holders)
    if action == "cut":
        far = (
            members_of(fault.to, locations, algorithm.holders) if fault.to else hosts.keys() - names
        )
        links = frozenset(hosts[name].link for name in far)
        for link in (hosts[name].link for name in names):
            link.cut_from = link.cut_from | links if link.cut_from else links
        return names
    for name in names:
        if action == "partition":
            hosts[name].link.side = number
        elif action == "pause":
            algorithm.pause(name, fault.seconds or 0.0)
        else:
            {"stop": algorithm.stop, "wipe": algorithm.wipe}.get(action, algorithm.kill)(name)
        if action in ("restart", "wipe"):
            hosts[name].location = fault.location or hosts[name].location
            algorithm.start(name)
    return names


def _heal(world: World) -> list[str]:
    broken = [host for host in world.hosts.values() if host.link.side or host.link.cut_from]
    for host in broken:
        host.link.side, host.link.cut_from = 0, frozenset()
    return [host.name for host in broken]
