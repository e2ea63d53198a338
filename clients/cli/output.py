"""Helpers with which commands print: JSON and tables to stdout, notes and warnings to stderr."""

import json
import os
from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING

import click

from rackbank.common.aliases import Json

if TYPE_CHECKING:
    from rich.progress import Progress
    from rich.text import Text

SIGNALS_NOTICE = (
    "shares are enforced by SIGSTOP and SIGCONT, which is coarser than cgroup weights. "
    "That is the fallback where cgroups can't be written"
)
_COLOURS = {"alive": "green", "suspect": "yellow", "dead": "red"}

INSTANCES_SHOWN = 40
"""The most instances in a table of a plan or a simulation."""


def print_json(data: object) -> None:
    click.echo(json.dumps(data, indent=2))


def print_result(data: object, text: str, as_json: bool) -> None:
    """Prints `data` as JSON if `--json` was given, and otherwise `text`."""
    if as_json:
        print_json(data)
    else:
        click.echo(text)


def note(message: str) -> None:
    """Prints a message for the user on stderr, apart from the data."""
    click.echo(message, err=True)


def warn(*messages: str) -> None:
    for message in messages:
        note(f"rackbank: warning: {message}")


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], align: str) -> None:
    click.echo("\n".join(table_lines(header, rows, align)))


def table_lines(header: Sequence[str], rows: Sequence[Sequence[str]], align: str) -> list[str]:
    """`align` has `<` or `>` for each column. Rows are never wrapped, so grep and awk work."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = []
    for row in (header, *rows):
        cells = []
        for title, text, side, width in zip(header, row, align, widths, strict=True):
            cell = f"{text:{side}{width}}"
            if title == "STATE" and text in _COLOURS and not os.environ.get("NO_COLOR"):
                cell = click.style(cell, fg=_COLOURS[text])  # click drops it off a terminal.
            cells.append(cell)
        lines.append("  ".join(cells).rstrip())
    return lines


def view_line(text: str, style: str = "") -> "Text":
    """A line or cell of `top`, cut at the screen's edge. Nothing in it is taken for markup."""
    from rich.text import Text

    return Text(printable(text), style, no_wrap=True, overflow="ellipsis")


def progress_bar() -> "Progress":
    """A progress bar that is drawn on stderr, and only if that is a terminal."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    return Progress(console=console, transient=True, disable=not console.is_terminal)


def printable(text: str) -> str:
    """Escapes control characters, so that text from other users can't control the terminal."""
    return text if text.isprintable() else repr(text)[1:-1]


def indented(class_name: str) -> str:
    """A class's name, indented by its depth in the share tree."""
    return "  " * class_name.count("/") + class_name


def note_left_out(instances: int) -> None:
    if instances:
        click.echo(f"Not shown: {counted(instances, 'smaller instance')}; --json has them all.")


def counted(number: int, noun: str) -> str:
    """A number with its noun, such as `1 node` or `1,200 nodes`."""
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def format_modes(data: Json) -> str:
    """The default mode and its exceptions, such as `banking; observe on n[1-4]`."""
    exceptions = (f"; {mode} on {names}" for mode, names in data.get("nodes_by_mode", {}).items())
    return f"{data['mode']}{''.join(exceptions)}"


def format_span(data: Json) -> str:
    """The `since` and `until` of a result, in local time."""
    from rackbank.common.times import describe_zones

    ends = (datetime.fromtimestamp(data[key]).astimezone() for key in ("since", "until"))
    since, until = format_minute(data["since"]), format_minute(data["until"])
    return f"from {since} to {until} ({describe_zones(*ends)})"


def format_minute(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).strftime("%Y-%m-%d %H:%M")
