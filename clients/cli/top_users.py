"""The table of `rackbank top --by user`."""

from typing import TYPE_CHECKING

from rackbank.clients.cli.output import counted, printable, table_lines, view_line
from rackbank.common.aliases import Json
from rackbank.common.errors import listed
from rackbank.common.sizes import format_size

if TYPE_CHECKING:
    from rich.console import RenderableType

_HEADER = "USER", "CLASS", "CPUS", "MEMORY", "PROCESSES", "NODE", "COMMANDS"
_ALIGN = "<<>>><<"
_NAME_CHARS_MAX = 32
_PROGRAMS_SHOWN = 3


def render_users(data: Json, rows: int, footer: str = "") -> "RenderableType":
    """The view, with no more than `rows` users. NODE is where each user is busiest."""
    from rich.console import Group

    title, header, *others = _lines(data, rows)
    styled = [(title, "bold"), (header, "bold"), *((line, "") for line in others)]
    styled += [(footer, "reverse")] if footer else []
    return Group(*(view_line(*each) for each in styled))


def _lines(data: Json, rows: int) -> list[str]:
    users = data["users"]
    where = "cluster" if data["of"] == "/" else printable(data["of"])
    used = sum(each["usage"] for each in users)
    title = f"{where}: {used:,.2f} of {data['cpus']:,.2f} CPUs in use"
    lines = [f"{title}, {counted(len(users), 'user')}"]
    lines += table_lines(_HEADER, [*map(_cells, users[:rows])], _ALIGN)
    if hidden := len(users) - len(users[:rows]):
        lines.append(counted(hidden, "more user"))
    if data["unanswered"]:
        lines.append(printable(f"no answer from {listed(data['unanswered'])}"))
    return lines


def _cells(user: Json) -> list[str]:
    return [
        _shortened(user["name"]),
        _and_others(_shortened(user["class"] or "-"), len(user["classes"])),
        f"{user['usage']:,.2f}",
        format_size(user["memory"]),
        f"{user['processes']:,}",
        _and_others(user["nodes"][0], len(user["nodes"])),
        _commands(user),
    ]


def _commands(user: Json) -> str:
    """The busy programs with their CPUs, or for an idle user the largest process."""
    names = [
        each["command"]
        + (f" x{each['processes']}" if each["processes"] > 1 else "")
        + f" ({each['usage']:.2f})"
        for each in user["programs"][:_PROGRAMS_SHOWN]
    ]
    commands = [each["command"] for each in user["commands"]]
    names = names or [*filter(None, commands)][:1]
    return ", ".join(names + ["(hidden)"] * (None in commands))


def _and_others(first: str, count: int) -> str:
    return f"{first} +{count - 1}" if count > 1 else first


def _shortened(name: str) -> str:
    return name if len(name) <= _NAME_CHARS_MAX else f"{name[: _NAME_CHARS_MAX - 3]}..."
