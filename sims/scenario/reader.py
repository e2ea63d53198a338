"""Reads a scenario file, and checks everything that could go wrong before the run starts."""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rackbank.common.errors import SUGGESTION_CANDIDATES_MAX, BadInput, quoted, suggestion
from rackbank.common.text import parse_toml, read_text
from rackbank.common.validation import key_path, validate
from rackbank.hierarchy.settings import Timing
from rackbank.hierarchy.tree.children import CHILDREN_MAX
from rackbank.policy.classes import Policy, TopLevelKeys
from rackbank.policy.file import CLASSES_MAX, build_policy, parse_policy
from rackbank.policy.owners import NO_OWNER
from rackbank.scheduling.limits import TASKS_MAX
from rackbank.sims.scenario import tables
from rackbank.sims.scenario.traces import TraceJob, classes_of, read_trace
from rackbank.topology.hostlist import count_hostlist, expand_hostlist, target_domain
from rackbank.topology.layout import Topology
from rackbank.topology.location import domains, parse_location, parse_member_name
from rackbank.topology.readers import read_topology

NODES_MAX = 250_000
PLACEMENTS_MAX = 5_000_000
"""The limit on the nodes named by all the tables of load and faults together."""
FIGURES_MAX = 2_000_000
"""The limit on periods × classes, each of which is a usage and an ideal in the result."""
NODE_PERIODS_MAX = 50_000_000
"""The limit on nodes × periods, which takes some hours to simulate."""
STEPS_PER_PERIOD = 4
"""Generated load changes on a grid of this many steps a period."""
LOADS = "demand", "shifts", "bursts", "traces"

_BUILT_IN = Path(__file__).parent.parent / "builtin"


@dataclass(frozen=True, slots=True)
class HostSpec:
    """The location and size of a host. `slowdown` multiplies the run time of its tasks."""

    location: str
    cpus: float
    slowdown: float = 1.0


@dataclass(frozen=True)
class Scenario:
    """A scenario that has been read and checked, with the files that it names loaded."""

    file: tables.ScenarioFile
    policy: Policy
    """As it is written, with no instances."""
    timing: Timing
    hosts: dict[str, HostSpec]
    """By the member's name. A manager-only member has no CPUs."""
    traced_jobs: list[list[TraceJob]]
    """The jobs of each `[[traces]]` table, in order."""
    traced_classes: list[list[str]]
    """The leaf of each of those jobs."""
    sampled: Policy
    """The classes that are in every sample. An instance beyond these is there while it has work."""
    file_warnings: list[str]

    def warnings(self) -> list[str]:
        end_s = self.file.periods * self.file.period
        return self.file_warnings + [
            f"{key_path(kind, index, 'at')}: {table.at:g} is not before the end, so it does nothing"
            for kind in (*LOADS, "submit", "faults")
            for index, table in enumerate(getattr(self.file, kind))
            if table.at >= end_s
        ]

    def nodes_of(self, load: tables.LoadTable) -> list[str]:
        """The hosts with CPUs that a table of load applies to."""
        names = self.hosts if load.nodes is None else dict.fromkeys(expand_hostlist(load.nodes))
        return [name for name in names if self.hosts[name].cpus]


def built_in_scenarios() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_BUILT_IN.glob("*.toml"))}


def load_scenario(file: str) -> Scenario:
    """`file` is a path, or the name of a built-in scenario."""
    path, built_in = Path(file), built_in_scenarios()
    if file in built_in and not path.is_file():
        path = built_in[file]
    elif path.name == file and not path.suffix and not path.exists():
        raise BadInput(f"{file}: no such file or built-in scenario; {suggestion(file, built_in)}")
    return parse_scenario(read_text(path), file, path.parent)


def parse_scenario(text: str, source: str, folder: Path = Path()) -> Scenario:
    """Parses and checks a scenario. The paths in it are relative to `folder`."""
    file = validate(tables.ScenarioFile, parse_toml(text, source), source)
    return _Reader(file, source, folder).read()


class _Reader:
    """Checks what the schema can't, such as limits and references, and builds the `Scenario`."""

    def __init__(self, file: tables.ScenarioFile, source: str, folder: Path) -> None:
        self._file, self._source, self._folder = file, source, folder
        self._hosts: dict[str, HostSpec] = {}
        self._placements = 0
        self._warnings: list[str] = []

    def read(self) -> Scenario:
        file = self._file
        policy, timing = self._policy(), self._timing()
        with self._at("duration"):
            if file.periods < 1:
                raise BadInput(f"shorter than one period of {file.period:g} s; lengthen it")
        self._check_figures(len(policy.classes))
        self._read_hosts()
        for kind in LOADS:
            for index, load in enumerate(getattr(file, kind)):
                self._check_load(kind, index, load, policy)
        for index, submission in enumerate(file.submit):
            with self._at("submit", index, "class"):
                policy.require_leaf(submission.service_class)
            with self._at("submit", index, "input"):
                self._check_input(submission)
        known = {domain for spec in set(self._hosts.values()) for domain in domains(spec.location)}
        known.update(d for fault in file.faults if fault.location for d in domains(fault.location))
        for index, fault in enumerate(file.faults):
            for key in (*fault.actions(), "to"):
                with self._at("faults", index, key):
                    self._check_target(getattr(fault, key), known)
        jobs = [read_trace(self._folder / trace.file) for trace in file.traces]
        pairs = zip(file.traces, jobs, strict=True)
        classes = [classes_of(each, trace.by, trace.classes, policy) for trace, each in pairs]
        named = {load.service_class for load in (*file.demand, *file.shifts, *file.bursts)}
        named |= {submission.service_class for submission in file.submit}
        for index in range(len(jobs)):
            named |= self._played_classes(index, jobs[index], classes[index])
        instances = named - policy.leaves.keys()
        sampled = policy.with_instances(instances) if len(instances) <= CLASSES_MAX else policy
        self._check_figures(len(policy.classes) + min(len(instances), CLASSES_MAX))
        return Scenario(file, policy, timing, self._hosts, jobs, classes, sampled, self._warnings)

    def _check_figures(self, classes: int) -> None:
        with self._at("duration"):
            if self._file.periods * classes > FIGURES_MAX:
                raise BadInput(f"periods × classes pass the limit of {FIGURES_MAX:,}; shorten it")

    def _played_classes(self, index: int, jobs: list[TraceJob], classes: list[str]) -> set[str]:
        """The classes of those jobs of a trace that run within the scenario's time."""
        trace, played = self._file.traces[index], set()
        for job, name in zip(jobs, classes, strict=True):
            start, end = trace.span_of(job)
            if job.cpus and start < min(end, self._file.duration):
                played.add(name)
        if ownerless := sorted(name for name in played if NO_OWNER in name.split("/")):
            self._warnings.append(
                f"{key_path('traces', index, 'file')}: jobs that name no user or group all play "
                f"as one owner, as in {quoted(ownerless[0])}"
            )
        return played

    @contextlib.contextmanager
    def _at(self, *key: str | int) -> Iterator[None]:
        """Prefixes any `BadInput` with the file and key that caused it."""
        try:
            yield
        except BadInput as error:
            raise BadInput(f"{self._source}: {key_path(*key)}: {error}") from None

    def _policy(self) -> Policy:
        if self._file.policy is None:
            top = TopLevelKeys(self._file.half_life)
            return build_policy(self._file.classes, self._source, top=top)
        with self._at("policy"):
            if self._file.classes:
                raise BadInput("there are [classes] tables too; keep the one or the other")
            if self._file.half_life:
                raise BadInput("there is a half_life too; move it to the top of the policy")
            path = self._folder / self._file.policy
            return parse_policy(read_text(path), str(path))

    def _timing(self) -> Timing:
        period = self._file.period
        rounds = (self._file.manager_period or period) / period
        with self._at("manager_period"):
            if round(rounds) < 1 or not math.isclose(rounds, round(rounds), rel_tol=1e-6):
                raise BadInput(f"managers report in whole periods; use a multiple of {period:g}")
        return Timing(period, round(rounds))

    def _read_hosts(self) -> None:
        count = 0
        topologies = {}
        for index, table in enumerate(self._file.nodes):
            if table.topology is not None:
                with self._at("nodes", index, "topology"):
                    topologies[index] = read_topology(self._folder / table.topology, table.labels)
            with self._at("nodes", index, "names"):
                names = table.names
                named = len(topologies[index].hosts) if names is None else count_hostlist(names)
                if not named:
                    raise BadInput("names nobody; write a hostlist such as n[1-4]")
                if (count := count + named) > NODES_MAX:
                    raise BadInput(f"more nodes than the limit of {NODES_MAX:,}; name fewer")
        with self._at("duration"):
            if count * self._file.periods > NODE_PERIODS_MAX:
                limit = NODE_PERIODS_MAX
                raise BadInput(f"nodes × periods pass the limit of {limit:,}; shorten it")
        for index, table in enumerate(self._file.nodes):
            with self._at("nodes", index, "names"):
                specs: dict[str, HostSpec] = {}
                for name, location in _members_of(table, topologies.get(index)):
                    if parse_member_name(name) in self._hosts:
                        raise BadInput(f"{quoted(name)} is listed twice; list it once")
                    if location not in specs:
                        specs[location] = HostSpec(location, table.cpus, table.slowdown)
                    self._hosts[name] = specs[location]
        self._warnings = [warning for each in topologies.values() for warning in each.warnings]
        children = Counter(spec.location for spec in self._hosts.values())
        children += Counter(path[-2] for each in list(children) if (path := domains(each))[1:])
        ((location, count),) = children.most_common(1)
        with self._at("nodes"):
            if count > CHILDREN_MAX:
                raise BadInput(
                    f"{location} has {count:,} children, and a manager takes {CHILDREN_MAX:,}; "
                    "divide them with fan_out"
                )
            if not any(spec.cpus for spec in self._hosts.values()):
                raise BadInput("every member is manager-only; add some with cpus")

    def _check_load(self, kind: str, index: int, load: tables.LoadTable, policy: Policy) -> None:
        with self._at(kind, index, "nodes"):
            self._check_hostlist(load.nodes)
        if isinstance(load, tables.DemandTable):
            with self._at(kind, index, "class"):
                policy.require_leaf(load.service_class)
        step_s = self._file.period / STEPS_PER_PERIOD
        with self._at(kind, index):
            if min(getattr(load, key, step_s) for key in ("every", "busy", "idle")) < step_s:
                raise BadInput(f"shorter than a quarter period; make each time {step_s:g} or more")
        if isinstance(load, tables.TraceTable):
            with self._at(kind, index, "classes"):
                for name in load.classes:
                    if not policy.leads_to_template(name):
                        policy.require_leaf(name)

    def _check_input(self, submission: tables.SubmitTable) -> None:
        name, known = submission.input, self._file.data
        if name is not None and name not in known:
            raise BadInput(f"there is no [data] table {quoted(name)}; {suggestion(name, known)}")
        if name is not None and submission.tasks * known[name].files > TASKS_MAX:
            raise BadInput(f"tasks × files pass the limit of {TASKS_MAX:,}; have fewer")

    def _check_target(self, target: object, known: set[str]) -> None:
        if not isinstance(target, str):
            return
        if (domain := target_domain(target)) is None:
            self._check_hostlist(target)
        elif domain not in known:
            remedy = suggestion(domain, sorted(known))
            raise BadInput(f"there is no domain {quoted(domain)}; {remedy}")

    def _check_hostlist(self, hostlist: str | None) -> None:
        count = len(self._hosts) if hostlist is None else count_hostlist(hostlist)
        self._placements += count
        if self._placements > PLACEMENTS_MAX:
            raise BadInput(f"the tables name more than {PLACEMENTS_MAX:,} nodes in all; name fewer")
        if not count:
            raise BadInput("names nobody; write a hostlist such as n[1-4]")
        for name in expand_hostlist(hostlist or ""):
            if name not in self._hosts:
                near = list(self._hosts)[:SUGGESTION_CANDIDATES_MAX]
                raise BadInput(f"no [[nodes]] table has {quoted(name)}; {suggestion(name, near)}")


def _members_of(table: tables.NodesTable, topology: Topology | None) -> Iterator[tuple[str, str]]:
    """The name and location of each member in a `[[nodes]]` table."""
    names = expand_hostlist(table.names or "")
    location_of = functools.cache(functools.partial(_location, table))
    for place, name in enumerate(topology.hosts if topology and table.names is None else names):
        rack = place // table.fan_out[0] if table.fan_out else 0
        yield name, topology.host(name).location if topology else location_of(rack)


def _location(table: tables.NodesTable, rack: int) -> str:
    """A rack's location. `fan_out` gives the nodes in a rack, the racks in a row, and so on."""
    parts = [f"r{rack + 1}"] if table.fan_out else []
    for size in table.fan_out[1:]:
        rack //= size
        parts.append(f"g{rack + 1}")
    return parse_location("/".join([table.location, *reversed(parts)]))
