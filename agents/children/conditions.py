"""What a task inherits from its submitter's process: limits, niceness, groups and ignored signals.

The submitter's agent reads them from the kernel, so that nobody can ask for more than they have.
They travel as one short text, such as `nice=5 groups=4,27 ignored=1 limits=:,0:,1024:4096`. The
limits are in the kernel's order, each as soft:hard, and an empty one is unlimited.
"""

import contextlib
import os
import resource
import signal

_RLIMIT_RTPRIO = 14
"""This one is never raised, since real-time threads would escape the CPU shares."""
_NEVER_IGNORED = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGCHLD, signal.SIGTERM)
"""Python itself ignores the first two. A runner needs the others to follow and stop tasks."""
_LIMIT_NAME_CHARS = 26


def read_conditions(pid: int, uid: int) -> str:
    """Raises `OSError` if the process has gone, or has become more than that user's."""

    def read(name: str) -> list[bytes]:
        with open(f"/proc/{pid}/{name}", "rb") as file:  # noqa: PTH123
            return file.read().split(b"\n")

    def status() -> dict[bytes, list[bytes]]:
        fields = {line.partition(b":")[0]: line.split()[1:] for line in read("status")}
        if set(fields[b"Uid"]) == {b"%d" % uid}:
            return fields
        if fields[b"Uid"][0] == b"0":
            return {}  # Root acts for the user, and its own conditions aren't theirs.
        raise PermissionError

    status()
    rows = [line[_LIMIT_NAME_CHARS:].split()[:2] for line in read("limits")[1:] if line]
    nice = os.getpriority(os.PRIO_PROCESS, pid)
    if not (fields := status()):
        return ""
    limits = b",".join(map(b":".join, rows)).replace(b"unlimited", b"").decode()
    groups, mask = b",".join(fields[b"Groups"]).decode(), int(fields[b"SigIgn"][0], 16)
    ignored = [str(n) for n in range(1, 32) if mask >> n - 1 & 1 and n not in _NEVER_IGNORED]
    return f"nice={nice} groups={groups} ignored={','.join(ignored)} limits={limits}"


class InheritedAttributes:
    """The attributes that a task takes from its submitter. An empty text changes none of them."""

    def __init__(self, text: str) -> None:
        pairs = (word.partition("=") for word in text.split())
        self._values = {key: values.split(",") if values else [] for key, _, values in pairs}
        self.ignored = frozenset(map(int, self._values.get("ignored", ())))
        groups = self._values.get("groups")
        self.groups = None if groups is None else [*map(int, groups)]

    def apply(self) -> None:
        """Gives this process all but the groups, as far as its privileges and this kernel allow."""
        for nice in self._values.get("nice", ()):
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, 0, int(nice))
        for number in self.ignored:
            signal.signal(number, signal.SIG_IGN)
        for kind, pair in enumerate(self._values.get("limits", ())):
            with contextlib.suppress(ValueError, OSError, OverflowError):
                _set_limit(kind, [int(each or resource.RLIM_INFINITY) for each in pair.split(":")])


def _set_limit(kind: int, wanted: list[int]) -> None:
    if kind != _RLIMIT_RTPRIO:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(kind, (wanted[0], wanted[1]))
            return
    ceiling = resource.getrlimit(kind)[1]
    soft, hard = (min(each, ceiling, key=lambda limit: limit % 2**64) for each in wanted)
    resource.setrlimit(kind, (soft, hard))
