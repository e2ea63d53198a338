"""The policy file: its TOML keys and limits, and `parse_policy`, which turns it into a `Policy`.

A new key for a class is a field of the same name in `ClassTable` here and in `ServiceClass` in
`classes.py`. For `[jobs]`, those are `JobsTable` and `JobRules`. docs/policy.md lists the keys.
"""

import re
import unicodedata
from typing import Annotated, Any, Self

from pydantic import Field, PlainValidator, model_validator

from rackbank.common.errors import BadInput, closest, quoted
from rackbank.common.text import parse_toml
from rackbank.common.validation import PositiveRate, TomlTable, key_path, validate
from rackbank.policy import classes
from rackbank.policy.classes import DEFAULT_JOB_RULES, CpuAmount, JobRules, Policy, ServiceClass

CLASSES_MAX = 2000
LEVELS_MAX = 8
CLASS_NAME_BYTES_MAX = 200
CPUS_MAX = 1e9

_NAME_PART = re.compile(r"\w[\w.@+-]*")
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


def _account(value: object) -> str:
    if type(value) in (str, int) and str(value).strip():
        return str(value).strip()
    raise ValueError(f"{quoted(value)} won't do; write a name in quotes, or a numeric id")


_Accounts = list[Annotated[str, PlainValidator(_account)]]
"""Users or groups, by name or by numeric id."""


class _MatchTable(TomlTable):
    """A class's `match` table: which existing cgroups the class adopts."""

    slices: list[str] = Field(default_factory=list)
    units: list[str] = Field(default_factory=list)
    cgroups: list[str] = Field(default_factory=list)
    users: _Accounts = Field(default_factory=list)
    groups: _Accounts = Field(default_factory=list)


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

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        low, high = self.min, self.max
        if low and high and low.relative == high.relative and low.value > high.value:
            raise ValueError(f"min {low} is above max {high}; lower the one or raise the other")
        return self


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


class _PolicyFile(TomlTable):
    """The top level of a policy file."""

    classes: dict[str, ClassTable] = Field(default_factory=dict)
    jobs: Any = None


class _JobsFile(TomlTable):
    """The `[jobs]` table alone, so that an agent builds its validator only when needed."""

    jobs: JobsTable


def parse_policy(text: str, source: str) -> Policy:
    """Parses and checks a policy's text. `source` names the file in errors."""
    data = parse_toml(text, source)
    if isinstance(tables := data.get("classes"), dict):
        _check_count(len(tables), source)
    file = validate(_PolicyFile, data, source)
    if file.jobs is None:
        return build_policy(file.classes, source)
    jobs = validate(_JobsFile, {"jobs": file.jobs}, source).jobs
    return build_policy(file.classes, source, JobRules(**_fields_of(jobs)))


def _fields_of(table: TomlTable) -> dict[str, Any]:
    """A table's values by key, made immutable for `ServiceClass` or `JobRules`."""
    fields = {key: tuple(value) if isinstance(value, list) else value for key, value in table}
    if isinstance(table, ClassTable):
        fields["match"] = tuple((kind, tuple(globs)) for kind, globs in table.match if globs)
    return fields


def build_policy(
    tables: dict[str, ClassTable], source: str, jobs: JobRules = DEFAULT_JOB_RULES
) -> Policy:
    """Builds a policy from validated tables, after checking that they form a valid tree."""
    if not tables:
        raise BadInput(f"{source}: classes: there are none; add a table such as [classes.web]")
    _check_count(len(tables), source)
    for name in tables:
        if problem := _name_problem(name, tables):
            raise BadInput(f"{source}: {key_path('classes', name)}: {problem}")
    policy = Policy((ServiceClass(n, **_fields_of(table)) for n, table in tables.items()), jobs)
    node_mins = policy.node_mins()
    if (total := sum(node_mins[name] for name in policy.children[classes.TOP])) > 1 + 1e-9:
        largest = max(tables, key=lambda name: tables[name].node_min or 0)
        raise BadInput(
            f"{source}: {key_path('classes', largest, 'node_min')}: the node_min keys add up to "
            f"{total * 100:g}% of a node; lower them to 100% or less"
        )
    return policy


def shares_as_toml(policy: Policy) -> str:
    """The part of a policy that decides who gets what, as a file that reads back the same."""

    def percentage(part: float) -> str:
        return f'"{part * 100:.15f}%"'

    lines = []
    for each in policy.classes.values():
        lines += [f'[classes."{each.name}"]', f"share = {each.share!r}"]
        for key, amount in (("min", each.min), ("max", each.max)):
            if amount:
                value = percentage(amount.value) if amount.relative else amount.value
                lines.append(f"{key} = {value}")
        if each.node_min is not None:
            lines.append(f"node_min = {percentage(each.node_min)}")
        if each.preempt_after is not None:
            lines.append(f"preempt_after = {each.preempt_after!r}")
    return "\n".join(lines) + "\n"


def _check_count(count: int, source: str) -> None:
    if count > CLASSES_MAX:
        problem = f"{count:,} are more than the limit of {CLASSES_MAX:,}; merge some"
        raise BadInput(f"{source}: classes: {problem}")


def is_name_part(text: str) -> bool:
    """Whether the text is valid between two slashes of a class name."""
    # Many scripts need combining marks, which a regular expression doesn't count as letters.
    letters = "".join(c for c in text if unicodedata.category(c)[0] != "M")
    return _NAME_PART.fullmatch(letters) is not None


def _name_problem(name: str, tables: dict[str, ClassTable]) -> str | None:
    parts = name.split("/")
    if len(parts) > LEVELS_MAX:
        return f"{len(parts)} levels are more than the limit of {LEVELS_MAX}; flatten the tree"
    if not all(map(is_name_part, parts)):
        return (
            "not a class name; start each part with a letter or digit, go on with those and "
            "_ . @ + -, and put one / between parts"
        )
    if len(name.encode()) > CLASS_NAME_BYTES_MAX:
        return f"the name is longer than {CLASS_NAME_BYTES_MAX} bytes; shorten it"
    if len(parts) > 1 and (parent := classes.parent_of(name)) not in tables:
        return f"its parent has no table; add [{key_path('classes', parent)}]"
    return None
