"""The `rackbank` command.

Data goes to stdout, and all else to stderr. It exits with 0 on success, 1 when the operation
failed, and 2 for bad usage or a bad file. Each command imports what it needs when it runs.
"""

import io
import os
import sys
from collections import UserDict
from importlib import import_module
from typing import Any

import click

from rackbank import __version__
from rackbank.topology.text.inputs import BadInput, RackbankError

_HOMES = {
    "init": "operating.init.init",
    "agent": "operating.agent.agent",
    "doctor": "operating.doctor.doctor",
    "status": "looking.status.status",
    "shares": "looking.shares.shares",
    "top": "looking.top.top",
    "explain": "looking.explain.explain",
    "events": "looking.events.events",
    "usage": "looking.usage.usage",
    "mode": "operating.modes.mode",
    "drain": "operating.modes.drain",
    "undrain": "operating.modes.undrain",
    "exec": "work.entering.exec_in_class",
    "run": "work.submitting.run",
    "submit": "work.submitting.submit",
    "jobs": "work.listing.jobs",
    "wait": "work.following.wait",
    "logs": "work.following.logs",
    "cancel": "work.listing.cancel",
    "vm": "work.vms.vm",
    "policy": "policies.policy.policy",
    "adopt": "operating.adopt.adopt",
    "release": "operating.release.release",
    "uninstall": "operating.release.uninstall",
    "completion": "completion.completion",
    "members": "operating.members.members",
    "keys": "operating.keys.keys",
    "topology": "where.topology.topology",
    "distance": "where.distances.distance",
    "distances": "where.distances.distances",
    "nearest": "where.distances.nearest",
    "locate": "where.data.locate",
    "blocks": "where.data.blocks",
    "guests": "where.guests.guests",
    "watch": "where.watch.watch",
    "history": "policies.history.history",
    "sim": "trying.sim.sim",
    "dev": "trying.dev.dev",
    "demo": "trying.demo.demo",
}


class _Commands(UserDict[str, Any]):
    """Loads each on first use, so that an agent doesn't hold them all in memory."""

    def __getitem__(self, name: str) -> Any:
        module, _, attribute = self.data[name].rpartition(".")
        return getattr(import_module(f"{__name__}.{module}"), attribute)


@click.group(
    commands=_Commands(_HOMES),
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
        code = _complain(f"{' '.join(error.format_message().split())} See `{path} --help`.", 2)
    except RackbankError as error:
        code = _complain(str(error), 2 if isinstance(error, BadInput) else 1)
    except click.Abort:
        code = _complain("interrupted", 130)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        code = _complain(f"{place}{os.strerror(error.errno) if error.errno else error}", 1)
    sys.exit(code)


def _complain(message: str, code: int) -> int:
    click.echo(f"rackbank: {message}", err=True)
    return code
