"""What the benchmarks share."""

import argparse
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

CHARTS = Path(__file__).parents[1] / "docs" / "charts"

Result = TypeVar("Result")


def accept_any_of(parser: argparse.ArgumentParser, kind: str, names: Collection[str]) -> None:
    """They arrive as `chosen`, and naming none chooses all. `choices` would refuse that."""

    def known(name: str) -> str:
        if name not in names:
            raise argparse.ArgumentTypeError(f"{name} isn't one of {', '.join(names)}")
        return name

    parser.add_argument(
        "chosen", nargs="*", type=known, default=list(names), metavar=kind, help=", ".join(names)
    )


def in_parallel(
    function: Callable[..., Result], arguments: Iterable[Sequence[Any]]
) -> list[Result]:
    with ProcessPoolExecutor() as pool:
        return list(pool.map(function, *zip(*arguments, strict=True)))


def print_header(*titles: str) -> None:
    print("\n| " + " | ".join(titles) + " |\n" + "|---" * len(titles) + "|")


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
