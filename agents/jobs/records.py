"""The files in which a member stores its replicas of jobs and VMs. Only the agent can read them.

jobs/ID.job        the format's version (1) and the job's record, in msgpack; replaced whole
jobs/ID.journal    the job's journal, encoded by scheduling/jobs/journal.py
jobs/ID.end        an unfinished journal's last epoch and length, and their CRC-32; never synced
vms/ID.json        a VM's record, and the last term that this member has promised
"""

import contextlib
import os
import struct
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import assert_never

import msgpack
import trio
from pydantic import TypeAdapter

from rackbank.agents import json_files
from rackbank.agents.computing import call_yielding_gil
from rackbank.agents.folders import files_in, is_present, remove_temp_files, write_file
from rackbank.agents.logs import log
from rackbank.agents.state_folder import JOBS, VMS
from rackbank.common.errors import Failure
from rackbank.common.serialization import as_dict
from rackbank.scheduling import events
from rackbank.scheduling.jobs import journal
from rackbank.scheduling.jobs.messages import JobRecord
from rackbank.scheduling.vms.messages import StoredVm

_RECORD = TypeAdapter(JobRecord)
_POSITION = struct.Struct(">QQ")
_sync = getattr(os, "fdatasync", os.fsync)
_READ_ERRORS = OSError, ValueError, TypeError, KeyError


def _decode(path: Path) -> JobRecord:
    content = msgpack.unpackb(path.read_bytes(), use_list=False)
    json_files.check_format(content["format"], path)
    return _RECORD.validate_python(content["record"])


def _with_checksum(data: bytes) -> bytes:
    return data + zlib.crc32(data).to_bytes(4)


class RecordFiles:
    """Loads the files at start-up, and performs `DoDiskIo` effects in order, in a thread."""

    def __init__(self, state: Path) -> None:
        self._jobs, self._vms = state / JOBS, state / VMS
        self._queue: list[events.DoDiskIo] = []
        self._has_work = trio.Event()

    def load_jobs(self) -> Iterator[events.StoredJob]:
        """Reads them one at a time, since their commands may not fit in memory together."""
        return filter(None, map(self._load, files_in(self._jobs, "*.job")))

    def remove_leftovers(self) -> None:
        """Removes what a crash left of a record that was being saved or erased."""
        for folder in (self._jobs, self._vms):
            remove_temp_files(folder)
        for path in (*self._jobs.glob("*.journal"), *self._jobs.glob("*.end")):
            if not any(is_present(path.with_suffix(each)) for each in (".job", ".damaged")):
                with contextlib.suppress(OSError):
                    path.unlink()

    def load_vms(self) -> tuple[StoredVm, ...]:
        """A damaged record is set aside, and the root sends this member another copy."""
        found = (json_files.load_or_set_aside(p, StoredVm) for p in files_in(self._vms, "*.json"))
        return tuple(filter(None, found))

    def queue(self, effect: events.DoDiskIo) -> None:
        self._queue.append(effect)
        self._has_work.set()

    async def run(self, handle: Callable[..., None]) -> None:
        def perform_all(batch: list[events.DoDiskIo]) -> list[events.IoCompleted]:
            return [events.IoCompleted(effect.id, self.perform(effect.request)) for effect in batch]

        while True:
            await self._has_work.wait()
            batch, self._queue, self._has_work = self._queue, [], trio.Event()
            handle(*await trio.to_thread.run_sync(call_yielding_gil, partial(perform_all, batch)))

    def perform(self, request: events.DiskIo) -> object:
        """Returns what was read, b"" after a write, or None after an error. This blocks."""
        try:
            match request:
                case events.WriteJournal():
                    self._write(request)
                case events.ReadJournal():
                    return self._read(request)
                case events.SaveJob():
                    self._save(request.record, keeps_journal=request.keeps_journal)
                case events.UpdateJob(record):
                    if (stored := self._read_record(record.job.id)) is None:
                        return events.RECORD_LOST
                    self._save(request.applied_to(stored))
                case events.ReadSpec():
                    stored = self._read_record(request.job)
                    return stored.job.spec if stored else events.RECORD_LOST
                case events.EraseJob():
                    for suffix in (".job", ".journal", ".end"):
                        self._journal(request.job).with_suffix(suffix).unlink(missing_ok=True)
                case events.SaveVm(stored):
                    self._vms.mkdir(0o700, exist_ok=True)
                    json_files.save(self._vms / f"{stored.vm.id}.json", as_dict(stored), 0o600)
                case events.EraseVm():
                    (self._vms / f"{request.id}.json").unlink(missing_ok=True)
                case _:
                    assert_never(request)
        except (OSError, Failure) as error:
            log.warning("storing_failed", what="a record", reason=str(error))
            return None
        return b""

    def _journal(self, job: str) -> Path:
        return self._jobs / f"{job}.journal"

    def _read(self, read: events.ReadJournal) -> bytes:
        """A journal that has vanished is an empty one, which its replica will find damaged."""
        try:
            with self._journal(read.job).open("rb", buffering=0) as file:
                return os.pread(file.fileno(), read.count, read.offset)
        except FileNotFoundError:
            return b""

    def _save(self, record: JobRecord, *, keeps_journal: bool = True) -> None:
        path = self._journal(record.job.id)
        self._jobs.mkdir(0o700, exist_ok=True)
        # The journal is created first, so that one sync of the folder covers both files, and so
        # that it is newer than the record only once it has been written to.
        is_new = not (keeps_journal or is_present(path.with_suffix(".job")))
        if is_new:
            path.with_suffix(".end").unlink(missing_ok=True)
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC * is_new, 0o600))
        content = msgpack.packb({"format": json_files.FORMAT, "record": as_dict(record)})
        write_file(path.with_suffix(".job"), content, 0o600)
        if record.final:
            path.with_suffix(".end").unlink(missing_ok=True)

    def _write(self, write: events.WriteJournal) -> None:
        descriptor = os.open(self._journal(write.job), os.O_RDWR | os.O_CREAT, 0o600)
        with os.fdopen(descriptor, "r+b") as file:
            if (size := os.fstat(file.fileno()).st_size) < write.offset:
                raise OSError(f"{self._journal(write.job)} has been cut short")
            if size > write.offset:
                file.truncate(write.offset)
            file.seek(write.offset)
            file.write(write.data)
            file.flush()
            _sync(file.fileno())
        if write.position:
            path = self._journal(write.job).with_suffix(".end")
            with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as end:
                end.write(_with_checksum(_POSITION.pack(*write.position)))

    def _written(self, job: str) -> tuple[int, int] | None:
        """A power cut may lose the latest positions. The journal is then ahead, which is safe."""
        try:
            data = self._journal(job).with_suffix(".end").read_bytes()
        except OSError:
            return None
        packed = data[: _POSITION.size].ljust(_POSITION.size)
        return _POSITION.unpack(packed) if data == _with_checksum(packed) else None

    def _read_record(self, job: str) -> JobRecord | None:
        """None if the record is missing or damaged."""
        path = self._jobs / f"{job}.job"
        try:
            return _decode(path)
        except _READ_ERRORS as error:
            json_files.raise_unless_damage(path, error)
            json_files.set_aside(path)
            return None

    def _load(self, path: Path) -> events.StoredJob | None:
        """A damaged job is set aside, and this member is given another copy."""
        try:
            record = _decode(path)
            if record.final:
                length = self._journal(path.stem).stat().st_size
                return events.StoredJob(record, record.epoch_starts, length)
            written, file = self._written(record.job.id), self._journal(record.job.id)
            # A copy that can't say what it has lost must not vote, unless it is the only one.
            if (written or len(record.job.replicas) == 1) and not is_present(file):
                return events.StoredJob(record, (), 0).checked(written, was_changed=True)
            was_changed = file.stat().st_mtime_ns > path.stat().st_mtime_ns  # See `_save`.
            return self._scan(record).checked(written, was_changed=was_changed)
        except _READ_ERRORS as error:
            json_files.raise_unless_damage(path, error)
            json_files.set_aside(path)
            return None

    def _scan(self, record: JobRecord) -> events.StoredJob:
        """A last entry that a crash cut short was never acknowledged, and gets overwritten."""
        starts, length = list[tuple[int, int]](), 0
        with self._journal(record.job.id).open("rb") as file:
            read = partial(os.pread, file.fileno(), journal.CHUNK_BYTES)
            while data := journal.whole_entries(read(length)):
                starts += journal.epoch_starts_in(data, length)
                length += len(data)
        return events.StoredJob(record, tuple(starts), length)
