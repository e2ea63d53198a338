"""The figures that `rackbank policy plan` prints."""

from dataclasses import replace
from pathlib import Path

import click

from rackbank.clients.api import Cluster
from rackbank.clients.cli.output import (
    count,
    format_minute,
    format_span,
    indented,
    print_table,
    progress_bar,
)
from rackbank.common.aliases import Json
from rackbank.topology.text.inputs import read_text


def plan_with_replay(cluster: Cluster, file: str, length: str) -> Json:
    """`Cluster.plan`, but with a progress bar, and on every core.

    The Python API can't start processes unasked, since each would import the caller's main module.
    """
    from rackbank.clients.policies import Change
    from rackbank.clients.what_if import Replay
    from rackbank.sims.replay.workers import usable_cores

    bar = progress_bar()
    task = bar.add_task("planning", total=None)

    def show(stage: str, done: int, total: int) -> None:
        bar.update(task, description=stage, completed=done, total=total)

    replay = replace(Replay.of(length), progress=show, processes=usable_cores())
    with bar:
        return Change(cluster.folder, read_text(Path(file)), file).plan(replay)


def print_classes(data: Json) -> None:
    basis = data["prediction"]
    rows = [
        [
            indented(each["name"]),
            _before_and_after(each, "fraction", ".1%"),
            _before_and_after(each, "target", ",.2f"),
            *(
                _cpus_and_percent(each[key], basis["capacity"])
                for key in ("usage", "predicted")
                if basis
            ),
            _reassignment(each),
        ]
        for each in data["classes"]
    ]
    header = ["CLASS", "FRACTION", "TARGET", *(["USAGE", "PREDICTED"] if basis else []), ""]
    print_table(header, rows, "<" + ">" * (len(header) - 2) + "<")
    if basis:
        _print_basis(basis)


def print_replay(replay: Json) -> None:
    from rackbank.clients.what_if import describe_length

    click.echo(
        f"Replayed with banking on {count(replay['nodes'], 'node')}, {format_span(replay)}.\n"
        f"Shares are of {replay['capacity']:,.2f} CPUs; RECORDED is what was really used.\n"
    )
    shares = "demand", "recorded", "before", "after"
    rows = []
    for each in replay["classes"]:
        losses = ["-"] * 5
        if worst := each["worst"]:
            since = format_minute(worst["longest_since"])
            losses = [
                worst["node"],
                f"{worst['loss']:,.2f}",
                f"{worst['peak_loss']:,.2f}",
                describe_length(worst["seconds"]),
                f"{describe_length(worst['longest_seconds'])} from {since}",
            ]
        rows.append([indented(each["name"]), *(_figure(each[k], ".1%") for k in shares), *losses])
    header = ["CLASS", *map(str.upper, shares), "WORST NODE", "CPUS LOST", "PEAK", "FOR", "LONGEST"]
    print_table(header, rows, "<>>>><>>><")


def _print_basis(basis: Json) -> None:
    remarks = {
        f"Observe mode is on {count(basis['observing'], 'node')}, where nothing will change; "
        "PREDICTED is what banking would give.": basis["observing"],
        f"Static mode is on {count(basis['static'], 'node')}; "
        "PREDICTED keeps plain weights there.": basis["static"],
        f"PREDICTED is from a sample of the {count(basis['nodes'], 'node')}.": basis["sampled"],
    }
    if lines := [text for text, applies in remarks.items() if applies]:
        click.echo("\n".join(["", *lines]))


def _reassignment(row: Json) -> str:
    """A remark on where a removed or split class's work goes."""
    if row["counts_as"] not in (None, row["name"]):
        return f"its work counts as {row['counts_as']}"
    return "its work is left unmanaged" if row["after"] is None and row["predicted"] else ""


def _before_and_after(row: Json, key: str, spec: str) -> str:
    """A figure as `before -> after`, or just once if it doesn't change."""
    figures = (side and side[key] for side in (row["before"], row["after"]))
    return " -> ".join(dict.fromkeys(_figure(each, spec) for each in figures))


def _cpus_and_percent(cpus: float | None, capacity: float) -> str:
    return "-" if cpus is None else f"{cpus:,.2f} {f'({cpus / capacity:.1%})':>7}"


def _figure(amount: float | None, spec: str) -> str:
    return "-" if amount is None else format(amount, spec)
