"""The HTTP server's access checks, and the limits that keep a client from costing much."""

import base64
import contextlib
import re
import socket

import pytest
import trio
from starlette.responses import Response

from rackbank.agents.daemon import health as daemon_health
from rackbank.agents.web import api, routes, server
from rackbank.agents.web.access import HttpAccess
from rackbank.agents.web.queries import HttpError
from rackbank.agents.web.routes import HttpRoute
from rackbank.clients import BadInput, Failure
from tests.real import eventually
from tests.simulated import racks, settled
from tests.web.harness import SimulatedAgent, fetch, running, service_for

TOKEN = "0123456789abcdef"


@pytest.fixture
def source():
    return SimulatedAgent(settled(racks(2, 2)), "r2n2")


@pytest.fixture
def port(source):
    with running(*service_for(source)) as served:
        yield served.port


def exchange(port, request):
    received = b""
    with (
        socket.create_connection(("127.0.0.1", port), timeout=30) as link,
        contextlib.suppress(ConnectionError),
    ):
        link.sendall(request)
        while chunk := link.recv(1 << 16):
            received += chunk
    return received


@pytest.mark.parametrize("address", ["0.0.0.0:7480", "[::]:7480", "192.0.2.1:7480"])
def test_off_loopback_is_refused_without_a_token(address):
    with pytest.raises(BadInput, match=r"needs a token.*--http-token-file"):
        HttpAccess(address, None)


@pytest.mark.parametrize("text", ["", "short", f"{TOKEN} {TOKEN}", "é" * 20, "a" * 2000])
def test_a_weak_or_odd_token_is_refused_and_not_shown(tmp_path, text):
    (tmp_path / "token").write_text(text)
    with pytest.raises(BadInput, match="a token is one word") as error:
        HttpAccess("127.0.0.1:7480", tmp_path / "token")
    assert TOKEN not in str(error.value)


def test_with_a_token_all_but_the_health_checks_need_it(source, tmp_path):
    (tmp_path / "token").write_text(f"{TOKEN}\r\n")
    service, access = service_for(source, tmp_path / "token")
    basic = base64.b64encode(f"anyone:{TOKEN}".encode()).decode()
    with running(service, access) as served:
        opened = [path for path in service.routes if fetch(served.port, path).status != 401]
        assert opened == ["/health/live", "/health/ready"]
        for wrong in (f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}é", TOKEN, "Basic é", "Basic /w=="):
            assert fetch(served.port, "/metrics", Authorization=wrong).status == 401
        assert not source.asked or set(source.asked) == {"GetShares"}  # The page's own samples.
        for right in (f"Bearer {TOKEN}", f"basic {basic}"):
            assert fetch(served.port, "/metrics", Authorization=right, Host="proxy").status == 200


def test_without_a_token_the_host_must_be_loopback(port):
    for host in ("localhost", "LOCALHOST:9000", "127.0.0.1:1", f"[::1]:{port}"):
        assert fetch(port, "/", Host=host).status == 200
    for host in ("other.example", "127.0.0.1.other.example", "localhost.example:80", "0.0.0.0", ""):
        assert fetch(port, "/", Host=host).status == 403


@pytest.mark.parametrize(
    ("request_line", "status", "words"),
    [
        ("POST /api/v1/policy", 405, "read-only"),
        ("GET /api/v1/share", 404, 'did you mean "/api/v1/shares"'),
        ("GET /page/../access.py", 404, "there is no"),
        ("GET /api/v1/shares?off=/r1", 400, 'did you mean "of"'),
        ("GET /api/v1/shares?of=/r9", 400, "no live domain"),
        ("GET /api/v1/shares?of=%3Cscript%3E%0A", 400, "not a member name"),
        ("GET /api/v1/shares?of=%ff", 400, "UTF-8"),
        ("GET /api/v1/shares?of=/r1&of=/r2", 400, "give it once"),
        ("GET /api/v1/breakdown?by=row", 400, "rack or node"),
        ("GET /api/v1/breakdown?by=node", 400, "has 4 nodes, and the limit is 3"),
        ("GET /api/v1/explain", 400, "?class="),
        ("GET /api/v1/explain?class=aa", 404, 'did you mean "a"'),
        ("GET /api/v1/events?since=nan", 400, "give a number"),
        ("GET /api/v1/events?limit=0", 400, "from 1 to 1,000"),
        ("GET /api/v1/nearest?to=a&candidates=n[1-99999]", 400, "limit is 10,000"),
        ("GET /page/series?" + "class=a&" * 7, 400, "limit is 6"),
    ],
)
def test_a_bad_request_gets_its_status_and_a_remedy(port, monkeypatch, request_line, status, words):
    monkeypatch.setattr(api, "NODES_MAX", 3)
    method, path = request_line.split()
    reply = fetch(port, path, method)
    assert (reply.status, words in reply.data["error"]) == (status, True), reply.text


def test_the_page_is_four_files_and_its_script_imports_nothing(port):
    files = set(re.findall(r'(?:href|src)="([^"]+)"', fetch(port, "/").text))
    assert [fetch(port, f"/{name}").status for name in files] == [200] * 3
    assert not re.findall(r"^(?:import|export)\b.*", fetch(port, "/page/script.js").text, re.M)


def test_health_follows_the_member(source, port, monkeypatch):
    monkeypatch.setattr(daemon_health, "STALLED_S_MIN", 1e6)

    def health():
        return [fetch(port, f"/health/{kind}").status for kind in ("live", "ready")]

    assert health() == [200, 200]
    source.cluster.partition({"r2n2"})
    source.cluster.periods_until(lambda: not source.health.member.in_tree)
    assert health() == [200, 503]
    source.health.measured_at -= 2e6
    assert health() == [503, 503]


def test_no_fault_ends_the_server(source, port):
    source.error = Failure("no root")
    assert fetch(port, "/api/v1/shares").status == 503
    source.error = KeyError("a secret")
    reply = fetch(port, "/api/v1/status")
    assert (reply.status, "secret" in reply.text) == (500, False)
    source.error = None

    head = b"GET / HTTP/1.1\r\nHost: localhost\r\n"
    assert exchange(port, b"\x16\x03\x01\xff\r\n\r\n").startswith(b"HTTP/1.1 400")
    assert exchange(port, head + b"X: " + b"x" * server.REQUEST_BYTES_MAX)[:12] != b"HTTP/1.1 200"
    socket_keys = b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
    upgrade = head + b"Connection: upgrade\r\nUpgrade: websocket\r\n" + socket_keys + b"\r\n"
    assert exchange(port, upgrade).startswith(b"HTTP/1.1 403")
    with socket.create_connection(("127.0.0.1", port), timeout=30) as link:
        link.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes(range(256)))
        link.recv(1)
    assert fetch(port, "/api/v1/status").status == 200


def test_a_client_that_asks_too_often_is_refused_but_not_its_health_checks(port, monkeypatch):
    monkeypatch.setattr(server, "REQUESTS_PER_S", 0.001)
    monkeypatch.setattr(server, "REQUESTS_BURST", 3.5)
    assert [fetch(port, "/page/tree").status for _ in range(5)] == [200, 200, 200, 429, 429]
    assert fetch(port, "/").status == 200
    assert fetch(port, "/health/live").status != 429


def test_one_client_can_hold_only_some_of_the_connections(source, monkeypatch):
    monkeypatch.setattr(server, "REQUEST_TIMEOUT_S", 60)
    with running(*service_for(source)) as served, contextlib.ExitStack() as held:
        other = {"address": ("127.0.0.1", served.port), "source_address": ("127.0.0.2", 0)}
        links = [
            held.enter_context(socket.create_connection(**other, timeout=30))
            for _ in range(server.CONNECTIONS_MAX + 1)
        ]
        assert links[-1].recv(1) == b""
        assert fetch(served.port, "/").status == 200


@pytest.mark.parametrize("connection_s", [0.5, 600])
def test_a_client_that_does_not_read_is_dropped_and_delays_no_stop(
    source, monkeypatch, connection_s
):
    monkeypatch.setattr(server, "CONNECTION_TIMEOUT_S", connection_s)
    monkeypatch.setattr(server, "CONNECTIONS_MAX", 1)
    service, access = service_for(source)

    async def large(_):
        return Response(bytes(64 << 20))

    service.routes["/large"] = HttpRoute(large)
    with (
        running(service, access) as served,
        socket.create_connection(("127.0.0.1", served.port), timeout=30) as slow,
    ):
        slow.sendall(b"GET /large HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert slow.recv(12) == b"HTTP/1.1 200"
        if connection_s < 1:
            eventually(lambda: exchange(served.port, b"GET / HTTP/1.0\r\n\r\n"))
        served.stop()


class CostlyHandler:
    """A handler that takes `cost_s` of CPU time, on a fake clock."""

    def __init__(self, monkeypatch, cost_s):
        self.made, self.cost_s = 0, cost_s
        monkeypatch.setattr(routes.time, "process_time", lambda: self.made * cost_s)

    async def __call__(self):
        await trio.sleep(self.cost_s)
        self.made += 1
        return Response(b"1")


async def test_many_readers_share_one_response_which_is_cached_longer_if_it_cost_more(
    monkeypatch, autojump_clock
):
    kept, make = routes.ResponseCache(), CostlyHandler(monkeypatch, 0.2)
    async with trio.open_nursery() as nursery:
        for _ in range(50):
            nursery.start_soon(kept.get, "status", "walks", make)
    await trio.sleep(19)
    assert ((await kept.get("status", "walks", make)).headers["age"], make.made) == ("19", 1)
    await trio.sleep(2)
    await kept.get("status", "walks", make)
    assert make.made == 2


async def test_ever_new_requests_take_a_fifth_of_the_time(monkeypatch, autojump_clock):
    kept, make = routes.ResponseCache(), CostlyHandler(monkeypatch, 0.1)
    for number in range(100):
        await kept.get(number, "walks", make)
    assert make.made * make.cost_s / trio.current_time() == pytest.approx(0.2, abs=0.01)


async def test_a_stuck_queue_gives_up_and_holds_up_no_other(monkeypatch, autojump_clock):
    kept = routes.ResponseCache()

    async def stuck():
        with pytest.raises(HttpError, match="no answer came"):
            await kept.get("locate", "locations", trio.sleep_forever)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(stuck)
        await trio.sleep(1)
        await kept.get("metrics", "metrics", CostlyHandler(monkeypatch, 0.1))
        assert trio.current_time() < 2
