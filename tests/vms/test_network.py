"""What a guest can reach, and where its ports are published. The tests stand in for its card."""

import socket
import struct
import subprocess
from ipaddress import ip_address

import pytest

from rackbank.agents.vms.inside import launcher, ports
from rackbank.agents.vms.inside.firewall import filtered_link

TCP, UDP, ICMP, ICMPV6 = 6, 17, 1, 58
SYN, ACK = 0x02, 0x10
MAC, GUEST = bytes.fromhex("520000000001"), ip_address("10.0.2.15").packed
ARP = b"\xff" * 6 + MAC + bytes.fromhex("0806 0001 0800 06 04 0001") + MAC + GUEST + bytes(6)
ARP += ip_address("10.0.2.2").packed


def checksum(data):
    return (-int.from_bytes(data) % 0xFFFF).to_bytes(2)


def frame(address, protocol, port, flags=SYN, fragment=0, options=b""):
    target, ethernet = ip_address(address).packed, b"\xff" * 6 + MAC
    body = struct.pack(">HHHH", 68, port, 8, 0)
    if protocol == TCP:
        body = struct.pack(">HHIIBBH", 4000, port, 1, 0, 5 << 4, flags, 1000)
        body += checksum(GUEST + target + bytes([0, TCP, 0, 20]) + body) + bytes(2)
    if len(target) == 16:
        header = struct.pack(">IHBB16x", 6 << 28, len(body), protocol, 64)
        return ethernet + b"\x86\xdd" + header + target + body
    size, rest = 20 + len(options), GUEST + target + options
    header = struct.pack(">BxHxxHBB", 0x40 + size // 4, size + len(body), fragment, 64, protocol)
    return ethernet + b"\x08\x00" + header + checksum(header + rest) + rest + body


def passes(data):
    guest, network = filtered_link()
    with guest, network:
        guest.send(data)
        guest.send(ARP)
        return network.recv(2000) == data


@pytest.mark.parametrize(
    "address",
    [
        *("10.0.2.2", "10.0.2.3", "10.0.2.100", "10.0.2.255", "127.0.0.1", "127.9.9.9", "0.0.0.0"),
        *("255.255.255.255", "::", "::1", "::ffff:127.0.0.1", "fec0::2", "fec0::3", "ff02::1"),
    ],
)
def test_no_name_for_loopback_passes(address):
    assert not passes(frame(address, TCP, 7480))
    assert not passes(frame(address, UDP, 7480))


def test_fragments_and_options_hide_nothing():
    assert not passes(frame("10.0.2.2", TCP, 22, ACK, fragment=0x2000))
    assert not passes(frame("10.0.2.3", UDP, 22, options=b"\0\0\0\x35"))
    assert not passes(frame("10.0.2.100", UDP, 80))


@pytest.mark.parametrize(
    "packet",
    [
        *(("192.0.2.1", TCP, 443), ("10.0.3.2", UDP, 123), ("192.0.2.1", UDP, 9, 0, 0x2000)),
        *(("10.0.2.3", UDP, 53), ("10.0.2.3", TCP, 53), ("fec0::3", UDP, 53)),
        *(("255.255.255.255", UDP, 67), ("10.0.2.2", UDP, 67), ("10.0.2.2", ICMP, 0)),
        *(("10.0.2.100", TCP, 80), ("10.0.2.2", TCP, 5000, SYN | ACK)),
        *(("2001:db8::1", TCP, 443), ("fd00::1", TCP, 22), ("ff02::2", ICMPV6, 0)),
    ],
)
def test_the_network_and_the_guests_own_services_pass(packet):
    assert passes(frame(*packet))


@pytest.mark.needs("qemu-system-x86_64")
@pytest.mark.parametrize("is_filtered", [True, False])
def test_qemu_reaches_loopback_for_a_guest_only_without_the_filter(is_filtered):
    card, network = filtered_link() if is_filtered else socket.socketpair(type=socket.SOCK_DGRAM)
    arguments = launcher.network_arguments([], card.fileno(), network.fileno())[2:]
    command = [launcher.QEMU, "-machine", "none", "-nodefaults", "-display", "none", *arguments]
    with card, network, socket.socket(type=socket.SOCK_DGRAM) as service:
        service.bind(("127.0.0.1", 0))
        with subprocess.Popen(command, pass_fds=[network.fileno()]) as qemu:
            try:
                card.settimeout(60)
                card.send(frame("10.0.2.2", UDP, service.getsockname()[1]))
                card.send(ARP)
                while card.recv(2000)[12:14] != ARP[12:14]:  # QEMU takes frames in order.
                    pass
            finally:
                qemu.kill()
        service.sendto(b"nothing", service.getsockname())
        assert service.recv(100) == (b"nothing" if is_filtered else b"")


def test_a_port_is_published_on_the_nodes_address_alone():
    port, listening = ports.publish("127.0.0.1", 0)
    assert listening == f"127.0.0.1:{port}"


def test_a_node_with_an_ipv6_address_relays_to_qemu_on_loopback():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    port, listening = ports.publish("::1", 0)
    host, inner = listening.split(":")
    assert host == "127.0.0.1"
    with (
        socket.create_server((host, int(inner))) as qemu,
        socket.create_connection(("::1", port), 60) as client,
    ):
        client.sendall(b"hello")
        client.shutdown(socket.SHUT_WR)
        with qemu.accept()[0] as guest:
            guest.sendall(guest.recv(100, socket.MSG_WAITALL).upper())
        assert client.recv(100, socket.MSG_WAITALL) == b"HELLO"
