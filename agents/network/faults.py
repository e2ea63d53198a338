"""Network faults that an operator rehearses on a dev cluster, whose agents drop traffic to suit.

They are in one file in the cluster folder, so they hold for an agent that starts or wakes later.
Only a dev cluster's agents read it.
"""

import contextlib
import random
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import Field

from rackbank.agents import json_files
from rackbank.common.errors import BadInput

FAULTS = "faults.json"
RELOAD_S = 0.2


@dataclass
class FaultsFile:
    cuts: dict[str, list[str]] = field(default_factory=dict)
    """For each member's address, those that what it sends doesn't reach."""
    loss: Annotated[float, Field(ge=0, le=1)] = 0.0


def read_faults(folder: Path) -> FaultsFile:
    return (
        json_files.load(folder / FAULTS, FaultsFile) if (folder / FAULTS).exists() else FaultsFile()
    )


class NetworkFaults:
    """As they bear on one member."""

    def __init__(self, folder: Path, address: str) -> None:
        self._folder, self._address = folder, address
        self._stamp: object = None
        self._file = FaultsFile()
        self._look_at = 0.0

    def drops(self, address: str) -> bool:
        return self._is_cut(self._address, address) or random.random() < self._file.loss

    def blocks_calls(self, address: str) -> bool:
        return self._is_cut(self._address, address) or self._is_cut(address, self._address)

    def _is_cut(self, source: str, target: str) -> bool:
        if time.monotonic() >= self._look_at:  # On use, as a timer would wake an idle agent.
            self._look_at = time.monotonic() + RELOAD_S
            self._look()
        return target in self._file.cuts.get(source, ())

    def _look(self) -> None:
        stamp = None
        with contextlib.suppress(OSError):
            status = (self._folder / FAULTS).stat()
            stamp = status.st_ino, status.st_mtime_ns
        if stamp != self._stamp:
            self._stamp = stamp
            with contextlib.suppress(BadInput):
                self._file = read_faults(self._folder)
