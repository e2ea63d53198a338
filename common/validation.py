"""Checks a TOML document against a pydantic model, and reports the first error in plain words.

Policies, scenarios and configuration files are all checked this way.
"""

import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from rackbank.common.errors import BadInput, quoted, suggestion
from rackbank.common.sizes import parse_rate

_EXPECTED = {
    "dict_type": "a table",
    "model_type": "a table",
    "list_type": 'a list, as in ["a", "b"]',
    "string_type": "text in quotes",
    "float_type": "a number, without quotes",
    "finite_number": "a finite number",
    "int_type": "a whole number, without quotes",
    "bool_type": "true or false",
    "greater_than": "a number above {gt:g}",
    "greater_than_equal": "a number of at least {ge:g}",
    "less_than_equal": "a number of at most {le:g}",
    "too_long": "at most {max_length:,} entries",
    "too_short": "at least {min_length} entry",
    "literal_error": "{expected}",
}


class TomlTable(BaseModel):
    """The base model of a TOML table. An unknown key, or a value of the wrong type, is an error."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)


AnyTomlTable = TypeVar("AnyTomlTable", bound=TomlTable)


def checked_by(parse: Callable[[str], str]) -> AfterValidator:
    """Lets a parser that raises `BadInput` check a key."""
    return AfterValidator(lambda text: _parsed(parse, text))


def _parsed(parse: Callable[[str], object], value: object) -> object:
    """Parses text, and leaves any other value for pydantic to check."""
    try:
        return parse(value) if isinstance(value, str) else value
    except BadInput as error:
        raise ValueError(str(error)) from None


Rate = Annotated[float, BeforeValidator(lambda v: _parsed(parse_rate, v))]
"""Bits per second: a number, or text such as "10G"."""
PositiveRate = Annotated[Rate, Field(ge=1000, le=1e15)]
"""A rate that is safe to divide by."""


def validate(model: type[AnyTomlTable], data: dict[str, Any], source: str) -> AnyTomlTable:
    """Returns the model, or raises `BadInput` that names `source`, the key and a remedy."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        # A misspelt key also makes the right one missing; the misspelling is the cause.
        first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    path, kind, context = first["loc"], first["type"], first.get("ctx", {})
    if kind == "extra_forbidden":
        text = f"unknown key; {suggestion(str(path[-1]), _keys_at(model, path[:-1]))}"
    elif kind == "missing":
        text = "missing; add this key"
    elif kind == "list_type" and isinstance(first["input"], dict) and len(path) == 1:
        text = f"there may be several of these tables; write [[{path[0]}]]"
    elif kind == "value_error":
        text = str(context["error"])
    else:
        expected = _EXPECTED[kind].format(**context) if kind in _EXPECTED else "another value"
        text = f"{quoted(first['input'])} won't do; write {expected.replace('True', 'true')}"
    raise BadInput(f"{source}: {key_path(*path)}: {text}")


def key_path(*parts: str | int) -> str:
    """A dotted key as TOML writes it. The entries of a list count from 1."""
    path = ""
    for part in parts:
        if isinstance(part, int):
            path += f"[{part + 1}]"
        else:
            path += "." + (part if re.fullmatch(r"[A-Za-z0-9_-]{1,60}", part) else quoted(part))
    return path.removeprefix(".")


def _keys_at(model: type[BaseModel], path: Sequence[str | int]) -> list[str]:
    kind: Any = model
    for part in path:
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            kind = next(f for n, f in kind.model_fields.items() if part in (n, f.alias)).annotation
        else:
            kind = get_args(kind)[-1]  # The values of a dict, or the entries of a list.
    return [field.alias or name for name, field in kind.model_fields.items()]
