"""`rackbank top`, a live view of the classes' usage."""

import contextlib
import os
import select
import shutil
import sys
import termios
import tty
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import click

from rackbank.clients.adoption import adopts_pods, busy_pods
from rackbank.clients.cli import class_rows, options
from rackbank.clients.cli.output import format_modes, print_json, view_line
from rackbank.clients.cli.status import format_event_time, format_unmanaged
from rackbank.clients.cli.top_pods import PODS_NAMED, format_busiest, render_pods
from rackbank.clients.cli.top_users import render_users
from rackbank.clients.cluster import Cluster
from rackbank.common.aliases import Json
from rackbank.common.amounts import format_cpus, format_part
from rackbank.common.errors import RackbankError

if TYPE_CHECKING:
    from rich.console import RenderableType

EXPLAINED_MAX = 12
"""How many classes show their limit. Each costs a request to the root at every refresh."""
EXPLAINING_COST_MAX = 6000
"""An explanation costs in proportion to all the classes, so of very many, fewer show a limit."""
EVENTS_SHOWN = 4
POD_NODES_MAX = 64
"""Naming the busiest pods costs a request to each node at every refresh."""
_TROUBLED_STATES = "short", "capped", "hogging"
_BAR_CHARS = 20
_OTHER_LINES = 7 + EVENTS_SHOWN


@click.command()
@options.member_option("--of", default="/", metavar="DOMAIN|NODE", help="Default: the cluster.")
@click.option(
    "--by", type=click.Choice(["class", "user", "pod"]), default="class", show_default=True
)
@click.option(
    "--interval", type=options.number(0.1, 3600), default=1.0, show_default=True, help="Seconds."
)
@options.flag("--all", "show_all", help="Give every class a row, as far as the screen allows.")
@options.cluster_and_json
def top(
    of: str, by: str, interval: float, show_all: bool, folder: str | None, as_json: bool
) -> None:
    """Watch the classes live, the busiest first; q quits. Piped, it prints once.

    The bar is usage, and | marks the target. `--by user` shows who is running what instead, and
    `--by pod` Kubernetes' busy pods.

    \b
    Example:
      rackbank top
      rackbank top --by user
    """
    cluster = Cluster(folder)
    snapshot: Callable[[Cluster, str], Json] = Cluster.users
    render: Callable[..., RenderableType] = render_users
    if by == "pod":
        snapshot, render = (lambda _, of: busy_pods(cluster.folder, of)), render_pods
    elif by == "class":
        snapshot = partial(_snapshot, with_pods=adopts_pods(cluster.folder))
        render = partial(_render, show_all=show_all)
    data = snapshot(cluster, of)
    if as_json:
        print_json(data)
        return
    from rich.console import Console
    from rich.live import Live

    if not (sys.stdout.isatty() and sys.stdin.isatty()):
        Console(width=200, color_system=None).print(render(data, sys.maxsize))
        return
    problem = ""
    with _unbuffered_keys(), Live(screen=True, auto_refresh=False) as live:
        while True:
            rows = max(1, shutil.get_terminal_size().lines - _OTHER_LINES)
            live.update(render(data, rows, problem or "q quits"), refresh=True)
            if _read_key(interval) in (b"q", b"Q", b"\x04", b""):
                return
            try:
                data, problem = snapshot(cluster, of), ""
            except RackbankError as error:
                # Keep the view up: people watch it during takeovers and failures.
                problem = f"STALE: {error}"


def _snapshot(cluster: Cluster, of: str, *, with_pods: bool) -> Json:
    """The shares of the leaf classes, busiest first, with their limits and the latest events."""
    data = cluster.shares(of)
    leaves = class_rows.busiest_first([each for each in data["classes"] if each["leaf"]])
    explained = min(EXPLAINED_MAX, EXPLAINING_COST_MAX // max(1, len(data["classes"])))
    for each in leaves[:explained] if data["of"] == "/" else ():
        with contextlib.suppress(RackbankError):  # The class may have just been removed.
            each["limit"] = cluster.explain(each["name"])["limit"]
    if with_pods:
        with contextlib.suppress(RackbankError):  # Only root may ask, and only of so many nodes.
            data["pods"] = busy_pods(cluster.folder, of, POD_NODES_MAX)["pods"][:PODS_NAMED]
    return data | {"classes": leaves, "events": cluster.events(limit=EVENTS_SHOWN)["events"]}


def _render(data: Json, rows: int, footer: str = "", *, show_all: bool) -> "RenderableType":
    from rich.console import Group
    from rich.table import Column, Table

    capacity, extra = data["capacity"] or 1.0, class_rows.past_use_columns(data)
    titles = "USAGE", "TARGET", "CPUS", "DEMAND", *extra
    numbers = (Column(title, justify="right", no_wrap=True) for title in titles)
    rows = rows if show_all else min(rows, class_rows.BUSY_SHOWN_MAX + 2)
    table = Table("CLASS", "", *numbers, "STATE", "LIMIT", box=None, pad_edge=False)
    for each in class_rows.flat_rows(data["classes"], rows, show_all=show_all):
        state = each.get("state", "")
        colour = "yellow" if state in _TROUBLED_STATES else "green"
        table.add_row(
            view_line(each["name"]),
            view_line(_bar(each["usage"] / capacity, each["target"] / capacity), colour),
            *(format_part(each[key] / capacity) for key in ("usage", "target")),
            *(format_cpus(each[key]) for key in ("usage", "demand")),
            *class_rows.past_use_cells(each, extra),
            state,
            each.get("limit", ""),
        )
    used = sum(each["usage"] for each in data["classes"])
    where = "cluster" if data["of"] == "/" else data["of"]
    notes = [f"unmanaged: {names}"] if (names := format_unmanaged(data)) else []
    notes += class_rows.describe_templates(data.get("templates", ()))
    in_use = f"{used:,.2f} of {data['capacity']:,.2f} CPUs in use"
    counts = Counter(each.get("state") for each in data["classes"])
    troubled = "".join(f", {counts[each]:,} {each}" for each in _TROUBLED_STATES if counts[each])
    return Group(
        view_line(f"{where}: {in_use}, mode {format_modes(data)}{troubled}", "bold"),
        table,
        *([view_line(f"pods: {format_busiest(data['pods'])}")] if data.get("pods") else []),
        view_line("; ".join(notes)),
        *(
            view_line(f"{format_event_time(each)}  {each['text']}", "dim")
            for each in data["events"]
        ),
        *([view_line(footer, "reverse")] if footer else []),
    )


def _bar(usage: float, target: float) -> str:
    cells = ["#" if cell < round(usage * _BAR_CHARS) else "." for cell in range(_BAR_CHARS)]
    if target:
        cells[min(_BAR_CHARS - 1, int(target * _BAR_CHARS))] = "|"
    return "".join(cells)


@contextlib.contextmanager
def _unbuffered_keys() -> Iterator[None]:
    """Makes the terminal pass on each key as it is pressed."""
    before = termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):  # The terminal may have hung up.
            termios.tcsetattr(sys.stdin, termios.TCSADRAIN, before)


def _read_key(seconds: float) -> bytes | None:
    is_ready = select.select([sys.stdin], [], [], seconds)[0]
    return os.read(sys.stdin.fileno(), 1) if is_ready else None
