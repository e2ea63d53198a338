"""A D-Bus client for units' limits and weights. See org.freedesktop.systemd1(5).

systemd rewrites a unit's cgroup files at each reload, so a weight lasts only if it is set through
systemd. Properties are set for the runtime only, so a reboot undoes them.
"""

import contextlib
import os
import re
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from rackbank.agents.cgroups.memory import node_bytes
from rackbank.common.errors import Failure

SettingKind = Literal["weight", "quota", "memory", "swap"]
BUS_TIMEOUT_S = 10.0
UNSET = 2**64 - 1

_KEYS = {"weight": "CPUWeight", "quota": "CPUQuota", "memory": "MemoryMax", "swap": "MemorySwapMax"}
_PROPERTIES = _KEYS | {"quota": "CPUQuotaPerSecUSec"}
_SIZE = r"([0-9]+(?:\.[0-9]+)?[ \t]*[BKMGTPE%]?|infinity)?"
_ASSIGNMENTS = {
    "weight": re.compile(r"^\s*CPUWeight[ \t]*=[ \t]*([0-9]*|idle)\s*$", re.M),
    "quota": re.compile(r"^\s*CPUQuota[ \t]*=[ \t]*(?:([0-9]+(?:\.[0-9]+)?)%)?\s*$", re.M),
    "memory": re.compile(rf"^\s*MemoryMax[ \t]*=[ \t]*{_SIZE}\s*$", re.M),
    "swap": re.compile(rf"^\s*MemorySwapMax[ \t]*=[ \t]*{_SIZE}\s*$", re.M),
}
_SERVICE = "org.freedesktop.systemd1"
_MANAGER = "/org/freedesktop/systemd1", f"{_SERVICE}.Manager"
_UNKNOWN_UNIT = f"{_SERVICE}.NoSuchUnit", "org.freedesktop.DBus.Error.UnknownObject"


class SystemdRefused(Failure):
    """systemd answered, but refused the call for this unit."""


class NoSuchUnit(SystemdRefused):
    """systemd doesn't know the unit, usually because it has just stopped."""


class Systemd:
    """A blocking connection to systemd, which opens on first use and again after an error."""

    def __init__(self, runtime: Path = Path("/run/systemd")) -> None:
        self._runtime = runtime
        self._connection: Any = None

    def check(self) -> None:
        """Raises `Failure` unless systemd answers."""
        self.get("system.slice", "weight")

    def get(self, unit: str, kind: SettingKind) -> int:
        """Returns a weight, a quota in microseconds per second, or bytes. It may be `UNSET`."""
        (value,) = self._properties(unit, unit.rpartition(".")[2].title(), _PROPERTIES[kind])
        return int(value)

    def configured(self, unit: str, kind: SettingKind) -> int:
        """What the unit's files would give it without a runtime drop-in, which can mask them."""
        fragment, drop_ins = self._properties(unit, "Unit", "FragmentPath", "DropInPaths")
        files = [Path(each) for each in (fragment, *drop_ins) if each]
        value = _last_assignment(kind, [f for f in files if f not in self._drop_ins(unit, kind)])
        return UNSET if value is None else value

    def drop_in_value(self, unit: str, kind: SettingKind) -> int | None:
        """The value that was last set for the runtime, by any program."""
        return _last_assignment(kind, self._drop_ins(unit, kind))

    def reloaded_at(self) -> int:
        """A time that changes at each reload, when systemd makes its generators' folders anew."""
        return self._runtime.stat().st_mtime_ns if self._runtime.exists() else 0

    def set(self, unit: str, kind: SettingKind, value: int) -> None:
        properties = [(_PROPERTIES[kind], ("t", value))]
        self._call(*_MANAGER, "SetUnitProperties", "sba(sv)", unit, True, properties)

    def start_scope(self, unit: str, pid: int, slice_name: str, description: str) -> None:
        """Has systemd move a process into a new scope, soon after this returns."""
        texts = {"Slice": slice_name, "Description": description}
        properties = [("PIDs", ("au", [pid])), *((key, ("s", v)) for key, v in texts.items())]
        self._call(
            *_MANAGER, "StartTransientUnit", "ssa(sv)a(sa(sv))", unit, "fail", properties, []
        )

    def has_drop_in(self, unit: str, kind: SettingKind) -> bool:
        """Whether the property was set for the runtime, which systemd records in a file."""
        return any(path.exists() for path in self._drop_ins(unit, kind))

    def remove_drop_in(self, unit: str, kind: SettingKind) -> None:
        """Removes the runtime drop-in, which would override the unit's own file until a reboot."""
        for path in self._drop_ins(unit, kind):
            with contextlib.suppress(OSError):
                path.unlink()
                path.parent.rmdir()

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _drop_ins(self, unit: str, kind: SettingKind) -> list[Path]:
        folders = "system.control", "transient"
        return [self._runtime / each / f"{unit}.d/50-{_KEYS[kind]}.conf" for each in folders]

    def _properties(self, unit: str, interface: str, *names: str) -> list[Any]:
        (path,) = self._call(*_MANAGER, "GetUnit", "s", unit)
        get = path, "org.freedesktop.DBus.Properties", "Get", "ss", f"{_SERVICE}.{interface}"
        return [self._call(*get, name)[0][1] for name in names]

    def _call(self, path: str, interface: str, method: str, signature: str, *body: object) -> Any:
        import jeepney  # Only an agent that adopts pays for it.

        address = jeepney.DBusAddress(path, _SERVICE, interface)
        message = jeepney.new_method_call(address, method, signature, body)
        try:
            reply = self._exchange(message)
        except (OSError, ValueError, RuntimeError, jeepney.DBusErrorResponse) as error:
            self.close()
            reason = str(error) or "it is silent"
            raise Failure(
                f"systemd can't be reached over the system bus ({reason}); "
                "see that dbus.service runs"
            ) from None
        if reply.header.message_type != jeepney.MessageType.error:
            return reply.body
        name = reply.header.fields.get(jeepney.HeaderFields.error_name)
        error_class = NoSuchUnit if name in _UNKNOWN_UNIT else SystemdRefused
        raise error_class(f"systemd refused {method}: {' '.join(map(str, reply.body))}")

    def _exchange(self, message: Any) -> Any:
        from jeepney.io.blocking import open_dbus_connection

        try:
            if not self._connection:
                self._connection = open_dbus_connection("SYSTEM", auth_timeout=BUS_TIMEOUT_S)
        except FileNotFoundError:  # Some systems, such as kind's nodes, run no bus.
            if not (private := self._runtime / "private").exists():
                raise
            return _exchange_directly(private, message)
        return self._connection.send_and_get_reply(message, timeout=BUS_TIMEOUT_S)


def _exchange_directly(path: Path, message: Any) -> Any:
    """Makes one call on systemd's own socket, where an idle connection would fill with signals."""
    import jeepney

    with socket.socket(socket.AF_UNIX) as channel:
        channel.settimeout(BUS_TIMEOUT_S)
        channel.connect(str(path))
        # systemd may overlook a message that comes with BEGIN, so that goes with the greeting.
        user = str(os.geteuid()).encode().hex()
        channel.sendall(f"\0AUTH EXTERNAL {user}\r\nBEGIN\r\n".encode())
        with channel.makefile("rb") as received:
            if not received.readline(1024).startswith(b"OK "):
                raise ConnectionRefusedError("only root may use its private socket")
            channel.sendall(message.serialise(serial=1))
            parser = jeepney.Parser()
            while data := received.read1():
                for each in parser.feed(data):
                    if each.header.fields.get(jeepney.HeaderFields.reply_serial) == 1:
                        return each
    raise ConnectionResetError("it closed the connection")


def _last_assignment(kind: SettingKind, files: Iterable[Path]) -> int | None:
    """The value that unit files give a property, in the units of `Systemd.get`."""
    values = []
    for file in files:
        with contextlib.suppress(OSError):
            values += _ASSIGNMENTS[kind].findall(file.read_text(errors="replace"))
    if not values:
        return None
    if values[-1] in ("", "infinity"):
        return UNSET
    if kind == "quota":
        return round(float(values[-1]) * 10_000)
    if kind == "weight":
        return 0 if values[-1] == "idle" else int(values[-1])
    number = values[-1].rstrip("BKMGTPE%")
    suffix = values[-1].removeprefix(number) or "B"
    return int(
        float(number) * (node_bytes() / 100 if suffix == "%" else 1024 ** "BKMGTPE".index(suffix))
    )
