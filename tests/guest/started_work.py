"""Busy processes that `rackbank exec` starts."""

import os
import signal
import subprocess

from tests.guest.system import RACKBANK, cgroup_of

TOLERANCE = 0.015
# It stops at once, so that it doesn't slow the start of the rest.
SPIN = ["sh", "-c", "kill -STOP $$; while :; do :; done"]


def start_work(cleanup, name, *flags, prefix=()):
    """A busy process, in its class but stopped."""
    child = subprocess.Popen([*prefix, *RACKBANK, "exec", f"--class={name}", *flags, "--", *SPIN])
    cleanup.callback(child.wait)
    cleanup.callback(child.kill)
    assert os.WIFSTOPPED(os.waitpid(child.pid, os.WUNTRACED)[1]), "exec failed"
    assert f"class-{name}" in cgroup_of(child.pid).parts[-2:]
    return child


def pause(work):
    """A command takes a minute to start beside busy work."""
    for child in work:
        child.send_signal(signal.SIGSTOP)


def resume(work):
    for child in work:
        child.send_signal(signal.SIGCONT)


def in_classes(work):
    return [(cgroup_of(c.pid).name.removeprefix("class-"), cgroup_of(c.pid)) for c in work]
