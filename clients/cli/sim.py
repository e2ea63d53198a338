"""`rackbank sim`, which runs a scenario in the simulator and prints a summary."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from rackbank.clients.cli import options, output
from rackbank.clients.cli.output import counted, print_json, print_table, warn
from rackbank.sims.algorithm import ALGORITHMS

if TYPE_CHECKING:
    from rackbank.sims.run import RunResult
    from rackbank.sims.scenario.reader import Scenario


@click.command()
@click.argument("file", required=False)
@click.option(
    "--algorithm",
    "algorithms",
    multiple=True,
    type=click.Choice(ALGORITHMS),
    help="Default: banking. Give it more than once to compare.",
)
@options.flag("--compare", help="Run every algorithm, side by side.")
@click.option("--seed", type=int, help="In place of the file's.")
@click.option("--plot", metavar="OUT", help="Draw shares over time, as .png, .svg or .pdf.")
@options.flag("--list", "list_built_in", help="List the built-in scenarios.")
@options.ignored_cluster_option
@options.json_option
def sim(
    file: str | None,
    algorithms: tuple[str, ...],
    compare: bool,
    seed: int | None,
    plot: str | None,
    list_built_in: bool,
    as_json: bool,
) -> None:
    """Simulate a scenario: a file, or a built-in one by name. Needs no cluster.

    The members are the same code that agents run. Errors are the worst class's distance from the
    ideal, in points (percent of the cluster).

    \b
    Example:
      rackbank sim paper-2 --algorithm static --algorithm banking --plot shares.png
    """
    from rackbank.sims import plots
    from rackbank.sims import run as summary
    from rackbank.sims.scenario.reader import built_in_scenarios, load_scenario

    if list_built_in:
        paths = built_in_scenarios().items()
        rows = [(name, load_scenario(str(path)).file.description) for name, path in paths]
        if as_json:
            print_json({"scenarios": [{"name": name, "description": text} for name, text in rows]})
        else:
            print_table(["SCENARIO", "ABOUT"], rows, "<<")
        return
    if file is None:
        raise click.UsageError("Name a scenario; --list shows the built-in ones.")
    scenario = load_scenario(file)
    if plot is not None:
        plots.check_plot_path(Path(plot))
    names = list(dict.fromkeys(ALGORITHMS if compare else algorithms or ["banking"]))
    warn(*scenario.warnings())
    results = _simulate(scenario, names, seed)
    for name, result in results.items():
        for fault in result.faults:
            if not fault.members and fault.action != "loss":
                warn(f"under {name}, the {fault.action} at {fault.t:g} s found no member")
    if as_json:
        data = {name: summary.result_as_json(each) for name, each in results.items()}
        print_json({"algorithms": data} if compare or len(algorithms) > 1 else data[names[0]])
    else:
        _print_summaries(scenario, results)
    if plot is not None:
        plots.plot_shares(results, Path(plot))


def _simulate(scenario: "Scenario", names: list[str], seed: int | None) -> dict[str, "RunResult"]:
    from rackbank.sims.run import algorithm_factory, simulate

    factories = {name: algorithm_factory(name) for name in names}
    results = {}
    with output.progress_bar() as progress:
        task = progress.add_task("", total=scenario.file.periods * len(names))
        for name, factory in factories.items():
            progress.update(task, description=name)
            results[name] = simulate(scenario, factory, seed, lambda: progress.advance(task))
    return results


def _print_summaries(scenario: "Scenario", results: dict[str, "RunResult"]) -> None:
    from rackbank.sims.run import summarise

    first = next(iter(results.values()))
    click.echo(
        f"{counted(len(scenario.hosts), 'member')}, {first.capacity:,.10g} CPUs, "
        f"{counted(scenario.file.periods, 'period')} of {first.period_s:g} s\n"
    )
    ends = [first.samples[-1].ideal, *(each.samples[-1].usage for each in results.values())]
    tree = scenario.sampled.with_instances(name for each in ends for name in each)
    totals = [tree.roll_up(each) for each in ends]
    # Of many instances, only the largest are shown.
    instances = sorted(tree.leaves.keys() - scenario.policy.leaves.keys())
    instances.sort(key=totals[0].__getitem__, reverse=True)
    folded = set(instances[output.INSTANCES_SHOWN :])
    rows = [
        [output.indented(name), *(f"{each[name] / first.capacity:.1%}" for each in totals)]
        for name in tree.classes
        if name not in folded
    ]
    print_table(["AT THE END", "ideal", *results], rows, "<" + ">" * len(totals))
    output.note_left_out(len(folded))
    click.echo()
    columns = [
        {
            "mean error, points": f"{s.mean_error:.2f}",
            "long-run error": f"{s.long_run_error:.2f}",
            "final error": f"{s.final_error:.2f}",
            "long-run error, of own due": f"{s.long_run_relative_error:.1f}%",
            "final error, of own due": f"{s.final_relative_error:.1f}%",
            "periods to settle": "-" if s.settle_periods is None else str(s.settle_periods),
            "unsteadiness, points": f"{s.unsteadiness:.2f}",
            "utilisation": f"{s.utilisation:.1%}",
            "busiest member: messages/s": f"{s.messages_per_s:,.0f}",
            "busiest member: bytes/s": f"{s.bytes_per_s:,.0f}",
        }
        for s in map(summarise, results.values())
    ]
    rows = [[figure, *(column[figure] for column in columns)] for figure in columns[0]]
    print_table(["OVER THE RUN", *results], rows, "<" + ">" * len(results))
    if first.jobs:
        click.echo()
        _print_jobs(first)


def _print_jobs(result: "RunResult") -> None:
    rows = [
        [
            job.service_class,
            f"{job.succeeded:,}/{job.tasks:,}",
            f"{job.attempts:,}",
            *("-" if t is None else f"{t:.1f}" for t in (job.submitted, job.started, job.finished)),
            job.state,
            job.reason,
        ]
        for job in result.jobs
    ]
    header = ["JOB IN", "DONE", "ATTEMPTS", "SUBMITTED", "STARTED", "FINISHED", "STATE", "WHY"]
    print_table(header, rows, "<>>>>><<")
