"""Reads the lines of `--each`, and builds the spec that retries a job."""

import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from rackbank.clients.work.arguments import Argument, check_integer, own_environment
from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput, listed
from rackbank.common.text import decode_text, read_bytes
from rackbank.scheduling import limits
from rackbank.scheduling.jobs import sweeps
from rackbank.scheduling.leases.task_queue import TaskCommand
from rackbank.scheduling.resources import format_bytes

Lines = Argument | Iterable[Argument]
"""The path of a file of lines, "-" for standard input, or the lines themselves."""
_SESSION_VARIABLE = re.compile(
    rb"(?:_|SSH_|XDG_|DBUS_|TERM|TMUX|WINDOW|VSCODE_|GNOME_|ITERM_|KONSOLE_|WAYLAND_).*"
    rb"|DISPLAY|XAUTHORITY|STY|COLORTERM|LS_COLORS|PS1|KRB5CCNAME|OLDPWD|PWD|HOSTNAME|MOTD_SHOWN"
)
"""These differ from one login or terminal to the next, so a retry takes them as they are now."""


def read_lines(given: Lines) -> list[bytes]:
    """The lines that aren't blank."""
    if isinstance(given, str | bytes | os.PathLike):
        source = os.fsdecode(given)
        if given in ("-", b"-"):
            source = "standard input"
            data = sys.stdin.buffer.read(limits.LINES_BYTES_MAX + 1) if sys.stdin else b""
        else:
            data = read_bytes(Path(source), limits.LINES_BYTES_MAX)
        lines = _split(data, source)
    else:
        source = "each"
        try:
            lines = [os.fsencode(line).rstrip(b"\r\n") for line in given]
        except (TypeError, UnicodeError):
            raise BadInput("each: give a file's path, or lines of text or bytes") from None
    if sum(map(len, lines)) + len(lines) - 1 > limits.LINES_BYTES_MAX:
        limit = format_bytes(limits.LINES_BYTES_MAX)
        raise BadInput(f"{source}: larger than the limit of {limit}; divide it among several jobs")
    for number, line in enumerate(lines, 1):
        if b"\0" in line:
            raise BadInput(f"{source}: line {number}: no argument can hold a null character")
        if len(line) > limits.LINE_BYTES_MAX:
            limit = format_bytes(limits.LINE_BYTES_MAX)
            raise BadInput(f"{source}: line {number}: longer than {limit}; pass a file's name")
    if not (lines := [line for line in lines if line.strip()]):
        raise BadInput(f"{source} has no lines, so there is no task to run")
    check_integer(f"{source}: the number of lines", len(lines), 1, limits.TASKS_MAX)
    return lines


def _split(data: bytes, source: str) -> list[bytes]:
    """Lines may be file names, which must keep their bytes. Only Windows' encodings are decoded."""
    is_utf8 = data.decode(errors="ignore").encode() == data
    if b"\0" in data and not _is_wide(data):
        raise BadInput(f"{source}: no argument can hold a null character; end lines with newlines")
    if b"\0" in data or (b"\r\n" in data and not is_utf8):
        data = os.fsencode(decode_text(data, source, keeps_spaces=True))
    lines = data.split(b"\n" if b"\n" in data else b"\r")
    return [line.removeprefix(b"\xef\xbb\xbf").rstrip(b"\r") for line in lines]


def _is_wide(data: bytes) -> bool:
    """Whether null bytes come from UTF-16, rather than from `find -print0` or a binary file."""
    return data.startswith((b"\xff\xfe", b"\xfe\xff")) or b"\n\0" in data or b"\0\n" in data


def add_lines(spec: Json, given: Lines) -> None:
    """Gives a spec a task for each line. With no `{}`, the line is the last argument."""
    if spec["tasks"] != 1 or spec.get("inputs"):
        raise BadInput("--each makes one task for each line, so drop --tasks and --input")
    command: TaskCommand = spec["command"]
    if not any(sweeps.PLACEHOLDER in each for each in command.argv):
        command = command._replace(argv=(*command.argv, sweeps.PLACEHOLDER))
    lines = read_lines(given)
    chunks = sweeps.pack_lines(lines)
    texts = *chunks, *command.argv, *command.environment, *command.environment.values()
    if sum(len(each) + 5 for each in texts) > limits.SPEC_BYTES_MAX:
        limit = format_bytes(limits.SPEC_BYTES_MAX)
        raise BadInput(f"the lines are over {limit} even when compressed; divide them among jobs")
    spec |= {"command": command, "tasks": len(lines), "lines": chunks}


def restore_environment(job: str, kept: dict[bytes, bytes], *, force: bool) -> dict[bytes, bytes]:
    """A finished job's environment, with the caller's values for those that were erased.

    Refuses if they aren't what the job had, as the retry's results wouldn't go with the job's.
    """
    own = own_environment()
    if not kept:  # Release 0.5 erased it all.
        return own
    erased = {name for name, value in kept.items() if value[:1] == b"\0"}
    differing = sorted(
        os.fsdecode(name)
        for name in erased
        if name not in own or sweeps.erased(own[name]) != kept[name]
        if not _SESSION_VARIABLE.fullmatch(name)
    )
    if differing and not force:
        raise BadInput(
            f"your environment differs from job {job}'s in {listed(differing)}, which it erased "
            "when it ended; set what the job had, or give --force to use what you have now"
        )
    plain = {name: value for name, value in kept.items() if name not in erased}
    return plain | {name: own[name] for name in erased & own.keys()}
