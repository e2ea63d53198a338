"""`DraftClass`, the tree that every importer builds, and the checks that all importers share."""

import re
from dataclasses import dataclass, field

from rackbank.common.errors import BadInput, quoted
from rackbank.common.text import Diagnostics, FilePosition
from rackbank.policy.classes import CpuAmount
from rackbank.policy.file import CLASS_NAME_BYTES_MAX, CLASSES_MAX, CPUS_MAX, LEVELS_MAX

UNSUPPORTED_NAMED_MAX = 40

NUMBER_MAX = 1e19
"""Above Java's largest long, which YARN's files use for "no limit"."""
NUMBER = r"\+?(?:[0-9]++\.?+[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]++)?+"


@dataclass(slots=True, eq=False)
class DraftClass:
    """A class being imported: one YARN queue or Slurm account, not yet given a valid class name."""

    name: str
    """The last part of the name, as the source file has it. It may be any text."""
    origin: str
    """The scheduler's full name for the queue or account, such as root.a.b."""
    where: FilePosition
    level: int = 0
    share: float = 1.0
    min: CpuAmount | None = None
    max: CpuAmount | None = None
    users: list[str] | None = None
    groups: list[str] | None = None
    own_users: dict[str, bool] = field(default_factory=dict)
    """The users listed for this class itself, each with whether it is their default account."""
    is_synthetic: bool = False
    """Whether the importer made the class up. If so, it gives way to a sibling of the same name."""
    children: list["DraftClass"] = field(default_factory=list)


class DraftBuilder(Diagnostics):
    """Makes the draft classes of one import, within a policy's limits, and collects warnings."""

    def __init__(self, source: str) -> None:
        super().__init__(source)
        self._unsupported: set[str] = set()
        self._class_count = 0

    def add_class(
        self, parent: DraftClass, name: str, origin: str, where: FilePosition
    ) -> DraftClass:
        """Every class is made here, so that the limits stop a reader before it has run far."""
        self.check_length(where, name)
        self._class_count += 1
        if self._class_count > CLASSES_MAX:
            message = f"more classes than the limit of {CLASSES_MAX:,}; merge or drop some"
            raise self.error(where, message)
        if parent.level == LEVELS_MAX:
            raise self.error(
                where,
                f"{quoted(origin)} lies deeper than the limit of {LEVELS_MAX} levels; "
                "flatten the tree",
            )
        parent.children.append(child := DraftClass(name, origin, where, parent.level + 1))
        return child

    def check_length(self, where: FilePosition, name: str) -> None:
        if len(name.encode(errors="replace")) > CLASS_NAME_BYTES_MAX:
            raise self.error(
                where,
                f"{quoted(name)} is longer than a class name's limit of {CLASS_NAME_BYTES_MAX} "
                "bytes; shorten it",
            )

    def note_unsupported(self, setting: str) -> None:
        """Records a setting that a policy has no equivalent for. One warning lists them all."""
        self._unsupported.add(
            setting if setting.isprintable() and len(setting) <= 80 else quoted(setting)
        )

    def check_login(self, where: FilePosition, name: str) -> str:
        """Returns a valid user or group name. Unlike a class name, a bad one can't be repaired."""
        if not (name.isprintable() and name.strip()):
            raise self.error(where, f"{quoted(name)} can't be a user or a group; correct it")
        return name

    def warnings(self, *, with_positions: bool = True) -> list[str]:
        warnings = super().warnings(with_positions=with_positions)
        if settings := sorted(self._unsupported, key=lambda each: (each.lower(), each)):
            unnamed = len(settings) - UNSUPPORTED_NAMED_MAX
            warnings.append(
                (f"{self.source}: " if with_positions else "")
                + "left out, as a policy has nothing like them: "
                + ", ".join(settings[:UNSUPPORTED_NAMED_MAX])
                + (f" and {unnamed:,} more" if unnamed > 0 else "")
            )
        return warnings


def parse_number(text: str, setting: str) -> float:
    """Parses a number. `setting` names it in the error."""
    # Java reads 2.0f and 2d as numbers too.
    match = re.fullmatch(rf"({NUMBER})[fFdD]?", text.strip())
    if not match or float(match[1]) > NUMBER_MAX:
        raise BadInput(
            f"{setting} {quoted(text.strip())} won't do; write a number from 0 to "
            f"{NUMBER_MAX:g}, such as 2 or 2.5"
        )
    return float(match[1])


def set_bounds(
    draft: DraftClass, low: CpuAmount | None, high: CpuAmount | None, builder: DraftBuilder
) -> None:
    """Sets a class's `min` and `max`, leaving out any that could have no effect."""
    if high and high.value >= (1 if high.relative else CPUS_MAX):
        high = None
    if low and high and low.relative == high.relative and low.value > high.value:
        message = f"the minimum of {quoted(draft.origin)}, {low}, is lowered to its maximum, {high}"
        builder.warn("minima above their maxima", draft.where, message)
        low = high
    draft.min = CpuAmount(min(low.value, CPUS_MAX), low.relative) if low and low.value else None
    draft.max = high
