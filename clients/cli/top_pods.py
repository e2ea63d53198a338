"""The table of `rackbank top --by pod`, and the line about pods in `rackbank top`."""

from typing import TYPE_CHECKING

from rackbank.clients.cli.output import counted, view_line
from rackbank.common.aliases import Json
from rackbank.common.errors import listed

if TYPE_CHECKING:
    from rich.console import RenderableType

PODS_NAMED = 5
_NAME_CHARS_MAX = 80


def render_pods(data: Json, rows: int, footer: str = "") -> "RenderableType":
    """The view, with no more than `rows` pods."""
    from rich.console import Group
    from rich.table import Column, Table

    pods = data["pods"]
    numbers = (Column(title, justify="right") for title in ("CPUS", "DEMAND", "REQUEST"))
    name = Column("POD", max_width=_NAME_CHARS_MAX)
    table = Table(name, "CLASS", "NODE", *numbers, "LIMIT", box=None, pad_edge=False)
    for pod in pods[:rows]:
        table.add_row(
            *map(view_line, (_name_of(pod), pod["class"] or "(unmanaged)", pod["node"])),
            *(f"{pod[key]:,.2f}" for key in ("usage", "demand", "request")),
            "request" if pod["held_by_request"] else "",
        )
    where, used = "cluster" if data["of"] == "/" else data["of"], sum(e["usage"] for e in pods)
    notes = [counted(hidden, "more pod")] if (hidden := len(pods) - len(pods[:rows])) else []
    notes += [f"no answer from {listed(data['unanswered'])}"] if data["unanswered"] else []
    return Group(
        view_line(f"{where}: {used:,.2f} CPUs in use, {counted(len(pods), 'busy pod')}", "bold"),
        table,
        *map(view_line, notes),
        *([view_line(footer, "reverse")] if footer else []),
    )


def format_busiest(pods: list[Json]) -> str:
    return ", ".join(
        f"{_name_of(pod)} {pod['usage']:,.2f}{' (its request)' * pod['held_by_request']}"
        for pod in pods[:PODS_NAMED]
    )


def _name_of(pod: Json) -> str:
    return f"{pod['namespace']}/{pod['name']}"
