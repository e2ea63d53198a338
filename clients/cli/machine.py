"""Commands about this machine: `exec`, `adopt plan`, `release`, `install` and `uninstall`."""

import errno
import os
from collections import defaultdict
from pathlib import Path

import click

from rackbank.agents.folders import SYSTEM_CLUSTER, chosen_cluster, find_cluster
from rackbank.clients.cli import options
from rackbank.clients.cli.class_rows import IDLE_CPUS
from rackbank.clients.cli.output import note, print_json, print_result, print_table, warn
from rackbank.clients.cluster import Cluster
from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput, Failure, quoted
from rackbank.topology.address import check_address

IDLE_ROWS_MAX = 5
"""More idle instances of one template on a node than this share a row."""

_state_option = click.option(
    "--state",
    type=click.Path(path_type=Path, resolve_path=True),
    metavar="DIR",
    help="The agent's state folder. Default: /var/lib/rackbank.",
)


@click.command(context_settings={"allow_interspersed_args": False})
@options.class_option
@options.member_option("--node", metavar="NAME", help="Which node, if this machine runs several.")
@options.cluster_option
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
    import shutil
    import signal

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


@click.group()
def adopt() -> None:
    """See which existing work the policy takes on."""


@adopt.command()
@click.argument("file", required=False)
@options.member_option(
    "--nodes", metavar="HOSTLIST", help="Ask these nodes, or '*' for all. Default: this one."
)
@click.option("--under", type=options.CGROUP, help="Look only beneath this cgroup.")
@click.option("--all", "with_idle", is_flag=True, help="List idle instances one by one too.")
@options.cluster_and_json
def plan(
    file: str | None,
    nodes: str | None,
    under: str | None,
    with_idle: bool,
    folder: str | None,
    as_json: bool,
) -> None:
    """List each unit's class, and what can't be governed and why. It changes nothing.

    It goes by the policy in force, or by FILE, which needs no cluster.

    \b
    Example:
      rackbank adopt plan policy.toml
    """
    data = Cluster(folder).adoption_plan(file, nodes, under)
    warn(*data["warnings"])
    if as_json:
        print_json(data)
        return
    units = data["units"] if with_idle else _fold_idle(data["units"])
    units = sorted(units, key=lambda unit: (unit["class"] is None, unit["class"] or ""))
    first = 0 if nodes else 1
    rows = [_unit_row(unit)[first:] for unit in units]
    print_table(["NODE", "CLASS", "CPUS", "CGROUP", "WHY"][first:], rows, "<<><<"[first:])


def _fold_idle(units: list[Json]) -> list[Json]:
    """The units, with one row for the many idle instances that an entry finds on a node."""
    kept, idle = [], defaultdict(list)
    for unit in units:
        if unit.get("template") and (unit["usage"] or 0.0) < IDLE_CPUS:
            idle[unit["node"], unit["template"], unit["reason"]].append(unit)
        else:
            kept.append(unit)
    for (_, template, _), alike in idle.items():
        if len(alike) <= IDLE_ROWS_MAX:
            kept += alike
        else:
            usage = sum(unit["usage"] or 0.0 for unit in alike)
            label = f"({len(alike):,} idle; --all lists them)"
            kept.append(alike[0] | {"class": template, "usage": usage, "cgroup": label})
    return kept


def _unit_row(unit: Json) -> list[str]:
    usage = "-" if unit["usage"] is None else f"{unit['usage']:.2f}"
    name, reason = unit["cgroup"], unit["reason"]
    if unit.get("request") is not None and name.startswith("/"):  # A pod's path tells little.
        name = unit["name"]
    if unit.get("held_by_request"):
        reason += f"; its request of {unit['request']:g} CPUs decides what it gets"
    return [unit["node"], unit["class"] or "(unmanaged)", usage, name, reason]


@click.command()
@options.flag("--undo", help="Let the agent govern this node again.")
@options.flag("--plain", help="Leave plain weights, for an agent that has ended.")
@_state_option
@click.option("--node", metavar="NAME", help="One member of a dev cluster. Default: all.")
@options.cluster_and_json
def release(
    undo: bool, plain: bool, state: Path | None, node: str | None, folder: str | None, as_json: bool
) -> None:
    """Put back this node's original weights and quotas, and hold until undone.

    Run it as root on the node. It needs no agent, key or network, and kills nothing. The hold
    lasts through restarts and reboots. For every node at once, use `rackbank mode observe`.

    \b
    Example:
      rackbank release
    """
    from rackbank.clients import release as node_release

    if undo and plain:
        raise BadInput("--undo and --plain are different things; give one")
    cluster = find_cluster(folder)
    states = node_release.find_state_folders(cluster, state, node)
    nodes = "this node" if len(states) == 1 else "each node"
    if undo:
        data = node_release.undo_release(states)
        text = f"The agent may govern {nodes} again." if data["changed"] else "It wasn't released."
    elif plain:
        data = node_release.set_plain_weights(states, cluster)
        text = f"{nodes.capitalize()} has {'plain' if data['plain'] else 'its original'} weights."
    else:
        data = node_release.release(states)
        until = "until `rackbank release --undo`"
        text = f"{nodes.capitalize()} has its original weights and quotas, {until}."
    print_result(data, text, as_json)


@click.command()
@click.option(
    "--seed",
    "seeds",
    multiple=True,
    type=options.Parsed("address", check_address),
    help="A machine of the cluster. These replace the seeds in cluster.toml.",
)
@options.cluster_and_json
def install(seeds: tuple[str, ...], folder: str | None, as_json: bool) -> None:
    """Run the agent as a systemd service, now and at every boot, and give all users the command.

    Run it as root, after `init`, and again after an upgrade. Without seeds, the machine is on its
    own, and the agent listens only on loopback. `uninstall` undoes it.

    \b
    Example:
      rackbank install
    """
    from rackbank.clients.cli.doctor import member_of_unit
    from rackbank.clients.install import install as install_agent

    if (chosen := chosen_cluster(folder)) not in (None, SYSTEM_CLUSTER):
        raise BadInput(
            f"the service reads {SYSTEM_CLUSTER}, and not {chosen}; copy the folder there, and "
            "leave out --cluster and $RACKBANK_CLUSTER"
        )
    data = install_agent(member_of_unit(), seeds)
    if as_json:
        print_json(data)
        return
    reach = "for this machine alone" if data["standalone"] else f"on {data['address']}"
    click.echo(f"{data['unit']} is running {reach}, in mode {data['mode']}.")
    if data["released"]:
        note("This node is released. To enforce shares again: rackbank release --undo")
    elif data["mode"] == "observe":
        note("It only measures so far. To enforce the shares: rackbank mode banking")


@click.command()
@_state_option
@options.cluster_and_json
def uninstall(state: Path | None, folder: str | None, as_json: bool) -> None:
    """Release this node, stop its agent, and remove the units and all that `install` added.

    It kills no work. The cluster folder, the state folder and a program that you installed stay.
    So does the hold, until `rackbank install` or `rackbank release --undo`.

    \b
    Example:
      rackbank uninstall
    """
    from rackbank.clients import release as node_release

    data = node_release.uninstall(find_cluster(folder), state)
    if as_json:
        print_json(data)
        return
    click.echo("Every weight and quota is as it was, and the agent has stopped.")
    if data["removed"]:
        click.echo(f"Removed {', '.join(data['removed'])}.")
    if data["kept"]:
        note(f"Kept, for you to remove: {', '.join(data['kept'])}")
