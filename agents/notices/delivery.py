"""Queues the notices that the root sends to this node, and delivers them in the background.

Each channel has its own queue, so a mailer that hangs delays only mail. A notice that fails
goes back into its queue after a pause. The failure goes to the log, and to the cluster's events.
The root may send a notice again, if it didn't hear this node take it. The spool passes over those.
"""

import json
import os
import shutil
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import trio
from trio.to_thread import run_sync

from rackbank.agents.daemon.options import AgentOptions
from rackbank.agents.directory import directory
from rackbank.agents.folders import DEV_PLAN
from rackbank.agents.logs import log
from rackbank.agents.notices import mail, terminals
from rackbank.agents.notices.programs import ProgramFailed, run_program
from rackbank.agents.notices.spool import NoticeSpool, QueuedNotice
from rackbank.agents.processes.procfs import plain_name, plain_text
from rackbank.agents.state_folder import NOTICES
from rackbank.common.errors import Failure
from rackbank.hierarchy.events import DeliveryFailed
from rackbank.hierarchy.notices.messages import (
    CHANNELS,
    DELIVERIES,
    AvailableChannels,
    Channel,
    Notice,
)
from rackbank.hierarchy.wire.requests import NodeReply
from rackbank.policy.classes import NoticeRules

QUEUED_MAX = 2000
"""For each channel. More are dropped, and count as failures."""
RETRY_PAUSES_S = 10.0, 60.0, 300.0, 900.0, 2400.0
"""After each failure of one notice. They add up to about an hour."""
LATE_S = 60.0
"""A notice that has waited this long says so, since another node may have sent a later one."""
COMMAND_USER = "nobody"
"""Who runs the policy's command by default. The operator key must not give root on every node."""
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


@dataclass(eq=False)
class NoticeDelivery:
    """Answers the root's queries about notices, and sends them on as the node's own policy says."""

    _options: AgentOptions
    _rules: Callable[[], NoticeRules | None]
    _report: Callable[[DeliveryFailed], None]
    _nursery: trio.Nursery
    _terminals: Path = terminals.PSEUDO_TERMINALS

    _spool: NoticeSpool = field(init=False)

    def __post_init__(self) -> None:
        self._opening, self._is_open = trio.Lock(), False
        self._queues: dict[Channel, trio.MemorySendChannel[QueuedNotice]] = {}
        self._failed: dict[tuple[object, ...], QueuedNotice] = {}
        """By subject, the notices that are to be tried again."""
        senders: dict[Channel, Callable[[Notice, NoticeRules], Awaitable[None]]] = {
            "terminal": self._write_to_terminals,
            "mail": self._mail,
            "command": self._run_command,
        }
        for channel, send in senders.items():
            self._queues[channel], queue = trio.open_memory_channel[QueuedNotice](QUEUED_MAX)
            self._nursery.start_soon(self._send_forever, queue, send)

    async def answer(self, text: str) -> NodeReply:
        """Returns as soon as the notices are queued. A query with no text delivers nothing.

        Whatever can fail comes first, since the root takes an error to mean that none was taken.
        """
        await self._open_spool()
        channels = await run_sync(self._channels, self._rules(), abandon_on_cancel=True)
        if text:
            deliver = DELIVERIES.validate_json(text)
            for queued in self._spool.take(deliver.channel, deliver.notices):
                self._queue(queued)
            await self._spool.save()
        return NodeReply(CHANNELS.dump_json(channels).decode())

    async def _open_spool(self) -> None:
        async with self._opening:
            if self._is_open:
                return
            self._spool = await run_sync(NoticeSpool, self._options.state / NOTICES, self._nursery)
            self._is_open = True
            for queued in list(self._spool.waiting):
                if queued.failures:
                    self._failed[queued.subject] = queued
                self._queue(queued)

    def _queue(self, queued: QueuedNotice) -> None:
        try:
            self._queues[queued.channel].send_nowait(queued)
        except trio.WouldBlock:
            self._spool.remove(queued)
            self._fail(queued.channel, Failure(f"{QUEUED_MAX:,} are waiting already"))

    def _channels(self, rules: NoticeRules | None) -> AvailableChannels:
        installed: list[Channel] = []
        if rules and rules.mail and mail.find_sendmail():
            installed.append("mail")
        if rules and rules.command and shutil.which(rules.command[0]):
            installed.append("command")
        try:
            machine = f"{_BOOT_ID.read_text().strip()} {self._terminals.stat().st_dev}"
        except OSError:
            machine = self._options.name
        return AvailableChannels(machine, tuple(installed))

    async def _send_forever(
        self,
        queue: trio.MemoryReceiveChannel[QueuedNotice],
        send: Callable[[Notice, NoticeRules], Awaitable[None]],
    ) -> None:
        async for each in queue:
            if each.failures and self._failed.get(each.subject) is not each:
                continue  # An episode's beginning must not be told after its end.
            if (earlier := self._failed.pop(each.subject, each)) is not each:
                self._spool.remove(earlier)
            try:
                if (rules := self._rules()) and getattr(rules, each.channel):
                    await send(await _with_name_and_uid(_dated_if_late(each)), rules)
            except (Failure, OSError) as error:
                self._retry_or_give_up(each, error)
            else:
                self._spool.remove(each)

    def _retry_or_give_up(self, queued: QueuedNotice, error: Exception) -> None:
        if queued.failures >= len(RETRY_PAUSES_S) or len(self._failed) >= QUEUED_MAX:
            self._spool.remove(queued)
            self._fail(queued.channel, error, "; it has given up")
            return
        if not queued.failures:
            self._fail(queued.channel, error, "; it will try again")
        self._failed[queued.subject] = queued
        self._nursery.start_soon(self._queue_again, queued)

    async def _queue_again(self, queued: QueuedNotice) -> None:
        await trio.sleep(RETRY_PAUSES_S[queued.failures])
        queued.failures += 1
        await self._queues[queued.channel].send(queued)

    def _fail(self, channel: Channel, error: Exception, sequel: str = "") -> None:
        stderr = {"stderr": error.stderr} if isinstance(error, ProgramFailed) else {}
        log.warning("notice_failed", channel=channel, reason=f"{error}{sequel}", **stderr)
        self._report(DeliveryFailed(channel, f"{error}{sequel}"))

    async def _write_to_terminals(self, notice: Notice, _: NoticeRules) -> None:
        by_owner = await run_sync(terminals.terminals_by_owner, self._terminals)
        heading = f"Message from rackbank on {self._options.name} at {time.strftime('%H:%M')}:"
        for uid in [uid for uid in by_owner if directory.owner(uid) is None]:
            await directory.current(uid)
        for uid in [uid for uid in by_owner if _is_for(notice, uid)]:
            await run_sync(_write_to_all, by_owner[uid], uid, heading, notice.text)

    async def _mail(self, notice: Notice, rules: NoticeRules) -> None:
        address = mail.address_of(rules.mail or "", notice)
        if not (sendmail := await run_sync(mail.find_sendmail, abandon_on_cancel=True)):
            raise Failure("no node has a sendmail, so install a mailer on this one")
        await run_program([sendmail, "-i", "--", address], mail.mail_for(address, notice))

    async def _run_command(self, notice: Notice, rules: NoticeRules) -> None:
        # A dev cluster's operator key is its owner's, who could run the command anyway.
        is_dev = (self._options.cluster / DEV_PLAN).exists()
        user = None if is_dev or os.geteuid() else self._options.notice_user or COMMAND_USER
        await run_program(rules.command or (), _json_line(notice), user)


def _dated_if_late(queued: QueuedNotice) -> Notice:
    if time.time() - queued.taken_at < LATE_S:
        return queued.notice
    when = time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(queued.taken_at))
    return replace(queued.notice, text=f"This notice is from {when}. {queued.notice.text}")


async def _with_name_and_uid(notice: Notice) -> Notice:
    """Fills in whichever of the two the root didn't know, if this node does."""
    if notice.uid is None:
        owner = directory.named(notice.user) if notice.user else None
        return replace(notice, uid=owner.user.id) if owner else notice
    if not notice.user and (owner := await directory.current(notice.uid)):
        return replace(notice, user=plain_name(owner.user.name))
    return notice


def _is_for(notice: Notice, uid: int) -> bool:
    """Whether a notice is for this uid. Names decide if known, as uids differ between machines."""
    owner = directory.owner(uid)
    name = plain_name(owner.user.name) if owner else ""
    return name == notice.user if name and notice.user else uid == notice.uid


def _write_to_all(paths: Sequence[Path], uid: int, heading: str, text: str) -> None:
    for path in paths:
        terminals.write_to(path, uid, heading, text)


def _json_line(notice: Notice) -> bytes:
    keys = "command", "processes", "usage"
    fields = {
        "user": notice.user or None,
        "uid": notice.uid,
        "class": notice.service_class,
        "reason": notice.reason,
        "state": notice.state,
        "text": plain_text(notice.text),
        "commands": [
            dict(zip(keys, (plain_text(command), *figures), strict=True))
            for command, *figures in notice.commands
        ],
        "nodes": notice.nodes,
        "ends_in_s": notice.ends_in_s,
    }
    return json.dumps(fields).encode() + b"\n"
