"""Checks of the member's place in the cluster, and of whether it does its work."""

from rackbank import __version__
from rackbank.agents.adoption.hold import Hold
from rackbank.agents.daemon.locating import look_up
from rackbank.agents.doctor.findings import Finding, failed, ok, warning
from rackbank.agents.doctor.subject import Subject
from rackbank.topology.location import DEFAULT_LOCATION
from rackbank.topology.readers import read_topology


def location(subject: Subject) -> Finding:
    wanted = subject.location
    if subject.topology:
        topology = read_topology(subject.topology, subject.labels)
        host, tried = look_up(topology, subject.name, subject.own_address)
        if host is None:
            return (warning if wanted else failed)(
                f"{subject.topology} doesn't list this machine, as {' or '.join(tried)}",
                "add it there" + ("" if wanted else ", or give --location"),
            )
        wanted = host.location
    actual = subject.running["location"] if subject.running else wanted or DEFAULT_LOCATION
    if wanted and actual != wanted:
        return warning(f"the agent runs at {actual}, and not at {wanted}", "restart it")
    if actual == DEFAULT_LOCATION:
        return warning(
            f"{actual}, which it shares with every machine that has none",
            "give --location or --topology, so that managers follow the racks",
        )
    return ok(actual)


def agent(subject: Subject) -> Finding:
    unit = "rackbank-manager" if subject.manager_only else "rackbank-agent"
    if subject.greeting is None:
        return warning(
            "none answers on this machine",
            f"run `systemctl start {unit}`; if it stops again, see `journalctl -u {unit}`",
        )
    name, running = subject.greeting["name"], subject.running
    if not subject.greeting["in_tree"] or running is None:
        return failed(
            f"{name} runs, but is not in the tree",
            f"give it a few seconds, then see `journalctl -u {unit}`",
        )
    if running["disk_failing"]:
        return failed(f"{name} can't store what the operator signs", "free or mend its disk")
    if running["release"] != __version__:
        return warning(
            f"{name} runs release {running['release']}, but {__version__} is installed",
            f"run `systemctl restart {unit}`",
        )
    alive = sum(each["state"] == "alive" for each in subject.status["members"])
    return ok(f"{name} is in a tree of {alive:,} alive")


def mode(subject: Subject) -> Finding | None:
    if not (running := subject.running):
        return None
    name = running["name"]
    in_force = running["mode"]
    if running.get("drained"):
        return warning(
            f"{in_force}, but drained, so it refuses new work", f"run `rackbank undrain {name}`"
        )
    if in_force == "observe":
        return warning(
            "observe, so nothing is enforced here",
            "when you are ready, run `rackbank mode banking` where the operator key is",
        )
    return ok(in_force)


def release(subject: Subject) -> Finding:
    if Hold(subject.state).is_on() or (subject.running or {}).get("released"):
        return warning(
            "this node is released, so its weights are left alone in every mode",
            "when you are ready, run `rackbank release --undo` here",
        )
    return ok("this node isn't released")


def health(subject: Subject) -> Finding | None:
    """Only an agent with jobs on checks it."""
    if not subject.greeting or (fault := subject.greeting.get("fault")) is None:
        return None
    if fault:
        return warning(
            f"this node takes no new leases, as {fault}",
            "mend that; the agent looks again every few seconds",
        )
    return ok("this node is fit for jobs")
