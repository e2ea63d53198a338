"""Prints a job's output and progress, for `run`, `wait` and `logs`."""

import os
import shutil
import sys
import time

from rackbank.clients.cli.output import note, printable
from rackbank.clients.work.jobs import Jobs, Output, Result
from rackbank.common.aliases import Json

PROGRESS_DELAY_S = 1.0
"""A job that finishes within this time shows no progress."""
FAILURES_SHOWN_MAX = 20
_REDRAW_S = 0.1
_BAR_CELLS = 20
_LINE_BYTES_MAX = 64 << 10


class ProgressLine:
    """Shows a job's progress on stderr: a bar on a terminal, or else only why the job waits."""

    def __init__(self) -> None:
        self._is_live = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._began_at = self._drawn_at = time.monotonic()
        self._is_drawn, self._reason = False, ""
        self.job: Json = {}
        self.is_mid_line = False

    def show(self, job: Json) -> None:
        self.job, now = job, time.monotonic()
        if now - self._began_at < PROGRESS_DELAY_S:
            return
        if not self._is_live:
            reason = job["reason"] if job["state"] == "waiting" else ""
            if reason not in ("", self._reason):
                self._reason = reason
                note(f"rackbank: job {job['id']} is waiting: {printable(reason)}")
        elif not self.is_mid_line and (not self._is_drawn or now - self._drawn_at >= _REDRAW_S):
            width = shutil.get_terminal_size().columns - 1
            sys.stderr.write(f"\r\x1b[K{_bar(job, now - self._began_at)[:width]}")
            sys.stderr.flush()
            self._is_drawn, self._drawn_at = True, now

    def clear(self) -> None:
        if self._is_drawn:
            sys.stderr.write("\r\x1b[K")
            sys.stderr.flush()
            self._is_drawn = False


def _bar(job: Json, elapsed_s: float) -> str:
    done = job["succeeded"] + job["failed"]
    cells = "#" * (_BAR_CELLS * done // job["tasks"])
    parts = [f"[{cells:-<{_BAR_CELLS}}] {done:,}/{job['tasks']:,}", f"{job['running']:,} running"]
    parts += [f"{job['failed']:,} failed"] if job["failed"] else []
    parts += [f"{int(elapsed_s) // 60}:{int(elapsed_s) % 60:02}"]
    return ", ".join(parts) + (f"; {printable(job['reason'])}" if job["reason"] else "")


class _Printer:
    """Prints tasks' output in whole lines, so that the lines of different tasks never mix."""

    def __init__(self, progress_line: ProgressLine, *, tag: bool) -> None:
        self._progress_line, self._tag = progress_line, tag
        self._partial: dict[tuple[int, int, int], bytes] = {}
        self._failures = 0

    def output(self, output: Output) -> None:
        key = output.task, output.attempt, output.stream
        data = self._partial.pop(key, b"") + output.data
        end = data.rfind(b"\n") + 1
        is_only_task = self._progress_line.job["tasks"] == 1 and not self._tag
        if is_only_task or len(data) - end > _LINE_BYTES_MAX:
            end = len(data)
        self._write(output.task, output.stream, data[:end])
        if data[end:]:
            self._partial[key] = data[end:]

    def result(self, result: Result) -> None:
        for stream in (1, 2):
            rest = self._partial.pop((result.task, result.attempt, stream), b"")
            self._write(result.task, stream, rest)
        is_reported_at_exit = result.counts and self._progress_line.job["tasks"] == 1
        if result.succeeded or result.outcome == "killed" or is_reported_at_exit:
            return
        self._failures += 1
        if self._failures <= FAILURES_SHOWN_MAX:
            self._progress_line.clear()
            sys.stdout.buffer.flush()
            again = "" if result.counts else "; it will run again"
            note(f"rackbank: task {result.task} on {result.node} {printable(result.text)}{again}")

    def finish(self) -> None:
        for (task, _, stream), rest in self._partial.items():
            self._write(task, stream, rest)
        sys.stdout.buffer.flush()

    def _write(self, task: int, stream: int, data: bytes) -> None:
        if not data:
            return
        if self._tag:
            lines = data.removesuffix(b"\n").split(b"\n")
            data = b"".join(b"%d: %s\n" % (task, line) for line in lines)
        self._progress_line.clear()
        target = sys.stdout if stream == 1 else sys.stderr
        if stream != 1:
            sys.stdout.buffer.flush()
        target.buffer.write(data)
        if stream != 1:
            target.buffer.flush()
        self._progress_line.is_mid_line = not data.endswith(b"\n") and target.isatty()


def print_job_output(
    jobs: Jobs, job: str, *, follow: bool, tag: bool, task: int | None = None
) -> Json:
    """Prints a job's output, and returns the job as it then is."""
    progress_line = ProgressLine()
    printer = _Printer(progress_line, tag=tag)

    def progress(state: Json) -> None:
        sys.stdout.buffer.flush()
        progress_line.job = state
        if follow:
            progress_line.show(state)

    try:
        for each in jobs.logs(job, follow=follow, progress=progress):
            if task in (None, each.task):
                printer.output(each) if isinstance(each, Output) else printer.result(each)
        printer.finish()
    finally:
        progress_line.clear()
    return progress_line.job
