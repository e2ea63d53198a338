"""Commands that show the cluster's state: `status`, `shares`, `explain` and `events`."""

import contextlib
from collections import Counter
from datetime import datetime
from pathlib import Path

import click

from rackbank.agents.folders import read_configuration
from rackbank.clients.cli import class_rows, options, output
from rackbank.clients.cli.output import counted, note, print_json, print_table, printable, warn
from rackbank.clients.cluster import EVENTS_MAX, Cluster
from rackbank.common.aliases import Json
from rackbank.common.amounts import format_cpus, format_part
from rackbank.common.errors import BadInput, Failure, listed
from rackbank.topology.location import domains

_SHARE_COLUMNS = "TARGET", "USAGE", "DEMAND", "THROTTLED"
_BREAKDOWN_ROWS_MAX = 12
"""For each rack or node, once it has too many classes to show them all."""
_COUNTED_NODES_MAX = 200
"""Adding up the nodes' CPUs asks every manager, so `shares` does it only in a small cluster."""


@click.command()
@options.cluster_and_json
def status(folder: str | None, as_json: bool) -> None:
    """List the members, and the domains that each manages.

    \b
    Example:
      rackbank status
    """
    cluster = Cluster(folder)
    data = cluster.status()
    if as_json:
        print_json(data)
        return
    seats: dict[str, list[str]] = {}
    for manager in data["managers"]:
        seats.setdefault(manager["member"], []).append(manager["domain"])
    rows = [
        [
            member["name"],
            member["location"],
            "-" if member["manager_only"] else f"{round(member['cpus'], 3):g}",
            member["state"],
            member["address"],
            member["release"],
            _format_member_mode(member, data["mode"]),
            " ".join(seats.get(member["name"], ())),
        ]
        for member in data["members"]
    ]
    header = ["MEMBER", "LOCATION", "CPUS", "STATE", "ADDRESS", "RELEASE", "MODE", "MANAGES"]
    print_table(header, rows, "<<><<<<<")
    alive = sum(member["state"] == "alive" for member in data["members"])
    click.echo(
        f"\n{alive:,} of {counted(len(rows), 'member')} alive, "
        f"policy version {data['policy']['version']}, mode {data['mode']}"
    )
    for line in class_rows.describe_templates(data.get("templates", ())):
        click.echo(line)
    if all(member.get("mode") == "observe" for member in data["members"]):
        note(observe_mode_hint(cluster.folder))
    _print_status_warnings(data)


def observe_mode_hint(folder: Path) -> str:
    command = "rackbank mode banking [--nodes HOSTLIST]"
    if read_configuration(folder).get("from_chart"):
        command = "helm upgrade RELEASE CHART --reuse-values --set mode=banking"
    return f"Nothing is enforced yet. To begin: {command}"


def _print_status_warnings(data: Json) -> None:
    members, policy = data["members"], data["policy"]
    if data["unlisted"]:
        warn(f"{counted(data['unlisted'], 'more member')} can't be reached, nor named")
    for name, count in Counter(member["name"] for member in members).items():
        if count > 1:
            warn(f'{count} live members are called "{name}"; rename one')
    if failing := [member["name"] for member in members if member.get("disk_failing")]:
        warn(f"{listed(failing)} can't store what the operator signs; free or repair the disk")
    if conflicts := policy.get("conflicts"):
        warn(f"policy {listed(conflicts)} lost a conflict; settle it with `policy rollback`")
    if behind := [each["name"] for each in members if _has_old_policy(each, policy)]:
        warn(f"{listed(behind)} still obey an earlier policy; see their logs, or upgrade them")
    if data.get("keys", {}).get("rotating"):
        warn("an old cluster key still works; end the rotation with `rackbank keys retire`")
    for manager in data["managers"]:
        if "slowed" in manager:
            warn(_format_slowing(manager))
    if not any(manager["domain"] == "/" for manager in data["managers"]):
        warn("the root didn't answer, so members may be missing from this list")
    if dropped := data["asked"]["dropped"]:
        reasons = ", ".join(f"{number:,} {reason}" for reason, number in sorted(dropped.items()))
        note(f"{data['asked']['name']} has dropped traffic: {reasons}")
        if "other_cluster" in dropped:
            note("That may be a member with a retired cluster key; the log gives its address.")


def _format_slowing(manager: Json) -> str:
    every_s, bits_per_s = manager["slowed"]["every_s"], manager["slowed"]["bits_per_s"]
    why = f"carries about {bits_per_s / 1000:,.0f} kbit/s" if bits_per_s else "was losing reports"
    return (
        f"{manager['member']} has slowed the reports in {manager['domain']} to one every "
        f"{every_s:g} s, as its link {why}; shares follow load more slowly"
    )


def _format_member_mode(member: Json, default_mode: str) -> str:
    mode = "released" if member.get("released") else member.get("mode", default_mode)
    return ("-" if member["manager_only"] else mode) + (",drained" if member.get("drained") else "")


def _has_old_policy(member: Json, policy: Json) -> bool:
    versions = member.get("versions")
    return bool(member["state"] == "alive" and versions and versions["policy"] < policy["version"])


@click.command()
@options.member_option(
    "--of",
    "--rack",
    "--node",
    default="/",
    metavar="DOMAIN|NODE",
    help="A rack or row such as /dc1/r7, or a node. Default: the cluster.",
)
@click.option("--by", type=click.Choice(["rack", "node"]), help="Break them down.")
@options.flag("--all", "show_all", help="Give every class a row, however many there are.")
@options.cluster_and_json
def shares(of: str, by: str | None, show_all: bool, folder: str | None, as_json: bool) -> None:
    """Show each class's target, usage and demand.

    Figures are CPUs over the last period. THROTTLED is the seconds per second for which a `max`
    held the class back, summed over CPUs. In a rack or on a node, TARGET is the class's target
    for the cluster, spread by its demand. PAST USE is what `half_life` multiplies the share by,
    and LEFT is what remains under a `max_over`. Of many classes, only the busiest get rows.

    \b
    Example:
      rackbank shares --of /r1 --by node
    """
    cluster = Cluster(folder)
    data = cluster.breakdown(by, of) if by else cluster.shares(of)
    if as_json:
        print_json(data)
    elif by:
        _print_breakdown(data, show_all)
    else:
        _print_shares(data, _describe_capacity(cluster, data), show_all)
        if data["mode"] == "observe" and not data["nodes_by_mode"]:
            note(observe_mode_hint(cluster.folder))
    if data.get("unreached"):
        warn(f"the manager of {listed(data['unreached'])} didn't answer, so that is left out")


def format_unmanaged(data: Json) -> str:
    named = (f"{printable(e['name'])} {e['usage']:,.2f}" for e in data.get("unmanaged", ()))
    return ", ".join(named)


def _describe_capacity(cluster: Cluster, shares: Json) -> str:
    """The capacity, and why it is less than the nodes' CPUs, if it noticeably is."""
    capacity, of, cpus = shares["capacity"], shares.get("of", "/"), 0.0
    if 0 < shares.get("cluster_nodes", 0) <= _COUNTED_NODES_MAX:
        with contextlib.suppress(Failure):
            cpus = sum(
                each["cpus"]
                for each in cluster.status()["members"]
                if each["state"] == "alive" and of in (each["name"], *domains(each["location"]))
            )
    if cpus - capacity < max(0.01, 0.005 * cpus):
        return f"{capacity:,.2f} CPUs"
    return f"{capacity:,.2f} of {cpus:,.2f} CPUs (work in no class takes the rest)"


def _print_shares(data: Json, capacity_text: str, show_all: bool) -> None:
    capacity, titles = data["capacity"], class_rows.past_use_columns(data)
    tree = [*class_rows.tree_rows(data["classes"], show_all=show_all)]
    rows = [
        [
            "  " * depth + e["name"],
            *_share_cells(e, capacity),
            *class_rows.past_use_cells(e, titles),
        ]
        for depth, e in tree
    ]
    print_table(["CLASS", *_SHARE_COLUMNS, *titles], rows, "<>>>>" + ">" * len(titles))
    where = "" if data.get("of", "/") == "/" else f"{printable(data['of'])}: "
    click.echo(f"\n{where}capacity {capacity_text}, mode {output.format_modes(data)}")
    if unmanaged := format_unmanaged(data):
        click.echo(f"unmanaged, beside that: {unmanaged}")
    for line in class_rows.describe_templates(data.get("templates", ()), show_all=show_all):
        click.echo(line)
    if any("folded" in each for _, each in tree):
        note(f"--all lists each of the {len(data['classes']):,} classes.")


def _print_breakdown(data: Json, show_all: bool) -> None:
    rows = []
    for row in data["rows"]:
        classes = [
            {"name": name} | {key: row[key].get(name, 0.0) for key in class_rows.AMOUNTS}
            for name in sorted(row["usage"]) or ["-"]
        ]
        if not show_all and len(classes) > class_rows.UNFOLDED_MAX:
            busiest = class_rows.busiest_first(classes)
            classes = class_rows.flat_rows(busiest, _BREAKDOWN_ROWS_MAX, show_all=False)
        for each in classes:
            cells = _share_cells(each, row["capacity"])
            rows.append([row["name"], f"{row['capacity']:,.2f}", each["name"], *cells])
    print_table([data["by"].upper(), "CAPACITY", "CLASS", *_SHARE_COLUMNS], rows, "<><>>>>")


def _share_cells(each: Json, capacity: float) -> list[str]:
    amounts = each["target"], each["usage"]
    return [
        *(f"{format_cpus(cpus)} {format_part(cpus / (capacity or 1)):>6}" for cpus in amounts),
        format_cpus(each["demand"]),
        format_cpus(each["throttled"]) if each["throttled"] else "-",
    ]


@click.command()
@click.argument(
    "service_class", metavar="[CLASS]", required=False, shell_complete=options.class_names
)
@click.option("--at", metavar="TIME", help='A minute of the last week: 2h, or "yesterday 14:05".')
@click.option("--node", metavar="NAME", help="The node whose history to read.")
@options.cluster_and_json
def explain(
    service_class: str | None, at: str | None, node: str | None, folder: str | None, as_json: bool
) -> None:
    """Say what limits a class, and what would help. With no class, say why your own work is slow.

    With --node and --at, show who had that node's CPU then, and how long the class waited.

    \b
    Example:
      rackbank explain
      rackbank explain research
    """
    cluster = Cluster(folder)
    if at is None and node is None:
        data = cluster.explain_own() if service_class is None else cluster.explain(service_class)
    else:
        if service_class is None:
            own = cluster.explain_own()
            service_class, node = own["name"], node or own["node"]["name"]
        if service_class is None:
            raise BadInput("you are in no class; name one, as in `rackbank explain CLASS --at 2h`")
        data = cluster.explain_at(service_class, node, "now" if at is None else at)
    lines = data["text"].split("\n") if "in_class" in data else [data["text"]]
    output.print_result(data, "\n".join(map(printable, lines)), as_json)
    if not as_json and (at, node) != (None, None):
        _print_minute(data)


def _print_minute(data: Json) -> None:
    """Prints the table of `explain --at`. The class that was asked about always has a row."""
    leaves = [each | {"target": 0.0} for each in data["classes"]]
    shown = class_rows.flat_rows(leaves, class_rows.UNFOLDED_MAX, show_all=False)
    if own := [each for each in leaves if each["name"] == data["class"] and each not in shown]:
        leaves.remove(own[0])
        shown = own + class_rows.flat_rows(leaves, class_rows.UNFOLDED_MAX - 1, show_all=False)
    rows = [
        [
            each["name"],
            f"{each['usage']:.3f}",
            f"{each['demand']:.3f}",
            f"{each['weight']:.0%}" if each.get("weight") else "-",
            f"{each['waited']:.1f} s" if "waited" in each else "-",
        ]
        for each in shown
    ]
    for each in data["unmanaged"]:
        rows.append([f"(unmanaged) {each['name']}", f"{each['usage']:.3f}", "-", "-", "-"])
    if rows:
        click.echo()
        print_table(["CLASS", "USAGE", "DEMAND", "WEIGHT", "WAITED"], rows, "<>>>>")


@click.command()
@click.option("--since", metavar="TIME", help="Such as 2h, or yesterday 14:05.")
@click.option(
    "--limit",
    type=click.IntRange(1, EVENTS_MAX),
    help="The latest so many. Default: 50, or all since.",
)
@options.cluster_and_json
def events(since: str | None, limit: int | None, folder: str | None, as_json: bool) -> None:
    """List joins, deaths, takeovers, and changes of policy, mode and keys, with who made them.

    \b
    Example:
      rackbank events --since 2h
    """
    data = Cluster(folder).events(since, limit or (50 if since is None else EVENTS_MAX))
    if not data["whole"]:
        warn("the root didn't answer, so these are only the events that this member knows of")
    if as_json:
        print_json(data)
        return
    rows = [[format_event_time(e), e["kind"], e["by"], e["text"]] for e in data["events"]]
    print_table(["TIME", "KIND", "BY", "WHAT"], rows, "<<<<")


def format_event_time(event: Json) -> str:
    return f"{datetime.fromtimestamp(event['time']).astimezone():%Y-%m-%d %H:%M:%S %Z}"
