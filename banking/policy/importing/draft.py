"""What every reader makes: a tree of classes-to-be, and remarks on what didn't fit into it."""

from dataclasses import dataclass, field

from rackbank.banking.policy.file import CLASS_NAME_BYTES_MAX, CLASSES_MAX, LEVELS_MAX
from rackbank.banking.policy.tree import Amount
from rackbank.topology.text.inputs import quoted
from rackbank.topology.text.remarks import Place, Remarks

LEFT_OUT_NAMED_MAX = 40


@dataclass(slots=True, eq=False)
class Draft:
    name: str
    """Among its siblings, as the file has it. It may be any text."""
    origin: str
    """What the scheduler calls it, such as root.a.b."""
    place: Place
    level: int = 0
    share: float = 1.0
    min: Amount | None = None
    max: Amount | None = None
    users: list[str] | None = None
    groups: list[str] | None = None
    own_users: dict[str, bool] = field(default_factory=dict)
    """Those named for this very class, and for each, whether it is their default."""
    is_added: bool = False
    """The file has no such name, so it yields to any sibling's."""
    children: list["Draft"] = field(default_factory=list)


class ImportRemarks(Remarks):
    def __init__(self, source: str) -> None:
        super().__init__(source)
        self._left_out: set[str] = set()
        self._classes = 0

    def add_class(self, parent: Draft, name: str, origin: str, place: Place) -> Draft:
        """Every class is made here, so that the limits stop a reader before it has run far."""
        self.check_length(place, name)
        self._classes += 1
        if self._classes > CLASSES_MAX:
            raise self.fault(
                place, f"more classes than the limit of {CLASSES_MAX:,}; merge or drop some"
            )
        if parent.level == LEVELS_MAX:
            raise self.fault(
                place,
                f"{quoted(origin)} lies deeper than the limit of {LEVELS_MAX} levels; "
                "flatten the tree",
            )
        parent.children.append(child := Draft(name, origin, place, parent.level + 1))
        return child

    def check_length(self, place: Place, name: str) -> None:
        if len(name.encode(errors="replace")) > CLASS_NAME_BYTES_MAX:
            raise self.fault(
                place,
                f"{quoted(name)} is longer than a class name's limit of {CLASS_NAME_BYTES_MAX} "
                "bytes; shorten it",
            )

    def leave_out(self, setting: str) -> None:
        self._left_out.add(
            setting if setting.isprintable() and len(setting) <= 80 else quoted(setting)
        )

    def login(self, place: Place, name: str) -> str:
        """A user's or a group's name, which unlike a class's can't be changed to suit."""
        if not (name.isprintable() and name.strip()):
            raise self.fault(place, f"{quoted(name)} can't be a user or a group; correct it")
        return name

    def warnings(self, *, placed: bool = True) -> list[str]:
        warnings = super().warnings(placed=placed)
        if settings := sorted(self._left_out, key=lambda each: (each.lower(), each)):
            unnamed = len(settings) - LEFT_OUT_NAMED_MAX
            warnings.append(
                (f"{self.source}: " if placed else "")
                + "left out, as a policy has nothing like them: "
                + ", ".join(settings[:LEFT_OUT_NAMED_MAX])
                + (f" and {unnamed:,} more" if unnamed > 0 else "")
            )
        return warnings
