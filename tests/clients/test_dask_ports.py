"""Dask's HTTP servers, which have no authentication of their own."""

import asyncio
import os
import socket
import urllib.request

import pytest
from distributed import Worker

from rackbank.clients import dask
from rackbank.clients.work.peer_user import peer_uid


def test_the_user_at_the_other_end_is_known_until_it_closes():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = socket.create_connection(listener.getsockname())
        with client, listener.accept()[0] as served:
            assert peer_uid(served) == os.geteuid()
            client.close()
            assert peer_uid(served) is None


def test_only_its_user_reaches_the_scheduler_and_nobody_a_worker(monkeypatch):
    def health(server):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{server.http_server.port}/health", timeout=60) as page:
            return page.read()

    async def run():
        async with (
            dask._Scheduler(host="127.0.0.1", port=0, dashboard_address="127.0.0.1:0") as scheduler,
            Worker(scheduler.address, nthreads=1, **dask._without_http({})) as worker,
        ):
            assert {each.fileno() for each in worker.http_server._sockets.values()} <= {-1}
            assert await asyncio.to_thread(health, scheduler) == b"ok"
            monkeypatch.setattr(dask, "peer_uid", lambda _: os.geteuid() + 1)
            with pytest.raises(OSError, match=r"reset|closed|Broken pipe"):
                await asyncio.to_thread(health, scheduler)

    asyncio.run(run())
