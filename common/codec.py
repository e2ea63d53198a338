"""Encodes messages as msgpack, `[tag, {key: value}]`, and validates them with pydantic on receipt.

A field that has its default value is left out, and unknown keys are ignored. So releases can mix,
provided that every new field has a default.
"""

import dataclasses
from collections.abc import Callable
from functools import cache
from typing import Any, Generic, TypeVar, get_args

import msgpack
from pydantic import TypeAdapter

from rackbank.common.serialization import keys_of, tag_of

Kind = TypeVar("Kind")


class Malformed(Exception):
    """A peer sent bytes that aren't a valid message. This is the peer's fault, not a bug here."""


class Codec(Generic[Kind]):
    """An encoder and decoder for the dataclasses of one union type."""

    def __init__(self, union: object, *, single_floats: bool = False) -> None:
        self.kinds = {tag_of(kind): kind for kind in get_args(union)}
        self._packer = msgpack.Packer(default=_fields, use_single_float=single_floats)

    def prepare(self) -> None:
        """Builds the validators now, so that the first message of each kind isn't delayed."""
        for kind in self.kinds.values():
            _validator(kind)

    def encode(self, message: Kind) -> bytes:
        return self._packer.pack((tag_of(type(message)), _fields(message)))

    def decode(self, data: bytes) -> Kind:
        try:
            tag, fields = msgpack.unpackb(data, use_list=False)
        except (ValueError, TypeError) as error:
            raise Malformed("not msgpack of a kind and its fields") from error
        return self.validate(tag, fields)

    def validate(self, tag: object, fields: object) -> Kind:
        if not isinstance(tag, str) or tag not in self.kinds:
            raise Malformed("unknown kind")
        try:
            message: Kind = _validator(self.kinds[tag])(fields)
        except ValueError as error:
            raise Malformed(f"bad {tag}") from error
        return message


@cache
def _validator(kind: type) -> Callable[[object], Any]:
    # Built on first use, and called without the adapter's Python wrapper.
    return TypeAdapter(kind).validator.validate_python


@cache
def _layout(kind: type) -> list[tuple[str, str, object]]:
    """Each field's name, key and default."""
    keys, missing = keys_of(kind), dataclasses.MISSING
    return [
        (f.name, keys[f.name], f.default if f.default_factory is missing else f.default_factory())
        for f in dataclasses.fields(kind)
    ]


def _fields(message: Any) -> dict[str, object]:
    kind: type = type(message)
    return {
        key: value
        for name, key, default in _layout(kind)
        if (value := getattr(message, name)) != default
    }
