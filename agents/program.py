"""Puts the running program where the systemd unit, and every user, can run it.

The unit starts `/usr/local/bin/rackbank` as root, and can't see home folders. So a program that
lies in one, or that anyone but root can change, is copied to `/opt/rackbank` with its dependencies.
Copying needs neither pip nor a network.
"""

import contextlib
import os
import re
import shutil
import stat
import subprocess
import sys
import tempfile
from collections.abc import Set
from importlib import metadata
from pathlib import Path

import rackbank
from rackbank.agents.folders import write_file
from rackbank.common.errors import Failure

COMMAND = Path("/usr/local/bin/rackbank")
PREFIX = Path("/opt/rackbank")
HIDDEN_FROM_UNIT = tuple(map(Path, ("/home", "/root", "/run/user", "/tmp", "/var/tmp")))
_COPY_PREFIX = "copy-"
_PACKAGE = Path(rackbank.__file__).parent
_PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"
_EXTRAS = {None, "data", "sim"}
"""rackbank's own requirements that commands use. They are copied if they are installed."""
_MARK = "# Written by `rackbank install`, and removed by `rackbank uninstall`."
_SCRIPT = f"#!{{python}}\n{_MARK}\nfrom rackbank.clients.cli import main\n\nmain()\n"


def install_command() -> None:
    """Makes `COMMAND` run this program. A command that is in the way is kept for `uninstall`."""
    is_usable = all(map(is_system_path, (Path(sys.prefix), Path(sys.executable), _PACKAGE)))
    is_usable = is_usable and not (_PACKAGE / "agents").is_symlink()  # As it is in a clone.
    if is_usable and Path(sys.argv[0]).resolve() == COMMAND.resolve():
        return
    python = Path(sys.executable) if is_usable else _copy_program()
    COMMAND.parent.mkdir(parents=True, exist_ok=True)
    if os.path.lexists(COMMAND) and not _is_own_command():
        COMMAND.replace(_earlier_command())
    write_file(COMMAND, _SCRIPT.format(python=python), 0o755)


def remove_command() -> list[str]:
    """Undoes `install_command`, and returns the paths that it removed."""
    removed = []
    if _is_own_command():
        COMMAND.unlink()
        removed.append(str(COMMAND))
        if os.path.lexists(_earlier_command()):
            _earlier_command().replace(COMMAND)
    return removed + remove_unused_copies()


def remove_unused_copies() -> list[str]:
    """Removes the copies that neither the command nor another process, such as a VM, uses."""
    others = (each for each in Path("/proc").glob("[0-9]*") if each.name != str(os.getpid()))
    # QEMU has the copy's Python among its arguments, and starts it for each metadata request.
    users = b"\n".join([_read(COMMAND), *(_read(each / "cmdline") for each in others)])
    unused = [each for each in PREFIX.glob(f"{_COPY_PREFIX}*") if bytes(each) not in users]
    for each in unused:
        shutil.rmtree(each)
    if unused and not any(PREFIX.iterdir()):
        PREFIX.rmdir()
    return [*map(str, unused)]


def is_system_path(path: Path) -> bool:
    """Whether the unit and every user can run what is there, and only root can change it."""
    for each in {path, *path.parents, path.resolve(), *path.resolve().parents}:
        if not _is_roots_and_public(each) or each in HIDDEN_FROM_UNIT:
            return False
    return not re.search(r"\s", str(path))  # A #! line can't have any.


def _is_roots_and_public(path: Path) -> bool:
    status = path.stat()
    is_shared = status.st_uid or (status.st_gid and status.st_mode & stat.S_IWGRP)
    return not is_shared and status.st_mode & stat.S_IRWXO == stat.S_IROTH | stat.S_IXOTH


def _earlier_command() -> Path:
    return COMMAND.with_name(f".{COMMAND.name}.before-install")


def _is_own_command() -> bool:
    return not COMMAND.is_symlink() and _MARK.encode() in _read(COMMAND)


def _read(path: Path) -> bytes:
    with contextlib.suppress(OSError):
        return path.read_bytes()
    return b""


def _system_python() -> Path:
    """An interpreter of this version, which can therefore load this one's compiled packages."""
    own = Path(sys.executable).resolve()
    for each in (own, Path("/usr/bin", _PYTHON), Path("/usr/local/bin", _PYTHON)):
        if each.exists() and is_system_path(each):
            return each
    raise Failure(
        f"the agent and other users can't run {own}, and the system has no {_PYTHON}; "
        "install rackbank with the system's Python, as by `make install PYTHON=/usr/bin/python3`"
    )


def _copy_program() -> Path:
    """Copies the program to a new virtual environment, and returns that one's interpreter."""
    base, dependencies = _system_python(), _dependencies()
    if PREFIX.exists() and not _is_roots_and_public(PREFIX):  # Its owner could swap the copy.
        raise Failure(
            f"root would run a copy in {PREFIX}, which another user can change or some can't "
            "read; move that folder, or make it root's with mode 755"
        )
    PREFIX.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=_COPY_PREFIX, dir=PREFIX))
    python, packages = folder / "bin/python", folder / "lib" / _PYTHON / "site-packages"
    try:
        folder.chmod(0o755)
        # A distribution's own Python packages don't list their files, so they stay where they are.
        flags = ["--system-site-packages"] if any(not each.files for each in dependencies) else []
        _run(base, "-m", "venv", "--without-pip", *flags, folder)
        for top, _, names in os.walk(_PACKAGE, followlinks=True):
            for file in (Path(top, name) for name in names):
                _copy_file(file, packages / file.relative_to(_PACKAGE.parent))
        for listed in (file for each in dependencies for file in each.files or ()):
            if ".." not in listed.parts:
                _copy_file(Path(str(listed.locate())), packages / listed)
        # This also caches the bytecode, which neither the agent nor users may write.
        _run(python, "-I", "-m", "compileall", "-qq", packages / "rackbank")
        _run(python, "-I", "-c", "import rackbank.agents.daemon.startup, rackbank.clients.cli.top")
    except BaseException:
        shutil.rmtree(folder)
        raise
    return python


def _copy_file(source: Path, target: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # Bytecode is listed, but may have been removed.
        status = source.stat()
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
        target.chmod(0o755 if status.st_mode & stat.S_IXUSR else 0o644)
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))  # Bytecode stays valid.


def _dependencies() -> list[metadata.Distribution]:
    """The installed distributions that rackbank requires, directly or not."""
    found: dict[str, metadata.Distribution] = {}
    pending = _required_names(metadata.distribution("rackbank"), _EXTRAS)
    for name in pending:
        with contextlib.suppress(metadata.PackageNotFoundError):  # It is for another platform.
            if (each := metadata.distribution(name)).name not in found:
                found[each.name] = each
                pending += _required_names(each, {None})
    return [*found.values()]


def _required_names(distribution: metadata.Distribution, extras: Set[str | None]) -> list[str]:
    names = []
    for requirement in distribution.requires or ():
        extra = re.search(r"""extra\s*==\s*['"]([^'"]+)""", requirement)
        if (extra[1] if extra else None) in extras:
            names.append(re.split(r"[^\w.-]", requirement)[0])
    return names


def _run(*command: str | Path) -> None:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        reason = (done.stderr or done.stdout or "no reason given").strip().splitlines()[-1]
        raise Failure(f"the copy in {PREFIX} doesn't work ({reason}); fix that, and run this again")
