"""Commands that read the nodes' recorded history: `usage` and `history export`."""

import io
import re
import time
from datetime import datetime, tzinfo
from functools import partial

import click

from rackbank.clients.cli import options, output
from rackbank.clients.cli.output import note, print_json, print_table, printable, warn
from rackbank.clients.cluster import Cluster
from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput, quoted

GAPS_SHOWN = 20
_AMOUNTS = ("cpu_hours", "own", "borrowed")
_FORMULA_START = re.compile(r'(^|;)(?=[\s"]*[=+@-]|[\t\n])')
"""In much of Europe, a spreadsheet begins a new cell at a semicolon."""
_time_option = partial(click.option, metavar="TIME", show_default=True)


@click.command()
@_time_option("--since", default="24h", help='Such as 7d, "last month" or 2026-03-01.')
@_time_option("--until", default="now", help="The same.")
@click.option("--during", metavar="SPAN", help='One day, week, month or year: "last month".')
@options.choice_option(
    "--by",
    ["class", "user", "group", "namespace", "account", "node", "rack"],
    help="What each row sums.",
)
@options.flag("--subtotals", help="Add a row for each parent class, such as bio/*.")
@options.flag("--csv", "as_csv", help="Print CSV.")
@options.cluster_and_json
def usage(
    *,
    since: str,
    until: str,
    during: str | None,
    by: str,
    subtotals: bool,
    as_csv: bool,
    folder: str | None,
    as_json: bool,
) -> None:
    """Show CPU-hours by the kernel's counters, with own share apart from borrowed.

    Hours are whole UTC hours, and are kept for 13 months. The span that the figures cover, and any
    gaps, are printed on stderr.

    \b
    Example:
      rackbank usage --during "last month" --by user
    """
    from rackbank.common.times import describe_zones, parse_time

    if as_csv and as_json:
        raise BadInput("--csv and --json are two forms of the same; give one")
    if subtotals and by != "class":
        raise BadInput(f"only classes have subtotals; leave out --subtotals or --by {by}")
    if during is not None:
        since, until = _ends_of(during)
    data = Cluster(folder).usage(since, until, by)
    warn(*map(printable, data["warnings"]))
    if as_json:
        print_json(data)
        return
    # Use this machine's time zone, with daylight saving, unless --since names another zone.
    began = parse_time(since, time.time())
    zone = None if began.utcoffset() == began.astimezone().utcoffset() else began.tzinfo
    first, end = (_in_zone(data[key], zone) for key in ("since", "until"))
    zones = describe_zones(first, end)
    note(f"CPU-hours from {first:%Y-%m-%d %H:%M} to {end:%Y-%m-%d %H:%M} ({zones})")
    if subtotals:
        data["rows"] = _with_subtotals(data)
    if as_csv:
        click.echo(to_csv(data, first, end), nl=False)
    else:
        rows = [*data["rows"], {"name": "(total)", **data["total"]}]
        cells = [[row["name"], *(f"{row[key]:,.4f}" for key in _AMOUNTS)] for row in rows]
        print_table([by.upper(), "CPU-HOURS", "OWN", "BORROWED"], cells, "<>>>")
    _print_gaps(data["gaps"], zone)


def _ends_of(during: str) -> tuple[str, str]:
    """The `--since` and `--until` that `--during` stands for."""
    from rackbank.common.times import parse_calendar_span

    source = click.get_current_context().get_parameter_source
    if any(source(name) != click.core.ParameterSource.DEFAULT for name in ("since", "until")):
        raise BadInput("--during gives both ends of the span; leave out --since and --until")
    now = time.time()
    began, ended = parse_calendar_span(during, now)
    if began.timestamp() > now:
        raise BadInput(f"{quoted(during)} is yet to come; give a span that has begun")
    return f"{began:%Y-%m-%d}", "now" if ended.timestamp() > now else f"{ended:%Y-%m-%d}"


def _with_subtotals(data: Json) -> list[Json]:
    """The rows, with each parent's subtotal before the first of the rows that it sums."""
    from rackbank.policy.classes import ancestry

    subtotals, rows = {each["name"]: each for each in data["subtotals"]}, []
    # By part, or bio-x would come between bio and bio/ana.
    for row in sorted(data["rows"], key=_by_path):
        for name in reversed([*ancestry(row["name"])]):
            if name in subtotals:
                rows.append(subtotals.pop(name) | {"name": f"{name}/*"})
        rows.append(row)
    return rows


def _by_path(row: Json) -> tuple[bool, list[object]]:
    from rackbank.topology.location import natural_sort_key

    return row["name"].startswith("("), [*map(natural_sort_key, row["name"].split("/"))]


def to_csv(data: Json, since: datetime, until: datetime) -> str:
    import csv

    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([data["by"], *_AMOUNTS, "since", "until"])
    span = since.isoformat(), until.isoformat()
    for row in data["rows"]:
        amounts = (f"{row[key]:.9f}" for key in _AMOUNTS)
        writer.writerow([_escape_formula(row["name"]), *amounts, *span])
    return text.getvalue()


def _escape_formula(name: str) -> str:
    """Guards against CSV injection: a spreadsheet runs a cell that starts like a formula.

    CSV is also printed on terminals, so escape codes are spelt out.
    """
    text = "".join(char if char in "\t\n" else printable(char) for char in name)
    return _FORMULA_START.sub(r"\1'", text)


def _in_zone(moment: float, zone: tzinfo | None) -> datetime:
    return datetime.fromtimestamp(moment, zone).astimezone(zone)


def _print_gaps(gaps: list[Json], zone: tzinfo | None) -> None:
    """Prints the gaps, those that lose usage first. Nodes with the same gap share a line."""
    from rackbank.topology.hostlist import compress_hostlist

    lines: dict[str, dict[str, None]] = {}
    for gap in sorted(gaps, key=lambda gap: (gap["counted"], gap["since"])):
        since, until = (f"{_in_zone(gap[key], zone):%Y-%m-%d %H:%M}" for key in ("since", "until"))
        span = f"at {since}" if since == until else f"from {since} to {until}"
        lines.setdefault(f"{span}: {gap['reason']}", {})[gap["node"]] = None
    for text, nodes in list(lines.items())[:GAPS_SHOWN]:
        note(printable(f"gap: {compress_hostlist(list(nodes))} {text}"))
    if len(lines) > GAPS_SHOWN:
        note(f"and {len(lines) - GAPS_SHOWN:,} more gaps, which --json lists")


@click.group()
def history() -> None:
    """Take the nodes' recorded demand elsewhere."""


@history.command()
@_time_option("--since", default="7d", help="From this time.")
@_time_option("--until", default="now", help="To this time.")
@options.member_option("--nodes", metavar="HOSTLIST", help="Default: all.")
@options.cluster_and_json
def export(since: str, until: str, nodes: str | None, folder: str | None, as_json: bool) -> None:
    """Print the recorded demand and the policy in force, as a scenario for `rackbank sim`.

    Time is compressed: each 10 s of the scenario is the mean of one or more recorded minutes.

    \b
    Example:
      rackbank history export --since "yesterday 14:00" --until "yesterday 16:00" > peak.toml
    """
    from rackbank.clients.what_if import format_duration

    data = Cluster(folder).export_history(since, until, nodes)
    warn(*data["warnings"])
    if as_json:
        print_json(data)
        return
    click.echo(data["scenario"].encode(), nl=False)
    size, span = output.counted(data["nodes"], "node"), output.format_span(data)
    step = f"a step of the scenario is the mean of {format_duration(data['step'])}"
    note(f"{size}, {span}, in {data['duration']:,} s; {step}.")
