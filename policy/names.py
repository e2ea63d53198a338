"""Checks the names of a policy's tables: their spelling, their parents, and their templates."""

import itertools
from collections.abc import Collection, Iterator

from rackbank.common.errors import BadInput, listed, quoted, suggestion
from rackbank.common.validation import key_path
from rackbank.policy.classes import TOP, ancestry, parent_of
from rackbank.policy.owners import (
    ACCOUNT,
    GROUP,
    NAMESPACE,
    PART_BYTES_MAX,
    USER,
    VARIABLES,
    encode_part,
    is_name_part,
    is_owner_part,
)
from rackbank.policy.templates import (
    CLASS_NAME_BYTES_MAX,
    LEVELS_MAX,
    Templates,
    child_name,
    has_variable,
)
from rackbank.policy.workloads import POD_KINDS, SLURM_KINDS

OUTLINE_PER_TABLE_MAX = 4
"""Bounds `Policy.outline`, in which each exception repeats the classes beneath its template."""
_OVERLAPPING_KINDS = ("users", "groups"), ("namespaces",), SLURM_KINDS
"""Keys that find the same work, the strongest first."""


def implied_parents(names: Collection[str]) -> list[str]:
    """The parents that need no table of their own: templates, and exceptions to them."""
    if not any(map(has_variable, names)):
        return []
    shallow = (name for name in names if name.count("/") < LEVELS_MAX)
    every = dict.fromkeys(each for name in shallow for each in ancestry(name))
    return [name for name in every if name not in names and _has_template(name, every)]


def _has_template(name: str, names: Collection[str]) -> bool:
    """Whether the name's last part is a variable, or could be that of an instance."""
    *above, _ = name.split("/")
    spellings = [TOP]
    for choices in (*([part, *VARIABLES] for part in above), VARIABLES):
        longer = {child_name(each, part) for each in spellings for part in choices}
        spellings = [each for each in longer if each in names]
    return bool(spellings)


def name_problem(name: str, names: Collection[str]) -> str | None:
    """What is wrong with the name of one of these tables, if anything."""
    parts = name.split("/")
    if len(parts) > LEVELS_MAX:
        return f"{len(parts)} levels are more than the limit of {LEVELS_MAX}; flatten the tree"
    for depth, part in enumerate(parts, 1):
        if part in VARIABLES:
            if parts.count(part) > 1:
                return f"{part} comes twice, so the second can never differ; remove one"
        elif has_variable(part):
            remedy = suggestion(part, VARIABLES)
            return f"{quoted(part)} is not a variable, which must be a whole part; {remedy}"
        elif not is_name_part(part):
            if not (part and _has_template("/".join(parts[:depth]), names)):
                return (
                    "not a class name; start each part with a letter or digit, go on with those "
                    "and _ . @ + -, and put one / between parts"
                )
            if not is_owner_part(part):
                return f"in a class name, that owner is spelt {quoted(encode_part(part))}"
    if len(name.encode()) > CLASS_NAME_BYTES_MAX:
        return f"the name is longer than {CLASS_NAME_BYTES_MAX} bytes; shorten it"
    if len(parts) > 1 and (parent := parent_of(name)) not in names:
        return f"its parent has no table; add [{key_path('classes', parent)}]"
    return None


def check_templates(templates: Templates, source: str, tables_max: int) -> None:
    """Raises `BadInput` if templates collide, can never match, or could make too long a name."""
    most = OUTLINE_PER_TABLE_MAX * tables_max
    names = [TOP, *itertools.islice(templates.named_beneath(TOP, with_templates=True), most + 1)]
    if len(names) > most + 1:
        problem = f"exceptions and the tables beneath their templates make over {most:,} classes"
        raise BadInput(f"{source}: classes: {problem}; have fewer")
    problems = _tree_problems(templates, names), _ownerless(templates), _shadowed(templates)
    for name, problem in itertools.chain(*problems):
        raise BadInput(f"{source}: {key_path('classes', name)}: {problem}")


def _tree_problems(templates: Templates, names: list[str]) -> Iterator[tuple[str, str]]:
    for name in names:
        resolved = templates.resolve(name)
        assert resolved
        if len(resolved.variables) > 1:
            first, second = (child_name(name, each) for each in resolved.variables[:2])
            yield (
                second,
                f"it collides with {quoted(first)}, since a name could be an instance of either; "
                "put each template under a parent of its own",
            )
        parts = name.split("/")
        longest = ("x" * (PART_BYTES_MAX + 1) if part in VARIABLES else part for part in parts)
        if len("/".join(longest).encode()) > CLASS_NAME_BYTES_MAX:
            yield (
                name,
                f"with {PART_BYTES_MAX + 1} bytes for each owner, the name could be longer than "
                f"{CLASS_NAME_BYTES_MAX}; shorten it",
            )


def _ownerless(templates: Templates) -> Iterator[tuple[str, str]]:
    """The templates whose variables mean nothing for any of the work that is sent to them."""
    kinds: dict[str, set[str]] = {}
    for name, keys in templates.tables.items():
        leaf = templates.resolve(templates.leaf_for(name, None)) if keys.get("match") else None
        for each in ancestry(leaf.pattern if leaf else TOP):
            kinds.setdefault(each, set()).update(kind for kind, _ in keys["match"])
    for name in filter(has_variable, templates.tables):
        variables = {part for part in name.split("/") if part in VARIABLES}
        if NAMESPACE in variables and len(variables) > 1:
            other = min(variables - {NAMESPACE})
            yield name, f"it can never match, since a pod has no {other}; remove one of the two"
        elif name in kinds and not any(variables <= _variables_of(each) for each in kinds[name]):
            variable = min(variables - _variables_of(min(kinds[name]))).strip("{}")
            key = {"namespace": "namespaces", "account": "slurm_accounts"}.get(variable, "users")
            yield (
                name,
                (
                    f"it can never match, since what {listed(sorted(kinds[name]))} finds has no "
                    f'{variable}; match by a key such as {key} = ["*"]'
                ),
            )


def _variables_of(kind: str) -> set[str]:
    """The variables that have a value for the work that a key of `match` finds."""
    if kind in POD_KINDS:
        return {NAMESPACE}
    return {USER, GROUP, ACCOUNT} if kind in SLURM_KINDS else {USER, GROUP}


def _shadowed(templates: Templates) -> Iterator[tuple[str, str]]:
    """The templates whose every `match` entry loses to another class's. See `matching.py`."""
    names = sorted(templates.tables, key=lambda name: -name.count("/"))
    entries = {
        name: [(kind, e) for kind, globs in templates.tables[name].get("match", ()) for e in globs]
        for name in names
    }
    first = {entry: name for name in reversed(names) for entry in entries[name]}
    places = {name: place for place, name in enumerate(names)}

    def winner(name: str, kind: str, glob: str) -> str:
        kinds = next((each for each in _OVERLAPPING_KINDS if kind in each), ())
        for other in kinds[: kinds.index(kind) + 1] if kinds and {*glob} & {*"*?["} else ():
            everyone = first.get((other, "*")) if other != "groups" else None  # Not all have one.
            is_stronger = everyone and (other != kind or places[everyone] < places[name])
            if everyone and is_stronger and everyone not in ancestry(name):
                return everyone
        return first[kind, glob]

    for name in names:
        winners = {winner(name, *entry) for entry in entries[name]}
        resolved = templates.resolve(name)
        is_template = has_variable(name) or (resolved and resolved.variables)
        has_empty_match = "match" in templates.tables[name] and not winners
        if is_template and has_empty_match and not any(map(entries.get, ancestry(name))):
            yield name, "it can never match, since its match lists nothing; fill that or remove it"
        if is_template and winners and not any(name in ancestry(each) for each in winners):
            others = listed([quoted(each) for each in sorted(winners)])
            remedy = "list that once, or by exact names"
            yield name, f"it can never match, since {others} takes the same work; {remedy}"
