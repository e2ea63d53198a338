"""A web server's Retry-After, from its response to the pause on a node."""

import contextlib
import random
from types import SimpleNamespace

import httpx
import pytest

from rackbank.agents.jobs.children import result_in
from rackbank.agents.storage import web
from rackbank.common.errors import OperationError
from rackbank.scheduling.staging.inputs import TaskInput
from rackbank.scheduling.staging.io_requests import IoFailure
from rackbank.scheduling.staging.outages import Outages, StorageBackoff


@pytest.mark.parametrize(
    ("header", "seconds"),
    [("7", 7), ("Fri, 01 Jan 2027 10:00:20 GMT", 20), ("soon", 0), ("-5", 0), ("", 0)],
)
def test_it_is_read_as_seconds_or_as_a_date_by_the_servers_clock(monkeypatch, header, seconds):
    headers = {"Retry-After": header, "Date": "Fri, 01 Jan 2027 10:00:00 GMT"}
    response = contextlib.nullcontext(httpx.Response(429, headers=headers))
    monkeypatch.setattr(web, "http_get", lambda *_: response)
    with pytest.raises(OperationError, match="HTTP 429") as caught:
        web.HttpStorage(1).stat("http://127.0.0.1/file")
    assert (caught.value.is_permanent, caught.value.retry_after_s) == (False, seconds)


@pytest.mark.parametrize(("asked_s", "pause_s"), [(0.0, 0), (7.0, 7), (1e9, 30)])
def test_a_node_pauses_as_asked_up_to_the_timeout(asked_s, pause_s):
    with pytest.raises(OperationError) as caught:
        result_in(("error", "HTTP 429", False, asked_s))
    member = SimpleNamespace(policy=SimpleNamespace(jobs=SimpleNamespace(archive_timeout=30)))
    outages = Outages(SimpleNamespace(now=0.0, heartbeat_s=1.0), member, random.Random(1))
    backoff = StorageBackoff(outages, 1000, TaskInput("http://127.0.0.1/file"))
    wait = next(backoff.pause(IoFailure("HTTP 429", retry_after_s=caught.value.retry_after_s)))
    assert pause_s < wait.heartbeats <= pause_s + 1
