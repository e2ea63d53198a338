"""`rackbank keys`."""

import click

from rackbank.clients.api import Cluster
from rackbank.clients.cli.options import cluster_option, json_option
from rackbank.clients.cli.output import note, print_json, print_result, warn

_force_option = click.option(
    "--force",
    is_flag=True,
    help="Go on while members are away. They will need the new cluster key.",
)


@click.group()
def keys() -> None:
    """Replace the cluster key or the operator key, even a lost one."""


@keys.command()
@click.option("--operator", is_flag=True, help="Replace the operator key instead.")
@_force_option
@cluster_option
@json_option
def rotate(operator: bool, force: bool, folder: str | None, as_json: bool) -> None:
    """Replace the cluster key, with no restart and no gap.

    Members get the new key from each other, and this cluster folder is updated. While some are
    dead or have left, the old key goes on working, so that they can come back.

    \b
    Example:
      rackbank keys rotate
    """
    cluster = Cluster(folder)
    data = (cluster.rotate_operator_key if operator else cluster.rotate_key)(force=force)
    warn(*data["warnings"])
    if as_json:
        print_json(data)
    elif operator:
        click.echo("The operator key is replaced, and the old one can sign nothing more.")
        note(f"Back up {cluster.folder / 'operator'}, and give new members operator-keys.json.")
    else:
        old = ", and the old one is retired" if data["retired"] else ""
        click.echo(f"Cluster key {data['key']} is in use{old}.")
        note(f"Copy {cluster.folder / 'cluster.key'} to every machine, and to your backup.")


@keys.command()
@click.option("--force", is_flag=True, help="Go on even though this folder has its key.")
@cluster_option
@json_option
def recover(force: bool, folder: str | None, as_json: bool) -> None:
    """Make a new operator key, when the old one is lost.

    Run it on a member, in a copy of the cluster folder. The policy, its history and the mode are
    signed anew. Then put the folder on every machine, and restart the agents; no work stops.

    \b
    Example:
      rackbank keys recover --cluster ./cluster
    """
    cluster = Cluster(folder)
    data = cluster.recover_operator_key(force=force)
    if as_json:
        print_json(data)
        return
    click.echo(f"A new operator key has signed the policy in force, as version {data['version']}.")
    note(
        f"Next:\n  1. Back up {cluster.folder / 'operator'}.\n"
        "  2. Copy the rest of the folder to every machine, and delete operator-keys.json there.\n"
        "  3. Restart the agents, a few at a time. `rackbank status` names those that remain."
    )


@keys.command()
@_force_option
@cluster_option
@json_option
def retire(force: bool, folder: str | None, as_json: bool) -> None:
    """End a rotation that was left open, so that only this folder's cluster key works.

    \b
    Example:
      rackbank keys retire
    """
    data = Cluster(folder).retire_keys(force=force)
    warn(*data["warnings"])
    print_result(data, f"Only cluster key {data['key']} works.", as_json)
