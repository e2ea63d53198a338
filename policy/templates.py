"""Templates: tables such as `bio/{user}`, which give each owner a class that nobody has to list.

Such a class is an *instance*. A named table beside a template, such as `bio/head`, is an
*exception*: it is the instance of the owner with that name, and overrides the template's keys. A
named table stays an ordinary class if it is plainly about something else: it is `default`, or it
matches by something other than such owners, or it has children where the template has none.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from rackbank.policy.owners import (
    ACCOUNT,
    GROUP,
    NAMESPACE,
    NO_OWNER,
    USER,
    VARIABLES,
    Owner,
    encode_part,
    is_owner_part,
)
from rackbank.policy.workloads import Workload

DEFAULT_CLASS = "default"
"""The class that adopts whatever no `match` finds."""
OWNER_MATCH_KINDS = frozenset({"users", "groups"})
USER_MATCH_KINDS = OWNER_MATCH_KINDS | {"slurm_users", "slurm_groups"}
_EXCEPTION_KINDS = {
    **dict.fromkeys((USER, GROUP), USER_MATCH_KINDS),
    NAMESPACE: frozenset({"namespaces"}),
    ACCOUNT: frozenset({"slurm_accounts"}),
}
"""The keys by which an exception to each variable may match."""
LEVELS_MAX = 8
CLASS_NAME_BYTES_MAX = 200
INSTANCES_MAX = 10_000
"""The most instances that may have work at one time, in the whole cluster."""

TableKeys = Mapping[str, Any]
"""The keys that one table sets, with values as `ServiceClass` holds them."""


@dataclass(frozen=True, slots=True)
class ResolvedName:
    """The tables that apply to one class name, and the children that they give the class."""

    tables: tuple[str, ...]
    """The tables that apply to the class. A later one overrides an earlier one."""
    pattern: str
    """The name with a variable for each part that spells an owner, as in `bio/{user}`."""
    variables: tuple[str, ...]
    """Those of the templates among the class's children. A valid policy has at most one."""
    named_children: tuple[str, ...]
    """The last parts of its other children."""

    @property
    def is_leaf(self) -> bool:
        return not (self.variables or self.named_children)


def has_variable(name: str) -> bool:
    return "{" in name


def is_oversized(name: str) -> bool:
    """Whether a name is too long for any class. A user's must be neither walked nor cached then."""
    # Twice the limit, so that a policy's own check can still look at a name that is a little over.
    return len(name) > 2 * CLASS_NAME_BYTES_MAX or name.count("/") >= LEVELS_MAX


def child_name(parent: str, part: str) -> str:
    return f"{parent}/{part}" if parent else part


def _part_for(variable: str, owner: Owner | None, workload: Workload | None) -> str:
    if workload and (name := workload.variables.get(variable)):
        return encode_part(name)
    return owner.part_for(variable) if owner else NO_OWNER


class Templates:
    """The tables of a policy that has templates, and the classes that they give rise to."""

    def __init__(self, tables: Mapping[str, TableKeys]) -> None:
        """`tables` includes every table's parent."""
        self.tables = tables
        self._parts: dict[str, list[str]] = {}
        for name in tables:
            parent, _, part = name.rpartition("/")
            self._parts.setdefault(parent, []).append(part)
        self._resolved = lru_cache(maxsize=2 * INSTANCES_MAX)(self._resolve)
        self._children_of = lru_cache(maxsize=None)(self._find_children)

    def __eq__(self, other: object) -> bool:
        return type(other) is Templates and self.tables == other.tables

    def __hash__(self) -> int:
        return hash(len(self.tables))

    def resolve(self, name: str) -> ResolvedName | None:
        """Looks up a class, an instance or a template by name. None if there can be none."""
        return None if is_oversized(name) else self._resolved(name)

    def keys_of(self, resolved: ResolvedName) -> dict[str, Any]:
        """A class's keys. An exception doesn't repeat its template's `match`."""
        keys = {key: value for each in resolved.tables for key, value in self.tables[each].items()}
        return keys | {"match": self.tables[resolved.tables[-1]].get("match", ())}

    def named_beneath(self, name: str, *, with_templates: bool = False) -> Iterator[str]:
        """The classes beneath one, depth first, whose names the policy spells out."""
        if resolved := self.resolve(name):
            for part in (*resolved.variables * with_templates, *resolved.named_children):
                yield (child := child_name(name, part))
                yield from self.named_beneath(child, with_templates=with_templates)

    def leaf_for(self, name: str, owner: Owner | None, workload: Workload | None = None) -> str:
        """The leaf for an owner's work at or beneath a class or template, which must exist."""
        leaf, parts = "", name.split("/")
        while (resolved := self.resolve(leaf)) and not resolved.is_leaf:
            part = parts.pop(0) if parts else (*resolved.variables, *resolved.named_children)[0]
            if part in VARIABLES:
                variable, part = part, _part_for(part, owner, workload)
                found = self.resolve(child_name(leaf, part))
                if not (found and found.pattern.endswith(variable)):
                    part += "~"  # An ordinary class has the owner's name.
            leaf = child_name(leaf, part)
        return leaf

    def _resolve(self, name: str) -> ResolvedName | None:
        if not name:
            return ResolvedName(("",), "", *self._children_of(("",)))
        parent_name, _, part = name.rpartition("/")
        if name.startswith("/") or not (parent := self.resolve(parent_name)):
            return None
        variable = parent.variables[0] if parent.variables else None
        templates = self._tables_of(parent, variable) if variable else ()
        named = () if part == variable else self._tables_of(parent, part)
        if variable and templates and named:
            is_instance = self._is_exception(named, templates, variable)
        else:
            is_instance = bool(templates) and (part == variable or is_owner_part(part))
        if not (tables := (*templates, *named) if is_instance else named):
            return None
        pattern = child_name(parent.pattern, variable if variable and is_instance else part)
        return ResolvedName(tables, pattern, *self._children_of(tables))

    def _tables_of(self, parent: ResolvedName, part: str) -> tuple[str, ...]:
        names = (child_name(each, part) for each in parent.tables)
        return tuple(name for name in names if name in self.tables)

    def _is_exception(
        self, named: tuple[str, ...], templates: tuple[str, ...], variable: str
    ) -> bool:
        kinds = {kind for name in named for kind, _ in self.tables[name].get("match", ())}
        is_deeper = any(map(self._parts.get, named)) and not any(map(self._parts.get, templates))
        return kinds <= _EXCEPTION_KINDS[variable] and not is_deeper and named != (DEFAULT_CLASS,)

    def _find_children(self, tables: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
        parts = dict.fromkeys(part for name in tables for part in self._parts.get(name, ()))
        variables = tuple(part for part in parts if part in VARIABLES)
        return variables, tuple(part for part in parts if part not in VARIABLES)
