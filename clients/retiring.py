"""The implementation of `members forget`, and of the part of `drain` that moves stored records."""

import json
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

from rackbank.agents.cluster_folder import ClusterFolder
from rackbank.agents.history import queries
from rackbank.agents.network.local_client import ask, ask_about_jobs, is_gone
from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput, Failure, listed
from rackbank.scheduling import JOBS_ARE_OFF
from rackbank.topology.hostlist import compress_hostlist, expand_hostlist
from rackbank.topology.location import domains, natural_sort_key, parse_location, parse_member_name

SUSPECT_PERIODS = 20
"""How long `forget` waits for a member that is suspect to turn out dead or alive."""
COPYING_IDLE_S = 30.0
"""The wait for records to be copied ends after this long without progress."""
_POLL_S = 0.1


def forget(folder: Path, targets: Collection[str], *, force: bool) -> Json:
    """Forgets members that are gone, and returns once what they stored has been copied again."""
    within = [parse_location(each) for each in targets if each.startswith("/")]
    hostlists = [each for each in targets if not each.startswith("/")]
    names = [parse_member_name(name) for each in hostlists for name in expand_hostlist(each)]
    if not (names or within):
        raise BadInput("name a member, a hostlist or a domain; / is everyone that is gone")
    status, selected = _await_suspects(folder, names, within)
    is_listed = {each["name"] for each in status["members"]}
    known, unlisted = [n for n in names if n in is_listed], [n for n in names if n not in is_listed]
    # The names of a rack's members can be lost with its managers, but stored hours have them.
    stored = _review_hours(folder, unlisted, []).get("stored", ()) if unlisted else ()
    refused = [name for name in unlisted if not (name in stored or status["unlisted"])]
    refused = [name for name in refused if not _review_replicas(folder, [name], []).get("stranded")]
    refused += [each["name"] for each in selected if each["name"] in known and not is_gone(each)]
    ask(folder, "ForgetMembers", names=refused)  # It says why not, or that this user may not.
    gone = [each["name"] for each in selected if is_gone(each)] + unlisted
    warnings: list[str] = []
    only_there = _review_replicas(folder, gone, []).get("only_there")
    if only_there and not force:
        raise Failure(
            f"the last copy of {listed(only_there)} is on {compress_hostlist(gone)}; start that "
            "member and drain it first, after cancelling any job that has no master, or use "
            "--force to give the copy up"
        )
    hours = _review_hours(folder, gone, warnings)
    if lost := hours.get("lost"):
        unasked = f" (though {listed(hours['unasked'])} didn't say)" if hours["unasked"] else ""
        warnings.append(
            f"no member has a copy of the CPU-hours of {compress_hostlist(lost)}{unasked}, so "
            "`usage` lists a gap; if a node's disk is intact, start its agent again to keep them"
        )
    result: Json = ask(folder, "ForgetMembers", names=known, domains=within)
    result["forgotten"] = sorted({*result["forgotten"], *unlisted}, key=natural_sort_key)
    # A member that is only silent may be running beyond a partition, and be told the same there.
    stopped = gone if force else [each["name"] for each in selected if each["state"] == "left"]
    found = _await_copies(folder, result["forgotten"], warnings, forget=True, stopped=stopped)
    if stranded := found.get("stranded"):
        warnings.append(
            f"most replicas of {listed(stranded)} are gone; start one of them again, or else "
            "`cancel` a job, and `vm start --force` or `vm destroy --force` a VM; if it had "
            "just two, make sure that the other is off, and forget it again with --force"
        )
    return result | ({"warnings": warnings} if warnings else {})


def evacuate(folder: Path, drained: Collection[str]) -> list[str]:
    """Waits until stopping the drained members would strand nothing. Returns any warnings."""
    warnings: list[str] = []
    _review_hours(folder, [], warnings)
    _await_copies(folder, drained, warnings)
    return warnings


def _await_suspects(folder: Path, names: list[str], within: list[str]) -> tuple[Json, list[Json]]:
    """Waits until no named member is suspect. Returns the status, and those members."""
    period_s = ClusterFolder.open(folder).configuration.period
    deadline, wanted = time.monotonic() + SUSPECT_PERIODS * period_s, {*names, *within}
    while True:
        status = ask(folder, "GetStatus")
        members = status["members"]
        selected = [
            m for m in members if not wanted.isdisjoint((m["name"], *domains(m["location"])))
        ]
        has_root = any(each["domain"] == "/" for each in status["managers"])
        is_clear = has_root and all(each["state"] != "suspect" for each in selected)
        if is_clear or time.monotonic() > deadline:
            return status, selected
        time.sleep(period_s / 2)


def _review_hours(folder: Path, forgotten: list[str], warnings: list[str]) -> Json:
    """Has the local agent repair the copies of nodes' hours now, and returns its findings.

    They are empty if this user or this agent can't do that. The root then does it later.
    """
    try:
        query = queries.encode_query(queries.ReviewHours(forgotten))
        (reply,) = ask(folder, "Canvass", inquiry=query)["replies"]
    except Failure:
        return {}
    found: Json = json.loads(reply.get("json", "{}"))
    if uncopied := found.get("uncopied"):
        warnings.append(
            f"the CPU-hours of {compress_hostlist(uncopied)} couldn't be copied again; check the "
            "members' disks before you stop another one"
        )
    return found


def _review_replicas(
    folder: Path, names: Collection[str], warnings: list[str], **fields: Any
) -> Json:
    try:
        return ask_about_jobs(folder, "ReviewMembers", names=[*names], **fields)
    except Failure as error:
        # An agent of release 0.5 can't move replicas, and says to upgrade it.
        if str(error) != JOBS_ARE_OFF and not str(error).endswith("upgrade it"):
            warnings.append(f"the replicas of jobs and VMs couldn't be checked: {error}")
        return {}


def _await_copies(folder: Path, names: Collection[str], warnings: list[str], **fields: Any) -> Json:
    """Waits until the jobs and VMs that these members store have their new replicas."""
    least, deadline = None, 0.0
    while True:
        found = _review_replicas(folder, names, warnings, **fields)
        if not (left := found.get("unsettled")):
            return found
        if least is None or left < least:
            least, deadline = left, time.monotonic() + COPYING_IDLE_S
        if time.monotonic() > deadline:
            warnings.append(f"jobs and VMs that haven't got their new replicas yet: {left:,}")
            return found
        time.sleep(_POLL_S)
