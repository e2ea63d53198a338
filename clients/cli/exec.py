"""`rackbank exec`, which moves this process into a class and replaces it with a command."""

import errno
import os
import shutil
import signal

import click

from rackbank.clients.cli.options import class_option, cluster_option, member_names
from rackbank.clients.cluster import Cluster
from rackbank.common.errors import BadInput, Failure, quoted


@click.command(context_settings={"allow_interspersed_args": False})
@class_option
@click.option(
    "--node",
    metavar="NAME",
    help="Which node, if this machine runs several.",
    shell_complete=member_names,
)
@cluster_option
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def exec(
    service_class: str, node: str | None, folder: str | None, command: tuple[str, ...]
) -> None:
    """Become COMMAND, inside a class on this machine.

    The pid stays the same, and all that COMMAND starts is in the class too.

    \b
    Example:
      rackbank exec --class batch -- sha256sum /dev/zero
    """
    if (program := shutil.which(command[0])) is None:
        raise BadInput(f"{quoted(command[0])} is not a command; check its path and permissions")
    Cluster(folder).enter(service_class, node)
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(program, command)
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # A script without a #! line, which a shell would run.
            os.execv("/bin/sh", ["sh", program, *command[1:]])
        raise Failure(f"{program}: {error.strerror}; check it, and its #! line") from None
