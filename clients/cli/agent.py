"""`rackbank agent`, which checks its flags and runs the daemon in `agents/daemon/`.

This module stays loaded in every running agent, so it holds no other command.
"""

import re
import socket
from pathlib import Path
from typing import Any

import click

from rackbank.agents import folders
from rackbank.agents.imports import import_libraries_sparingly
from rackbank.clients.cli import options
from rackbank.common.errors import BadInput, quoted
from rackbank.scheduling.limits import LABELS_MAX
from rackbank.topology.address import check_address, parse_listen_address
from rackbank.topology.hostlist import expand_hostlist
from rackbank.topology.location import DEFAULT_LOCATION, parse_location, parse_member_name

_ADDRESS = options.Parsed("address", check_address)


def _node_name(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9.-]{0,252}", text):
        raise BadInput(f"{quoted(text)} won't do; write it as `kubectl get nodes` does")
    return text


@click.command()
@click.option("--name", type=options.Parsed("name", parse_member_name), help="Default: the host's.")
@click.option(
    "--location",
    type=options.Parsed("path", parse_location),
    help=f"Where this machine stands, such as /dc1/row2/rack7. Default: {DEFAULT_LOCATION}.",
)
@options.file_option("--topology", help="Look the location up here; --location is for if it isn't.")
@options.topology_label_option
@click.option("--join", multiple=True, type=_ADDRESS, help="Any live member, beside the seeds.")
@options.flag("--manager-only", help="Manage, but share no CPUs.")
@click.option(
    "--address", type=_ADDRESS, help="HOST[:PORT] to listen on. Default: the one facing the seeds."
)
@click.option("--port", type=click.IntRange(1, 65535), help="Its own. Default: the cluster's.")
@options.cluster_option
@click.option("--state", metavar="DIR", default=str(folders.SYSTEM_STATE), show_default=True)
@click.option(
    "--cgroup", type=options.CGROUP, help="A delegated cgroup to work beneath, such as /pool."
)
@click.option(
    "--adopt-under", type=options.CGROUP, help="Adopt only beneath this cgroup. Default: /."
)
@options.flag("--no-adopt", help="Govern only what `exec` starts.")
@options.cpus_option(help="Hold all work to this many CPUs.")
@click.option("--pin", metavar="LIST", help="Run work only on these CPUs, such as 0-3,8.")
@options.pressure_option
@click.option(
    "--memory", type=options.SIZE, help="For leases. Default: 90% of the machine's, or of its part."
)
@click.option(
    "--cache-size",
    type=options.SIZE,
    help="For copies of tasks' inputs. Default: a tenth of the state folder's disk.",
)
@click.option(
    "--node-label",
    "node_labels",
    multiple=True,
    type=options.LABEL,
    help="What jobs may ask for by --label, such as gpu.",
)
@click.option(
    "--health-check",
    type=click.Path(exists=True, dir_okay=False, executable=True, path_type=Path),
    metavar="PROGRAM",
    help="Run it every few seconds; while it fails, take no new leases.",
)
@click.option(
    "--notice-user", metavar="USER", help="Who runs the policy's notice command. Default: nobody."
)
@click.option(
    "--kubeconfig",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    metavar="FILE",
    help="For reading this node's pods. Default: the kubelet's.",
)
@click.option(
    "--kubernetes-node",
    type=options.Parsed("name", _node_name),
    help="This node's name there. Default: that in the kubelet's certificate, or the host's.",
)
@click.option("--chart", type=click.Path(path_type=Path), hidden=True)
@click.option("--dev-uid", type=click.IntRange(0), hidden=True)
@click.option(
    "--http",
    type=options.Parsed("address", parse_listen_address),
    metavar="[HOST:]PORT",
    help="Serve metrics, health checks, a JSON API and a page. HOST is 127.0.0.1 by default.",
)
@options.file_option(
    "--http-token-file", help="Ask HTTP clients for this token. Needed off loopback."
)
@options.flag("--log-json", help="Log JSON lines.")
@click.option(
    "--signals", type=click.Choice(["never", "fallback", "always"]), default="never", hidden=True
)
def agent(folder: str | None, log_json: bool, **flags: Any) -> None:
    """Run a member, until SIGTERM. Its work goes on running after it stops.

    \b
    Example:
      rackbank agent --location /dc1/rack7 --join head1
    """
    _check_combination(flags)
    import_libraries_sparingly()
    from rackbank.agents.daemon.options import AgentOptions
    from rackbank.agents.daemon.startup import run_agent
    from rackbank.agents.logs import configure_logging

    configure_logging(as_json=log_json)
    # A flag that isn't converted here goes to the field of AgentOptions that has its name.
    flags["cluster"] = folders.find_cluster(folder)
    flags["state"] = Path(flags["state"]).absolute()
    flags["name"] = flags["name"] or parse_member_name(socket.gethostname())
    flags["pinned"] = None if (pin := flags.pop("pin")) is None else _cpu_ids(pin)
    flags["use_pressure"] = not flags.pop("no_pressure")
    flags["node_labels"] = tuple(sorted(set(flags["node_labels"])))
    for name in ("health_check", "kubeconfig"):
        flags[name] = flags[name] and flags[name].absolute()
    for name in ("topology", "http_token_file"):
        flags[name] = None if flags[name] is None else Path(flags[name])
    run_agent(AgentOptions(**flags))


def _check_combination(flags: dict[str, Any]) -> None:
    if flags["adopt_under"] and (flags["no_adopt"] or flags["manager_only"]):
        raise BadInput("--adopt-under goes with neither --no-adopt nor --manager-only; drop one")
    if flags["manager_only"] and (flags["cgroup"] or flags["cpus"] or flags["pin"]):
        raise BadInput("--manager-only shares no CPUs; leave out --cgroup, --cpus and --pin")
    if flags["manager_only"] and (flags["memory"] or flags["node_labels"]):
        raise BadInput("--manager-only runs no tasks; leave out --memory and --node-label")
    if len(flags["node_labels"]) > LABELS_MAX:
        raise BadInput(f"--node-label: a node may have {LABELS_MAX}; leave some out")
    if flags["http_token_file"] is not None and not flags["http"]:
        raise BadInput("--http-token-file goes with --http; add that, or drop this")


def _cpu_ids(text: str) -> frozenset[int]:
    """Parses the list of `--pin`, such as 0-3,8."""
    from rackbank.agents.cgroups.cpus import NodeCpus

    allowed = NodeCpus().usable()
    try:
        wanted = frozenset(map(int, expand_hostlist(f"[{text}]")))
    except (BadInput, ValueError):
        wanted = frozenset()
    if not wanted or not wanted <= allowed:
        raise BadInput(
            f"--pin: {quoted(text)} won't do; list some of this machine's CPUs, "
            f"which run from {min(allowed)} to {max(allowed)}"
        )
    return wanted
