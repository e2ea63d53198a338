"""`rackbank init`."""

import os
from typing import Literal

import click

from rackbank.agents import folders
from rackbank.clients.cli import options
from rackbank.clients.cli.output import note, print_json
from rackbank.topology.address import DEFAULT_PORT, check_address


@click.command()
@click.option("--cluster", "folder", metavar="DIR", help="Where to write. Default: /etc/rackbank.")
@click.option(
    "--seed",
    "seeds",
    multiple=True,
    type=options.Parsed("address", check_address),
    help="A member to join through.",
)
@options.first_policy_option
@options.period_option
@click.option("--port", type=click.IntRange(1, 65535), default=DEFAULT_PORT, show_default=True)
@click.option(
    "--mode",
    type=click.Choice(["observe", "static", "banking"]),
    default="observe",
    show_default=True,
    help="What nodes do until `rackbank mode` says otherwise.",
)
@options.json_option
def init(
    folder: str | None,
    seeds: tuple[str, ...],
    policy_file: str | None,
    period_s: float,
    port: int,
    mode: Literal["observe", "static", "banking"],
    as_json: bool,
) -> None:
    """Write a new cluster folder: keys, configuration and a first policy.

    \b
    Example:
      rackbank init --cluster ./cluster --seed head1 --seed head2
    """
    from rackbank.agents.cluster_folder import POLICY, create_cluster_folder

    path = folders.chosen_cluster(folder) or folders.SYSTEM_CLUSTER
    if policy_file is None and os.access(path / POLICY, os.F_OK):
        policy_file = str(path / POLICY)
    made = create_cluster_folder(
        path, options.first_policy_text(policy_file), seeds, period_s, port, mode
    )
    if as_json:
        print_json({"folder": str(path), "id": made.configuration.id, "mode": mode})
        return
    join = "" if seeds else " --join ADDRESS_OF_THE_FIRST"
    note(
        f"Wrote cluster {made.configuration.id} to {path}. Next:\n"
        "  1. Copy it to /etc/rackbank on every machine, keeping modes, without operator/.\n"
        f"  2. On each, as root: rackbank agent --location /row/rack{join}\n"
        f"  3. Here, with an agent running: rackbank policy apply {path / POLICY}"
    )
    if mode == "observe":
        note(
            "  4. The mode is observe, so nodes measure and change nothing. Look at\n"
            "     `rackbank adopt plan` and `rackbank shares`, then: rackbank mode banking"
        )


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script by which a shell completes commands, flags, classes and nodes.

    \b
    Example:
      rackbank completion bash > /etc/bash_completion.d/rackbank
    """
    from click.shell_completion import get_completion_class

    kind = get_completion_class(shell)
    assert kind, "click knows each of the choices"
    click.echo(kind(context.find_root().command, {}, "rackbank", "_RACKBANK_COMPLETE").source())
