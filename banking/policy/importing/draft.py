"""What every reader makes: a tree of classes-to-be, and remarks on what didn't fit into it."""

from dataclasses import dataclass, field

from rackbank.banking.policy.file import CLASS_NAME_BYTES_MAX, CLASSES_MAX, LEVELS_MAX
from rackbank.banking.policy.tree import Amount
from rackbank.topology.text.inputs import quoted
from rackbank.topology.text.remarks import Place, Remarks

UNSUPPORTED_NAMED_MAX = 40


@dataclass(slots=True, eq=False)
class Draft:
    """A class being imported: one YARN queue or Slurm account, not yet given a valid class name."""

    name: str
    """The last part of the name, as the source file has it. It may be any text."""
    origin: str
    """The scheduler's full name for the queue or account, such as root.a.b."""
    place: Place
    level: int = 0
    share: float = 1.0
    min: Amount | None = None
    max: Amount | None = None
    users: list[str] | None = None
    groups: list[str] | None = None
    own_users: dict[str, bool] = field(default_factory=dict)
    """The users listed for this class itself, each with whether it is their default account."""
    is_added: bool = False
    """Whether the importer made the class up. If so, a sibling with the same name keeps that name.
    """
    children: list["Draft"] = field(default_factory=list)


class ImportRemarks(Remarks):
    """The errors and warnings of one import. It also enforces a policy's limits as classes are
    added."""

    def __init__(self, source: str) -> None:
        super().__init__(source)
        self._unsupported: set[str] = set()
        self._class_count = 0

    def add_class(self, parent: Draft, name: str, origin: str, position: Place) -> Draft:
        """Every class is made here, so that the limits stop a reader before it has run far."""
        self.check_length(position, name)
        self._class_count += 1
        if self._class_count > CLASSES_MAX:
            raise self.fault(
                position, f"more classes than the limit of {CLASSES_MAX:,}; merge or drop some"
            )
        if parent.level == LEVELS_MAX:
            raise self.fault(
                position,
                f"{quoted(origin)} lies deeper than the limit of {LEVELS_MAX} levels; "
                "flatten the tree",
            )
        parent.children.append(child := Draft(name, origin, position, parent.level + 1))
        return child

    def check_length(self, position: Place, name: str) -> None:
        if len(name.encode(errors="replace")) > CLASS_NAME_BYTES_MAX:
            raise self.fault(
                position,
                f"{quoted(name)} is longer than a class name's limit of {CLASS_NAME_BYTES_MAX} "
                "bytes; shorten it",
            )

    def leave_out(self, setting: str) -> None:
        """Records a setting that a policy has no equivalent for. One warning lists them all."""
        self._unsupported.add(
            setting if setting.isprintable() and len(setting) <= 80 else quoted(setting)
        )

    def login(self, position: Place, name: str) -> str:
        """Returns a valid user or group name. Unlike a class name, a bad one can't be repaired."""
        if not (name.isprintable() and name.strip()):
            raise self.fault(position, f"{quoted(name)} can't be a user or a group; correct it")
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
