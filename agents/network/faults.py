"""Simulated network faults in a dev cluster, whose agents drop their own traffic accordingly.

The faults are in one file in the cluster folder, so they also apply to an agent that starts or
resumes later. Only a dev cluster's agents read the file.
"""

import contextlib
import random
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import Field

from rackbank.agents import json_files
from rackbank.agents.folders import file_identity
from rackbank.common.errors import RackbankError

FAULTS = "faults.json"
RELOAD_S = 0.2


@dataclass
class FaultsFile:
    """The contents of `faults.json`: the links that are cut, and the part of datagrams to drop."""

    cuts: dict[str, list[str]] = field(default_factory=dict)
    """For each member's address, the addresses that its traffic doesn't reach."""
    loss: Annotated[float, Field(ge=0, le=1)] = 0.0


def read_faults(folder: Path) -> FaultsFile:
    path = folder / FAULTS
    return json_files.load(path, FaultsFile) if path.exists() else FaultsFile()


class NetworkFaults:
    """Decides which of one member's traffic to drop, and reloads the file when it changes."""

    def __init__(self, folder: Path, address: str) -> None:
        self._folder, self._address = folder, address
        self._file_identity: object = None
        self._file = FaultsFile()
        self._reload_at = 0.0

    def drops(self, address: str) -> bool:
        return self._is_cut(self._address, address) or random.random() < self._file.loss

    def blocks_calls(self, address: str) -> bool:
        return self._is_cut(self._address, address) or self._is_cut(address, self._address)

    def _is_cut(self, source: str, target: str) -> bool:
        if time.monotonic() >= self._reload_at:  # On use, as a timer would wake an idle agent.
            self._reload_at = time.monotonic() + RELOAD_S
            with contextlib.suppress(OSError, RackbankError):
                if (identity := file_identity(self._folder / FAULTS)) != self._file_identity:
                    self._file, self._file_identity = read_faults(self._folder), identity
        return target in self._file.cuts.get(source, ())
