"""A packet filter that keeps a guest from its node's loopback.

QEMU's user network, libslirp, connects to loopback for a guest that addresses 10.0.2.2, a broadcast
or loopback itself, and QEMU has no option against that. So the guest's frames reach libslirp
through a pair of datagram sockets, on which the kernel runs a classic BPF program. See the kernel's
Documentation/networking/filter.rst.
"""

import ctypes
import socket
import struct
from ipaddress import IPv4Address

METADATA_ADDRESS = "10.0.2.100"
_NETWORK, _GATEWAY, _DNS, _METADATA, _BROADCAST = (
    int(IPv4Address(each))
    for each in ("10.0.2.0", "10.0.2.2", "10.0.2.3", METADATA_ADDRESS, "255.255.255.255")
)
_SO_ATTACH_FILTER = 26
_WORD, _HALF, _BYTE = 0x20, 0x28, 0x30
_HEADER_LENGTH, _HALF_AFTER_HEADER, _BYTE_AFTER_HEADER = 0xB1, 0x48, 0x50
_AND, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x54, 0x15, 0x45, 0x06
_IP = 14
"""Where the IP header starts in an Ethernet frame."""
_ACK = 0x10

# A string is a label. A jump names where to go if true and if false; "" is the next instruction.
_PROGRAM: list[str | tuple[int, int] | tuple[int, int, str, str]] = [
    (_HALF, 12),
    (_IF_EQUAL, 0x0806, "pass", ""),  # ARP
    (_IF_EQUAL, 0x86DD, "ipv6", ""),
    (_IF_EQUAL, 0x0800, "", "drop"),
    (_BYTE, _IP + 16),
    (_IF_EQUAL, 127, "drop", ""),
    (_IF_EQUAL, 0, "drop", ""),  # Linux takes 0.0.0.0 for loopback.
    (_WORD, _IP + 16),
    (_IF_EQUAL, _BROADCAST, "libslirp's own", ""),
    (_AND, 0xFFFFFF00),
    (_IF_EQUAL, _NETWORK, "", "pass"),
    "libslirp's own",
    (_HALF, _IP + 6),
    (_IF_ANY_BIT, 0x3FFF, "drop", ""),  # A fragment could hide its port or its flags.
    (_HEADER_LENGTH, _IP),
    (_BYTE, _IP + 9),
    (_IF_EQUAL, socket.IPPROTO_ICMP, "pass", ""),
    (_IF_EQUAL, socket.IPPROTO_UDP, "udp", ""),
    (_IF_EQUAL, socket.IPPROTO_TCP, "", "drop"),
    # An ACK opens no connection. A published port's clients on loopback appear as the gateway.
    (_BYTE_AFTER_HEADER, _IP + 13),
    (_IF_ANY_BIT, _ACK, "pass", ""),
    (_WORD, _IP + 16),
    (_IF_EQUAL, _METADATA, "", "dns"),
    (_HALF_AFTER_HEADER, _IP + 2),
    (_IF_EQUAL, 80, "pass", "drop"),
    "udp",
    (_WORD, _IP + 16),
    (_IF_EQUAL, _GATEWAY, "dhcp", ""),
    (_IF_EQUAL, _BROADCAST, "dhcp", ""),
    "dns",
    (_IF_EQUAL, _DNS, "", "drop"),
    (_HALF_AFTER_HEADER, _IP + 2),
    (_IF_EQUAL, 53, "pass", "drop"),
    "dhcp",
    (_HALF_AFTER_HEADER, _IP + 2),
    (_IF_EQUAL, 67, "pass", "drop"),
    "ipv6",
    (_BYTE, _IP + 6),
    (_IF_EQUAL, socket.IPPROTO_ICMPV6, "pass", ""),
    (_BYTE, _IP + 24),
    (_AND, 0xFE),
    (_IF_EQUAL, 0xFC, "pass", ""),  # Unique local addresses
    (_AND, 0xE0),
    (_IF_EQUAL, 0x20, "pass", ""),  # Global addresses
    (_WORD, _IP + 24),  # That leaves DNS, at fec0::3.
    (_IF_EQUAL, 0xFEC00000, "", "drop"),
    (_WORD, _IP + 28),
    (_IF_EQUAL, 0, "", "drop"),
    (_WORD, _IP + 32),
    (_IF_EQUAL, 0, "", "drop"),
    (_WORD, _IP + 36),
    (_IF_EQUAL, 3, "", "drop"),
    (_HALF, _IP + 42),
    (_IF_EQUAL, 53, "pass", "drop"),
    "pass",
    (_RETURN, 0xFFFFFFFF),
    "drop",
    (_RETURN, 0),
]


def filtered_link() -> tuple[socket.socket, socket.socket]:
    """Returns the guest's end and libslirp's end of a link that carries one frame per datagram."""
    guest, network = socket.socketpair(type=socket.SOCK_DGRAM)
    instructions = _assemble()
    code = ctypes.create_string_buffer(b"".join(instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    network.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)
    return guest, network


def _assemble() -> list[bytes]:
    labels: dict[str, int] = {}
    steps: list[tuple[int, int] | tuple[int, int, str, str]] = []
    for each in _PROGRAM:
        if isinstance(each, str):
            labels[each] = len(steps)
        else:
            steps.append(each)
    instructions = []
    for following, step in enumerate(steps, 1):
        skips = [labels[str(to)] - following if to else 0 for to in step[2:]] or [0, 0]
        instructions.append(struct.pack("HBBI", step[0], *skips, step[1]))
    return instructions
