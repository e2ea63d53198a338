"""`rackbank completion`, and the words that it gets from the cluster."""

import click
from click.shell_completion import get_completion_class

from rackbank.clients.api import Cluster
from rackbank.topology.text.inputs import RackbankError


def class_names(context: click.Context, _parameter: click.Parameter, begun: str) -> list[str]:
    return _names(context, "shares", "classes", begun)


def member_names(context: click.Context, _parameter: click.Parameter, begun: str) -> list[str]:
    return _names(context, "status", "members", begun)


class_option = click.option(
    "--class",
    "service_class",
    required=True,
    metavar="CLASS",
    help="A leaf class.",
    shell_complete=class_names,
)


def _names(context: click.Context, question: str, key: str, begun: str) -> list[str]:
    try:
        rows = getattr(Cluster(context.params.get("folder")), question)()[key]
    except RackbankError:
        return []
    return [row["name"] for row in rows if row["name"].startswith(begun)]


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script by which a shell completes commands, flags, classes and nodes.

    \b
    Example:
      rackbank completion bash > /etc/bash_completion.d/rackbank
    """
    kind = get_completion_class(shell)
    assert kind, "click knows each of the choices"
    click.echo(kind(context.find_root().command, {}, "rackbank", "_RACKBANK_COMPLETE").source())
