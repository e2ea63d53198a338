"""Options that several commands share, the types of their values, and their shell completion."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial, reduce
from pathlib import Path
from typing import Any, TypeVar

import click

from rackbank.agents import folders
from rackbank.clients.cli.output import warn
from rackbank.common.errors import BadInput, RackbankError, quoted
from rackbank.common.sizes import parse_size
from rackbank.common.text import read_text
from rackbank.scheduling.limits import parse_label

T = TypeVar("T")
Command = TypeVar("Command", bound=Callable[..., object])


class Parsed(click.ParamType[T]):
    """An option's value that one of rackbank's own parsers checks and converts."""

    def __init__(self, name: str, parse: Callable[[str], T]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> T:
        try:
            return self._parse(value)
        except BadInput as error:
            self.fail(f"{error}.", param, ctx)


def number(low: float, high: float) -> Parsed[float]:
    """The type of a number within a range. Unlike `click.FloatRange`, it refuses "nan"."""

    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if low <= float(text) <= high:
                return float(text)
        raise BadInput(f"{quoted(text)} won't do; give a number from {low:g} to {high:g}")

    return Parsed("number", parse)


def _parse_duration(text: str) -> float:
    from rackbank.common.times import parse_seconds

    return parse_seconds(text)


def class_names(context: click.Context, _parameter: click.Parameter, prefix: str) -> list[str]:
    return _complete_from_cluster(context, "shares", "classes", prefix)


def member_names(context: click.Context, _parameter: click.Parameter, prefix: str) -> list[str]:
    return _complete_from_cluster(context, "status", "members", prefix)


def _complete_from_cluster(context: click.Context, method: str, key: str, prefix: str) -> list[str]:
    """Names for shell completion, from the rows under `key` that a method of `Cluster` returns."""
    from rackbank.clients.cluster import Cluster  # An agent loads this module, but needs no client.

    try:
        rows = getattr(Cluster(context.params.get("folder")), method)()[key]
    except RackbankError:
        return []
    return [row["name"] for row in rows if row["name"].startswith(prefix)]


CGROUP = Parsed("path", folders.parse_cgroup_path)
SIZE = Parsed("size", parse_size)
DURATION = Parsed("time", _parse_duration)
LABEL = Parsed("label", parse_label)

member_option = partial(click.option, shell_complete=member_names)
"""`click.option`, for an option whose value the shell completes with members' names."""
flag = partial(click.option, is_flag=True)
"""`click.option`, for an option that takes no value."""
cpus_option = partial(click.option, "--cpus", type=number(0.001, 1e6))
file_option = partial(click.option, metavar="FILE")
folder_option = partial(click.option, "--cluster", "folder", metavar="DIR")
cluster_option = folder_option(
    help="The cluster folder. Default: $RACKBANK_CLUSTER, /etc/rackbank, or your dev cluster."
)
# For commands that need no cluster, since scripts pass the flag to every one.
ignored_cluster_option = click.option("--cluster", hidden=True, expose_value=False)
dev_folder_option = folder_option(
    help="The dev cluster's folder. Default: $RACKBANK_CLUSTER, or ~/.local/state/rackbank/dev."
)
topology_label_option = click.option(
    "--label",
    "labels",
    multiple=True,
    metavar="KEY",
    help="A Kubernetes label for each level, the widest first. Default: region and zone.",
)
json_option = flag("--json", "as_json", help="Print JSON.")
first_policy_option = file_option(
    "--policy", "policy_file", help="The first policy. Default: web 60, batch 30, research 10."
)
signals_option = flag(
    "--signals", help="Enforce by SIGSTOP and SIGCONT, even where cgroups would work."
)
pressure_option = flag(
    "--no-pressure", help="Sample threads' waiting time, and ignore cpu.pressure."
)
node_label_option = click.option(
    "--label", "labels", multiple=True, type=LABEL, help="Only on nodes that have it."
)
period_option = click.option(
    "--period",
    "period_s",
    type=number(folders.PERIOD_S_MIN, folders.PERIOD_S_MAX),
    default=folders.DEFAULT_PERIOD_S,
    show_default=True,
    help="Seconds between reports.",
)
class_option = click.option(
    "--class",
    "service_class",
    required=True,
    metavar="CLASS",
    help="A leaf class, or the parent of a template for your own instance.",
    shell_complete=class_names,
)


def count_option(name: str, high: int, low: int = 1, **more: Any) -> Callable[[Command], Command]:
    """`click.option`, for a whole number from `low` to `high`."""
    return click.option(name, type=click.IntRange(low, high), metavar="N", **more)


def choice_option(name: str, words: Sequence[str], **more: Any) -> Callable[[Command], Command]:
    """`click.option`, for one of `words`. The first is the default."""
    return click.option(name, type=click.Choice(words), default=words[0], show_default=True, **more)


def combine(*decorators: Callable[[Any], Any]) -> Callable[[Command], Command]:
    """One decorator that does what these would, written one above the other."""
    return lambda command: reduce(lambda inner, add: add(inner), reversed(decorators), command)


cluster_and_json = combine(cluster_option, json_option)
"""Adds `--cluster` and `--json`, which reach the command as `folder` and `as_json`."""


def dev_folder(given: str | None) -> Path:
    return folders.chosen_cluster(given) or folders.default_dev_cluster()


def first_policy_text(policy_file: str | None) -> str:
    """The text of a new cluster's policy: the file, once checked, or else the example."""
    from rackbank.agents.cluster_folder import EXAMPLE_POLICY
    from rackbank.banking.policy_warnings import policy_warnings
    from rackbank.policy.file import parse_policy

    if policy_file is None:
        return EXAMPLE_POLICY
    text = read_text(Path(policy_file))
    warn(*policy_warnings(parse_policy(text, policy_file)))
    return text
