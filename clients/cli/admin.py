"""Commands that set up and maintain a cluster: `init`, `mode`, `drain`, `members` and `keys`.

`undrain` and the shells' `completion` are here too.
"""

import os
import shlex
from typing import Any

import click

from rackbank.agents import folders
from rackbank.clients.cli import options
from rackbank.clients.cli.output import format_modes, note, print_json, print_result, warn
from rackbank.clients.cluster import Cluster
from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput, listed
from rackbank.topology.address import DEFAULT_PORT, check_address

_MODES = "observe", "static", "banking"
_ADDRESS = options.Parsed("address", check_address)
_hostlists_argument = click.argument(
    "hostlists", metavar="HOSTLIST...", nargs=-1, required=True, shell_complete=options.member_names
)
_force_option = options.flag(
    "--force", help="Go on while members are away. They will need the new cluster key."
)


@click.command()
@options.folder_option(help="Where to write. Default: /etc/rackbank.")
@click.option("--seed", "seeds", multiple=True, type=_ADDRESS, help="A member to join through.")
@options.first_policy_option
@options.period_option
@click.option("--port", type=click.IntRange(1, 65535), default=DEFAULT_PORT, show_default=True)
@options.choice_option("--mode", _MODES, help="What nodes do until `rackbank mode` says otherwise.")
@options.json_option
def init(folder: str | None, policy_file: str | None, as_json: bool, **settings: Any) -> None:
    """Write a new cluster folder: keys, configuration and a first policy.

    For one machine, give only --policy, and then run `rackbank install`.

    \b
    Example:
      rackbank init --policy policy.toml
      rackbank init --cluster ./cluster --seed head1 --seed head2
    """
    from rackbank.agents.cluster_folder import POLICY, create_cluster_folder

    path = folders.chosen_cluster(folder) or folders.SYSTEM_CLUSTER
    if policy_file is None and os.access(path / POLICY, os.F_OK):
        policy_file = str(path / POLICY)
    made = create_cluster_folder(path, options.first_policy_text(policy_file), **settings)
    mode = settings["mode"]
    if as_json:
        print_json({"folder": str(path), "id": made.configuration.id, "mode": mode})
        return
    if path == folders.SYSTEM_CLUSTER and not settings["seeds"]:
        note(f"Wrote the policy and its keys to {path}. Next, start the agent: rackbank install")
        return
    join = "" if settings["seeds"] else " --join ADDRESS_OF_THE_FIRST"
    # Only this folder has the operator key. Its copy in /etc/rackbank can't sign.
    signing = "" if path == folders.SYSTEM_CLUSTER else f" --cluster {shlex.quote(str(path))}"
    apply = f"rackbank policy apply {shlex.quote(str(path / POLICY))}{signing}"
    note(
        f"Wrote cluster {made.configuration.id} to {path}. Next:\n"
        "  1. Copy it to /etc/rackbank on every machine, keeping modes, without operator/.\n"
        f"  2. On each, as root: rackbank agent --location /row/rack{join}\n"
        f"  3. Here, with an agent running: {apply}"
    )
    if mode == "observe":
        note(
            "  4. The mode is observe, so nodes measure and change nothing. Look at\n"
            "     `rackbank adopt plan` and `rackbank shares`, then: "
            f"rackbank mode banking{signing}"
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


def _mode_names(_context: click.Context, _parameter: click.Parameter, prefix: str) -> list[str]:
    return [mode for mode in _MODES if mode.startswith(prefix)]


@click.command()
@click.argument(
    "wanted", metavar="[observe|static|banking]", required=False, shell_complete=_mode_names
)
@options.member_option("--nodes", metavar="HOSTLIST", help="Only these. Default: every node.")
@options.cluster_and_json
def mode(wanted: str | None, nodes: str | None, folder: str | None, as_json: bool) -> None:
    """Show or set what nodes do with their weights.

    `observe` only measures, and puts back what was changed. `static` gives every node the same
    plain weights. `banking` steers them, so that cluster-wide totals match the policy. A `max`
    holds in the last two. The mode survives restarts.

    \b
    Example:
      rackbank mode banking --nodes n[001-010]
    """
    if wanted is None and nodes is not None:
        raise BadInput("--nodes needs a mode to set; `rackbank status` shows each node's")
    cluster = Cluster(folder)
    data = cluster.modes() if wanted is None else cluster.set_mode(wanted, nodes)
    warn(*data.get("warnings", ()))
    if as_json:
        print_json(data)
    elif wanted is None:
        click.echo(format_modes(data))
    else:
        click.echo(f"The mode is {'now' if data['changed'] else 'already'} {format_modes(data)}.")


@click.command()
@_hostlists_argument
@options.cluster_and_json
def drain(hostlists: tuple[str, ...], folder: str | None, as_json: bool) -> None:
    """Make members ready for maintenance.

    They refuse new work, hand their seats to others, and migrate their VMs away; this returns once
    they have. Other work there goes on, and is still governed. It lasts through restarts, until
    `undrain`.

    \b
    Example:
      rackbank drain n[007-008]
    """
    _print_drained(Cluster(folder).drain(*hostlists), as_json)


@click.command()
@_hostlists_argument
@options.cluster_and_json
def undrain(hostlists: tuple[str, ...], folder: str | None, as_json: bool) -> None:
    """Let drained members take work again.

    \b
    Example:
      rackbank undrain n[007-008]
    """
    _print_drained(Cluster(folder).undrain(*hostlists), as_json)


def _print_drained(data: Json, as_json: bool) -> None:
    warn(*data["warnings"])
    when = "now" if data["changed"] else "as before"
    print_result(data, f"Drained {when}: {data['drained'] or 'nobody'}.", as_json)


@click.group()
def members() -> None:
    """Tidy the list of members."""


@members.command()
@click.argument("targets", metavar="NAMES|DOMAIN...", nargs=-1, required=True)
@options.flag("--force", help="They are surely off: give up last copies, and go on without them.")
@options.cluster_and_json
def forget(targets: tuple[str, ...], force: bool, folder: str | None, as_json: bool) -> None:
    """Stop listing members that are dead or have left.

    NAMES is a hostlist. A domain stands for all in it that are gone, so / is every one. This
    returns once the jobs, VM records and CPU-hours that they stored have been copied to others. A
    member that is forgotten can still join again; to keep it out, rotate the cluster key.

    \b
    Example:
      rackbank members forget n[101-104]
    """
    cluster = Cluster(folder)
    data = (cluster.force_forget if force else cluster.forget)(*targets)
    warn(*data.get("warnings", ()))
    names = listed(data["forgotten"]) or "nobody, as nobody there is gone"
    print_result(data, f"Forgot {names}.", as_json)


@click.group()
def keys() -> None:
    """Replace the cluster key or the operator key, even a lost one."""


@keys.command()
@options.flag("--operator", help="Replace the operator key instead.")
@_force_option
@options.cluster_and_json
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
@options.flag("--force", help="Go on even though this folder has its key.")
@options.cluster_and_json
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
@options.cluster_and_json
def retire(force: bool, folder: str | None, as_json: bool) -> None:
    """End a rotation that was left open, so that only this folder's cluster key works.

    \b
    Example:
      rackbank keys retire
    """
    data = Cluster(folder).retire_keys(force=force)
    warn(*data["warnings"])
    print_result(data, f"Only cluster key {data['key']} works.", as_json)
