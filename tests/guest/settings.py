"""Every weight, quota and memory limit on the machine, as the kernel and as systemd have them."""

import re
from pathlib import Path

from jeepney import DBusAddress, Properties
from jeepney.io.blocking import open_dbus_connection
from jeepney.wrappers import unwrap_msg

from tests.guest.system import CGROUPS

_UNSET = 2**64 - 1
_FILES = {"cpu.weight": "100", "cpu.max": "max 100000"}
_FILES |= dict.fromkeys(["memory.max", "memory.high", "memory.swap.max"], "max")
_FILES |= {"memory.oom.group": "0"}
_PROPERTIES = dict.fromkeys(["CPUWeight", "CPUQuotaPerSecUSec", "CPUQuotaPeriodUSec"], _UNSET)
_PROPERTIES |= dict.fromkeys(["MemoryMax", "MemorySwapMax"], _UNSET)
_SYSTEMD = "org.freedesktop.systemd1"


def _units(folder=CGROUPS):
    for child in folder.iterdir():
        if child.suffix in (".slice", ".service", ".scope"):
            yield child.name
        if child.suffix == ".slice":
            yield from _units(child)


def _properties():
    """`systemctl show` fetches all that each unit has, which takes a minute under emulation."""
    with open_dbus_connection("SYSTEM") as bus:
        for unit in _units():
            path = "/org/freedesktop/systemd1/unit/" + re.sub(
                "[^A-Za-z0-9]", lambda found: f"_{ord(found[0]):02x}", unit
            )
            interface = f"{_SYSTEMD}.{unit.rpartition('.')[2].title()}"
            for name in _PROPERTIES:
                question = Properties(DBusAddress(path, _SYSTEMD, interface)).get(name)
                ((_, value),) = unwrap_msg(bus.send_and_get_reply(question, timeout=120))
                yield (unit, name), value


def cpu_settings():
    """Those that aren't the default, as the files come and go with their controllers."""
    found = dict(_properties())
    for name in _FILES:
        for file in CGROUPS.glob(f"**/{name}"):
            found[str(file.parent.relative_to(CGROUPS)), name] = file.read_text().strip()
    # One that is left would override the unit's own file until the next boot.
    for folder in ("/run/systemd/system.control", "/run/systemd/transient", "/etc/systemd"):
        for file in Path(folder).glob("**/*.d/*.conf"):
            if "CPU" in file.name or "Memory" in file.name:
                found[file.parent.name, file.name] = file.read_text().splitlines()[-1]
    return {
        (place, name): value
        for (place, name), value in found.items()
        if value != (_FILES | _PROPERTIES).get(name) and "rackbank" not in place
    }


def changes_since(before):
    now = cpu_settings()
    keys = sorted(before.keys() | now.keys())
    return {key: (before.get(key), now.get(key)) for key in keys if before.get(key) != now.get(key)}


def assert_as_before(before):
    assert not (changes := changes_since(before)), changes
    print(f"    as before: all defaults, and the {len(before)} settings that aren't")
