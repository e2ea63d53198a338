"""The commands of `rackbank dev` that rehearse faults."""

import signal
from typing import TYPE_CHECKING

import click

from rackbank.clients.cli import options
from rackbank.clients.cli.output import note
from rackbank.topology.text.inputs import listed

if TYPE_CHECKING:
    from rackbank.agents.dev.rehearsal import Rehearsal

_TARGETS = "TARGET is a hostlist, a domain such as /r1, or manager:DOMAIN."


def rehearsal(folder: str | None) -> "Rehearsal":
    from rackbank.agents.dev.cluster import DevCluster
    from rackbank.agents.dev.rehearsal import Rehearsal

    return Rehearsal(DevCluster(options.dev_folder(folder)))


@click.command(epilog=_TARGETS)
@click.argument("target")
@options.dev_folder_option
def kill(target: str, folder: str | None) -> None:
    """End members by SIGKILL. Their work runs on.

    \b
    Example:
      rackbank dev kill manager:/
    """
    note(f"Killed {listed(rehearsal(folder).end(target, signal.SIGKILL))}.")


@click.command(epilog=_TARGETS)
@click.argument("target")
@options.dev_folder_option
def stop(target: str, folder: str | None) -> None:
    """End members by SIGTERM, so that they hand over their seats. Their work runs on.

    \b
    Example:
      rackbank dev stop r1n1
    """
    note(f"Stopped {listed(rehearsal(folder).end(target, signal.SIGTERM))}.")


@click.command(epilog=_TARGETS)
@click.argument("target")
@click.option("--seconds", type=options.Number(0, 86400), default=5, show_default=True)
@options.dev_folder_option
def pause(target: str, seconds: float, folder: str | None) -> None:
    """Freeze members by SIGSTOP, and return once they run again.

    \b
    Example:
      rackbank dev pause manager:/r1 --seconds 3
    """
    note(f"Paused {listed(rehearsal(folder).pause(target, seconds))} for {seconds:g} s.")


@click.command(epilog=_TARGETS)
@click.argument("target")
@options.dev_folder_option
def partition(target: str, folder: str | None) -> None:
    """Cut members off from the rest, until `dev heal`.

    \b
    Example:
      rackbank dev partition /r2
    """
    note(f"Cut off {listed(rehearsal(folder).cut(target, both_ways=True))}.")


@click.command(epilog=_TARGETS)
@click.argument("target")
@click.option("--to", metavar="TARGET", help="Default: everyone else.")
@options.dev_folder_option
def cut(target: str, to: str | None, folder: str | None) -> None:
    """Drop what members send, but not what they are sent, until `dev heal`.

    \b
    Example:
      rackbank dev cut r1n2 --to manager:/r1
    """
    note(f"Dropping what {listed(rehearsal(folder).cut(target, to))} sends to {to or 'the rest'}.")


@click.command()
@click.argument("part", type=options.Number(0, 1))
@options.dev_folder_option
def loss(part: float, folder: str | None) -> None:
    """Drop this PART of all datagrams, until `dev heal`.

    \b
    Example:
      rackbank dev loss 0.1
    """
    rehearsal(folder).lose(part)


@click.command()
@options.dev_folder_option
def heal(folder: str | None) -> None:
    """End every partition, cut and loss.

    \b
    Example:
      rackbank dev heal
    """
    rehearsal(folder).heal()


COMMANDS = kill, stop, pause, partition, cut, loss, heal
