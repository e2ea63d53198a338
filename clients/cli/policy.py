"""`rackbank policy`, the commands that check, import, plan, apply and roll back the policy."""

import shlex
from dataclasses import replace
from pathlib import Path

import click

from rackbank.clients.cli import options, output
from rackbank.clients.cli.output import counted, note, print_json, print_table, warn
from rackbank.clients.cluster import Cluster, check_policy, import_policy
from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput, quoted
from rackbank.common.text import read_text

_MARKS = {"added": "+", "removed": "-", "changed": "~"}
_check_version_option = click.option(
    "--check-version", type=int, metavar="V", help="Fail unless V is still the version in force."
)


@click.group()
def policy() -> None:
    """Check, import, plan, apply and roll back the policy."""


@policy.command("import")
@click.argument("file")
@options.flag("--match-users", help="Also adopt each user's logins, in one class.")
@options.ignored_cluster_option
@options.json_option
def import_file(file: str, match_users: bool, as_json: bool) -> None:
    """Print the policy for a YARN or Slurm file. Needs no cluster.

    FILE is a fair-scheduler.xml, a capacity-scheduler.xml, or what `sacctmgr dump` or `sacctmgr
    show assoc` wrote. Warnings say what can't be carried over.

    \b
    Example:
      rackbank policy import /etc/hadoop/conf/fair-scheduler.xml > policy.toml
    """
    data = import_policy(file, match_users=match_users)
    warn(*data["warnings"])
    if as_json:
        print_json(data)
    else:
        click.echo(data["text"].encode(), nl=False)  # As UTF-8, whatever the locale.


@policy.command()
@click.argument("file")
@click.option("--cpus", type=float, default=100, show_default=True, help="The cluster's size.")
@click.option("--demand", multiple=True, metavar="CLASS=CPUS", help="Default: all that there is.")
@options.ignored_cluster_option
@options.json_option
def check(file: str, cpus: float, demand: tuple[str, ...], as_json: bool) -> None:
    """Check a policy file, and show what each class would get. Needs no cluster.

    A template counts as one busy instance, unless --demand names its instances.

    \b
    Example:
      rackbank policy check policy.toml --cpus 800 --demand web=100
    """
    data = check_policy(file, cpus, _parse_demands(demand))
    warn(*data["warnings"])
    if as_json:
        print_json(data)
        return
    rows = [
        [output.indented(each["name"]), f"{each['fraction']:.1%}", f"{each['cpus']:,.2f}"]
        for each in data["classes"]
    ]
    print_table(["CLASS", "PART" if demand else "FRACTION", "CPUS"], rows, "<>>")
    templates = [each["name"] for each in data["classes"] if each["leaf"] and "{" in each["name"]]
    if templates:
        example = templates[0].format(user="ana", group="lab", namespace="web", account="physics")
        note(f"A template counts as one busy instance. To name some: --demand {example}={cpus:g}")


@policy.command()
@click.argument("file")
@click.option("--replay", metavar="LENGTH", help="Also try it on so much recorded demand, as 7d.")
@options.cluster_and_json
def plan(file: str, replay: str | None, folder: str | None, as_json: bool) -> None:
    """Show what applying a policy file would change, and change nothing.

    FRACTION is a class's part when all are busy. TARGET is its CPUs at the present demand, whatever
    the placement. PREDICTED is what it would use, with each node's demand as it is now.

    \b
    Example:
      rackbank policy plan policy.toml --replay 7d
    """
    cluster = Cluster(folder)
    data = cluster.plan(file) if replay is None else _plan_with_replay(cluster, file, replay)
    warn(*data["warnings"])
    if as_json:
        print_json(data)
        return
    if data["changed"]:
        _print_changes(data["changes"])
    else:
        click.echo(f"Nothing would change: policy version {data['version']} already says this.")
    # In observe mode, even the policy in force has yet to be tried.
    if data["changed"] or (data["prediction"] and data["prediction"]["observing"]):
        click.echo()
        _print_prediction(data)
    if data["replay"]:
        click.echo()
        print_replay(data["replay"])
    if data["changed"]:
        command = f"rackbank policy apply {shlex.quote(file)} --check-version {data['version']}"
        command += f" --cluster {shlex.quote(folder)}" if folder else ""
        click.echo(f"\nTo apply it, unless someone else gets there first:\n  {command}")


@policy.command()
@click.argument("file")
@_check_version_option
@options.cluster_and_json
def apply(file: str, check_version: int | None, folder: str | None, as_json: bool) -> None:
    """Sign a policy file with the operator key, and spread it to every member.

    \b
    Example:
      rackbank policy apply policy.toml
    """
    _print_applied(Cluster(folder).apply(file, check_version), as_json)


@policy.command("set")
@click.argument("service_class", metavar="CLASS", shell_complete=options.class_names)
@click.option("--share", metavar="NUMBER", help="Relative to its siblings.")
@click.option("--min", metavar="AMOUNT", help="A floor: CPUs, a percentage, or none.")
@click.option("--max", metavar="AMOUNT", help="A cap: CPUs, a percentage, or none.")
@click.option("--node-min", metavar="PERCENTAGE", help="Of every node; or 0, or default.")
@click.option("--max-over", metavar="TIME", help="Makes the cap an average, as 10m; or none.")
@click.option("--half-life", metavar="TIME", help="Of past use among its children, as 7d; or none.")
@click.option("--node-memory-max", metavar="SIZE", help="As 16G or 25%; or none.")
@options.flag("--create", help="Add the class, if there is none.")
@_check_version_option
@options.cluster_and_json
def set_keys(
    service_class: str,
    create: bool,
    check_version: int | None,
    folder: str | None,
    as_json: bool,
    **given: str | None,
) -> None:
    """Change one class of the policy in force, and keep all else, comments included.

    The policy.toml in the cluster folder gets the change too, if it has the policy in force.

    CLASS may be a template, or an instance, which then becomes an exception. `default` removes a
    key, so that the template's applies again. The class / has the top-level --half-life.

    \b
    Example:
      rackbank policy set web --share 70 --max none
    """
    keys = {
        key: {"default": None, "none": "none"}.get(text.lower(), text)
        for key, text in given.items()
        if text is not None
    }
    data = Cluster(folder).set_keys(service_class, keys, check_version, create=create)
    if not as_json:
        _print_changes(data["changes"])
    _print_applied(data, as_json)
    if data["file"] and not as_json:
        note(f"Saved in {data['file']}.")
    elif data["changed"] and not as_json:
        note("No file was changed. To save the policy in force: rackbank policy show > FILE")


@policy.command()
@click.argument("version", required=False)
@options.cluster_and_json
def show(version: str | None, folder: str | None, as_json: bool) -> None:
    """Print the policy in force, or an earlier VERSION, as it was written.

    \b
    Example:
      rackbank policy show > policy.toml
    """
    data = Cluster(folder).policy(version)
    if as_json:
        print_json(data)
        return
    note(f"Version {data['version']}, applied by {data['author']} at {data['signed_at']}")
    click.echo(data["text"].rstrip("\n").encode())


@policy.command()
@options.cluster_and_json
def history(folder: str | None, as_json: bool) -> None:
    """List the policies that have been applied, and flag any that lost a conflict.

    \b
    Example:
      rackbank policy history
    """
    data = Cluster(folder).history()
    if as_json:
        print_json(data)
        return
    first_with_text: dict[str, int] = {}
    rows = []
    for each in data["policies"]:
        first = first_with_text.setdefault(each["text"], each["version"])
        remarks = {
            "in force": each["in_force"],
            f"same as {first}": first != each["version"],
            "lost a conflict": each["conflict"],
            "not yet settled": not each["settled"],
        }
        remark = ", ".join(text for text, applies in remarks.items() if applies)
        rows.append([str(each["version"]), each["id"], each["signed_at"], each["author"], remark])
    print_table(["VERSION", "ID", "APPLIED", "BY", "NOTE"], rows, "><<<<")


@policy.command()
@click.argument("version")
@_check_version_option
@options.cluster_and_json
def rollback(version: str, check_version: int | None, folder: str | None, as_json: bool) -> None:
    """Apply an earlier policy again, as a new version.

    VERSION is a number or an ID from `policy history`. After a conflict, roll back to the one that
    you want, even if it is in force already; that settles it.

    \b
    Example:
      rackbank policy rollback 1
    """
    _print_applied(Cluster(folder).rollback(version, check_version), as_json)


def _print_changes(changes: list[Json]) -> None:
    from rackbank.policy.changes import describe_value_change

    for change in changes:
        keys = (f"{key} {describe_value_change(**pair)}" for key, pair in change["keys"].items())
        details = "" if change["change"] == "removed" else f": {', '.join(keys)}"
        click.echo(f"{_MARKS[change['change']]} {change['class']}{details}")


def _print_applied(data: Json, as_json: bool) -> None:
    warn(*data["warnings"])
    applied = f"Policy version {data['version']} is in force."
    unchanged = f"Nothing changed: policy version {data['version']} already says this."
    output.print_result(data, applied if data["changed"] else unchanged, as_json)


def _parse_demands(flags: tuple[str, ...]) -> dict[str, float]:
    demands = {}
    for flag in flags:
        name, _, cpus = (part.strip() for part in flag.partition("="))
        if name in demands:
            raise BadInput(f"--demand: {quoted(name)} is given twice; give it once")
        try:
            demands[name] = float(cpus)
        except ValueError:
            raise BadInput(f"--demand: {quoted(flag)} won't do; write it as web=2.5") from None
    return demands


def _plan_with_replay(cluster: Cluster, file: str, length: str) -> Json:
    """`Cluster.plan`, but with a progress bar, and on every core.

    The Python API can't start processes unasked, since each would import the caller's main module.
    """
    from rackbank.clients.policies import PolicyChange
    from rackbank.clients.what_if import ReplayOptions
    from rackbank.sims.replay.workers import usable_cores

    bar = output.progress_bar()
    task = bar.add_task("planning", total=None)

    def show(stage: str, done: int, total: int) -> None:
        bar.update(task, description=stage, completed=done, total=total)

    replay = replace(ReplayOptions.of(length), progress=show, processes=usable_cores())
    with bar:
        return PolicyChange(cluster.folder, read_text(Path(file)), file).plan(replay)


def _print_prediction(data: Json) -> None:
    basis = data["prediction"]
    columns = ["usage", "predicted"] if basis else []
    shown = _largest_instances(data["classes"], "usage", "predicted")
    rows = [
        [
            output.indented(each["name"]),
            _before_and_after(each, "fraction", ".1%"),
            _before_and_after(each, "target", ",.2f"),
            *(_cpus_and_percent(each[key], basis["capacity"]) for key in columns),
            _reassignment(each),
        ]
        for each in shown
    ]
    header = ["CLASS", "FRACTION", "TARGET", *map(str.upper, columns), ""]
    print_table(header, rows, "<" + ">" * (len(header) - 2) + "<")
    output.note_left_out(len(data["classes"]) - len(shown))
    if basis:
        _print_prediction_notes(basis)


def print_replay(replay: Json) -> None:
    from rackbank.clients.what_if import format_duration

    span = output.format_span(replay)
    click.echo(
        f"Replayed with banking on {counted(replay['nodes'], 'node')}, {span}.\n"
        f"Shares are of {replay['capacity']:,.2f} CPUs; RECORDED is what was really used.\n"
    )
    shares = "demand", "recorded", "before", "after"
    rows, shown = [], _largest_instances(replay["classes"], "before", "after")
    for each in shown:
        losses = ["-"] * 5
        if worst := each["worst"]:
            since = output.format_minute(worst["longest_since"])
            losses = [
                worst["node"],
                f"{worst['loss']:,.2f}",
                f"{worst['peak_loss']:,.2f}",
                format_duration(worst["seconds"]),
                f"{format_duration(worst['longest_seconds'])} from {since}",
            ]
        parts = [_cell(each[key], ".1%") for key in shares]
        rows.append([output.indented(each["name"]), *parts, *losses])
    header = ["CLASS", *map(str.upper, shares), "WORST NODE", "CPUS LOST", "PEAK", "FOR", "LONGEST"]
    print_table(header, rows, "<>>>><>>><")
    output.note_left_out(len(replay["classes"]) - len(shown))


def _largest_instances(rows: list[Json], *keys: str) -> list[Json]:
    """The rows of the listed classes, and of the few instances that are largest by any key."""
    instances = [row for row in rows if row.get("instance")]
    instances.sort(key=lambda row: max(row[key] or 0.0 for key in keys), reverse=True)
    folded = {row["name"] for row in instances[output.INSTANCES_SHOWN :]}
    return [row for row in rows if row["name"] not in folded]


def _print_prediction_notes(basis: Json) -> None:
    remarks = {
        f"Observe mode is on {counted(basis['observing'], 'node')}, where nothing will change; "
        "PREDICTED is what banking would give.": basis["observing"],
        f"Static mode is on {counted(basis['static'], 'node')}; "
        "PREDICTED keeps plain weights there.": basis["static"],
        "The figures are for the long run, once past use has evened out and every max_over is "
        "spent.": basis["long_run"],
        f"PREDICTED is from a sample of the {counted(basis['nodes'], 'node')}.": basis["sampled"],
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
    return " -> ".join(dict.fromkeys(_cell(each, spec) for each in figures))


def _cpus_and_percent(cpus: float | None, capacity: float) -> str:
    return "-" if cpus is None else f"{cpus:,.2f} {f'({cpus / capacity:.1%})':>7}"


def _cell(amount: float | None, spec: str) -> str:
    return "-" if amount is None else format(amount, spec)
