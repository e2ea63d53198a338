"""The reports that a member's node and seats make, each to the manager one level up."""

from collections.abc import Callable

from rackbank.banking.manager import Tally
from rackbank.hierarchy.node import Node
from rackbank.hierarchy.signed.shelf import Shelf
from rackbank.hierarchy.tree.lineage import Posts
from rackbank.hierarchy.tree.seat import Seat
from rackbank.hierarchy.wire.messages import Report


class ReportBuilder:
    """Wraps usage in a numbered `Report`, with the digests that show what a manager must sync."""

    __slots__ = ("_ancestors", "_documents", "_inventory_digest", "_node", "_serial", "latest")

    def __init__(
        self, ancestors: Posts, documents: Shelf, node: Node, inventory_digest: Callable[[], int]
    ) -> None:
        self._ancestors, self._documents, self._node = ancestors, documents, node
        self._inventory_digest = inventory_digest
        self._serial = 0
        self.latest: dict[int, Report] = {}
        """By the depth of the manager that the report was for."""

    def build(self, depth: int, usage: Tally, seat: Seat | None) -> Report:
        """The report of a seat, or without a seat, of this member's own node."""
        self._serial += 1
        report = self.latest[depth] = Report(
            depth,
            self._serial,
            seat.term if seat else 0,
            seat.roster.members() if seat else 1,
            self._ancestors.digest(depth),
            self._documents.stamps,
            usage.capacity,
            usage.loads,
            usage.capped,
            rolls=seat.roster.digest() if seat else 0,
            holdings=seat.roster.holdings_stamp() if seat else self._inventory_digest(),
            disk_failing=bool(self._documents.unstored),
            released=self._node.released,
            unmanaged=usage.unmanaged,
            squeezed=usage.squeezed,
        )
        return report
