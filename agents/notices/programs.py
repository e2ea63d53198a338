"""Runs sendmail or the policy's command, for a limited time and outside the agent's sandbox.

In the shipped unit sendmail could neither gain its group nor write its spool. So under systemd each
run is a transient unit, as the spawner of jobs is.
"""

import contextlib
import os
import pwd
import signal
import subprocess
from collections.abc import Sequence
from typing import Any

import trio

from rackbank.agents.cgroups.home import has_systemd
from rackbank.agents.processes.procfs import plain_text
from rackbank.common.errors import Failure

TIMEOUT_S = 30.0
_SYSTEMD_MARGIN_S = 15.0
_STDERR_BYTES_MAX = 500
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class ProgramFailed(Failure):
    """A program failed. What it printed may hold secrets, so that is apart from the message."""

    def __init__(self, text: str, stderr: str = "") -> None:
        super().__init__(text)
        self.stderr = stderr


async def run_program(command: Sequence[str], stdin: bytes, user: str | None = None) -> None:
    """Runs a program as `user`, or else as the agent's. Raises `ProgramFailed`."""
    program, timeout_s, options = command[0], TIMEOUT_S, {}
    stderr, status = bytearray(), None
    began_at = trio.current_time()
    if os.geteuid() == 0 and has_systemd():
        command, timeout_s = _as_transient_unit(command, user), timeout_s + _SYSTEMD_MARGIN_S
    try:
        with trio.move_on_after(timeout_s):
            if user and command[0] == program:
                options = await trio.to_thread.run_sync(_as_user, user, abandon_on_cancel=True)
            status = await _run(command, stdin, stderr, options)
    except OSError as error:
        raise ProgramFailed(f"{program} can't be run{_by(user)} ({error.strerror})") from None
    printed = plain_text(" ".join(stderr.decode(errors="replace").split()))
    if status != 0 and trio.current_time() - began_at >= TIMEOUT_S:
        raise ProgramFailed(f"{program} was stopped after {TIMEOUT_S:g} s", printed)
    if status != 0:
        raise ProgramFailed(f"{program}{_by(user)} exited with status {status}", printed)


async def _run(
    command: Sequence[str], stdin: bytes, stderr: bytearray, options: dict[str, Any]
) -> int:
    """Returns the exit status. Children aren't waited for, as a mailer's may finish delivery."""
    process = await trio.lowlevel.open_process(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        cwd="/",
        start_new_session=True,
        **options,
    )
    assert process.stdin
    assert process.stderr

    async def feed(pipe: trio.abc.SendStream) -> None:
        with contextlib.suppress(trio.BrokenResourceError):
            async with pipe:
                await pipe.send_all(stdin)

    async def drain(pipe: trio.abc.ReceiveStream) -> None:
        async with pipe:
            async for chunk in pipe:
                stderr.extend(chunk[: _STDERR_BYTES_MAX - len(stderr)])
                await trio.sleep(0.01 * (len(stderr) == _STDERR_BYTES_MAX))

    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(feed, process.stdin)
            nursery.start_soon(drain, process.stderr)
            status = await process.wait()
            nursery.cancel_scope.relative_deadline = 0.1
        return status
    finally:
        if process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            with trio.move_on_after(1, shield=True):
                await process.wait()


def _as_transient_unit(command: Sequence[str], user: str | None) -> list[str]:
    properties = [f"RuntimeMaxSec={TIMEOUT_S:g}", "TimeoutStopSec=2"]
    properties += [f"User={user}", "NoNewPrivileges=yes"] if user else ["KillMode=process"]
    flags = ["--quiet", "--pipe", "--wait", "--collect", "--description=A notice from rackbank"]
    # systemd would expand variables in the arguments.
    words = [command[0], *(word.replace("$", "$$") for word in command[1:])]
    return ["systemd-run", *flags, *(f"--property={each}" for each in properties), "--", *words]


def _as_user(user: str) -> dict[str, Any]:
    """The options of `Popen` that leave a child none of the agent's rights or environment."""
    try:
        account = pwd.getpwnam(user)
    except KeyError:
        raise ProgramFailed(f'there is no user "{user}" to run the command as') from None
    environment = {"PATH": _PATH, "HOME": account.pw_dir, "USER": user, "LANG": "C.UTF-8"}
    return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": [], "env": environment}


def _by(user: str | None) -> str:
    return f" as {user}" if user else ""
