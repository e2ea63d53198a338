"""The `rackbank` command: its table of subcommands, and its handling of errors.

Data goes to stdout, and everything else to stderr. The exit code is 0 on success, 1 when the
operation failed, and 2 for bad usage or a bad file.

To add a command, write a click command of that name in one of this package's modules, and list it
in `_COMMANDS_BY_MODULE`. A command loads its whole module, and `--help` loads every module, so
import anything slow inside the command's function. A command's docstring is its help text.
"""

import io
import os
import sys
from collections import UserDict
from importlib import import_module
from typing import Any

import click

from rackbank import __version__
from rackbank.common.errors import BadInput, RackbankError

_COMMANDS_BY_MODULE = {
    "admin": ["init", "completion", "mode", "drain", "undrain", "members", "keys"],
    "agent": ["agent"],
    "chart": ["chart"],
    "dev": ["dev", "demo"],
    "doctor": ["doctor"],
    "history": ["usage", "history"],
    "jobs": ["run", "submit", "jobs", "wait", "logs", "cancel", "retry"],
    "locations": ["distance", "distances", "nearest", "locate", "blocks", "guests", "watch"],
    "machine": ["exec", "adopt", "release", "install", "uninstall"],
    "policy": ["policy"],
    "sim": ["sim"],
    "status": ["status", "shares", "explain", "events"],
    "top": ["top"],
    "topology": ["topology"],
    "vms": ["vm"],
}
_MODULES = {name: module for module, names in _COMMANDS_BY_MODULE.items() for name in names}


class _Commands(UserDict[str, Any]):
    """Maps a command's name to the command, and imports the command's module on first use.

    So a command starts quickly, and a running agent doesn't keep the others in memory.
    """

    def __getitem__(self, name: str) -> Any:
        return getattr(import_module(f"{__name__}.{self.data[name]}"), name)


@click.group(
    commands=_Commands(_MODULES),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, message="rackbank %(version)s")
def rackbank() -> None:
    """Cluster-wide CPU shares, on real processes.

    \b
    Example:
      rackbank demo
    """


def main() -> None:
    """Runs the command line, and turns each expected error into one line and an exit code."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # It was closed.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115, PTH123
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names need not fit the terminal.
    try:
        code = rackbank.main(prog_name="rackbank", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        code = 2
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else "rackbank"
        code = _print_error(f"{' '.join(error.format_message().split())} See `{path} --help`.", 2)
    except RackbankError as error:
        code = _print_error(str(error), 2 if isinstance(error, BadInput) else 1)
    except click.Abort:
        code = _print_error("interrupted", 130)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        code = _print_error(f"{place}{os.strerror(error.errno) if error.errno else error}", 1)
    sys.exit(code)


def _print_error(message: str, code: int) -> int:
    click.echo(f"rackbank: {message}", err=True)
    return code
