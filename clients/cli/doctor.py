"""`rackbank doctor`, which runs the checks in `agents/doctor/` with the flags of `agent`."""

import socket
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rackbank.agents import folders
from rackbank.agents.doctor import CHECKS
from rackbank.clients.cli import options
from rackbank.clients.cli.agent import agent
from rackbank.clients.cli.output import print_json, print_table
from rackbank.common.errors import BadInput, Failure, listed
from rackbank.common.serialization import as_dict
from rackbank.topology.location import parse_member_name

if TYPE_CHECKING:
    from rackbank.agents.doctor.probes import CheckedMember


@click.command(params=[*agent.params])
@click.option(
    "--skip", "skipped", multiple=True, type=click.Choice(CHECKS), metavar="CHECK", help="Omit one."
)
@options.json_option
@click.pass_context
def doctor(ctx: click.Context, /, skipped: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Check this machine, before or after its agent starts, and name each remedy.

    It takes the flags of `agent`. For the cluster in /etc/rackbank, they default to those of the
    unit rackbank-agent, or with --manager-only, of rackbank-manager. It changes nothing, and exits
    with 1 if a check fails.

    \b
    Example:
      rackbank doctor
    """
    from rackbank.agents.doctor.checks import run_checks

    if folders.find_cluster(flags["folder"]) == folders.SYSTEM_CLUSTER:
        flags = _overridden_by_given(ctx, _flags_of_unit(flags["manager_only"]))
    findings = run_checks(_checked_member(flags), skipped)
    failures = [name for name, finding in findings.items() if finding.result == "failed"]
    if as_json:
        checks = [{"name": name, **as_dict(finding)} for name, finding in findings.items()]
        print_json({"ok": not failures, "checks": checks})
    else:
        rows = []
        for name, finding in findings.items():
            rows.append([name, finding.result, finding.text])
            rows += [["", "", f"remedy: {finding.remedy}"]] if finding.remedy else []
        print_table(["CHECK", "RESULT", "FINDING"], rows, "<<<")
    if failures:
        raise Failure(f"{listed(failures)} failed; each finding has its remedy")


def member_of_unit() -> "CheckedMember":
    """The member that the unit rackbank-agent runs, or would run."""
    flags = _flags_of_unit(manager_only=False)
    if flags["manager_only"]:  # Only rackbank-manager has flags.
        flags = agent.make_context("agent", []).params
    return _checked_member(flags | {"folder": folders.SYSTEM_CLUSTER})


def _flags_of_unit(manager_only: bool) -> dict[str, Any]:
    """The flags with which the installed systemd unit starts the agent."""
    from rackbank.agents.doctor.probes import UNIT_DEFAULTS, unit_flags

    try:
        return agent.make_context("agent", unit_flags(manager_only)).params
    except click.UsageError as error:
        message = error.format_message().rstrip(".")
        raise BadInput(f"RACKBANK_FLAGS: {message}; correct it in {UNIT_DEFAULTS}") from None


def _overridden_by_given(ctx: click.Context, defaults: dict[str, Any]) -> dict[str, Any]:
    """`defaults`, with each flag that was given on the command line put in its place."""
    given = click.core.ParameterSource.COMMANDLINE
    names = [name for name in defaults if ctx.get_parameter_source(name) is given]
    return defaults | {name: ctx.params[name] for name in names}


def _checked_member(flags: dict[str, Any]) -> "CheckedMember":
    from rackbank.agents.doctor.probes import CheckedMember

    return CheckedMember(
        cluster=folders.find_cluster(flags["folder"]),
        state=Path(flags["state"]).absolute(),
        name=flags["name"] or parse_member_name(socket.gethostname()),
        is_named=flags["name"] is not None,
        location=flags["location"],
        topology=flags["topology"] and Path(flags["topology"]),
        labels=flags["labels"],
        address=flags["address"],
        port=flags["port"],
        join=flags["join"],
        manager_only=flags["manager_only"],
        cgroup=flags["cgroup"],
        no_adopt=flags["no_adopt"],
        adopt_under=flags["adopt_under"],
        kubeconfig=flags["kubeconfig"],
        kubernetes_node=flags["kubernetes_node"],
        chart=flags["chart"],
    )
