"""The agent on one simulated host, and its disk."""

import math
from dataclasses import dataclass, field

from rackbank import __version__
from rackbank.hierarchy import events
from rackbank.hierarchy.member import Member
from rackbank.hierarchy.signed.documents import Document
from rackbank.hierarchy.wire.requests import Happening
from rackbank.hierarchy.wire.sealing import Sealer
from rackbank.sims.cluster.world import Host
from rackbank.topology.blocks.holdings import Holdings

NO_MEMORY = events.Remember()
NO_HOLDINGS = Holdings()


@dataclass(slots=True, eq=False)
class Agent:
    """The fields above `member` outlive the process."""

    host: Host
    documents: tuple[Document, ...] = ()
    memory: events.Remember = NO_MEMORY
    holdings: Holdings = NO_HOLDINGS
    happenings: tuple[Happening, ...] = ()
    disk_full: bool = False
    release: str = __version__
    starts: int = 0
    member: Member | None = None
    sealer: Sealer | None = None
    quit_reason: str | None = None
    wake_at: float = math.inf
    timer_at: float = math.inf
    """The earliest timer in the clock's heap. Most are overtaken, so few are ever put there."""
    resumes_at: float = 0.0
    held: list[events.Event] = field(default_factory=list)
