"""`rackbank dev`, which runs a cluster on this machine and injects faults, and `rackbank demo`."""

import shlex
import signal
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from rackbank.agents import folders
from rackbank.clients.cli import options
from rackbank.clients.cli.output import SIGNALS_NOTICE, counted, note, print_json, warn
from rackbank.clients.cluster import Cluster
from rackbank.common.errors import listed
from rackbank.topology.location import parse_location

if TYPE_CHECKING:
    from rackbank.agents.dev.cluster import FaultInjector


@click.group()
def dev() -> None:
    """Run a cluster of real agents on this machine, and rehearse faults on it."""


_TARGETS = "TARGET is a hostlist, a domain such as /r1, or manager:DOMAIN."
_command_with_target = options.combine(dev.command(epilog=_TARGETS), click.argument("target"))


@dev.command()
@click.option("--racks", type=click.IntRange(1), default=2, show_default=True)
@click.option("--nodes", type=click.IntRange(1), default=2, show_default=True, help="In each rack.")
@click.option(
    "--cpus",
    type=options.number(0.01, 1e6),
    help="For each node. Default: one, or an equal part of 80% of the machine if that is less.",
)
@options.flag("--managers", help="Add a manager-only member to each rack: r1m, r2m, …")
@click.option(
    "--http",
    "http_port",
    type=click.IntRange(0, 65535),
    is_flag=False,
    flag_value=0,
    metavar="[PORT]",
    help="Serve the page, metrics and the API on 127.0.0.1. Default: at any free port.",
)
@click.option("--cache-size", type=options.SIZE, help="For each node's copies of tasks' inputs.")
@options.first_policy_option
@options.period_option
@options.signals_option
@options.pressure_option
@options.dev_folder_option
@options.json_option
def up(
    policy_file: str | None, period_s: float, folder: str | None, as_json: bool, **flags: Any
) -> None:
    """Start a new dev cluster, and return once its tree has formed.

    \b
    Example:
      rackbank dev up --racks 2 --nodes 2
    """
    from rackbank.agents.cluster_folder import POLICY
    from rackbank.agents.dev.cluster import DevCluster
    from rackbank.agents.dev.plan import make_plan
    from rackbank.clients.policies import DEV_ADOPTION_WARNING
    from rackbank.policy.file import parse_policy
    from rackbank.policy.matching import has_match_rules

    racks, nodes, cache_size = flags.pop("racks"), flags.pop("nodes"), flags.pop("cache_size")
    plan = make_plan(racks, nodes, pressure=not flags.pop("no_pressure"), jobs=True, **flags)
    cluster = DevCluster(options.dev_folder(folder))
    policy_text = options.first_policy_text(policy_file)
    cluster.up(replace(plan, cache_size=cache_size), policy_text, period_s)
    if has_match_rules(parse_policy(policy_text, "the policy")):
        warn(DEV_ADOPTION_WARNING)
    if cluster.kept_policy:
        note(f"The policy that you had edited is kept as {cluster.kept_policy}.")
    if cluster.uses_signals():
        warn(SIGNALS_NOTICE)
    url = next((f"http://{member.http}/" for member in plan.members if member.http), None)
    if as_json:
        print_json({"folder": str(cluster.folder), "url": url, **Cluster(cluster.folder).status()})
        return
    note(
        f"Started {counted(racks * nodes, 'node')} of {plan.cpus:.3g} CPUs in "
        f"{counted(racks, 'rack')}. Logs are in {cluster.folder / folders.DEV_MEMBERS}."
    )
    note(f"The policy is in {cluster.folder / POLICY}.")
    if url:
        note(f"The page is at {url}")
    if folders.find_cluster(None) != cluster.folder:
        note(f"To reach it: export RACKBANK_CLUSTER={shlex.quote(str(cluster.folder))}")


@dev.command(epilog=_TARGETS)
@click.argument("service_class", metavar="CLASS", shell_complete=options.class_names)
@click.argument("target", default="/")
@options.dev_folder_option
def load(service_class: str, target: str, folder: str | None) -> None:
    """Start a busy process in a class, on every node or on TARGET's. It runs until `dev down`.

    \b
    Example:
      rackbank dev load research r1n1
    """
    from rackbank.agents.dev.cluster import DevCluster
    from rackbank.agents.dev.loads import keep_busy

    cluster = DevCluster(options.dev_folder(folder))
    cluster.plan()  # Refuses a real cluster's folder.
    Cluster(cluster.folder).explain(service_class)  # Refuses an unknown class.
    note(f"{service_class} is busy on {listed(keep_busy(cluster, service_class, target))}.")


@dev.command()
@options.dev_folder_option
def down(folder: str | None) -> None:
    """Stop the members and their work, and remove their cgroups. The logs stay.

    Work gets SIGTERM, and SIGKILL two seconds later.

    \b
    Example:
      rackbank dev down
    """
    from rackbank.agents.dev.cluster import DevCluster

    agents, processes = DevCluster(options.dev_folder(folder)).down()
    work = f", and {processes:,} {'process' if processes == 1 else 'processes'} in their classes"
    note(f"Stopped {counted(agents, 'agent')}{work if processes else ''}.")


@dev.command()
@click.argument("name")
@options.flag("--wipe", help="With an empty disk, as if it had been installed anew.")
@click.option("--location", type=options.Parsed("path", parse_location), help="Move it there.")
@options.dev_folder_option
def start(name: str, wipe: bool, location: str | None, folder: str | None) -> None:
    """Start a stopped or killed member again, from its stored state.

    NAME may also be a hostlist, or a domain such as /r1.

    \b
    Example:
      rackbank dev start r1n1
    """
    _fault_injector(folder).start(name, wipe=wipe, location=location)


@_command_with_target
@options.dev_folder_option
def kill(target: str, folder: str | None) -> None:
    """End members by SIGKILL. Their work runs on.

    \b
    Example:
      rackbank dev kill manager:/
    """
    note(f"Killed {listed(_fault_injector(folder).end(target, signal.SIGKILL))}.")


@_command_with_target
@options.dev_folder_option
def stop(target: str, folder: str | None) -> None:
    """End members by SIGTERM, so that they hand over their seats. Their work runs on.

    \b
    Example:
      rackbank dev stop r1n1
    """
    note(f"Stopped {listed(_fault_injector(folder).end(target, signal.SIGTERM))}.")


@_command_with_target
@click.option("--seconds", type=options.number(0, 86400), default=5, show_default=True)
@options.dev_folder_option
def pause(target: str, seconds: float, folder: str | None) -> None:
    """Freeze members by SIGSTOP, and return once they run again.

    \b
    Example:
      rackbank dev pause manager:/r1 --seconds 3
    """
    note(f"Paused {listed(_fault_injector(folder).pause(target, seconds))} for {seconds:g} s.")


@_command_with_target
@options.dev_folder_option
def partition(target: str, folder: str | None) -> None:
    """Cut members off from the rest, until `dev heal`.

    \b
    Example:
      rackbank dev partition /r2
    """
    note(f"Cut off {listed(_fault_injector(folder).cut(target, both_ways=True))}.")


@_command_with_target
@click.option("--to", metavar="TARGET", help="Default: everyone else.")
@options.dev_folder_option
def cut(target: str, to: str | None, folder: str | None) -> None:
    """Drop what members send, but not what they are sent, until `dev heal`.

    \b
    Example:
      rackbank dev cut r1n2 --to manager:/r1
    """
    names = listed(_fault_injector(folder).cut(target, to))
    note(f"Dropping what {names} sends to {to or 'the rest'}.")


@dev.command()
@click.argument("part", type=options.number(0, 1))
@options.dev_folder_option
def loss(part: float, folder: str | None) -> None:
    """Drop this PART of all datagrams, until `dev heal`.

    \b
    Example:
      rackbank dev loss 0.1
    """
    _fault_injector(folder).set_loss(part)


@dev.command()
@options.dev_folder_option
def heal(folder: str | None) -> None:
    """End every partition, cut and loss.

    \b
    Example:
      rackbank dev heal
    """
    _fault_injector(folder).heal()


def _fault_injector(folder: str | None) -> "FaultInjector":
    from rackbank.agents.dev.cluster import DevCluster, FaultInjector

    return FaultInjector(DevCluster(options.dev_folder(folder)))


@click.command()
@options.signals_option
@options.json_option
def demo(signals: bool, as_json: bool) -> None:
    """Watch shares take hold on real processes. Takes about 20 s, and cleans up after itself.

    Four nodes in two racks run busy processes in three classes, with shares of 60, 30 and 10.
    The third runs on one node only. Plain weights give it 2.5% of the cluster; banking, 10%.

    \b
    Example:
      rackbank demo
    """
    from rackbank.clients.cli.demo import run_demo

    result = run_demo(signals=signals, to_stderr=as_json)
    if as_json:
        print_json(result)
