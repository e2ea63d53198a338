"""`rackbank topology`, which draws the racks, or exports them for Slurm or Hadoop."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from rackbank.agents.locations import answers
from rackbank.clients.cli import options
from rackbank.clients.cli.locations import open_locations, select_option, source_options
from rackbank.clients.cli.output import counted, print_json, printable, warn
from rackbank.common.aliases import Json
from rackbank.topology.hostlist import compress_hostlist

if TYPE_CHECKING:
    from rackbank.clients import Topology


@click.group()
def topology() -> None:
    """Show the racks, from a file or the cluster, and hand them to Slurm or Hadoop."""


@topology.command()
@click.argument("file", required=False)
@options.topology_label_option
@select_option
@options.cluster_and_json
def show(as_json: bool, **source: Any) -> None:
    """Draw the tree in FILE, or the cluster's, with its managers marked.

    FILE is Slurm's topology.conf or topology.yaml, a Hadoop rack table, a Kubernetes node list, or
    a CSV of hosts and locations.

    \b
    Example:
      rackbank topology show /etc/slurm/topology.conf
    """
    locations = open_locations(source)
    tree, status = locations.topology(), locations._status()
    if source["file"] is None:
        warn(*tree.warnings)
    if as_json:
        print_json(answers.topology(tree, status))
        return
    click.echo("\n".join(_draw(tree, status)))
    machines = [host for host in tree.hosts.values() if not host.guest_of]
    racks = len({host.location for host in machines})
    click.echo(f"\n{counted(len(machines), 'node')} in {counted(racks, 'rack')}")


@topology.command()
@click.argument("file", required=False)
@click.option(
    "--format", "form", type=click.Choice(["slurm", "hadoop"]), default="slurm", show_default=True
)
@options.topology_label_option
@select_option
@options.cluster_option
def export(form: str, **source: Any) -> None:
    """Print FILE's tree, or the cluster's, as Slurm's topology.conf or Hadoop's rack table.

    \b
    Example:
      rackbank topology export > topology.conf
    """
    from rackbank.topology.export import as_hadoop, as_slurm

    tree = open_locations(source).topology()
    if form == "hadoop":
        from rackbank.topology.lookups import with_addresses

        tree = with_addresses(tree)
        warn(*tree.warnings)
    click.echo(as_slurm(tree) if form == "slurm" else as_hadoop(tree), nl=False)


@topology.command()
@click.argument("hosts", nargs=-1)
@source_options
def script(hosts: tuple[str, ...], **source: Any) -> None:
    """Print each host's rack, as a Hadoop topology script does.

    \b
    Example:
      rackbank topology script --topology racks.csv n1 10.0.0.7
    """
    from rackbank.topology.export import hadoop_racks
    from rackbank.topology.lookups import identify

    for rack in hadoop_racks(*identify(open_locations(source).topology(), hosts)):
        click.echo(rack)


def _draw(tree: "Topology", status: Json) -> Iterator[str]:
    """Draws a topology as lines of text, with each domain's manager and each member's state."""
    from rackbank.topology.export import domain_tree

    branches = domain_tree(tree)
    states = {member["name"]: member["state"] for member in status["members"]}
    managers = {each["domain"]: each["member"] for each in status["managers"]}
    guests: dict[str | None, list[str]] = {}
    for host in tree.hosts.values():
        guests.setdefault(host.guest_of, []).append(host.name)

    def leaves(machines: list[str]) -> Iterator[str]:
        by_state: dict[str, list[str]] = {"alive": []}
        for name in machines:
            by_state.setdefault(states.get(name, "alive"), []).append(name)
        for state, names in by_state.items():
            if hostlist := compress_hostlist(names, before_domains=True):
                yield hostlist if state == "alive" else f"{hostlist}  ({state})"
        for name in filter(guests.get, machines):
            yield f"{compress_hostlist(guests[name])}  (guests of {name})"

    def lines(domain: str, heading: str, indent: str) -> Iterator[str]:
        manager = managers.get(domain)
        yield printable(heading) + (f"  (managed by {manager})" if manager else "")
        children, machines = branches[domain]
        entries = [*leaves(machines), *children]
        for place, entry in enumerate(entries, 1):
            fork, stem = ("`-- ", "    ") if place == len(entries) else ("|-- ", "|   ")
            if entry.startswith("/"):
                yield from lines(entry, indent + fork + entry.rpartition("/")[2], indent + stem)
            else:
                yield indent + fork + entry

    return lines("/", "/", "")
