"""Checks an input as its user, which proves that they may read it and gives its present state.

Any node can check a URL or a shared path. Only a home can check a registered file. One that was
registered in parts is checked part by part, since a line may start in one part and end in another.
"""

import hashlib
from dataclasses import dataclass, field
from typing import NamedTuple

from rackbank.common.errors import OperationError, listed
from rackbank.common.rpc import Coroutine, ErrorReply
from rackbank.scheduling.environment import MemberView, SchedulerClock
from rackbank.scheduling.rpc import Call, Wait
from rackbank.scheduling.staging import io_requests, messages
from rackbank.scheduling.staging.inputs import (
    PART,
    SNIFFED_BYTES,
    UNVERSIONED,
    PartScan,
    SplitVersion,
    TaskInput,
)
from rackbank.scheduling.staging.io_requests import FromSource, IoFailure
from rackbank.scheduling.staging.messages import Credentials, FileSources, FindFileSource
from rackbank.topology.blocks import REPLICATED
from rackbank.topology.inventory import LocalBlock

_IN_PARTS = IoFailure("it is registered in parts", is_permanent=True)
_NOT_HERE = IoFailure("that part isn't registered here", is_permanent=True)


class CheckedInput(NamedTuple):
    """The present state of an input that the user may read."""

    length: int
    fingerprint: str
    origin: FromSource | None = None
    """Set if this node can open the source itself."""
    is_in_place: bool = False
    """Whether the input is a whole file on this node's own disk, and so needs no copy."""
    shift: int = 0
    """How far into its block the input starts, if it is cut at line ends."""
    scan: PartScan | None = None
    """Set for a `PART`."""
    parts: "tuple[CheckedPart, ...] | None" = None
    """Set if the input is to be joined from these."""


class CheckedPart(NamedTuple):
    """A range of a registered file, with the address of the home that has it and its reply.

    The whole range lies in one file on the home's disk.
    """

    input: TaskInput
    address: str
    checked: CheckedInput


_Checked = CheckedInput | IoFailure


@dataclass(eq=False)
class InputChecker:
    """A node's checks of inputs, for its own tasks and for its peers'."""

    _clock: SchedulerClock
    _member: MemberView

    def check(
        self, credentials: Credentials, file: TaskInput, key: str, fingerprint: str
    ) -> Coroutine[_Checked]:
        """`key` and `fingerprint` are those of the input's cached copy."""
        if not file.is_registered:
            return (yield from self._check_shared(credentials, file))
        split = SplitVersion.parse(file.version)
        if not (split and split.others):
            checked = yield from self._check_at_any_home(credentials, file, key, fingerprint)
            if not (split and checked == _IN_PARTS):
                return checked
        finder = _PartFinder(self, self._member, credentials, file, key, split)
        try:
            return (yield from finder.check())
        except OperationError as error:
            return IoFailure(str(error), error.is_permanent)

    def _check_at_any_home(
        self, credentials: Credentials, file: TaskInput, key: str, fingerprint: str
    ) -> Coroutine[_Checked]:
        """Only the home that is named in a cached copy's `fingerprint` can confirm that copy."""
        if (name := self._member.name) in file.homes:
            here = yield from self.check_at_home(credentials, file)
            if isinstance(here, CheckedInput) or here == _IN_PARTS or len(file.homes) == 1:
                return here
        request = FindFileSource(name, key, file.homes, only_homes=True)
        if isinstance(sources := (yield from self.find_sources(request)), IoFailure):
            return sources
        fault = IoFailure(f"none of the nodes that have it answers ({listed(file.homes)})")
        first = fingerprint.partition(" ")[0]
        for _, address in sorted(sources.peers.items(), key=lambda home: home[0] != first):
            answer = yield from _ask_home(address, credentials, file)
            if isinstance(answer, CheckedInput) or answer == _IN_PARTS:
                return answer
            fault = answer or fault
        return fault

    def check_at_home(self, credentials: Credentials, file: TaskInput) -> Coroutine[_Checked]:
        """Checks a registered input that is on this node's own disk."""
        name, timeout_s = self._member.name, self._member.policy.jobs.archive_timeout
        offset, is_part = file.offset or 0, file.version == PART
        split = SplitVersion.parse(file.version)
        block = self._member.inventory.find_block(file.source, offset, file.length)
        if block is None and (is_part or file.offset is None):  # Either may span several blocks.
            block = self._block_at(file.source, offset)
        if block is None:
            return _NOT_HERE if is_part else IoFailure(f"{name} no longer has it registered", True)
        # Without this check, any user could plant another user's input.
        if block.local and block.owner not in (0, credentials.user.uid):
            return IoFailure(f"on {name} that is another user's name for a file", is_permanent=True)
        path, block_start = block.on_disk
        extent = start, length = offset - block.base, file.length
        to_cut = extent if split and file.offset is not None else None
        to_scan = extent if is_part else None
        stat = yield io_requests.StatSource(credentials, path, timeout_s, to_cut, to_scan)
        if isinstance(stat, IoFailure):
            return IoFailure(f"on {name}: {stat.text}", stat.is_permanent)
        if split and (block.base or stat.length < split.file_length):
            return _IN_PARTS
        has_grown = file.offset is None and stat.length > length
        least = block_start + block.length if is_part else start + length
        if has_grown or stat.length < least:
            change = f"on {name} its size isn't what was registered; run `rackbank blocks add`"
            return IoFailure(change, is_permanent=True)
        if is_part:
            length = min(length, self._end_of_part(block, stat.length) - offset)
        first, length = stat.lines or (start, length)
        origin = FromSource(credentials, path, first, stat.fingerprint)
        fingerprint, is_whole = f"{name} {stat.fingerprint}", stat.length == length
        return CheckedInput(length, fingerprint, origin, is_whole, first - start, stat.scan)

    def _block_at(self, source: str, offset: int) -> LocalBlock | None:
        inventory = self._member.inventory
        found = inventory.overlapping(source, offset, offset + 1)
        blocks = (inventory.find_block(*each[:3]) for each in found if each.encoding == REPLICATED)
        return next(blocks, None)

    def _end_of_part(self, block: LocalBlock, length_on_disk: int) -> int:
        """Where the block's file on disk ends, or the block itself if that file has grown."""
        last = self._block_at(block.file, (end := block.base + length_on_disk) - 1)
        is_same = last and (last.local, last.base) == (block.local, block.base)
        return end if is_same else block.offset + block.length

    def _check_shared(self, credentials: Credentials, file: TaskInput) -> Coroutine[_Checked]:
        """Checks an input that any node can open: a URL, or a path on a shared file system."""
        timeout_s = self._member.policy.jobs.archive_timeout
        stat = yield io_requests.StatSource(credentials, file.source, timeout_s)
        if isinstance(stat, IoFailure):
            return stat
        is_versioned = file.version and not file.version.startswith(UNVERSIONED)
        if is_versioned and stat.version != file.version:
            return IoFailure("it has changed since the job was submitted", is_permanent=True)
        start, length = file.offset or 0, stat.length if file.offset is None else file.length
        was_seen = file.length or is_versioned
        if stat.length < start + length or (was_seen and length != file.length):
            return IoFailure("its size has changed since the job was submitted", is_permanent=True)
        origin = FromSource(credentials, file.source, start, stat.fingerprint)
        return CheckedInput(length, stat.fingerprint, origin)

    def find_sources(self, request: FindFileSource) -> Coroutine[FileSources | IoFailure]:
        """Keeps asking while the root says to retry, as when remote storage is busy."""
        clock, answered_at = self._clock, self._clock.now
        while not isinstance(reply := (yield Call(self._member.root, request)), FileSources):
            answered_at = clock.now if reply else answered_at
            if clock.now - answered_at > self._member.policy.jobs.archive_timeout:
                return IoFailure("the cluster's root didn't say where to get it")
            yield Wait(0.25)
        return reply


def _ask_home(
    address: str, credentials: Credentials, file: TaskInput
) -> Coroutine[_Checked | None]:
    match (yield Call(address, messages.CheckAccess(file, credentials), 5.0)):
        case messages.AccessGranted(length, fingerprint, shift, scan):
            return CheckedInput(length, fingerprint, shift=shift, scan=scan)
        case ErrorReply(text):
            return IoFailure(text, is_permanent=True)
    return None


@dataclass(eq=False)
class _PartFinder:
    """One check of an input whose file is in parts. Its methods raise `OperationError`."""

    _checker: InputChecker
    _member: MemberView
    _credentials: Credentials
    _file: TaskInput
    _key: str
    _split: SplitVersion
    _addresses: dict[str, str | None] = field(default_factory=dict)
    """By name. None for a node that doesn't answer."""

    def check(self) -> Coroutine[CheckedInput]:
        """Cuts by the rules of `agents/storage/splits.py`."""
        offset, file_length = self._file.offset or 0, self._split.file_length
        start, end = offset, offset + self._file.length
        if self._file.offset is not None and (yield from self._is_text()):
            first = (yield from self._line_end(start - 1, end - 1)) if start else 0
            if first is not None:
                end = (yield from self._line_end(end - 1, file_length)) or file_length
            start = end if first is None else first
        parts = yield from self._parts(start, end)
        if len(parts) == 1 and parts[0].checked.is_in_place and start == offset:
            return parts[0].checked
        states = repr([(each.input.offset, *each.checked[:2]) for each in parts])
        fingerprint = hashlib.blake2b(states.encode(), digest_size=16).hexdigest()
        return CheckedInput(end - start, fingerprint, shift=start - offset, parts=tuple(parts))

    def _is_text(self) -> Coroutine[bool]:
        parts = yield from self._parts(0, min(SNIFFED_BYTES, self._split.file_length))
        has_nul = any(each.checked.scan and each.checked.scan.has_nul for each in parts)
        return not has_nul and any(map(_line_end_in, parts))

    def _line_end(self, start: int, end: int) -> Coroutine[int | None]:
        """The offset after the first line feed in a range, if it has one."""
        parts = yield from self._parts(start, end, until_line_end=True)
        return _line_end_in(parts[-1]) if parts else None

    def _parts(
        self, start: int, end: int, *, until_line_end: bool = False
    ) -> Coroutine[list[CheckedPart]]:
        parts: list[CheckedPart] = []
        while start < end and not (until_line_end and parts and _line_end_in(parts[-1])):
            parts.append((yield from self._first_part(start, end)))
            start += parts[-1].input.length
        return parts

    def _first_part(self, start: int, end: int) -> Coroutine[CheckedPart]:
        """The order of asking is fixed, so that an unchanged file keeps its fingerprint."""
        own, names = self._member.name, (*self._file.homes, *self._split.others)
        fault = None
        for name in sorted(names, key=own.__ne__):
            part = TaskInput(self._file.source, end - start, PART, start, (name,), True)
            answer = yield from self._ask(name, part)
            if isinstance(answer, CheckedInput) and answer.scan and answer.length:
                address = self._addresses.get(name) or ""
                return CheckedPart(part._replace(length=answer.length), address, answer)
            if answer is None:
                fault = OperationError(f"{name}, which has a part of it, doesn't answer")
            elif isinstance(answer, IoFailure) and answer != _NOT_HERE:
                fault = fault or OperationError(answer.text, is_permanent=answer.is_permanent)
        cause = f"its byte {start:,} isn't registered on {listed(names)}; see `rackbank locate`"
        raise fault or OperationError(cause, is_permanent=True)

    def _ask(self, name: str, part: TaskInput) -> Coroutine[_Checked | None]:
        if name == self._member.name:
            return (yield from self._checker.check_at_home(self._credentials, part))
        if name not in self._addresses:
            request = FindFileSource(self._member.name, self._key, (name,), only_homes=True)
            if isinstance(sources := (yield from self._checker.find_sources(request)), IoFailure):
                raise OperationError(sources.text)
            self._addresses[name] = sources.peers.get(name)
        address = self._addresses[name]
        answer = (yield from _ask_home(address, self._credentials, part)) if address else None
        if answer is None:
            self._addresses[name] = None
        return answer


def _line_end_in(part: CheckedPart) -> int | None:
    length = part.checked.scan.line_length if part.checked.scan else 0
    return (part.input.offset or 0) + length if 0 < length <= part.input.length else None
