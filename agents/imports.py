"""Keeps libraries from importing large modules that an agent may never use."""

import contextlib
import sys
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType


@contextlib.contextmanager
def hidden(*names: str) -> Iterator[None]:
    """Within the block, these modules seem not to be installed, unless they are loaded already."""
    unloaded = set(names) - sys.modules.keys()
    sys.modules.update(dict.fromkeys(unloaded))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in unloaded:
            del sys.modules[name]


@contextlib.contextmanager
def deferred(*names: str) -> Iterator[None]:
    """Within the block, importing one of these modules gives a proxy that loads it on first use."""
    proxies = {name: ModuleType(name) for name in set(names) - sys.modules.keys()}

    def withdraw(name: str) -> None:
        if sys.modules.get(name) is proxies[name]:
            del sys.modules[name]

    def look_up(name: str, attribute: str) -> object:
        withdraw(name)
        return getattr(import_module(name), attribute)

    for name, proxy in proxies.items():
        vars(proxy)["__getattr__"] = partial(look_up, name)
    sys.modules.update(proxies)
    try:
        yield
    finally:
        for name in proxies:
            withdraw(name)


def import_libraries_sparingly() -> None:
    """Call this before an agent's own modules are imported."""
    _import_without_openssl()
    _import_without_plugins()


def _import_without_openssl() -> None:
    """Imports Trio and `hashlib` without the system's OpenSSL, which would cost an agent 5 MB.

    `cryptography` has its own copy. An agent gives `hashlib` only short texts, for which Python's
    own hashes will do, though some distributions leave those out.
    """
    has_own_hashes = find_spec("_md5") and (find_spec("_sha2") or find_spec("_sha256"))
    with hidden(*["_hashlib"] if has_own_hashes else []), deferred("ssl", "idna", "bz2", "lzma"):
        import_module("hmac")
        import_module("trio")


def _import_without_plugins() -> None:
    """Keeps pydantic from searching for plugins, which takes 2 MB of modules.

    Its own switch is an environment variable, which users' programs could inherit from the agent.
    """
    import_module("pydantic.plugin")
    if "importlib.metadata" in sys.modules:
        return
    no_packages = sys.modules["importlib.metadata"] = ModuleType("importlib.metadata")
    vars(no_packages).update(entry_points=lambda **_: (), distributions=lambda: ())
    try:
        with contextlib.suppress(ImportError):  # Another release may then search as usual.
            import_module("pydantic.plugin._loader")
    finally:
        del sys.modules["importlib.metadata"]
