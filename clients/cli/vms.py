"""`rackbank vm`, the commands that create and operate virtual machines."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import click

from rackbank.clients.cli import options
from rackbank.clients.cli.options import DURATION
from rackbank.clients.cli.output import note, print_json, print_table, printable, warn
from rackbank.clients.work.vms import DEFAULT_MEMORY, NAMES_MAX, SHUTDOWN_S, WAIT_S, VirtualMachines
from rackbank.common.aliases import Json
from rackbank.scheduling.limits import VM_CORES_MAX
from rackbank.scheduling.resources import format_bytes

_node_option = options.member_option("--node", metavar="NAME", help="Run nowhere else.")
_wait_option = click.option(
    "--wait", type=DURATION, default=str(WAIT_S), help=f"For room. Default: {WAIT_S:g} seconds."
)
_Handler = Callable[..., None]


@click.group()
def vm() -> None:
    """Run virtual machines, under the same shares as other work.

    Most commands take several names, or a hostlist such as web[1-3], and return when they are done.
    """


def _calls(method: Callable[..., list[Json]]) -> Callable[[_Handler], _Handler]:
    """Makes a command that passes VM names and its flags to `method`, and prints the VMs' states.

    The decorated function only gives the command its name and its help text.
    """

    @click.argument("names", metavar="NAME...", nargs=-1, required=True)
    @options.cluster_and_json
    def command(names: tuple[str, ...], folder: str | None, as_json: bool, **flags: Any) -> None:
        done = method(VirtualMachines(folder), names, **flags)
        warn(*(printable(warning) for each in done for warning in each["warnings"]))
        if as_json:
            print_json({"vms": done})
        for each in () if as_json else done:
            place = f" on {each['node']}" if each["pid"] else ""
            click.echo(f"{each['name']} is {each['state']}{place}.")

    return functools.partial(functools.update_wrapper, command)


@vm.command()
@options.class_option
@click.option("--disk", required=True, metavar="FILE", help="Raw or qcow2. It is only read.")
@options.count_option("--cores", VM_CORES_MAX, default=1)
@click.option("--memory", default=DEFAULT_MEMORY, show_default=True, metavar="SIZE")
@options.cpus_option(
    help="For its lease. Default: its cores, or a whole node where nodes are smaller."
)
@options.count_option("--count", NAMES_MAX, help="Make NAME1 to NAMEN: all, or none.")
@_node_option
@click.option("--near", metavar="VM_OR_HOST", help="Run as near to that as there is room.")
@click.option("--near-data", metavar="PATH", help="Run near the nodes that have most of that.")
@options.node_label_option
@click.option(
    "--publish",
    multiple=True,
    metavar="[NODE_PORT:]PORT",
    help="Forward a port of its node, by default any, to this TCP port of the guest.",
)
@options.file_option("--kernel", help="Boot this Linux, and not the disk's loader.")
@options.file_option("--initrd")
@click.option("--append", default="", metavar="TEXT", help="That kernel's command line.")
@click.option(
    "--dir",
    "directory",
    metavar="DIR",
    help="For its files. To migrate, nodes must share it. Default: ~/.local/state/rackbank/vms.",
)
@_wait_option
@options.flag("--unchecked", help="The disk or the kernel is only on the nodes.")
@_calls(VirtualMachines.create)
def create() -> None:
    """Make a VM with a copy-on-write disk, and start it.

    \b
    Example:
      rackbank vm create web --class web --disk debian.qcow2 --memory 1G --publish 22
    """


@vm.command("list")
@click.argument("names", metavar="[NAME]...", nargs=-1)
@options.cluster_and_json
def list_vms(names: tuple[str, ...], folder: str | None, as_json: bool) -> None:
    """List everyone's VMs, or these.

    \b
    Example:
      rackbank vm list
    """
    found = VirtualMachines(folder).get(names) if names else VirtualMachines(folder).all()
    if as_json:
        print_json({"vms": found})
    elif found:
        header = ["NAME", "USER", "CLASS", "STATE", "NODE", "CORES", "MEMORY", "PORTS", "WHY"]
        print_table(header, [_row(each) for each in found], "<<<<<>><<")
    else:
        note("There are no VMs. Make one with `rackbank vm create`.")


def _row(each: Json) -> list[str]:
    ports = ",".join(f"{port['node']}:{port['guest']}" for port in each["ports"])
    return [
        *(str(each[key] or "-") for key in ("name", "user", "class", "state", "node", "cores")),
        format_bytes(each["memory"]),
        ports or "-",
        each["reason"],
    ]


@vm.command()
@options.member_option("--to", metavar="NODE", help="Default: any other.")
@_wait_option
@_calls(VirtualMachines.migrate)
def migrate() -> None:
    """Move a VM to another node while it runs. If that fails, it runs on where it was.

    \b
    Example:
      rackbank vm migrate web --to r2n1
    """


@vm.command()
@_calls(VirtualMachines.pause)
def pause() -> None:
    """Hold a guest still. It keeps its lease.

    \b
    Example:
      rackbank vm pause web
    """


@vm.command()
@_calls(VirtualMachines.unpause)
def unpause() -> None:
    """Let a paused guest go on.

    \b
    Example:
      rackbank vm unpause web
    """


@vm.command()
@options.file_option("--file", help="Default: in the VM's own folder.")
@_calls(VirtualMachines.suspend)
def suspend() -> None:
    """Write a guest's memory to a file, and give its lease back.

    \b
    Example:
      rackbank vm suspend web
    """


@vm.command()
@options.file_option("--file", help="If it has been moved since.")
@_node_option
@_wait_option
@_calls(VirtualMachines.resume)
def resume() -> None:
    """Let a suspended guest go on, and remove its file.

    \b
    Example:
      rackbank vm resume web
    """


@vm.command()
@click.option(
    "--timeout", type=DURATION, default=str(SHUTDOWN_S), help=f"Default: {SHUTDOWN_S:g} seconds."
)
@options.flag("--force", help="Pull the plug; or drop a suspended guest's memory.")
@_calls(VirtualMachines.shutdown)
def shutdown() -> None:
    """Press a VM's power button, and wait until it is off. Its disk is kept.

    \b
    Example:
      rackbank vm shutdown web
    """


@vm.command()
@_node_option
@_wait_option
@options.flag("--force", help="As root: although its node doesn't answer.")
@_calls(VirtualMachines.start)
def start() -> None:
    """Boot a stopped VM from its disk.

    \b
    Example:
      rackbank vm start web
    """


@vm.command()
@options.flag("--force", help="Although its node doesn't answer.")
@_calls(VirtualMachines.destroy)
def destroy() -> None:
    """End a VM at once, and remove its disk and its log.

    \b
    Example:
      rackbank vm destroy web[1-3]
    """


@vm.command(context_settings={"ignore_unknown_options": True})
@click.argument("name")
@click.argument("words", metavar="COMMAND [ARGUMENTS]", nargs=-1, required=True)
@options.cluster_and_json
def call(name: str, words: tuple[str, ...], folder: str | None, as_json: bool) -> None:
    """Put a command to a VM's monitor, and print its reply.

    For QEMU, it is a QMP command with any arguments as JSON, a whole QMP message, or a command of
    the human monitor.

    \b
    Example:
      rackbank vm call web query-status
      rackbank vm call web screendump '{"filename": "/tmp/web.ppm"}'
      rackbank vm call web info block
    """
    reply = VirtualMachines(folder).call(name, " ".join(words))
    if isinstance(reply, str) and not as_json:
        click.echo("\n".join(map(printable, reply.expandtabs().splitlines())))
    else:
        print_json({"return": reply} if as_json else reply)


@vm.command()
@click.argument("name")
@options.flag("-f", "--follow", help="Go on until the VM stops.")
@options.cluster_and_json
def console(name: str, follow: bool, folder: str | None, as_json: bool) -> None:
    """Print what a guest has written to its first serial port.

    \b
    Example:
      rackbank vm console web -f
    """
    pieces = VirtualMachines(folder).console(name, follow=follow)
    if as_json:
        print_json({"text": b"".join(pieces).decode(errors="replace")})
    for piece in pieces:
        sys.stdout.buffer.write(piece)
        sys.stdout.buffer.flush()
