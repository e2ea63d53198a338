"""What an agent with nothing to do leaves unloaded, and how its background tasks wait."""

import subprocess
import sys

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from rackbank.agents.cluster_folder import create_cluster_folder
from rackbank.agents.polling import Poller
from tests.real import free_port

POLICY = 'half_life = "7d"\n[classes."{user}"]\n'
UNTIL_THE_FIRST_GRANT = """
import os, sys
from rackbank.agents.imports import import_libraries_sparingly

import_libraries_sparingly()
from rackbank.clients.cli import main
from rackbank.hierarchy.node import LocalNode

def list_modules(*_):
    print(*sys.modules, flush=True)
    os._exit(0)

LocalNode.on_grant = list_modules
main()
"""


def modules_of_an_agent(tmp_path, jobs_table, *flags):
    folder = create_cluster_folder(tmp_path / "cluster", POLICY + jobs_table, [], 0.1)
    command = [sys.executable, "-c", UNTIL_THE_FIRST_GRANT, "agent", "--manager-only", *flags]
    command += [f"--cluster={folder.path}", f"--state={tmp_path}/state", "--name=n1"]
    return subprocess.check_output([*command, f"--address=127.0.0.1:{free_port()}"], text=True)


@pytest.mark.parametrize(
    ("jobs_table", "flags", "has_jobs"),
    [
        ("", [], False),
        ("[jobs]\nenabled = false", ["--dev-uid=0"], False),
        ("", ["--dev-uid=0"], True),
    ],
)
def test_an_agent_loads_the_job_modules_only_if_jobs_are_on(tmp_path, jobs_table, flags, has_jobs):
    loaded = modules_of_an_agent(tmp_path, jobs_table, *flags).split()
    prefixes = "rackbank.scheduling.", "rackbank.agents.jobs.", "rackbank.agents.vms"
    always = {"rackbank.scheduling.limits", "rackbank.agents.jobs.loader"}
    assert bool({name for name in loaded if name.startswith(prefixes)} - always) == has_jobs
    assert has_jobs or {"_ssl", "importlib.metadata"}.isdisjoint(loaded)


def test_what_was_kept_from_loading_works_when_it_is_needed():
    script = """
from rackbank.agents.imports import import_libraries_sparingly

import_libraries_sparingly()
import hashlib, trio

assert hashlib.sha256(b"abc").hexdigest().startswith("ba7816bf8f01cfea")
import ssl
from trio.testing import memory_stream_pair

async def fail_a_handshake():
    ours, theirs = memory_stream_pair()
    await theirs.send_all(b"this isn't TLS")
    try:
        await trio.SSLStream(ours, ssl.create_default_context(), server_hostname="a").do_handshake()
    except trio.BrokenResourceError as error:
        return error.__cause__

assert isinstance(trio.run(fail_a_handshake), ssl.SSLError)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


async def test_a_task_waits_until_a_poll_finds_its_condition_true(nursery):
    poller, facts, woken = Poller(), set(), []

    async def wait_for(fact):
        await poller.wait_for(lambda: fact in facts)
        woken.append(fact)

    nursery.start_soon(wait_for, "a")
    nursery.start_soon(wait_for, "b")
    await wait_all_tasks_blocked()
    facts.add("b")
    poller.poll()
    await wait_all_tasks_blocked()
    assert woken == ["b"]
    await wait_for("b")  # It holds already, and needs no poll.
    with trio.CancelScope() as scope:
        scope.cancel()
        await poller.wait_for(iter([False]).__next__)
    poller.poll()  # It would raise, if it still had the cancelled task's condition.
