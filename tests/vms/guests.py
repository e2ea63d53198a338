"""A guest that fits in a boot sector and counts aloud on its serial port, and how to watch one.

It starts in a fraction of a second under emulation, where Linux takes several. It prints four
hexadecimal digits and a newline at each tick of the BIOS's clock, 18 times a second, and powers off
when ACPI's power button is pressed.
"""

import re
import time

import psutil

from rackbank.clients import VirtualMachines
from tests.real import eventually


def _boot_sector(*, is_busy, is_deaf):
    """Assembled by hand. Each jump is to a name, which is then replaced by its distance."""
    program = [
        "31c0 8ed8 8ed0 bc007c",  # ds = ss = 0; sp = 0x7c00
        "31f6",  # si, the count, = 0
        "ba0206 b80001 ef",  # enable the power button's status, at port 0x602
        "fb",  # sti
        "next:",
        "8b3e6c04",  # di = the BIOS's ticks
        "idle:",
        "90" if is_busy else "f4",  # nop, or hlt
        "3b3e6c04 74 @idle",  # until they have changed
        "ba0006 ed f6c401",  # is the button's bit set, at port 0x600?
        "eb @print" if is_deaf else "74 @print",
        "ba0406 b80020 ef",  # power off, at port 0x604
        "print:",
        "46 89f3 b90400 baf803",  # bx = ++si; cx = 4 digits; dx = COM1
        "digit:",
        "c1c304 88d8 240f",  # al = the next four bits
        "3c0a 1c69 2f",  # as a character
        "ee e2 @digit",
        "b00a ee eb @next",
    ]
    code, places, jumps = bytearray(), {}, {}
    for word in " ".join(program).split():
        if word.endswith(":"):
            places[word[:-1]] = len(code)
        elif word.startswith("@"):
            jumps[len(code)] = word[1:]
            code.append(0)
        else:
            code += bytes.fromhex(word)
    for at, name in jumps.items():
        code[at] = (places[name] - at - 1) % 256
    return bytes(code.ljust(510, b"\0")) + b"\x55\xaa"


def write_counter(path, *, is_busy=False, is_deaf=False):
    path.write_bytes(_boot_sector(is_busy=is_busy, is_deaf=is_deaf).ljust(1 << 20, b"\0"))
    return path


def counts_in(console):
    return [int(each, 16) for each in re.findall(rb"(?m)^([0-9A-F]{4})\r?\n", console)]


def counted(name):
    return counts_in(b"".join(VirtualMachines().console(name)))


def counts_on(name, seconds=30):
    """Waits for it to count further, and checks that it has never skipped or begun again."""
    before = len(counted(name))
    counts = eventually(lambda: (now := counted(name))[before + 1 :] and now, seconds)
    assert counts == list(range(1, len(counts) + 1))


def stands_still(name):
    time.sleep(0.1)
    before = counted(name)
    time.sleep(0.4)
    assert counted(name) == before


def monitors_of(cluster):
    """The pids of every QEMU that has a disk beneath this folder."""
    processes = psutil.process_iter(["cmdline"])
    words = ((each.pid, " ".join(each.info["cmdline"] or ())) for each in processes)
    return sorted(pid for pid, line in words if "qemu-system" in line and str(cluster) in line)


def part_of_first(vms, seconds=3):
    """Of the CPU time that these VMs' monitors use, by the kernel's count."""
    monitors = [psutil.Process(vm["pid"]) for vm in vms]
    before = [sum(each.cpu_times()[:2]) for each in monitors]
    time.sleep(seconds)
    used = [sum(m.cpu_times()[:2]) - b for m, b in zip(monitors, before, strict=True)]
    return used[0] / sum(used)
