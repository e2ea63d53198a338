"""Lets jobs share the values that they have in common, so that a long queue takes little memory.

Each message or file is decoded into objects of its own, though most equal those of the last job.
"""

from collections.abc import Hashable, Mapping
from functools import lru_cache
from typing import Any, TypeVar

Value = TypeVar("Value", bound=Hashable)
_REMEMBERED = 1024


def shared(value: Value) -> Value:
    """An equal value that was seen lately, or else this one."""
    first: Value = _first(value)
    return first


def shared_addresses(values: Mapping[str, Value]) -> dict[str, Value]:
    """An equal dictionary by members' names, in the same order. It must not be changed."""
    return _dictionary(*values.items())


@lru_cache(_REMEMBERED, typed=True)
def _first(value: Any) -> Any:
    return value


@lru_cache(_REMEMBERED)
def _dictionary(*items: tuple[str, Any]) -> dict[str, Any]:
    return dict(map(shared, items))
