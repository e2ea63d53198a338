"""Predictions for `policy plan`, and `history export`.

This module fetches the nodes' demand, live or recorded, from the cluster. `sims.replay` then works
out what a policy would do with that demand.
"""

import math
import pwd
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

from rackbank.agents.directory import look_up
from rackbank.agents.folders import DEFAULT_PERIOD_S, DEV_PLAN
from rackbank.agents.network.local_client import ask
from rackbank.clients.history.recordings import fetch_minutes, select_nodes
from rackbank.common.aliases import Json
from rackbank.common.errors import BadInput, Failure, listed, quoted
from rackbank.common.times import TimeLike, parse_duration, to_datetime
from rackbank.policy.classes import Policy, ancestry
from rackbank.policy.file import parse_policy
from rackbank.policy.owners import NO_OWNER, Owner
from rackbank.sims.extras import require_package
from rackbank.sims.replay import prediction
from rackbank.sims.replay.class_mapping import changed_matches, map_classes, moved_matches
from rackbank.sims.replay.prediction import NodeLoad, predict_usage
from rackbank.sims.replay.recording import Recording, classes_in
from rackbank.topology.hostlist import expand_hostlist

ProgressCallback = Callable[[str, int, int], None]
"""Called with the name of the stage, the amount done, and the total."""

READINGS = 5
"""Periods to average: in a small cluster, a single period can be several points off. A large
cluster answers more slowly, and so gets fewer readings, but it also needs fewer."""
SPAN_S_MAX = 8 * 86_400
"""Nodes keep their minutes for a week, so there is no more to fetch."""
NODE_MINUTES_MAX = 25_000_000
"""Bounds a fetch. With ten classes on each node, a recording of this size takes 2G of memory."""
COVERAGE_MIN = 0.99
"""Warn if less of the history is recorded. Restarts leave gaps that aren't worth a warning."""


@dataclass(frozen=True)
class ReplayOptions:
    """How much recorded history to replay, on how many processes, and where to report progress."""

    seconds: float
    progress: ProgressCallback = lambda stage, done, total: None
    processes: int = 1

    @classmethod
    def of(cls, length: str | float) -> "ReplayOptions":
        """Parses a length of time. Raises at once if NumPy, which a replay needs, is missing."""
        seconds = parse_duration(length if isinstance(length, str) else f"{length:f}s")
        require_package("numpy", "--replay")
        return cls(seconds)


@dataclass
class PolicyComparison:
    """Compares a new policy, `after`, with the policy in force, `before`, on real demand.

    Anything that limits the accuracy of the answers is appended to `warnings`.
    """

    folder: Path
    before: Policy
    after: Policy
    warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._adopting = not (self.folder / DEV_PLAN).exists()
        self._find_user = cache(_find_user)
        if not self._adopting:
            return
        moved = moved_matches(self.before, self.after).items()
        if moves := [f"{quoted(old)} to {quoted(new)}" for old, new in moved]:
            problem = "a `match` moves, and the figures take all its class's work along"
            self.warnings.append(f"{problem}: {listed(moves)}")
        if names := changed_matches(self.before, self.after):
            self.warnings.append(
                f"`match` changes for {listed([*map(quoted, names)])}, so work may change class, "
                "which the figures can't foresee; `rackbank adopt plan FILE` shows where it goes"
            )

    def class_mapping(self, names: Iterable[str]) -> dict[str, str]:
        """Maps each class that has work now to the class that gets that work under `after`."""
        return map_classes(
            names, self.before, self.after, adopting=self._adopting, find_user=self._find_user
        )

    def _warn_of_unknown_owners(self, mapping: Mapping[str, str]) -> None:
        ownerless = [old for old, new in mapping.items() if NO_OWNER in new and NO_OWNER not in old]
        warning = (
            f"nothing says whose the work in {listed([*map(quoted, sorted(ownerless))])} is, so "
            "the figures count it as one owner's"
        )
        if ownerless and warning not in self.warnings:
            self.warnings.append(warning)

    def predict(self, shares: Json | None) -> tuple[Json, dict[str, Json]]:
        """Predicts each class's usage if every node's demand stayed as it is now.

        Returns the basis of the prediction, and each class's `demand`, `usage` and `predicted`.
        """
        if shares is None:
            raise Failure("the tree has no figures just now; try again in a few seconds")
        rows, unreached = _read_live_demand(self.folder)
        if not rows:
            raise Failure("no node has reported any CPUs yet")
        if unreached:
            left_out = listed(unreached)
            self.warnings.append(f"the prediction leaves out {left_out}, as no manager answered")
        overrides = shares.get("nodes_by_mode", {}).items()
        mode_of = {name: mode for mode, names in overrides for name in expand_hostlist(names)}
        modes = [mode_of.get(row["name"], str(shares["mode"])) for row in rows]
        mapping = self.class_mapping({name for row in rows for name in row["demand"]})
        self._warn_of_unknown_owners(mapping)
        loads = (_node_demand(row, mapping, mode) for row, mode in zip(rows, modes, strict=True))
        nodes = prediction.merge_similar_nodes(self.after.with_instances(mapping.values()), loads)
        sampled = prediction.needs_sampling(nodes)
        predicted = predict_usage(self.after, prediction.sample_nodes(nodes) if sampled else nodes)
        columns = {
            key: _roll_up(self.before, (item for row in rows for item in row[key].items()))
            for key in ("demand", "usage")
        } | {"predicted": _roll_up(self.after, predicted.items())}
        basis = {
            "capacity": round(math.fsum(row["capacity"] for row in rows), 6),
            "nodes": len(rows),
            "observing": modes.count("observe"),
            "static": modes.count("static"),
            "sampled": sampled,
            "long_run": self.after.has_half_life or self.after.has_max_over,
        }
        names = columns["predicted"] | columns["demand"] | columns["usage"]
        return basis, {n: {key: by.get(n) for key, by in columns.items()} for n in names}

    def replay(self, options: ReplayOptions) -> Json:
        """Runs both policies on the recorded demand, and returns how each class fares."""
        from rackbank.sims.replay.comparison import compare_policies

        now = time.time()
        recording = _fetch(self.folder, now - options.seconds, now, None, options.progress)
        self.warnings += _unreached_warnings(recording)
        mapping = self.class_mapping(classes_in(recording))
        self._warn_of_unknown_owners(mapping)
        progress, processes = partial(options.progress, "replaying"), options.processes
        result = compare_policies(recording, self.before, self.after, mapping, progress, processes)
        # The span asked for begins and ends within a minute.
        if (recorded_s := result["until"] - result["since"]) < options.seconds - 120:
            recorded, wanted = format_duration(recorded_s), format_duration(options.seconds)
            self.warnings.append(f"the history holds only {recorded} of the {wanted} asked for")
        if result["coverage"] < COVERAGE_MIN:
            self.warnings.append(
                f"{1 - result['coverage']:.0%} of the nodes' minutes have no record; "
                "each minute is replayed on the nodes that have one"
            )
        return result | {"unreached": recording.unreached}


def export_history(folder: Path, since: TimeLike, until: TimeLike, hostlist: str | None) -> Json:
    """Converts the recorded demand and the policy in force to a scenario for the simulator."""
    from rackbank.sims.replay.export import STEP_S, export_scenario

    now = time.time()
    start, end = (to_datetime(each, now).timestamp() for each in (since, until))
    if start >= min(end, now):
        raise BadInput(f"--since {quoted(str(since))} must be in the past, and before --until")
    names = None if hostlist is None else expand_hostlist(hostlist)
    if names == []:
        raise BadInput("--nodes names nobody; write a hostlist such as n[1-4]")
    policy = parse_policy(ask(folder, "GetDocuments")["policy"]["text"], "the policy in force")
    recording = _fetch(folder, start, min(end, now), names, lambda stage, done, total: None)
    scenario, warnings = export_scenario(recording, policy), _unreached_warnings(recording)
    if scenario.left_out:
        gone = listed([*map(quoted, scenario.left_out)])
        warnings.append(f"the policy in force has no class for {gone}, which is left out")
    return {
        "scenario": scenario.text,
        "since": scenario.since,
        "until": scenario.until,
        "nodes": len(recording.nodes),
        "duration": scenario.steps * STEP_S,
        "step": scenario.step_minutes * 60,
        "warnings": warnings,
    }


def format_duration(seconds: float) -> str:
    """Formats a length of time in its two largest units, such as `2d 5h` or `12m`."""
    hours, minutes = divmod(round(seconds / 60), 60)
    parts = zip((*divmod(hours, 24), minutes), "dhm", strict=True)
    return " ".join([f"{number}{unit}" for number, unit in parts if number][:2]) or "0m"


def _find_user(name: str) -> Owner | None:
    """A user and their groups, by name or by id, if this machine's directory has them."""
    try:
        uid = int(name) if name.isdecimal() else pwd.getpwnam(name).pw_uid
    except (KeyError, ValueError, OSError):
        return None
    owner, _ = look_up(uid, None)
    return owner


def _read_live_demand(folder: Path) -> tuple[list[Json], list[str]]:
    """Returns each node's mean capacity, demand and usage, and the domains that never answered."""
    readings: defaultdict[str, list[Json]] = defaultdict(list)
    missed, began_at = [], time.monotonic()
    for number in range(READINGS):
        time.sleep(max(0.0, began_at + number * DEFAULT_PERIOD_S - time.monotonic()))
        live = ask(folder, "GetBreakdown", by="node")
        missed.append(set(live["unreached"]))
        for row in live["rows"]:
            readings[row["name"]].append(row)
        if time.monotonic() - began_at > READINGS * DEFAULT_PERIOD_S:
            break
    means = [_mean(rows) for rows in readings.values()]
    return [row for row in means if row["capacity"] > 0], sorted(set.intersection(*missed))


def _mean(rows: list[Json]) -> Json:
    mean = {"name": rows[0]["name"], "capacity": sum(row["capacity"] for row in rows) / len(rows)}
    for key in ("demand", "usage"):
        names = sorted({name for row in rows for name in row[key]})
        mean[key] = {n: sum(row[key].get(n, 0.0) for row in rows) / len(rows) for n in names}
    return mean


def _fetch(
    folder: Path, since: float, until: float, names: list[str] | None, progress: ProgressCallback
) -> Recording:
    """Fetches the recorded minutes, and leaves out nodes that have none in the span."""
    since = max(since, until - SPAN_S_MAX)
    count = len(select_nodes(ask(folder, "GetStatus")["members"], names))
    if count * (until - since) / 60 > NODE_MINUTES_MAX:
        raise BadInput(
            f"nodes × minutes pass the limit of {NODE_MINUTES_MAX:,}; for {count:,} nodes, "
            f"ask for at most {format_duration(NODE_MINUTES_MAX // count * 60)}"
        )
    found = fetch_minutes(folder, since, until, names, partial(progress, "fetching"))
    if nodes := [node for node in found.nodes if not all(map(math.isnan, node.capacity))]:
        return replace(found, nodes=nodes)
    if found.unreached and not found.nodes:
        raise Failure(f"no history came from {listed(found.unreached)}; see `rackbank status`")
    raise Failure("no node has a record of that time; each keeps a week, by whole minutes")


def _unreached_warnings(recording: Recording) -> list[str]:
    if not recording.unreached:
        return []
    return [f"no history came from {listed(recording.unreached)}, so the figures are for the rest"]


def _node_demand(row: Json, mapping: Mapping[str, str], mode: str) -> NodeLoad:
    """One node's capacity and demand, with the demand moved to the new policy's classes."""
    demand: defaultdict[str, float] = defaultdict(float)
    for name, cpus in row["demand"].items():
        if cpus > 0:
            demand[mapping[name]] = min(demand[mapping[name]] + cpus, row["capacity"])
    return NodeLoad(row["capacity"], dict(demand), static=mode == "static")


def _roll_up(policy: Policy, amounts: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Sums leaves into their ancestors. Unlike `Policy.roll_up`, it keeps unknown classes."""
    totals = dict.fromkeys(policy.classes, 0.0)
    for leaf, cpus in amounts:
        for name in ancestry(leaf):
            totals[name] = totals.get(name, 0.0) + cpus
    return {name: round(cpus, 6) for name, cpus in totals.items()}
