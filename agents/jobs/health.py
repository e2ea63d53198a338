"""Checks whether this node is fit to take new work."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import trio

from rackbank.scheduling.events import HealthChecked

CHECK_S = 5.0
PATIENCE_S = 30.0
FREE_BYTES_MIN = 64 << 20
_SHOWN_BYTES_MAX = 200


async def keep_checking(
    state: Path, program: Path | None, tell: Callable[[HealthChecked], None]
) -> None:
    while True:
        tell(HealthChecked(_disk_fault(state) or (await _fault_of(program) if program else "")))
        await trio.sleep(CHECK_S)


def _disk_fault(state: Path) -> str:
    try:
        return "its disk is nearly full" if shutil.disk_usage(state).free < FREE_BYTES_MIN else ""
    except OSError as error:
        return f"its state folder can't be read: {error.strerror}"


async def _fault_of(program: Path) -> str:
    try:
        with tempfile.TemporaryFile() as output:
            process = await trio.lowlevel.open_process(
                [program],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            try:
                with trio.move_on_after(PATIENCE_S):
                    await process.wait()
            finally:
                if (code := process.poll()) is None:
                    with contextlib.suppress(OSError):
                        os.killpg(process.pid, signal.SIGKILL)
            said = os.pread(output.fileno(), _SHOWN_BYTES_MAX, 0).decode(errors="replace")
    except OSError as error:
        return f"its health check couldn't run: {error.strerror}"
    if code is None:
        return f"its health check took over {PATIENCE_S:g} s"
    line = said.strip().partition("\n")[0] or f"it exited with {code}"
    return f"its health check failed: {line}" if code else ""
