"""The UDP and TCP transports, and the choice of an address, on loopback."""

import contextlib
import os
import socket

import pytest
import trio

from rackbank.agents.network import addresses, endpoint
from rackbank.agents.network.endpoint import DropCounter, TcpTransport, UdpTransport
from rackbank.clients import BadInput
from rackbank.common.rpc import ErrorReply
from rackbank.hierarchy.events import Received
from rackbank.hierarchy.wire.encryption import ClusterKey, DatagramCipher
from rackbank.hierarchy.wire.messages import Leave
from rackbank.hierarchy.wire.requests import FetchDocuments
from rackbank.topology.address import join_address, split_address
from tests.real import free_port

KEY, OTHER_KEY = ClusterKey("ours", bytes(32)), ClusterKey("theirs", bytes(32))


def cipher(key):
    return DatagramCipher([key], os.urandom(16))


@pytest.fixture(params=["127.0.0.1", "::1"])
def new_address(request):
    try:
        free_port(request.param)
    except OSError:
        pytest.skip(f"this machine has no {request.param}")
    return lambda: join_address(request.param, free_port(request.param))


async def received(link):
    with trio.fail_after(10):
        await trio.lowlevel.wait_readable(link.socket)
    return list(link.receive())


async def test_a_message_to_a_new_peer_arrives_after_the_hellos(new_address):
    here, there = new_address(), new_address()
    a, b = (
        UdpTransport(here, cipher(KEY), DropCounter()),
        UdpTransport(there, cipher(KEY), DropCounter()),
    )
    a.send(there, Leave(1))
    assert await received(b) == await received(a) == []
    assert await received(b) == [Received(here, Leave(1))]


async def test_bad_datagrams_are_counted_dropped_and_never_answered(new_address):
    address, drops = new_address(), DropCounter()
    link = UdpTransport(address, cipher(KEY), drops)
    hello = cipher(KEY).encrypt(address, b"")[0]
    foreign = cipher(OTHER_KEY).encrypt(address, b"")[0]
    with socket.socket(addresses.family_of(address), socket.SOCK_DGRAM) as sender:
        for datagram in (b"", hello[:30], bytes(5000), hello + b"!", foreign, b"\2" + hello[1:]):
            sender.sendto(datagram, split_address(address))
            assert await received(link) == []
        with pytest.raises(BlockingIOError):
            sender.recv(2000, socket.MSG_DONTWAIT)
    assert drops == {"wrong_size": 3, "forged": 1, "other_cluster": 1, "other_version": 1}


async def test_a_request_gets_a_large_reply_and_only_within_the_cluster(new_address, nursery):
    async def answer(request):
        return ErrorReply("x" * 2_500_000 if request == FetchDocuments() else "")

    address, drops = new_address(), DropCounter()
    nursery.start_soon(TcpTransport(address, cipher(KEY), drops).serve, answer)
    member, outsider = (
        TcpTransport(new_address(), cipher(key), DropCounter()) for key in (KEY, OTHER_KEY)
    )
    assert await member.call(address, FetchDocuments(), 10) == ErrorReply("x" * 2_500_000)
    assert await outsider.call(address, FetchDocuments(), 10) is None
    assert drops == {"other_cluster": 1}


async def test_idle_connections_do_not_keep_a_member_out(new_address, nursery, monkeypatch):
    async def answer(request):
        return ErrorReply("answered")

    limits = {"CONNECTIONS_MAX": 8, "UNAUTHENTICATED_MAX": 4, "GREETING_TIMEOUT_S": 60}
    for name, value in limits.items():
        monkeypatch.setattr(endpoint, name, value)
    address = new_address()
    nursery.start_soon(TcpTransport(address, cipher(KEY), DropCounter()).serve, answer)
    with contextlib.ExitStack() as idle:
        for _ in range(30):
            idle.enter_context(socket.create_connection(split_address(address)))
        member = TcpTransport(new_address(), cipher(KEY), DropCounter())
        assert await member.call(address, FetchDocuments(), 10) == ErrorReply("answered")


async def test_a_silent_or_absent_peer_gives_no_reply(new_address):
    caller, silent = TcpTransport(new_address(), cipher(KEY), DropCounter()), new_address()
    with socket.create_server(split_address(silent), family=addresses.family_of(silent)):
        assert await caller.call(silent, FetchDocuments(), 0.05) is None
    assert await caller.call(silent, FetchDocuments(), 10) is None


def test_a_member_listens_where_its_seed_can_reach_it():
    assert addresses.choose_address(None, ["localhost:9"], 7440) == "127.0.0.1:7440"
    assert addresses.choose_address("localhost:81", [], 7440) == "127.0.0.1:81"


@pytest.mark.parametrize("given", ["0.0.0.0", "[::]:80"])
def test_a_wildcard_is_not_an_address_to_give_others(given):
    with pytest.raises(BadInput, match="own addresses"):
        addresses.choose_address(given, [], 7440)
