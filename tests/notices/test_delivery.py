"""Delivery on one node, to terminals, a sendmail and a command that the test makes."""

import email
import fcntl
import json
import os
import pty
import select
import shutil
import struct
import tempfile
import termios
from dataclasses import replace
from pathlib import Path

import pytest
import trio

from rackbank.agents.daemon.options import AgentOptions
from rackbank.agents.notices import delivery, mail, programs, spool
from rackbank.agents.notices.delivery import NoticeDelivery
from rackbank.common.errors import Failure
from rackbank.hierarchy.notices.messages import DELIVERIES, DeliverNotices, Notice
from rackbank.policy.classes import NoticeRules
from tests.real import eventually, is_running

UID = os.geteuid()
NOTICE = Notice(
    "", UID, "bio/ana", "max", "began", "slow \x1b[2J\x9b\nBcc: x", (("a\x07", 2, 1.5),)
)
as_root = pytest.mark.skipif(UID != 0, reason="needs root")


class Node:
    def __init__(self, folder):
        self.folder, self.failures, self.descriptors = folder, [], []
        self.rules = NoticeRules(True, "ops@example.org", (str(folder / "tell"),))
        (folder / "pts").mkdir()
        self.script(
            "sendmail",
            f'echo "$@" >{folder}/arguments; cat >{folder}/m; mv {folder}/m {folder}/mail',
        )
        self.script("tell", f"cat >>{folder}/lines; id -u >{folder}/u; mv {folder}/u {folder}/uid")

    def script(self, name, body):
        (self.folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (self.folder / name).chmod(0o755)

    def terminal(self, mode=0o620, uid=UID):
        master, slave = pty.openpty()
        self.descriptors += [master, slave]
        os.fchmod(slave, mode)
        os.fchown(slave, uid, -1)
        (self.folder / f"pts/{master}").symlink_to(os.ttyname(slave))
        return master, slave

    def deliver(self, notices_by_channel, until):
        async def main():
            async with trio.open_nursery() as nursery:
                options = AgentOptions(self.folder, self.folder, "n1")
                parts = lambda: self.rules, self.failures.append, nursery, self.folder / "pts"
                service = NoticeDelivery(options, *parts)
                await service.answer("")
                for channel, notices in notices_by_channel.items():
                    await service.answer(DELIVERIES.dump_json(DeliverNotices(channel, (*notices,))))
                with trio.fail_after(20):
                    while not until():  # noqa: ASYNC110
                        await trio.sleep(0.01)
                nursery.cancel_scope.cancel()

        trio.run(main)


@pytest.fixture
def node(monkeypatch):
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o777)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    monkeypatch.setattr(programs, "has_systemd", lambda: False)
    monkeypatch.setattr(spool, "SAVE_WAIT_S", 20)
    yield (node := Node(folder))
    for descriptor in node.descriptors:
        os.close(descriptor)
    shutil.rmtree(folder)


def has_output(master):
    return bool(select.select([master], [], [], 0)[0])


def test_a_stopped_terminal_and_mesg_n_get_nothing_and_the_others_plain_text(node):
    silenced, _ = node.terminal(0o600)
    stopped, slave = node.terminal()
    termios.tcflow(slave, termios.TCOOFF)
    terminal, _ = node.terminal()
    node.deliver({"terminal": [NOTICE]}, lambda: has_output(terminal))
    shown = ""
    while not shown.endswith("x\r\r\n") and select.select([terminal], [], [], 20)[0]:
        shown += os.read(terminal, 4096).decode()  # A terminal passes it on line by line.
    assert "Message from rackbank on n1" in shown
    assert "slow ?[2J??Bcc: x" in shown
    assert not any(map(has_output, (silenced, stopped)))
    assert not node.failures


def test_a_terminal_that_cant_be_opened_costs_the_others_nothing(node):
    (terminal, older), (locked, _) = node.terminal(), node.terminal()
    os.utime(older, (0, 0))
    lock_slave = 0x40045431  # TIOCSPTLCK. A terminal is locked while it is being set up.
    fcntl.ioctl(locked, lock_slave, struct.pack("i", 1))
    node.deliver({"terminal": [NOTICE]}, lambda: node.failures or has_output(terminal))
    assert not node.failures


@as_root
def test_only_the_users_own_terminals_are_written_to(node):
    (others, _), (own, _) = node.terminal(), node.terminal(uid=54321)
    by_another_name = replace(NOTICE, user="not-root")
    node.deliver(
        {"terminal": [by_another_name, replace(NOTICE, uid=54321)]}, lambda: has_output(own)
    )
    assert not has_output(others)


def test_mail_has_users_text_only_in_its_body(node):
    node.deliver({"mail": [NOTICE]}, (node.folder / "mail").exists)
    message = email.message_from_bytes((node.folder / "mail").read_bytes())
    assert (node.folder / "arguments").read_text() == "-i -- ops@example.org\n"
    assert "Bcc" not in message
    assert "ana" not in str(message.items())
    assert message.get_payload() == "slow ?[2J??Bcc: x\n"


@pytest.mark.parametrize(
    ("template", "user", "address"),
    [
        ("{user}@example.org", "ana", "ana@example.org"),
        ("{user}", "ana@corp.example", "ana@corp.example"),
        ("{user}@example.org", "ana@corp.example", '"ana@corp.example"@example.org'),
        ("{user}@example.org", "DOM\\ana", '"DOM\\\\ana"@example.org'),
        ("{user}@example.org", "ana b", '"ana b"@example.org'),
        ("{user}", "-oQ", '"-oQ"'),
        ("{user}@example.org", "zoë", "zoë@example.org"),
        ("{user}@example.org", "अनिता", "अनिता@example.org"),
        ("{user}@example.org", "李 娜", '"李 娜"@example.org'),
        ("ops@example.org", "", "ops@example.org"),
    ],
)
def test_a_name_makes_one_address(template, user, address):
    assert mail.address_of(template, replace(NOTICE, user=user)) == address


@pytest.mark.parametrize(
    "user", ["", "|sh", "/etc/passwd", "a,b", "a\nBcc: b", 'a"b', "ana\n", "a\x85b", "ë,b"]
)
def test_other_names_get_no_mail(user):
    with pytest.raises(Failure, match="address"):
        mail.address_of("{user}", replace(NOTICE, user=user))


def test_the_command_gets_a_line_of_json_and_never_runs_as_root(node):
    node.deliver({"command": [replace(NOTICE, user="DOM\\ana")]}, (node.folder / "uid").exists)
    (line,) = (node.folder / "lines").read_text().splitlines()
    told = json.loads(line)
    assert (told["user"], told["class"], told["reason"]) == ("DOM\\ana", "bio/ana", "max")
    assert told["commands"] == [{"command": "a?", "processes": 2, "usage": 1.5}]
    assert int((node.folder / "uid").read_text()) != 0


def test_a_mailer_that_hangs_delays_no_other_channel_and_is_stopped(node, monkeypatch):
    monkeypatch.setattr(programs, "TIMEOUT_S", 1.5)
    node.script("sendmail", f"sleep 100 & echo $! >{node.folder}/pid; wait")
    terminal, _ = node.terminal()
    node.deliver(dict.fromkeys(["mail", "terminal", "command"], (NOTICE,)), lambda: node.failures)
    assert has_output(terminal)
    assert (node.folder / "uid").exists()
    assert "sendmail was stopped after 1.5 s" in node.failures[0].reason
    eventually(lambda: not is_running(int((node.folder / "pid").read_text())))


def test_failures_are_reported_without_what_the_program_printed(node):
    node.script("sendmail", "yes secret | head -c 100000 >&2; exit 75")
    (node.folder / "tell").unlink()
    node.deliver({"mail": [NOTICE], "command": [NOTICE]}, lambda: len(node.failures) == 2)
    reasons = {each.channel: each.reason for each in node.failures}
    assert reasons["mail"].endswith("sendmail exited with status 75; it will try again")
    assert "No such file" in reasons["command"]


def test_a_full_queue_drops_notices_and_says_so(node, monkeypatch):
    monkeypatch.setattr(delivery, "QUEUED_MAX", 3)
    node.deliver({"mail": [NOTICE] * 5}, lambda: node.failures)
    assert node.failures[0].reason == "3 are waiting already"


def test_a_notice_is_tried_again_until_it_is_sent_or_given_up(node, monkeypatch):
    monkeypatch.setattr(delivery, "RETRY_PAUSES_S", (0, 0))
    runs, sent = node.folder / "runs", node.folder / "sent"
    node.script("sendmail", f"echo >>{runs}; [ $(wc -l <{runs}) = 3 ] && touch {sent}")
    node.script("tell", f"cat >>{node.folder}/lines; exit 1")
    notices = {"mail": [NOTICE], "command": [NOTICE]}
    node.deliver(notices, lambda: sent.exists() and len(node.failures) == 3)
    assert sorted((each.channel, each.reason.partition("; ")[2]) for each in node.failures) == [
        ("command", "it has given up"),
        ("command", "it will try again"),
        ("mail", "it will try again"),
    ]
    assert len((node.folder / "lines").read_text().splitlines()) == 3


def test_a_beginning_that_failed_isnt_told_after_the_end(node, monkeypatch):
    monkeypatch.setattr(delivery, "RETRY_PAUSES_S", (0,))
    node.script("tell", f"cat >>{node.folder}/lines; exit 1")
    notices = [NOTICE, replace(NOTICE, state="ended")]
    node.deliver({"command": notices}, lambda: any("given up" in e.reason for e in node.failures))
    told = [json.loads(line)["state"] for line in (node.folder / "lines").read_text().splitlines()]
    assert told == ["began", "ended", "ended"]


@pytest.mark.parametrize("change", [{"reason": "past_use"}, {"uid": None}])
def test_an_end_that_failed_isnt_told_after_the_next_beginning(node, monkeypatch, change):
    monkeypatch.setattr(delivery, "RETRY_PAUSES_S", (0,))
    node.script("tell", f"cat >>{node.folder}/lines; exit 1")
    notices = [replace(NOTICE, user="ana", **each) for each in ({"state": "ended"}, change)]
    node.deliver({"command": notices}, lambda: any("given up" in e.reason for e in node.failures))
    told = [json.loads(line)["state"] for line in (node.folder / "lines").read_text().splitlines()]
    assert told == ["ended", "began", "began"]


def waiting(node):
    return json.loads((node.folder / "notices.json").read_text())["waiting"]


def told(node):
    return [json.loads(line) for line in (node.folder / "lines").read_text().splitlines()]


def test_a_restart_between_tries_loses_no_notice_and_a_late_one_says_so(node, monkeypatch):
    node.script("tell", "exit 1")
    node.deliver({"command": [NOTICE]}, lambda: node.failures)
    assert (node.folder / "notices.json").stat().st_mode & 0o777 == 0o600
    node.script("tell", f"cat >>{node.folder}/lines")
    monkeypatch.setattr(delivery, "LATE_S", float("-inf"))
    node.deliver({}, lambda: not waiting(node))
    (line,) = told(node)
    assert line["text"].startswith("This notice is from 2")
    assert line["commands"] == [{"command": "a?", "processes": 2, "usage": 1.5}]


def test_notices_that_the_root_sends_again_are_taken_once_even_across_a_restart(node):
    first = [replace(NOTICE, user=user, id="1") for user in ("ana", "bo")]
    for notices in first, [*first, replace(NOTICE, user="cy", id="2")]:
        node.deliver({"command": notices}, lambda: not waiting(node))
    assert [each["user"] for each in told(node)] == ["ana", "bo", "cy"]


def test_a_damaged_spool_or_a_failing_disk_stops_no_notice(node):
    (node.folder / "notices.json").write_text('{"waiting": [')
    (node.folder / ".notices.json.new").mkdir()
    node.deliver({"command": [NOTICE]}, (node.folder / "uid").exists)
    assert (node.folder / "notices.damaged").exists()
