"""Where `rackbank install` puts the program, tried in folders that stand for the system's."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from rackbank import __version__
from rackbank.agents import program
from rackbank.common.errors import Failure


@pytest.fixture(autouse=True)
def system(tmp_path, monkeypatch):
    monkeypatch.setattr(program, "COMMAND", tmp_path / "bin/rackbank")
    monkeypatch.setattr(program, "PREFIX", tmp_path / "opt")
    (tmp_path / "bin").mkdir()


@pytest.mark.slow
def test_a_clone_is_copied_whole_and_runs_without_the_clone(tmp_path, monkeypatch):
    monkeypatch.setattr(program, "_system_python", lambda: Path(sys.executable).resolve())
    monkeypatch.setattr(program, "_EXTRAS", {None})
    program.COMMAND.symlink_to("/another/rackbank")
    program.install_command()

    def output(*command):
        return subprocess.check_output(command, text=True, cwd="/", env={})

    assert output(program.COMMAND, "--version") == f"rackbank {__version__}\n"
    (copy,) = program.PREFIX.iterdir()
    where = output(copy / "bin/python", "-c", "import rackbank; print(rackbank.__path__[0])")
    assert (package := Path(where.strip())).is_relative_to(copy)
    assert not any(each.is_symlink() for each in package.rglob("*"))
    assert (package / "systemd/rackbank-agent.service").exists()
    assert program.remove_unused_copies() == []

    assert program.remove_command() == [str(program.COMMAND), str(copy)]
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "bin", program.COMMAND]
    assert program.COMMAND.readlink() == Path("/another/rackbank")


def test_a_command_that_install_did_not_write_stays():
    program.COMMAND.write_text("#!/bin/sh\n")
    assert program.remove_command() == []
    assert program.COMMAND.exists()


@pytest.mark.parametrize("words", [["{}"], ["qemu", "-", "guestfwd=cmd:{} -m x"]])
def test_a_copy_stays_while_a_job_or_a_vm_uses_it(words):
    (used := program.PREFIX / "copy-a").mkdir(parents=True)
    (unused := program.PREFIX / "copy-b").mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    command = [each.format(used / "bin/python") for each in words]
    with subprocess.Popen(command, executable="cat", **pipes) as job:
        job.stdin.write(b"x")
        job.stdout.read(1)  # Until `exec` has finished, /proc shows no arguments.
        assert program.remove_unused_copies() == [str(unused)]
    assert program.remove_unused_copies() == [str(used)]


def test_only_what_root_owns_outside_home_folders_is_run_in_place(tmp_path):
    assert program.is_system_path(Path("/usr/bin/env"))
    assert not program.is_system_path(tmp_path)
    (link := tmp_path / "env").symlink_to("/usr/bin/env")
    assert not program.is_system_path(link)


def test_without_a_python_that_the_unit_can_run_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(program, "is_system_path", lambda _: False)
    with pytest.raises(Failure, match="the system's Python"):
        program.install_command()
    assert [*tmp_path.rglob("*")] == [tmp_path / "bin"]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
@pytest.mark.parametrize(("uid", "gid", "mode"), [(1000, 0, 0o755), (0, 50, 0o775), (0, 0, 0o700)])
def test_no_copy_goes_into_a_folder_that_others_can_change_or_cant_read(
    monkeypatch, uid, gid, mode
):
    monkeypatch.setattr(program, "_system_python", lambda: Path("/bin/false"))
    monkeypatch.setattr(program, "is_system_path", lambda _: False)
    program.PREFIX.mkdir()
    os.chown(program.PREFIX, uid, gid)
    program.PREFIX.chmod(mode)
    with pytest.raises(Failure, match="make it root's"):
        program.install_command()
    assert not program.COMMAND.exists()
