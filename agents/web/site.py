"""Puts the HTTP side together, and runs it."""

import socket
from collections import Counter
from pathlib import Path

import trio

from rackbank.agents.daemon.logs import log
from rackbank.agents.daemon.vitals import Vitals
from rackbank.agents.web.access import Access
from rackbank.agents.web.app import build_app
from rackbank.agents.web.replies import Ask
from rackbank.agents.web.routes.api import Api
from rackbank.agents.web.routes.metrics import Metrics
from rackbank.agents.web.routes.page import Page
from rackbank.agents.web.routes.places import Places
from rackbank.agents.web.routes.series import Series
from rackbank.agents.web.server import Server


async def serve_site(
    listener: socket.socket, access: Access, folder: Path, call: Ask, vitals: Vitals
) -> None:
    log.info("http_started", url=f"http://{access.address}/")
    await Site(access, folder, call, vitals).run(listener)


class Site:
    """The agent's whole HTTP service: the table of routes, the server, and the page's usage
    sampler."""

    def __init__(self, access: Access, folder: Path, call: Ask, vitals: Vitals) -> None:
        self._access = access
        self._statuses: Counter[int] = Counter()
        self.series = Series(call, vitals)
        parts = (
            Api(call, vitals),
            Places(folder),
            Metrics(call, vitals, self._statuses),
            Page(call, self.series),
        )
        self.routes = {path: route for part in parts for path, route in part.routes().items()}

    async def run(self, listener: socket.socket) -> None:
        server = Server(build_app(self._access, self.routes, self._statuses))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.series.run)
            nursery.start_soon(server.serve, listener)
