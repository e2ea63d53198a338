"""The `mode` document: what each node does with its tickets, and which members are drained.

For example:

    mode = "observe"
    drained = "n7"

    [nodes]
    banking = "n[1-4]"
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self, get_args

from pydantic import Field

from rackbank.common.text import parse_toml
from rackbank.common.validation import TomlTable, validate
from rackbank.topology.hostlist import compress_hostlist, expand_hostlist

Mode = Literal["observe", "static", "banking"]
MODES: tuple[Mode, ...] = get_args(Mode)


@dataclass(frozen=True)
class Modes:
    """The parsed `mode` document."""

    default: Mode = "banking"
    """The mode of every node without an override. A cluster without the document banks."""
    overrides: Mapping[str, Mode] = field(default_factory=dict)
    drained: frozenset[str] = frozenset()

    @property
    def any_node_banks(self) -> bool:
        return self.default == "banking" or "banking" in self.overrides.values()

    def of(self, name: str) -> Mode:
        return self.overrides.get(name, self.default)

    def everywhere(self, mode: Mode) -> Self:
        return replace(self, default=mode, overrides={})

    def with_override(self, names: Iterable[str], mode: Mode) -> Self:
        stated = {**self.overrides, **dict.fromkeys(names, mode)}
        return replace(self, overrides={n: m for n, m in stated.items() if m != self.default})

    def hostlists(self) -> dict[str, str]:
        """The nodes that have overrides, as a hostlist for each mode."""
        names = {mode: [n for n, m in self.overrides.items() if m == mode] for mode in MODES}
        return {mode: compress_hostlist(each) for mode, each in names.items() if each}

    def text(self) -> str:
        """The document as TOML. Unused keys are left out, since a release refuses unknown keys."""
        lines = [f'mode = "{self.default}"']
        if self.drained:
            lines.append(f'drained = "{compress_hostlist(self.drained)}"')
        if self.overrides:
            lines += ["", "[nodes]", *(f'{m} = "{names}"' for m, names in self.hostlists().items())]
        return "\n".join(lines) + "\n"


class _ModeFile(TomlTable):
    """The schema of the `mode` document."""

    mode: Mode
    drained: str = ""
    nodes: dict[Mode, str] = Field(default_factory=dict)


def parse_modes(text: str, source: str) -> Modes:
    file = validate(_ModeFile, parse_toml(text, source), source)
    modes = Modes(file.mode, drained=frozenset(expand_hostlist(file.drained)))
    for mode, hostlist in file.nodes.items():
        modes = modes.with_override(expand_hostlist(hostlist), mode)
    return modes
