"""`rackbank status`."""

from collections import Counter

import click

from rackbank.clients.api import Cluster
from rackbank.clients.cli.options import cluster_option, json_option
from rackbank.clients.cli.output import OBSERVING, count, note, print_json, print_table, warn
from rackbank.common.aliases import Json
from rackbank.topology.text.inputs import listed


@click.command()
@cluster_option
@json_option
def status(folder: str | None, as_json: bool) -> None:
    """List the members, and the domains that each manages.

    \b
    Example:
      rackbank status
    """
    data = Cluster(folder).status()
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
    print_table(
        ["MEMBER", "LOCATION", "CPUS", "STATE", "ADDRESS", "RELEASE", "MODE", "MANAGES"],
        rows,
        "<<><<<<<",
    )
    alive = sum(member["state"] == "alive" for member in data["members"])
    click.echo(
        f"\n{alive:,} of {count(len(rows), 'member')} alive, "
        f"policy version {data['policy']['version']}, mode {data['mode']}"
    )
    if all(member.get("mode") == "observe" for member in data["members"]):
        note(OBSERVING)
    if data["unlisted"]:
        warn(f"{count(data['unlisted'], 'more member')} can't be reached, nor named")
    names = Counter(member["name"] for member in data["members"])
    warn(
        *(f'{n} live members are called "{name}"; rename one' for name, n in names.items() if n > 1)
    )
    if failing := [member["name"] for member in data["members"] if member.get("disk_failing")]:
        warn(f"{listed(failing)} can't store what the operator signs; free or mend the disk")
    if conflicts := data["policy"].get("conflicts"):
        warn(f"policy {listed(conflicts)} lost a conflict; settle it with `policy rollback`")
    if behind := [
        each["name"] for each in data["members"] if _has_old_policy(each, data["policy"])
    ]:
        warn(f"{listed(behind)} still obey an earlier policy; see their logs, or upgrade them")
    if data.get("keys", {}).get("rotating"):
        warn("an old cluster key still works; end the rotation with `rackbank keys retire`")
    if not any(manager["domain"] == "/" for manager in data["managers"]):
        warn("the root didn't answer, so members may be missing from this list")
    if dropped := data["asked"]["dropped"]:
        reasons = ", ".join(f"{number:,} {reason}" for reason, number in sorted(dropped.items()))
        note(f"{data['asked']['name']} has dropped traffic: {reasons}")
        if "other_cluster" in dropped:
            note("That may be a member with a retired cluster key; the log gives its address.")


def _format_member_mode(member: Json, default_mode: str) -> str:
    mode = "released" if member.get("released") else member.get("mode", default_mode)
    return ("-" if member["manager_only"] else mode) + (",drained" if member.get("drained") else "")


def _has_old_policy(member: Json, policy: Json) -> bool:
    versions = member.get("versions")
    return bool(member["state"] == "alive" and versions and versions["policy"] < policy["version"])
