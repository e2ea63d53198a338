"""The `rackbank` command: its table of subcommands, and its handling of errors.

Data goes to stdout, and everything else to stderr. The exit code is 0 on success, 1 when the
operation failed, and 2 for bad usage or a bad file.

To add a command, write a click command of that name in one of this package's modules, and list it
in `_MODULES`. `--help` loads every module, and a command loads all of its own, so import anything
slow inside the command's function.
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

_MODULES = {
    "init": "rackbank.clients.cli.admin",
    "agent": "rackbank.clients.cli.agent",
    "doctor": "rackbank.clients.cli.doctor",
    "status": "rackbank.clients.cli.status",
    "shares": "rackbank.clients.cli.status",
    "top": "rackbank.clients.cli.top",
    "explain": "rackbank.clients.cli.status",
    "events": "rackbank.clients.cli.status",
    "usage": "rackbank.clients.cli.history",
    "mode": "rackbank.clients.cli.admin",
    "drain": "rackbank.clients.cli.admin",
    "undrain": "rackbank.clients.cli.admin",
    "exec": "rackbank.clients.cli.exec",
    "run": "rackbank.clients.cli.jobs",
    "submit": "rackbank.clients.cli.jobs",
    "jobs": "rackbank.clients.cli.jobs",
    "wait": "rackbank.clients.cli.jobs",
    "logs": "rackbank.clients.cli.jobs",
    "cancel": "rackbank.clients.cli.jobs",
    "vm": "rackbank.clients.cli.vms",
    "policy": "rackbank.clients.cli.policy",
    "adopt": "rackbank.clients.cli.adoption",
    "release": "rackbank.clients.cli.adoption",
    "uninstall": "rackbank.clients.cli.adoption",
    "completion": "rackbank.clients.cli.admin",
    "members": "rackbank.clients.cli.admin",
    "keys": "rackbank.clients.cli.admin",
    "topology": "rackbank.clients.cli.topology",
    "distance": "rackbank.clients.cli.locations",
    "distances": "rackbank.clients.cli.locations",
    "nearest": "rackbank.clients.cli.locations",
    "locate": "rackbank.clients.cli.locations",
    "blocks": "rackbank.clients.cli.locations",
    "guests": "rackbank.clients.cli.locations",
    "watch": "rackbank.clients.cli.locations",
    "history": "rackbank.clients.cli.history",
    "sim": "rackbank.clients.cli.sim",
    "dev": "rackbank.clients.cli.dev",
    "demo": "rackbank.clients.cli.dev",
}


class _Commands(UserDict[str, Any]):
    """Maps a command's name to the command, and imports the command's module on first use.

    So a command starts quickly, and a running agent doesn't keep the others in memory.
    """

    def __getitem__(self, name: str) -> Any:
        return getattr(import_module(self.data[name]), name)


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
