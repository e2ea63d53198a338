"""Turns records (dataclasses and named tuples) into dictionaries, for the wire, files and JSON.

A record's class name is its tag, and its field names are its keys. Released formats fix both, so
a class whose Python names differ from them says so with `serialized_as` or `message`.
"""

import dataclasses
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, dataclass_transform

Class = TypeVar("Class", bound=type)
Record = TypeVar("Record")

_TAGS: dict[type, str] = {}
_KEYS: dict[type, dict[str, str]] = {}


def serialized_as(tag: str | None = None, /, **keys: str) -> Callable[[Class], Class]:
    """Sets a class's tag, and the key of each field named. Put it above `@dataclass`."""

    def declare(kind: Class) -> Class:
        _TAGS[kind], _KEYS[kind] = tag or kind.__name__, keys
        if keys:  # So that pydantic reads the same keys.
            config = {"alias_generator": lambda name: keys.get(name, name)}
            kind.__pydantic_config__ = config  # type: ignore[attr-defined]
        return kind

    return declare


@dataclass_transform(frozen_default=True)
def message(tag: str | None = None, /, **keys: str) -> Callable[[type[Record]], type[Record]]:
    """Makes a frozen dataclass with slots, whose tag and keys are as for `serialized_as`."""
    declare = serialized_as(tag, **keys)
    return lambda kind: declare(dataclasses.dataclass(frozen=True, slots=True)(kind))


def tag_of(kind: type) -> str:
    return _TAGS.get(kind, kind.__name__)


@cache
def keys_of(kind: Any) -> dict[str, str]:
    """The key of each field of a record class, by the field's name."""
    names = getattr(kind, "_fields", None) or [each.name for each in dataclasses.fields(kind)]
    return {name: _KEYS.get(kind, {}).get(name, name) for name in names}


def as_dict(record: object) -> dict[str, Any]:
    """Like `dataclasses.asdict`, but by serialized key, and without copying values."""
    kind: type = type(record)
    return {key: _plain(getattr(record, name)) for name, key in keys_of(kind).items()}


def _plain(value: object) -> object:
    if isinstance(value, (str, int, float)):  # The commonest case, and the quickest check.
        return value
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list):
        return [*map(_plain, value)]
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return as_dict(value) if dataclasses.is_dataclass(value) else value
