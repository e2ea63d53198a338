"""The operator's own metric: rows of from, to and a value, where either end may be a domain.

The row whose ends are narrowest decides. A row also holds in the other direction, unless another
as narrow says otherwise.
"""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from rackbank.topology.layout import Host, Topology
from rackbank.topology.location import DEPTH_MAX, domains
from rackbank.topology.text.inputs import BadInput, quoted, read_text
from rackbank.topology.text.rows import read_table

FILE_BYTES_MAX = 64 * 1024 * 1024
_NUMBER = re.compile(r"[+-]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][+-]?[0-9]+)?|inf")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")


class TableMetric:
    """The operator's own metric, read from a table of from, to and a value.

    Either end of a row may be a host or a domain. The row with the most specific ends wins. A row
    also applies in the other direction, unless an equally specific row says otherwise.
    """

    def __init__(self, file: Path, topology: Topology, *, more_is_nearer: bool = False) -> None:
        self.more_is_nearer = more_is_nearer
        self._values: dict[tuple[str, str], float] = {}
        for row in read_table(read_text(file, FILE_BYTES_MAX), str(file)).rows:
            line, cells = row.line, row.cells
            if not self._values and _is_title(cells):
                continue
            try:
                self._add(cells, topology)
            except BadInput as error:
                raise BadInput(f"{file}: line {line}: {error}") from None
        if not self._values:
            raise BadInput(f"{file}: has no row of from, to and a number; write some")

    def measure(self, sources: Sequence[Host], targets: Sequence[Host]) -> list[Sequence[float]]:
        return [[self._between(source, target) for target in targets] for source in sources]

    def _add(self, cells: list[str], topology: Topology) -> None:
        if len(cells) != 3 or not _NUMBER.fullmatch(cells[2]):
            raise BadInput(f"{quoted(' '.join(cells))} won't do; write from, to and a number")
        if _THOUSANDS.fullmatch(cells[2]):
            raise BadInput(
                f"{quoted(cells[2])} may be thousands or decimals; write it without a comma"
            )
        source, target = (topology.place(end) for end in cells[:2])
        value = float(cells[2].replace(",", "."))
        if self._values.setdefault((source, target), value) != value:
            raise BadInput(f"{source} to {target} has another value above; give it one")

    def _between(self, source: Host, target: Host) -> float:
        best, value = (-1, False), math.nan
        if source.machine == target.machine:
            best, value = (2 * DEPTH_MAX + 1, False), math.inf if self.more_is_nearer else 0.0
        for ours, specificity in _names_for(source):
            for theirs, their_specificity in _names_for(target):
                for pair, is_forward in (((ours, theirs), True), ((theirs, ours), False)):
                    rank = specificity + their_specificity, is_forward
                    if rank > best and pair in self._values:
                        best, value = rank, self._values[pair]
        return value


def _is_title(cells: list[str]) -> bool:
    """Whether a row is a title or a header. A value with a digit in it was meant as a number."""
    value = "".join(cells[2:3])
    return not (_NUMBER.fullmatch(value) or any(map(str.isdigit, value)))


def _names_for(host: Host) -> list[tuple[str, int]]:
    """The names by which a row can refer to a host, each with how specific it is."""
    named = [(host.name, DEPTH_MAX + 2)] if host.guest_of else []
    wider = [(domain, depth) for depth, domain in enumerate(domains(host.location))]
    return [*named, (host.machine, DEPTH_MAX + 1), *reversed(wider)]
