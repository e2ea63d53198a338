"""The policy file: its TOML keys and limits, and `parse_policy`, which turns it into a `Policy`.

A new key for a class is a field of the same name in `ClassTable` here and in `ServiceClass` in
`classes.py`. For `[jobs]`, those are `JobsTable` and `JobRules`. docs/policy.md lists the keys.
"""

import contextlib
import json
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, model_validator

from rackbank.common.errors import BadInput, closest, quoted
from rackbank.common.sizes import parse_size
from rackbank.common.text import parse_toml
from rackbank.common.times import parse_seconds
from rackbank.common.validation import PositiveRate, TomlTable, key_path, validate
from rackbank.policy import classes
from rackbank.policy.classes import (
    DEFAULT_JOB_RULES,
    NO_TOP_LEVEL_KEYS,
    CpuAmount,
    JobRules,
    MemoryAmount,
    NoticeRules,
    Policy,
    ServiceClass,
    TopLevelKeys,
)
from rackbank.policy.names import check_templates, implied_parents, name_problem
from rackbank.policy.templates import Templates, has_variable
from rackbank.policy.workloads import is_label_selector

CLASSES_MAX = 2000
CPUS_MAX = 1e9
DURATION_DAYS_MAX = 400
MEMORY_BYTES_MIN = 1024 * 1024

_SHARE_KEYS = "share", "min", "max", "node_min", "preempt_after", "half_life", "max_over"
_MAIL_ADDRESS = re.compile(r"(\w|\{user\})([\w.+=-]|\{user\})*(@([\w.-]|\{user\})+)?", re.ASCII)
_NAMESPACE_GLOB = re.compile(r"[a-z0-9*?!\[\]-]+")
_PERCENTAGE = re.compile(r"\s*([0-9]+\.?[0-9]*|\.[0-9]+)\s*%\s*")


def _percentage(value: object) -> float | None:
    match = _PERCENTAGE.fullmatch(value) if isinstance(value, str) else None
    if match and float(match[1]) > 100:
        raise ValueError(f"{quoted(value)} is more than there is; write at most 100%")
    return float(match[1]) / 100 if match else None


def _amount(value: Any) -> CpuAmount:
    if (part := _percentage(value)) is not None:
        return CpuAmount(part, relative=True)
    if type(value) in (int, float) and 0 <= value <= CPUS_MAX:
        return CpuAmount(float(value))
    raise ValueError(
        f"{quoted(value)} won't do; write CPUs as a number from 0 to {CPUS_MAX:,.0f}, "
        'or a percentage of the cluster such as "20%"'
    )


def _node_min(value: object) -> float:
    if (part := _percentage(value)) is not None:
        return part
    if value == 0 and value is not False:
        return 0.0
    raise ValueError(f'{quoted(value)} won\'t do; write a percentage such as "40%", or 0 for none')


def _duration(value: Any) -> float | None:
    """Seconds, from text such as "7d" or from a number. 0 turns the key off."""
    seconds: Any
    try:
        seconds = parse_seconds(value) if isinstance(value, str) else value
    except BadInput:
        seconds = None
    if type(seconds) in (int, float) and (not seconds or 1 <= seconds <= DURATION_DAYS_MAX * 86400):
        return float(seconds) or None
    raise ValueError(
        f'{quoted(value)} won\'t do; write a time such as "10m" or "7d", from 1s to '
        f"{DURATION_DAYS_MAX}d, or 0 for none"
    )


def _memory(value: Any) -> MemoryAmount:
    if part := _percentage(value):
        return MemoryAmount(part, relative=True)
    with contextlib.suppress(BadInput):
        if type(value) in (str, int) and (size := parse_size(str(value))) >= MEMORY_BYTES_MIN:
            return MemoryAmount(size)
    raise ValueError(
        f'{quoted(value)} won\'t do; write a size of at least 1M, such as "16G", or a percentage '
        'of a node\'s memory, such as "25%"'
    )


def _mail_address(value: object) -> str:
    if isinstance(value, str) and len(value) <= 254 and _MAIL_ADDRESS.fullmatch(value.strip()):
        return value.strip()
    raise ValueError(
        f'{quoted(value)} won\'t do; write one address, such as "{{user}}@example.org"'
    )


def _command(words: list[str]) -> list[str]:
    if not words or not words[0].startswith("/") or any("\0" in word for word in words):
        raise ValueError(
            'write a program\'s full path and its arguments, as in ["/usr/bin/logger"]'
        )
    return words


def _account(value: object) -> str:
    if type(value) in (str, int) and str(value).strip():
        return str(value).strip()
    raise ValueError(f"{quoted(value)} won't do; write a name in quotes, or a numeric id")


def _namespace(value: object) -> str:
    if isinstance(value, str) and _NAMESPACE_GLOB.fullmatch(value):
        return value
    raise ValueError(
        f"{quoted(value)} can never match, since a namespace's name has only a-z, 0-9 and -; "
        'write a name, or a glob such as "team-*"'
    )


def _selector(value: object) -> str:
    if isinstance(value, str) and is_label_selector(value):
        return value
    raise ValueError(
        f'{quoted(value)} won\'t do; write a selector such as "app=web", "app=web-*,tier!=test", '
        '"canary" or "!canary"'
    )


def _selectors(value: object) -> object:
    """A table is one selector that needs all its labels, as Kubernetes' `matchLabels` is."""
    if not isinstance(value, dict):
        return value
    for key, each in value.items():
        if not isinstance(each, str):
            raise ValueError(f"put the value of {quoted(key)} in quotes, and any key with a dot")
    return [",".join(f"{key}={each}" for key, each in value.items())] if value else []


_Selectors = Annotated[list[Annotated[str, PlainValidator(_selector)]], BeforeValidator(_selectors)]
_Accounts = list[Annotated[str, PlainValidator(_account)]]
"""Users or groups, by name or by numeric id."""
Duration = Annotated[float | None, PlainValidator(_duration)]


class _MatchTable(TomlTable):
    """A class's `match` table: which existing cgroups the class adopts."""

    slices: list[str] = Field(default_factory=list)
    units: list[str] = Field(default_factory=list)
    cgroups: list[str] = Field(default_factory=list)
    users: _Accounts = Field(default_factory=list)
    groups: _Accounts = Field(default_factory=list)
    namespaces: list[Annotated[str, PlainValidator(_namespace)]] = Field(default_factory=list)
    pod_labels: _Selectors = Field(default_factory=list)
    slurm_users: _Accounts = Field(default_factory=list)
    slurm_groups: _Accounts = Field(default_factory=list)
    slurm_accounts: _Accounts = Field(default_factory=list)
    slurm_partitions: _Accounts = Field(default_factory=list)


class ClassTable(TomlTable):
    """The keys of one `[classes.NAME]` table. `ServiceClass` says what each means."""

    share: float = Field(default=1.0, ge=0)
    min: Annotated[CpuAmount | None, PlainValidator(_amount)] = None
    max: Annotated[CpuAmount | None, PlainValidator(_amount)] = None
    node_min: Annotated[float | None, PlainValidator(_node_min)] = None
    users: _Accounts | None = None
    groups: _Accounts | None = None
    match: _MatchTable = Field(default_factory=_MatchTable)
    preempt_after: float | None = Field(default=None, ge=0, le=86400)
    half_life: Duration = None
    max_over: Duration = None
    node_memory_max: Annotated[MemoryAmount | None, PlainValidator(_memory)] = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_dotted_nesting(cls, table: Any) -> Any:
        for key, value in table.items() if isinstance(table, dict) else ():
            known = cls.model_fields.keys()
            nested = key not in known and isinstance(value, dict) and value.keys() <= known
            if nested and not closest(key, known, cutoff=0.85):
                raise ValueError(
                    f"unknown table {quoted(key)}; quote the full name of a nested class, "
                    'as in [classes."batch/etl"]'
                )
        return table


class JobsTable(TomlTable):
    """The keys of the `[jobs]` table. `JobRules` says what each means."""

    enabled: bool | None = None
    users: _Accounts | None = None
    groups: _Accounts | None = None
    root: bool = DEFAULT_JOB_RULES.root
    grace: float = Field(default=DEFAULT_JOB_RULES.grace, ge=0, le=3600)
    lost_after: float = Field(default=DEFAULT_JOB_RULES.lost_after, ge=3, le=3600)
    offer_timeout: float = Field(default=DEFAULT_JOB_RULES.offer_timeout, ge=0.5, le=600)
    placement: classes.PlacementStrategy = DEFAULT_JOB_RULES.placement
    rack_rate: PositiveRate = DEFAULT_JOB_RULES.rack_rate
    core_rate: PositiveRate = DEFAULT_JOB_RULES.core_rate
    locality_wait: float = Field(default=DEFAULT_JOB_RULES.locality_wait, ge=0, le=3600)
    archive_reads: int = Field(default=DEFAULT_JOB_RULES.archive_reads, ge=1, le=10_000)
    archive_timeout: float = Field(default=DEFAULT_JOB_RULES.archive_timeout, ge=1, le=86400)
    cache_lifetime: float = Field(default=DEFAULT_JOB_RULES.cache_lifetime, ge=1, le=1e9)
    prices: bool = DEFAULT_JOB_RULES.prices


class _NoticesTable(TomlTable):
    """The keys of the `[notices]` table. `NoticeRules` says what each means."""

    terminal: bool | None = None
    mail: Annotated[str | None, PlainValidator(_mail_address)] = None
    command: Annotated[list[str], Field(max_length=64), AfterValidator(_command)] | None = None
    after: Duration = NoticeRules().after

    def rules(self) -> NoticeRules:
        """Notices go to terminals by default only if they would go nowhere else."""
        terminal = not (self.mail or self.command) if self.terminal is None else self.terminal
        command = tuple(self.command) if self.command else None
        return NoticeRules(terminal, self.mail, command, self.after or 0.0)


class _PolicyFile(TomlTable):
    """The top level of a policy file."""

    classes: dict[str, ClassTable] = Field(default_factory=dict)
    half_life: Duration = None
    jobs: Any = None
    notices: Any = None


class _JobsFile(TomlTable):
    """The `[jobs]` table alone, so that an agent builds its validator only when needed."""

    jobs: JobsTable


class _NoticesFile(TomlTable):
    """The `[notices]` table alone, for the same reason."""

    notices: _NoticesTable


def parse_policy(text: str, source: str) -> Policy:
    """Parses and checks a policy's text. `source` names the file in errors."""
    data = parse_toml(text, source)
    if isinstance(tables := data.get("classes"), dict):
        _check_count(len(tables), source)
    file = validate(_PolicyFile, data, source)
    jobs, notices = DEFAULT_JOB_RULES, None
    if file.jobs is not None:
        jobs = JobRules(**_keys_of(validate(_JobsFile, {"jobs": file.jobs}, source).jobs))
    if file.notices is not None:
        notices = validate(_NoticesFile, {"notices": file.notices}, source).notices.rules()
    return build_policy(file.classes, source, jobs, TopLevelKeys(file.half_life, notices))


def _keys_of(table: TomlTable) -> dict[str, Any]:
    """The keys that a table sets, made immutable for `ServiceClass` or `JobRules`."""
    keys = {key: getattr(table, key) for key in sorted(table.model_fields_set)}
    if "match" in keys:
        keys["match"] = tuple((kind, tuple(globs)) for kind, globs in keys["match"] if globs)
    return {key: tuple(value) if isinstance(value, list) else value for key, value in keys.items()}


def build_policy(
    tables: dict[str, ClassTable],
    source: str,
    jobs: JobRules = DEFAULT_JOB_RULES,
    top: TopLevelKeys = NO_TOP_LEVEL_KEYS,
) -> Policy:
    """Builds a policy from validated tables, after checking that they form a valid tree."""
    if not tables:
        raise BadInput(f"{source}: classes: there are none; add a table such as [classes.web]")
    _check_count(len(tables), source)
    keys = {name: _keys_of(table) for name, table in tables.items()}
    keys |= {name: {} for name in implied_parents(keys)}
    for name in (*tables, *keys.keys() - tables.keys()):
        if problem := name_problem(name, keys):
            raise BadInput(f"{source}: {key_path('classes', name)}: {problem}")
    if any(map(has_variable, keys)):
        templates = Templates(keys)
        check_templates(templates, source, CLASSES_MAX)
        policy = Policy.from_templates(templates, jobs, top)
    else:
        policy = Policy((ServiceClass(name, **each) for name, each in keys.items()), jobs, top)
    _check_amounts(policy.outline, source)
    return policy


def _check_amounts(policy: Policy, source: str) -> None:
    for name, each in policy.classes.items():
        low, high, problem = each.min, each.max, None
        if low and high and low.relative == high.relative and low.value > high.value:
            problem = f"min {low} is above max {high}; lower the one or raise the other"
        elif each.max_over and not high:
            problem = "max_over says over how long max is an average; set max too"
        if problem:
            raise BadInput(f"{source}: {key_path('classes', name)}: {problem}")
    node_mins = policy.node_mins(shrink_to_fit=False)
    if (total := sum(node_mins[name] for name in policy.children[classes.TOP])) > 1 + 1e-9:
        largest = max(policy.classes.values(), key=lambda each: each.node_min or 0).name
        raise BadInput(
            f"{source}: {key_path('classes', largest, 'node_min')}: the node_min keys add up to "
            f"{total * 100:g}% of a node; lower them to 100% or less"
        )


def shares_as_toml(policy: Policy, speed: float = 1.0) -> str:
    """The part of a policy that decides who gets what, as a file that reads back the same.

    With `speed`, each `half_life` and `max_over` is so many times shorter, though at least 1 s.
    """

    def written(key: str, value: Any) -> str:
        if key == "match":  # It tells an ordinary class from an exception to a template.
            entries = (f"{kind} = {json.dumps(globs, ensure_ascii=False)}" for kind, globs in value)
            return f"{{ {', '.join(entries)} }}"
        if value and key in ("half_life", "max_over"):
            return repr(max(1.0, value / speed))
        if isinstance(value, CpuAmount):
            return written("node_min" if value.relative else key, value.value)
        return f'"{value * 100:.15f}%"' if key == "node_min" else repr(value or 0)

    top = policy.top.half_life
    lines = [f"half_life = {written('half_life', top)}"] if top else []
    for name, each in policy.written.tables.items():
        lines.append(f'[classes."{name}"]')
        for key in _SHARE_KEYS + ("match",) * bool(policy.templates):
            value = getattr(each, key)
            if key in policy.templates.tables[name] if policy.templates else value is not None:
                lines.append(f"{key} = {written(key, value)}")
    return "\n".join(lines) + "\n"


def _check_count(count: int, source: str) -> None:
    if count > CLASSES_MAX:
        problem = f"{count:,} are more than the limit of {CLASSES_MAX:,}; merge some"
        raise BadInput(f"{source}: classes: {problem}")
