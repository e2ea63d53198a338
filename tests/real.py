"""Runs the real command, as a user would."""

import contextlib
import errno
import io
import itertools
import json
import os
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest

from rackbank.clients import Cluster, Failure, cli
from rackbank.topology.location import domains

COMMAND = [sys.executable, "-m", "rackbank"]
PORTS = range(10_000, 30_000)
"""Below the ports that the kernel gives to connections, which could take one before its agent."""
_port_numbers = itertools.count(200 * os.getpid())  # Each of pytest's workers starts elsewhere.


def rackbank(*arguments, expect=0, prefix=(), **options):
    command = [*prefix, *COMMAND, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert "Traceback" not in done.stderr, done.stderr
    if (expect, done.returncode) == (0, 1):
        raise Failure(done.stderr)  # As the Python API would, so that `eventually` tries again.
    assert done.returncode == expect, done.stderr
    return done


def in_process(*arguments, expect=0):
    """Like `rackbank`, without the half second to start. Not for an agent, `exec` or a signal."""
    with (
        mock.patch.object(sys, "argv", command := ["rackbank", *map(str, arguments)]),
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.redirect_stderr(io.StringIO()) as errors,
        pytest.raises(SystemExit) as ended,
    ):
        cli.main()
    assert (ended.value.code or 0) == expect, errors.getvalue()
    return subprocess.CompletedProcess(command, expect, output.getvalue(), errors.getvalue())


def as_json(*arguments, run=rackbank):
    return json.loads(run(*arguments, "--json").stdout)


def eventually(condition, seconds=30):
    """Polls until the condition returns a true value. It retries after `Failure` too."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            if result := condition():
                return result
        except Failure:
            if time.monotonic() > deadline:
                raise
        else:
            assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)


def typical(reading, period_s=0.5):
    """The median of a figure in three periods, since a hiccup can spoil any one period."""
    readings = [reading()]
    for _ in range(2):
        time.sleep(period_s)
        readings.append(reading())
    return statistics.median(readings)


def free_port(host="127.0.0.1"):
    """A port that is free for both TCP and UDP, and that no recent call has returned."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    while True:
        port = PORTS[next(_port_numbers) % len(PORTS)]
        try:
            for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
                with socket.socket(family, kind) as probe:
                    probe.bind((host, port))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            return port


def cgroups_of(cluster_id):
    """Unlike a glob, a walk passes over others' cgroups that vanish meanwhile."""
    folders = (Path(folder) for folder, _, _ in os.walk("/sys/fs/cgroup"))
    return sorted(each for each in folders if each.name.startswith(f"rackbank-{cluster_id[:8]}-"))


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def members():
    return {member["name"]: member for member in Cluster().status()["members"]}


def states():
    return {name: member["state"] for name, member in members().items()}


def all_alive(*, but=()):
    """Whether the members are one tree with a manager in every seat. Those in `but` are gone."""
    status = Cluster().status()
    gone = {each["name"] for each in status["members"] if each["state"] in ("dead", "left")}
    rest = [each for each in status["members"] if each["name"] not in gone]
    seats = {domain for each in rest for domain in domains(each["location"])}
    return (
        (gone, status["unlisted"]) == (set(but), 0)
        # A killed process stays listed as alive for a while, even after its member has restarted.
        and all(each["state"] == "alive" and is_running(each["pid"]) for each in rest)
        and seats == {each["domain"] for each in status["managers"]}
    )


def managers():
    return {each["domain"]: each for each in Cluster().status()["managers"]}


def root():
    return managers().get("/", {}).get("member")


def comes_to(loads, expected, tolerance):
    """Waits until each class has this part of the CPU time over two seconds."""

    def holds():
        before = loads.used_s()
        time.sleep(2)
        used = {name: seconds - before[name] for name, seconds in loads.used_s().items()}
        parts = {name: seconds / sum(used.values()) for name, seconds in used.items()}
        print(parts)
        each = tolerance if isinstance(tolerance, dict) else dict.fromkeys(expected, tolerance)
        return parts == {name: pytest.approx(expected[name], abs=each[name]) for name in expected}

    eventually(holds)
