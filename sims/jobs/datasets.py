"""Made-up files for jobs to read: in the archive, or registered on nodes as HDFS would put them."""

import random
from dataclasses import replace

from rackbank.hierarchy.events import HoldingsChanged
from rackbank.scheduling.staging.inputs import Input
from rackbank.sims.jobs.driver import Schedulers
from rackbank.sims.jobs.storage import File
from rackbank.topology.blocks.holdings import Held
from rackbank.topology.blocks.index import REPLICATED


def in_archive(schedulers: Schedulers, path: str, length: int) -> Input:
    file = schedulers.storage.archive.setdefault(path, File(length))
    return Input(path, file.length, str(file.generation))


def on_nodes(schedulers: Schedulers, path: str, length: int, homes: tuple[str, ...]) -> Input:
    for name in homes:
        agent = schedulers.posts[name].agent
        schedulers.storage.by_host[name].files[path] = File(length)
        blocks = (*agent.holdings.blocks, Held(path, 0, length, REPLICATED))
        agent.holdings = replace(agent.holdings, blocks=blocks)
        schedulers.members.deliver(agent, HoldingsChanged(blocks))
    return Input(path, length, homes=homes, is_registered=True)


class Scatter:
    """One copy anywhere, the second in another rack, and the rest beside that if they fit."""

    def __init__(self, schedulers: Schedulers, rng: random.Random) -> None:
        hosts = [post.agent.host for post in schedulers.posts.values()]
        self._racks = {host.name: host.location for host in hosts if not host.manager_only}
        self._names, self._rng = list(self._racks), rng

    def homes(self, copies: int) -> tuple[str, ...]:
        racks, homes = self._racks, [self._rng.choice(self._names)]
        while len(homes) < min(copies, len(racks)):
            others = [name for name in self._names if name not in homes]
            beside = [n for n in others if (racks[n] == racks[homes[-1]]) == (len(homes) > 1)]
            homes.append(self._rng.choice(beside or others))
        return tuple(homes)
