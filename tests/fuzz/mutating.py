"""Changes one value inside a message or a file, and leaves its syntax whole.

pydantic's checks are compiled, so the fuzzer can't feel its way through them byte by byte.
"""

import contextlib
import json
import random

import msgpack

SEPARATOR = b"\xc1\xc1"
"""Between the messages of one input. msgpack never uses this byte to start a value."""
ADDRESSES = [*(f"10.0.0.{n}:7440" for n in range(1, 6)), f"[{'f' * 61}]:99999", "9999999:0"]
ODD = {
    int: [0, 1, 2, 3, 16, 17, 2**31 - 1, 2**48 - 1, 2**63 - 1, 2**64 - 1, -1],
    float: [0.0, 5e-324, 1e-38, 1e-9, 1.0, 86400.0, 1e15, 1e30, -1.0, float("inf"), float("nan")],
    str: ["", "a", "b", "c", "n" * 128, "é" * 200, "/", "/r1", "/r2", "/r1/x", "/" + "𝒙" * 254],
    bool: [True, False],
    bytes: [b"", b"\0", b"a=b", b"\xff", b"/", b"x" * 4000],
}
ODD[str] += [*ADDRESSES, "/x" * 16, "policy", "mode", "keyring", "operator", "\ud800"]
ODD[str] += ["alive", "suspect", "dead", "left", "echo", "forwarded"]
ODD[str] += ["n1", "n3", "vm", "/archive/0", "/data/0", "http://[", "x://", "resume", "\0"]
ANY = [None, [], {}, ["", None], ["a", "b"], *(each for kind in ODD.values() for each in kind)]
OPTIONAL = ["span", "lost", "to", "domain", "manager_only", "members", "rolls", "lifts", "passed"]


def mutate_values(data, seed):
    """None if the data has no syntax to keep."""
    rng = random.Random(seed)
    *before, last = data.split(SEPARATOR)
    if rng.random() < 0.1:
        return data + SEPARATOR + bytes([rng.randrange(256)]) + last[1:]
    for load, dump in [(msgpack.unpackb, msgpack.packb), (json.loads, _as_json)]:
        with contextlib.suppress(ValueError, TypeError, RecursionError, OverflowError):
            return SEPARATOR.join([*before, last[:1] + dump(_changed(load(last[1:]), rng))])
    return None


def _as_json(value):
    return json.dumps(value).encode()


def _changed(value, rng):
    if isinstance(value, list) and value and rng.random() < 0.95:
        place = rng.randrange(len(value)) if rng.random() < 0.3 else len(value) - 1
        copies = rng.choice([1] * 8 + [0, 2, 9])
        return [*value[:place], *[_changed(value[place], rng)] * copies, *value[place + 1 :]]
    if isinstance(value, dict) and value and rng.random() < 0.98:
        key = rng.choice([*value] if rng.random() < 0.8 else [*OPTIONAL, *ODD[str]])
        return value | {key: _changed(value.get(key, rng.choice([None, *value.values()])), rng)}
    return rng.choice(ODD.get(type(value), ANY) if rng.random() < 0.9 else ANY)
